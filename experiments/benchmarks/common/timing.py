"""Measuring time and memory."""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import jax
import psutil

_MEMORY_SAMPLING_SECONDS = 0.002


@dataclass(frozen=True)
class CallMeasurement[T]:
    """The time and memory of one call.

    Attributes:
        output: The return value.
        seconds: The elapsed time.
        peak_bytes: The maximum resident memory of the process during the call.
        added_bytes: `peak_bytes` minus the resident memory before the call. Memory that the allocator retained from
            earlier calls is not counted, so use `call_in_new_process` where this figure matters.
    """

    output: T
    seconds: float
    peak_bytes: int
    added_bytes: int


@dataclass(frozen=True)
class Timing[T]:
    """The measurements of one function.

    Attributes:
        seconds: The median time of a call after the warm-up.
        first_call: The warm-up call, which includes tracing and compilation.
    """

    seconds: float
    first_call: CallMeasurement[T]

    @property
    def output(self) -> T:
        """The return value of the first call, for checking the functions against each other."""
        return self.first_call.output


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Returns the output of `function` and the seconds until all JAX arrays in that output are ready."""
    start_time = time.perf_counter()
    output = jax.block_until_ready(function())
    return output, time.perf_counter() - start_time


def measure_call[T](function: Callable[[], T]) -> CallMeasurement[T]:
    """Times one call of `function` and samples the resident memory of the process every 2 ms during it."""
    process = psutil.Process()
    finished = threading.Event()
    resident_bytes = [process.memory_info().rss]

    def sample_memory() -> None:
        while not finished.wait(_MEMORY_SAMPLING_SECONDS):
            resident_bytes.append(process.memory_info().rss)

    sampling_thread = threading.Thread(target=sample_memory)
    sampling_thread.start()
    try:
        output, seconds = time_call(function)
    finally:
        finished.set()
        sampling_thread.join()
    peak_bytes = max(*resident_bytes, process.memory_info().rss)
    return CallMeasurement(output, seconds, peak_bytes, added_bytes=peak_bytes - resident_bytes[0])


def measure_median_seconds[K: Hashable](
    functions: Mapping[K, Callable[[], object]], *, round_count: int = 3, min_round_seconds: float = 0.05
) -> dict[K, float]:
    """Returns the median seconds per call of functions that are already warmed up.

    The functions are interleaved, so that a drift in the speed of the machine affects all of them equally.

    Args:
        functions: The functions to time, by name.
        round_count: The number of rounds. Each round runs every function.
        min_round_seconds: A round repeats each function for this long, so that cold CPU caches do not dominate the
            time of a short call.
    """
    samples: dict[K, list[float]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            deadline = time.perf_counter() + min_round_seconds
            while True:
                samples[name].append(time_call(function)[1])
                if time.perf_counter() >= deadline:
                    break
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def time_interleaved[K: Hashable, T](
    functions: Mapping[K, Callable[[], T]], *, round_count: int = 3, min_round_seconds: float = 0.05
) -> dict[K, Timing[T]]:
    """Measures the first call of each function, and then times all of them as `measure_median_seconds` does."""
    first_calls = {name: measure_call(function) for name, function in functions.items()}
    seconds = measure_median_seconds(functions, round_count=round_count, min_round_seconds=min_round_seconds)
    return {name: Timing(seconds[name], first_calls[name]) for name in functions}


def call_in_new_process[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls a module-level `function` in a new interpreter, which has compiled nothing and freed no memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args, **kwargs).result()
