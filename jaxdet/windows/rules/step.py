"""The argument and the result of a rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax

from jaxdet.windows.indexing.layout import Layout
from jaxdet.windows.tracing.graph import Node, Var


@dataclass(frozen=True)
class RuleContext:
    """The state that a rule may read.

    Attributes:
        layouts: The layout of each value planned so far that depends on the crop.
        differentiable: Whether the steps must have the same derivative as the classifier has on a crop.
        extra_pixels: If the image is treated as a single window, the number of pixels by which its height and width
            exceed a crop's. Otherwise `None`.
    """

    layouts: dict[Var, Layout]
    differentiable: bool
    extra_pixels: tuple[int, int] | None = None

    @property
    def is_whole_image(self) -> bool:
        """Whether the image is treated as a single window, as in the trunk of `borders="image"`."""
        return self.extra_pixels is not None


@dataclass(frozen=True)
class Step:
    """The computation of one node for all windows.

    Attributes:
        node: The node that the step computes.
        inputs: The values that the step reads. They differ from the node's inputs if the rule skips a reshape.
        layout: The layout of all outputs.
        compute: Maps the operands to the data of the outputs.
        flops: The floating-point operation count for all windows.
        sharing_end_reason: Why windows no longer share positions along an axis, if this step is where that ends.
        scratch_size: The number of temporary elements that the step allocates.
        halo: The number of pixels beyond a window's edge that the step would read if padding were image content.
        is_local: Whether each output position reads only the same position of the operands, so that `compute`
            accepts any subset of the positions.
        gather_operands: Maps the data of each input, or its value if it is a constant, to the operands.
        gathered_size: For a local step, the number of elements that `gather_operands` copies.
    """

    node: Node
    inputs: list[Var]
    layout: Layout
    compute: Callable[..., Sequence[jax.Array]] = field(repr=False)
    flops: int
    sharing_end_reason: str | None = None
    scratch_size: int = 0
    halo: int = 0
    is_local: bool = False
    gather_operands: Callable[..., Sequence[jax.Array]] = field(default=lambda *values: values, repr=False)
    gathered_size: int = 0

    @property
    def outputs(self) -> list[Var]:
        """The node's outputs."""
        return self.node.outputs

    def run(self, *values: jax.Array) -> Sequence[jax.Array]:
        """Returns the data of the outputs, given the data of each input, or its value if it is a constant."""
        return self.compute(*self.gather_operands(*values))
