"""Interrupts a function at each of its file operations, for property tests of atomic writes.

    old_files = read_files(directory)
    for interruption in iterate_interruptions(lambda: write_outputs(directory), directory):
        assert_old_or_new(directory, old_files, new_files, interruption)

File operations are observed through audit events, so those that native code makes on its own are not.
"""

import errno
import os
import random
import resource
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxdet.atomic_files import TEMPORARY_PREFIX

# The index of the modified path among the arguments of each audit event.
_PATH_INDICES = {
    "open": 0,
    "os.chmod": 0,
    "os.link": 1,
    "os.mkdir": 0,
    "os.remove": 0,
    "os.rename": 1,
    "os.rmdir": 0,
    "os.symlink": 1,
    "os.truncate": 0,
}
_observers = []


def _dispatch_event(event, arguments):
    if _observers and event in _PATH_INDICES:
        _observers[-1](event, arguments)


sys.addaudithook(_dispatch_event)  # A hook cannot be removed.


@contextmanager
def _observe_operations(directory, callback):
    """Calls `callback(event, path, open_flags)` before each operation that modifies `directory`, in any thread."""
    directory = directory.resolve()
    lock = threading.RLock()

    def observe(event, arguments):
        path = arguments[_PATH_INDICES[event]]
        flags = arguments[2] if event == "open" else 0
        if isinstance(path, int) or (event == "open" and not flags & (os.O_WRONLY | os.O_RDWR)):
            return
        path = Path(os.fsdecode(path))
        if event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1):  # As in `shutil.rmtree`.
            path = Path(f"/dev/fd/{arguments[1]}") / path
        path = path.parent.resolve() / path.name
        if path.is_relative_to(directory):
            with lock:
                callback(event, path.relative_to(directory).as_posix(), flags)

    _observers.append(observe)
    try:
        yield
    finally:
        _observers.pop()


def _read_tree(directory):
    """Returns each relative path with its content: bytes for a file, a `Path` for a link, None for a directory."""
    tree = {}
    for parent, directory_names, filenames in directory.walk():
        for name in directory_names + filenames:
            path = parent / name
            key = path.relative_to(directory).as_posix()
            with suppress(FileNotFoundError):  # Another thread has renamed it.
                if path.is_symlink():
                    tree[key] = path.readlink()
                else:
                    tree[key] = None if path.is_dir() else path.read_bytes()
    return tree


def _restore_tree(directory, tree):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(exist_ok=True)
    for name, content in sorted(tree.items()):
        if content is None:
            (directory / name).mkdir()
        elif isinstance(content, Path):
            (directory / name).symlink_to(content)
        else:
            (directory / name).write_bytes(content)


def read_files(directory):
    """Returns the content of each file under `directory` by relative path, except temporary files."""
    tree = _read_tree(directory)
    return {name: content for name, content in tree.items() if content is not None and TEMPORARY_PREFIX not in name}


def assert_old_or_new(directory, old_files, new_files, interruption):
    """Asserts that each file has its old or its new content, and is absent only if it is absent in either."""
    files = read_files(directory)
    for name in files.keys() | old_files.keys() | new_files.keys():
        is_old_or_new = files.get(name) in (old_files.get(name), new_files.get(name))
        assert is_old_or_new, f"{name} is neither the old nor the new file after {interruption}"


def iterate_kills(function, directory):
    """Calls `function` once, then yields a description of each state that SIGKILL could leave `directory` in.

    `directory` has that state during the iteration. The last state is that of the completed call.
    """
    states = []

    def record_state(description, tree):
        if not states or tree != states[-1][1]:
            states.append((description, tree))

    def record_operation(event, path, flags):
        tree = _read_tree(directory)
        record_state(f"a kill before {event} of {path}", tree)
        if flags & os.O_TRUNC and (directory / path).parent.is_dir():
            record_state(f"a kill after {event} of {path}", tree | {path: b""})

    with _observe_operations(directory, record_operation):
        function()
    states.append(("completion", _read_tree(directory)))
    for description, tree in states:
        _restore_tree(directory, tree)
        yield description


def iterate_failures(function, directory, *, seed=0, count=None):
    """Calls `function` on the initial state of `directory` once per failure, and yields a description after each.

    Each operation fails with `OSError` and with `KeyboardInterrupt`, and after each `open`, the disk is full within a
    few bytes. `count` limits the failures to a seeded sample. `function` may raise or handle them. Afterwards,
    `directory` has its initial state.
    """
    rng = random.Random(seed)
    initial_tree = _read_tree(directory)
    events = []

    def record_event(event, _path, _flags):
        events.append((event, _is_main_thread()))

    with _observe_operations(directory, record_event):
        function()
    assert events, f"the function has not modified {directory}"

    failures = []
    for index, (event, is_main_thread) in enumerate(events):
        failures.append((index, OSError(errno.EIO, os.strerror(errno.EIO))))
        if is_main_thread:  # Python raises it in no other thread.
            failures.append((index, KeyboardInterrupt()))
        if event == "open":
            failures.append((index, rng.randrange(16)))
    for index, failure in rng.sample(failures, min(count or len(failures), len(failures))):
        _restore_tree(directory, initial_tree)
        yield _call_with_failure(function, directory, index, failure)
    _restore_tree(directory, initial_tree)


def _is_main_thread():
    return threading.current_thread() is threading.main_thread()


def _call_with_failure(function, directory, failure_index, failure):
    """Injects `failure`, an exception or a file size limit in bytes, at one operation, and returns a description."""
    size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    operations = []

    def inject_failure(event, path, _flags):
        operations.append(f"{event} of {path}")
        if len(operations) != failure_index + 1:
            return
        if isinstance(failure, KeyboardInterrupt) and not _is_main_thread():  # The order of operations has varied.
            return
        if isinstance(failure, BaseException):
            raise failure
        resource.setrlimit(resource.RLIMIT_FSIZE, (failure, size_limits[1]))

    try:
        with suppress(OSError, KeyboardInterrupt, SystemExit), _observe_operations(directory, inject_failure):
            function()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, size_limits)
    cause = repr(failure) if isinstance(failure, BaseException) else f"a file size limit of {failure} bytes"
    return f"{cause} at operation {failure_index} {operations[failure_index : failure_index + 1]}"


def iterate_interruptions(function, directory, *, seed=0, count=None):
    """Yields from `iterate_failures` and then from `iterate_kills`."""
    yield from iterate_failures(function, directory, seed=seed, count=count)
    yield from iterate_kills(function, directory)
