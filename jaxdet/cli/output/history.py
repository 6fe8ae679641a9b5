"""A per-user history of the files that commands have written, which distinguishes them from edited or foreign files.

It is kept outside the output directories, because formats such as YOLO labels have no field for a checksum, and other
tools scan those directories. Each output directory has one append-only log, with a line per written file that consists
of two digests: of the file's name, and of its producer and content.
"""

import os
from contextlib import suppress
from pathlib import Path

from jaxdet.cli.user_directories import get_state_directory

_DIGEST_LENGTH = 32  # hexadecimal digits


class OutputHistory:
    """Records and looks up written files. A log that cannot be read or written is treated as empty."""

    def __init__(self) -> None:
        self._digests_by_directory: dict[Path, set[bytes]] = {}

    def record_content(self, path: Path, producer: str, content: bytes) -> None:
        """Records `content` for `path`. Call this before the write, so that a kill leaves no unrecorded file."""
        real_path = Path(os.path.realpath(path))
        digests = [_hash_name(real_path), _hash_content(real_path, producer, content)]
        known_digests = self._load_digests(real_path.parent)
        if known_digests.issuperset(digests):
            return
        known_digests.update(digests)
        with suppress(OSError):
            log_path = _get_log_path(real_path.parent)
            log_path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with log_path.open("ab") as log_file:
                log_file.write(b"\n" + b" ".join(digests))  # The newline also terminates a truncated earlier line.

    def contains_path(self, path: Path) -> bool:
        """Returns whether any content has been recorded for `path`."""
        real_path = Path(os.path.realpath(path))
        return _hash_name(real_path) in self._load_digests(real_path.parent)

    def contains_content(self, path: Path, producer: str, content: bytes) -> bool:
        """Returns whether `producer` has written `content` to `path`."""
        real_path = Path(os.path.realpath(path))
        return _hash_content(real_path, producer, content) in self._load_digests(real_path.parent)

    def _load_digests(self, directory: Path) -> set[bytes]:
        if directory not in self._digests_by_directory:
            try:
                log = _get_log_path(directory).read_bytes()
            except OSError:
                log = b""
            self._digests_by_directory[directory] = set(log.split())
        return self._digests_by_directory[directory]


def _get_log_path(directory: Path) -> Path:
    return get_state_directory() / "outputs" / _hash_parts(bytes(directory)).decode()


def _hash_name(path: Path) -> bytes:
    return _hash_parts(os.fsencode(path.name))


def _hash_content(path: Path, producer: str, content: bytes) -> bytes:
    return _hash_parts(os.fsencode(path.name), producer.encode(), content)


def _hash_parts(*parts: bytes) -> bytes:
    import hashlib

    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
        digest.update(b"\0")
    return digest.hexdigest()[:_DIGEST_LENGTH].encode()
