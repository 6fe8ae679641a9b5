from types import SimpleNamespace

from jaxdet.training.schedule import Schedule


def test_timed_schedule_decays_to_zero_at_deadline_despite_pauses(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr("jaxdet.training.schedule.time", SimpleNamespace(monotonic=lambda: clock.seconds))
    pause_seconds_by_step = {0: 40, 300: 25}  # Compilation, and a validation.
    schedule = Schedule(0, deadline=300)
    factors = []
    while not schedule.is_finished:
        factors.append(schedule.learning_rate_factor)
        clock.seconds += pause_seconds_by_step.get(schedule.step, 0) + 0.2
        schedule.record_step(0.2 if schedule.step else None, reserved_seconds=10)
    assert 289.5 < clock.seconds <= 290
    assert factors[0] < 0.05
    assert max(factors) > 0.9
    assert factors[-1] < 0.005
