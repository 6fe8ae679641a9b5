"""Normalizing names and formatting lists for messages."""

import re
import unicodedata
from collections.abc import Callable, Sequence

# Python represents each byte of a file name that the locale cannot decode by one of these surrogates.
_UNDECODED_BYTES_PATTERN = re.compile("[\udc80-\udcff]+")


def normalize_name(name: str) -> str:
    """Returns `name` in Unicode NFC, stripped, with non-breaking spaces replaced by spaces.

    macOS stores accents decomposed, so names from different systems compare equal only in this form.

    >>> normalize_name(" cafe\\u0301\\xa0noir") == "caf\\xe9 noir"
    True
    """
    return unicodedata.normalize("NFC", name.strip().replace("\xa0", " "))


def casefold_name(name: str) -> str:
    """Returns a key for comparing file names that ignores case, Unicode form and the locale's encoding."""
    if name.isascii():
        return name.strip().lower()
    return normalize_name(escape_file_name(name)).casefold()


def escape_file_name(name: str) -> str:
    """Returns `name` with its undecoded bytes read as UTF-8, and those that are not UTF-8 percent-encoded.

    >>> escape_file_name("caf\\udce9.jpg")
    'caf%e9.jpg'
    """

    def decode_bytes(match: re.Match[str]) -> str:
        return match[0].encode(errors="surrogateescape").decode(errors="backslashreplace").replace("\\x", "%")

    return _UNDECODED_BYTES_PATTERN.sub(decode_bytes, name)


def format_list[T](values: Sequence[T], *, format_value: Callable[[T], str] = repr, max_count: int = 10) -> str:
    """Joins the first `max_count` values with commas and appends the number of omitted values.

    >>> format_list(["a", "b", "c"], max_count=2)
    "'a', 'b' and 1 more"
    """
    text = ", ".join(map(format_value, values[:max_count]))
    omitted_count = len(values) - max_count
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
