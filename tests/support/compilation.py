"""Observing XLA compilations through `jax.monitoring`."""

from contextlib import contextmanager

import jax

_COMPILATION_EVENT = "/jax/core/compile/backend_compile_duration"


@contextmanager
def record_compilations():
    """Yields a list that receives the name of each program compiled in the block, such as "jit(predict_image)".

    It covers all threads. A program that is loaded from the persistent compilation cache counts as compiled.
    """
    program_names = []

    def record_event(event, duration, **metadata):
        if event == _COMPILATION_EVENT:
            program_names.append(metadata["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield program_names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
