import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxdet.signals import defer_signals
from tests.support.signal_handlers import use_sigint_handler

SIGNALS = [signal.SIGINT, signal.SIGTERM]


@pytest.fixture(autouse=True)
def default_sigint_handler():
    with use_sigint_handler():
        yield


@pytest.mark.parametrize("signal_number", SIGNALS)
def test_defer_signals_records_repeated_signals(signal_number):
    with defer_signals() as signals:
        assert not signals.received
        signal.raise_signal(signal_number)
        signal.raise_signal(signal_number)
        assert signals.received


def test_defer_signals_restores_handlers_after_exception():
    expected = [signal.getsignal(signal_number) for signal_number in SIGNALS]
    with pytest.raises(ZeroDivisionError), defer_signals():
        raise ZeroDivisionError
    assert [signal.getsignal(signal_number) for signal_number in SIGNALS] == expected


@pytest.mark.parametrize("signal_number", SIGNALS)
def test_defer_signals_first_only_lets_second_signal_interrupt(signal_number):
    with defer_signals(first_only=True) as signals:
        signal.raise_signal(signal_number)
        assert signals.received
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_defer_signals_keeps_ignored_signal_ignored():
    with use_sigint_handler(signal.SIG_IGN), defer_signals() as signals:
        signal.raise_signal(signal.SIGINT)
        assert not signals.received
        signal.raise_signal(signal.SIGTERM)
        assert signals.received


def test_defer_signals_installs_no_handler_outside_main_thread():
    def get_handler_while_deferring():
        with defer_signals():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_handler_while_deferring).result() is signal.default_int_handler


@pytest.mark.parametrize("signal_number", SIGNALS)
def test_allow_interrupts_raises_for_first_signal_only(signal_number):
    with defer_signals() as signals, signals.allow_interrupts():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal_number)
        signal.raise_signal(signal_number)


def test_allow_interrupts_raises_for_earlier_signal():
    with defer_signals() as signals:
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt), signals.allow_interrupts():
            pytest.fail("the block must not run")


def test_allow_interrupts_defers_again_after_block():
    with defer_signals() as signals:
        with signals.allow_interrupts():
            pass
        signal.raise_signal(signal.SIGTERM)
        assert signals.received
