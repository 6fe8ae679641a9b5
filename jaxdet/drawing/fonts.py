"""Formats class names for display, and finds a font that has their glyphs."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import matplotlib
from PIL import ImageFont

_load_font = functools.lru_cache(maxsize=16)(ImageFont.truetype)


def format_class_name(name: object, label: int, *, max_length: int) -> str:
    """Returns `name` on one line, with its middle elided if it exceeds `max_length` characters.

    If no font has all glyphs, those that the default font lacks become `?`, and `label` is prepended so that classes
    remain distinguishable.

    >>> format_class_name("a long\\nclass name", 0, max_length=12)
    'a lon...name'
    """
    printable_text = "".join(character if character.isprintable() else " " for character in str(name))
    text = " ".join(printable_text.split())
    if len(text) > max_length:
        tail_length = max_length // 3
        head_length = max_length - tail_length - len("...")
        text = f"{text[:head_length]}...{text[-tail_length:]}"
    if find_font_path(f"{text} AP50"):  # Titles and captions also need Latin letters and digits.
        return text
    default_path = find_font_path("")
    characters = (character if find_font_path(character) == default_path else "?" for character in text)
    return f"{label}: {''.join(characters)}"


def get_font(text: str, font_size: int) -> ImageFont.FreeTypeFont:
    """Returns a font of `font_size` pixels that can render `text`, or else the default font."""
    path = None if text.isascii() else find_font_path(text)
    return _load_font(path or find_font_path(""), font_size)


@functools.lru_cache(maxsize=4096)
def find_font_path(text: str) -> str | None:
    """Returns the first font file with all glyphs of `text`: Matplotlib's DejaVu Sans, or else a system font."""
    from matplotlib.ft2font import FT2Font

    for path in _iterate_font_paths():
        with suppress(OSError, RuntimeError):  # FreeType cannot read the file.
            face = FT2Font(path)
            if face.scalable and all(face.get_char_index(ord(character)) for character in text):
                return path
    return None


def _iterate_font_paths() -> Iterator[str]:
    yield str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    from matplotlib.font_manager import findSystemFonts  # Slow to import, and rarely needed.

    yield from sorted(findSystemFonts())
