"""Reading a pickle as plain data, without importing or calling anything that it names.

`pickle.Unpickler` with a restricted `find_class` would not run code either, but a few bytes can make it allocate
gigabytes for its memo, or spend exponential time hashing a nested tuple.
"""

import mmap
import pickletools
from dataclasses import dataclass, field
from itertools import batched, islice
from typing import IO, Any, cast

from jaxdet.errors import InputError

type PickledValue = Any
"""A number, string, bytes, tuple, list, dict, `GlobalReference` or `CallRecord`, in any nesting that a file chooses."""

_MAX_OPCODES = 2_000_000  # A checkpoint that includes optimizer state has fewer than 100,000.
_MAX_GLOBAL_NAME_LENGTH = 200
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MARK_CONSUMING_OPCODES = {"TUPLE", "LIST", "DICT", "FROZENSET", "POP_MARK", "APPENDS", "ADDITEMS", "SETITEMS"}
# Any other opcode that has an argument and no explicit handler pushes its argument as a literal.
_NON_LITERAL_OPCODES = {"INST", "PERSID", "EXT1", "EXT2", "EXT4"}
# No checkpoint needs these. They would not run here, but the user should know before opening the file with PyTorch.
_UNSAFE_MODULES = {"os", "posix", "nt", "subprocess", "sys", "shutil", "socket", "runpy", "importlib"}
_UNSAFE_FUNCTIONS = {"eval", "exec", "open", "print", "system", "__import__"}


@dataclass(eq=False, repr=False)
class GlobalReference:
    """A class or function that the pickle names, such as `collections.OrderedDict`."""

    qualified_name: str


@dataclass(eq=False, repr=False)
class CallRecord:
    """An object that unpickling would create by calling `function(*args)` and then setting `items` on the result."""

    function: str
    args: tuple[PickledValue, ...]
    items: dict[str, PickledValue] = field(default_factory=dict)


def read_pickle(stream: IO[bytes] | mmap.mmap, persistent_ids: list[PickledValue] | None = None) -> PickledValue:
    """Reads the next pickle of `stream`.

    Dicts keep only the keys that are strings or small integers, as strings. Sets become lists, and the attributes of
    objects are dropped. A persistent id is not resolved: it appears in the result as it is.

    Args:
        stream: A binary stream, which is left positioned after the pickle.
        persistent_ids: A list to which each persistent id is appended.

    Raises:
        InputError: The pickle has too many opcodes, or names a function that runs commands.
        ValueError: The pickle is damaged.

    >>> import io, pickle, datetime
    >>> read_pickle(io.BytesIO(pickle.dumps({"day": datetime.date(2020, 1, 1)})))["day"].function
    'datetime.date'
    """
    interpreter = _PickleInterpreter([] if persistent_ids is None else persistent_ids)
    try:
        for opcode, argument, _ in islice(pickletools.genops(cast(IO[bytes], stream)), _MAX_OPCODES):
            if opcode.name == "STOP":
                return interpreter.stacks[-1].pop()
            interpreter.execute_opcode(opcode.name, argument)
    # An invalid escape sequence in a string issues a `DeprecationWarning`, which a filter can turn into an exception.
    except (LookupError, TypeError, AttributeError, OverflowError, DeprecationWarning) as error:
        raise ValueError("the pickle is malformed") from error
    raise InputError(f"the file contains over {_MAX_OPCODES:,} pickled items; save only the model's state_dict()")


class _PickleInterpreter:
    """The state of the pickle stack machine. Each MARK opcode starts a new stack."""

    def __init__(self, persistent_ids: list[PickledValue]) -> None:
        self.stacks: list[list[PickledValue]] = [[]]
        self.memo: dict[int, PickledValue] = {}
        self.persistent_ids = persistent_ids

    def execute_opcode(self, opcode: str, argument: PickledValue) -> None:
        """Applies one opcode to the stacks and the memo."""
        marked_values = self.stacks.pop() if opcode in _MARK_CONSUMING_OPCODES else []
        stack = self.stacks[-1]
        match opcode:
            case "MARK":
                self.stacks.append([])
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo_index = len(self.memo) if argument is None else argument & 0xFFFFFFFF
                self.memo[memo_index] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "TUPLE":
                stack.append(tuple(marked_values))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_pop_values(stack, int(opcode[-1]))))
            case "LIST" | "FROZENSET" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append(marked_values)
            case "DICT" | "EMPTY_DICT":
                stack.append(_build_dict(marked_values))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = _pop_values(stack, 1) if opcode == "APPEND" else marked_values
                if not isinstance(stack[-1], CallRecord):
                    stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                keys_and_values = _pop_values(stack, 2) if opcode == "SETITEM" else marked_values
                target = stack[-1].items if isinstance(stack[-1], CallRecord) else stack[-1]
                target.update(_build_dict(keys_and_values))
            case "GLOBAL":
                stack.append(_make_global_reference(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_make_global_reference(*_pop_values(stack, 2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if opcode == "NEWOBJ_EX":
                    stack.pop()  # The keyword arguments.
                function, args = _pop_values(stack, 2)
                function_name = function.qualified_name if isinstance(function, GlobalReference) else ""
                stack.append(CallRecord(function_name, args if type(args) is tuple else ()))
            case "BINPERSID":
                self.persistent_ids.append(stack[-1])
            case "BUILD" | "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "POP_MARK":
                pass
            case _ if opcode in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[opcode])
            case _ if argument is not None and opcode not in _NON_LITERAL_OPCODES:
                stack.append(argument)
            case _:
                raise ValueError(f"the pickle has the opcode {opcode}, which torch.save does not write")


def _pop_values(stack: list[PickledValue], count: int) -> list[PickledValue]:
    """Removes the top `count` values and returns them in the order in which they were pushed."""
    return [stack.pop() for _ in range(count)][::-1]


def _build_dict(keys_and_values: list[PickledValue]) -> dict[str, PickledValue]:
    """Returns a dict from alternating keys and values. Keys other than strings and 64-bit integers are never hashed."""
    return {
        str(key): value
        for key, value in batched(keys_and_values, 2)  # An odd count raises a `ValueError` here.
        if type(key) is str or (type(key) is int and key.bit_length() < 64)
    }


def _make_global_reference(module: str, name: str) -> GlobalReference:
    module = module[:_MAX_GLOBAL_NAME_LENGTH]
    name = name[:_MAX_GLOBAL_NAME_LENGTH]
    if module.split(".")[0] in _UNSAFE_MODULES or name in _UNSAFE_FUNCTIONS:
        raise InputError(
            f"unpickling the file would run {module}.{name}, which no checkpoint needs. No code was executed"
        )
    return GlobalReference(f"{module}.{name}")
