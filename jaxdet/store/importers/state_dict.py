"""Reading the tensors of a PyTorch state dict, with checks for missing, unused and mismatched tensors."""

from collections.abc import Iterable, Mapping

import jax
import numpy as np

from jaxdet.errors import InputError
from jaxdet.store.torch_format.reader import LazyTensor


class StateDictReader:
    """Reads tensors from a state dict and tracks which were not read. Callers add the file name to its errors.

    Args:
        tensors: The state dict.
        required_names: The tensors that must be read before `check_all_read`. BatchNorm's counters are exempt.
    """

    def __init__(self, tensors: Mapping[str, LazyTensor], required_names: Iterable[str]) -> None:
        self._tensors = tensors
        self._unread_names = {name for name in required_names if not name.endswith("num_batches_tracked")}

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def read_tensor(self, name: str, *accepted_shapes: tuple[int, ...]) -> np.ndarray:
        """Reads the tensor `name`, which must have a floating-point dtype and one of `accepted_shapes`."""
        lazy_tensor = get_tensor(self._tensors, name)
        if lazy_tensor.shape not in accepted_shapes:
            raise InputError(
                f"tensor {name!r} has shape {list(lazy_tensor.shape)}; expected {list(accepted_shapes[0])}"
            )
        self._unread_names.discard(name)
        tensor = lazy_tensor.read()
        if not jax.dtypes.issubdtype(tensor.dtype, np.floating):
            raise InputError(f"tensor {name!r} has dtype {tensor.dtype}; expected a floating-point dtype")
        return tensor

    def check_all_read(self) -> None:
        """Raises an `InputError` if a required tensor was not read."""
        if self._unread_names:
            raise InputError(
                f"state dict has {len(self._unread_names):,} tensors that belong to no known layer, "
                f"such as {min(self._unread_names)!r}"
            )


def get_tensor(tensors: Mapping[str, LazyTensor], name: str) -> LazyTensor:
    """Returns `tensors[name]`, or raises an `InputError` that names the missing tensor."""
    if name not in tensors:
        raise InputError(f"state dict has no tensor {name!r}")
    return tensors[name]


def to_flax_layout(tensor: np.ndarray) -> np.ndarray:
    """Transposes PyTorch's `[outputs, inputs, *kernel_size]` to `[*kernel_size, inputs, outputs]`.

    A vector is returned unchanged.
    """
    if tensor.ndim < 2:
        return tensor
    return tensor.transpose(*range(2, tensor.ndim), 1, 0)
