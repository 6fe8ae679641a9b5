"""Signal handlers for tests, whose process inherits an ignored SIGINT when it runs as a background job."""

import signal
from contextlib import contextmanager


@contextmanager
def use_sigint_handler(handler=signal.default_int_handler):
    """Installs `handler` for SIGINT in the block. The default is the handler of a foreground Python process."""
    previous_handler = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
