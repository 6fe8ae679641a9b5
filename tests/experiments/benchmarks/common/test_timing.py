import functools

from experiments.benchmarks.common.timing import time_interleaved


def test_time_interleaved_alternates_functions_after_one_warm_up():
    calls = []
    functions = {name: functools.partial(calls.append, name) for name in "ab"}
    timings = time_interleaved(functions, round_count=2, min_round_seconds=0)
    assert calls == list("ababab")
    assert list(timings) == ["a", "b"]
