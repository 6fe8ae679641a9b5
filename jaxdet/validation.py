"""Validation of sizes, counts and dataclass fields."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, get_type_hints

import msgspec
import numpy as np

from jaxdet.errors import InputError

Size = int | tuple[int, int]

_MAX_ITEM_COUNT = 10_000  # The items of one field, over all levels of nesting.
_VALUE_FORMATTER = reprlib.Repr(maxlevel=3, maxlist=12, maxtuple=12, maxstring=80, maxother=80)

Count = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
SmallCount = Annotated[int, msgspec.Meta(ge=1, le=64)]
Depth = Annotated[int, msgspec.Meta(ge=0, le=64)]
ImageSize = Annotated[int, msgspec.Meta(ge=16, le=8192)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Length = Annotated[float, msgspec.Meta(ge=0, le=1e5)]

_SEQUENCE_LENGTH = msgspec.Meta(min_length=1, max_length=64)
PositiveFloats = Annotated[tuple[Annotated[float, msgspec.Meta(ge=1e-3, le=1e5)], ...], _SEQUENCE_LENGTH]
Strides = Annotated[tuple[Annotated[int, msgspec.Meta(ge=1, le=1024)], ...], _SEQUENCE_LENGTH]

# Per-channel normalization constants. Within these ranges normalized float32 pixels are finite.
Mean = Annotated[float, msgspec.Meta(ge=-1e5, le=1e5)]
Std = Annotated[float, msgspec.Meta(ge=1e-5, le=1e5)]
Means = tuple[Mean, Mean, Mean]
Stds = tuple[Std, Std, Std]


@dataclass(frozen=True)
class ValidatedDataclass:
    """A dataclass that validates its fields against their annotations.

    Lists and arrays become tuples, NumPy scalars become Python numbers, and a single number is accepted for
    `PositiveFloats` and `Strides`.
    """

    def __post_init__(self) -> None:
        for name, annotation in get_type_hints(type(self), include_extras=True).items():
            value = getattr(self, name)
            try:
                builtin_value = _convert_to_builtins(value)
                if annotation in (PositiveFloats, Strides) and not isinstance(builtin_value, list):
                    builtin_value = [builtin_value]
                object.__setattr__(self, name, msgspec.convert(builtin_value, annotation))
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                raise InputError(f"{name} cannot be {format_value(value)}: {str(error).lower()}") from None

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Returns the field names in declaration order."""
        return [field.name for field in fields(cls)]


def _convert_to_builtins(root: object) -> object:
    """Converts arrays and sequences to lists, and NumPy scalars to Python's. Rejects huge and recursive containers."""
    item_count = 0

    def count_items(count: int) -> None:
        nonlocal item_count
        item_count += count
        if item_count > _MAX_ITEM_COUNT:
            raise ValueError(f"it has more than {_MAX_ITEM_COUNT:,} items")

    def convert_value(value: object) -> object:
        if hasattr(value, "__array__") and not isinstance(value, type):
            count_items(math.prod(np.shape(value)))
            return msgspec.to_builtins(np.asarray(value).tolist(), enc_hook=_reject_type)
        if isinstance(value, Mapping):
            count_items(len(value))
            return {key: convert_value(item) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            count_items(len(value))
            return [convert_value(item) for item in value]
        return msgspec.to_builtins(value, enc_hook=_reject_type)

    return convert_value(root)


def _reject_type(value: object) -> object:
    raise TypeError(f"a value of type `{type(value).__name__}` is not supported")


def format_value(value: object) -> str:
    """Returns the `repr` of `value` for an error message, abbreviated if it is long or deeply nested.

    >>> format_value([[[[1]]], "a"])
    "[[[[...]]], 'a']"
    """
    return _VALUE_FORMATTER.repr(value)


def check_argument(is_valid: bool, name: str, value: object, description: str) -> None:
    """Raises `InputError` unless `is_valid`. The message says that the argument `name` must be `description`."""
    if not is_valid:
        raise InputError(f"{name} must be {description}, not {format_value(value)}")


def check_setting_names(names: Iterable[str], valid_names: Sequence[str], owner: str) -> None:
    """Raises `InputError` for the first of `names` that `owner` does not accept, with the most similar valid names."""
    for name in names:
        if name not in valid_names:
            similar_names = difflib.get_close_matches(name, valid_names)
            suggestion = f"did you mean {' or '.join(similar_names)}? The" if similar_names else "the"
            raise InputError(f"{owner} has no setting {name}; {suggestion} valid names are {', '.join(valid_names)}")


def is_number_between(value: object, minimum: float, maximum: float) -> bool:
    """Returns whether `value` is a real number or scalar array in `[minimum, maximum]`. A bool and NaN are not.

    >>> [is_number_between(value, 0, 1) for value in (1, np.float32(0.5), np.array(0.5), "0.5", True, 2)]
    [True, True, True, False, False, False]
    """
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf" and getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    return isinstance(value, int | float) and not isinstance(value, bool) and minimum <= value <= maximum


def as_count(value: object, name: str, *, minimum: int = 1) -> int:
    """Returns `value` as a Python int of at least `minimum`. Errors refer to it as `name`."""
    if not _is_count(value, minimum):
        raise InputError(f"{name} must be an integer of at least {minimum}, not {format_value(value)}")
    return int(value)  # type: ignore[call-overload]


def as_size(size: object, name: str) -> tuple[int, int]:
    """Returns an int or `(height, width)` as a pair of positive ints. Errors refer to it as `name`."""
    pair = tuple(size) if isinstance(size, list | tuple) else (size, size)
    if len(pair) != 2 or not all(_is_count(length, 1) for length in pair):
        raise InputError(f"{name} must be a positive int or (height, width), not {format_value(size)}")
    return as_count(pair[0], name), as_count(pair[1], name)


def _is_count(value: object, minimum: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= minimum
