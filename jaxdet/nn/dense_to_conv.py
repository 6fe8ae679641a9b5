"""Converting a classifier's dense layers to convolutions."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxdet.errors import InputError
from jaxdet.nn.axis_tracking import Factors, find_matmul_uses
from jaxdet.structures import PyTree
from jaxdet.validation import as_size
from jaxdet.windows import explain, sweep

_KERNEL_AXES = "hwc"
_PROBE_BATCH_SIZE = 5
_SHAPE_ERRORS = (AssertionError, IndexError, TypeError, ValueError)  # What a module raises for an unsupported shape.


class _DenseLayout(NamedTuple):
    """The information that converts a `DenseAsConv` back to its dense layer.

    Attributes:
        structure: The pytree structure of the `nnx.Linear`.
        axis_order: The order of the axes h, w and c, numbered 0, 1 and 2, in the dense layer's flattened input.
    """

    structure: PyTreeDef
    axis_order: tuple[int, ...]


class DenseAsConv(nnx.Conv):
    """An unpadded `nnx.Conv` with the parameters of a dense layer. The kernel is as large as that layer's input."""

    def __init__(self, dense: nnx.Linear, input_factors: Factors) -> None:
        if len(jax.tree.leaves(dense)) > 1 + dense.use_bias:
            raise InputError(
                f"{type(dense).__name__} has more variables than a kernel and a bias; "
                "use jaxdet.sweep, which supports any classifier"
            )
        sizes = dict(input_factors)
        for name in _KERNEL_AXES:
            sizes.setdefault(name, 1)
        axis_order = tuple(_KERNEL_AXES.index(name) for name in sizes)
        inverse_order = [axis_order.index(axis) for axis in range(3)]
        kernel = dense.kernel[...].reshape(*sizes.values(), -1).transpose(*inverse_order, 3)
        super().__init__(
            sizes["c"],
            dense.out_features,
            (sizes["h"], sizes["w"]),
            padding="VALID",
            use_bias=False,
            dtype=dense.dtype,
            param_dtype=dense.param_dtype,
            precision=dense.precision,
            kernel_init=nnx.initializers.zeros,
            rngs=nnx.Rngs(0),
        )
        self.kernel.set_value(kernel)
        self.use_bias = dense.use_bias
        self.bias = dense.bias
        self.dense = nnx.static(_DenseLayout(jax.tree.structure(dense), axis_order))

    def as_dense(self) -> nnx.Linear:
        """Returns a dense layer with the current parameters of this layer."""
        kernel = self.kernel[...].transpose(*self.dense.axis_order, 3).reshape(-1, self.out_features)
        leaves = [kernel if leaf.ndim == 4 else leaf for leaf in jax.tree.leaves(self)]
        return self.dense.structure.unflatten(leaves)


class ConvolutionalNet(nnx.Module):
    """A classifier that accepts full images. `convolutionalize` creates one.

    Attributes:
        layers: A copy of the classifier in which each `nnx.Linear` is replaced by an `nnx.Conv` of the same name.
        window: The `(height, width)` of the crop that corresponds to one output cell.
        stride: The `(height, width)` distance in pixels between the crops of adjacent output cells.
        borders: Whether padding applies to each "crop" or only to the "image". See `convolutionalize`.
        batched: Whether the classifier is called with a leading batch axis.
    """

    def __init__(
        self,
        layers: nnx.Module,
        *,
        window: tuple[int, int],
        stride: tuple[int, int],
        borders: Literal["crop", "image"],
        batched: bool,
    ) -> None:
        self.layers = layers
        self.window = window
        self.stride = stride
        self.borders = borders
        self.batched = batched

    def __call__(self, image: ArrayLike) -> PyTree:
        """Maps `[..., H, W, C]` to `[..., rows, cols, *output_shape]`, where `output_shape` is the classifier's."""
        image = jnp.asarray(image)
        if image.ndim > 3:
            return jax.vmap(self.__call__)(image)
        # The classifier's code flattens the feature map of one crop, so only `sweep` can apply it to a larger image.
        classify = _classify_crop_as_batch if self.batched else _classify_crop
        return sweep(classify, window=self.window, stride=self.stride, borders=self.borders)(image, self.layers)


def convolutionalize(
    classifier: nnx.Module,
    *,
    window: int | tuple[int, int] | None = None,
    channels: int | None = None,
    borders: Literal["crop", "image"] = "crop",
) -> ConvolutionalNet:
    """Converts a classifier's dense layers to convolutions with the same parameters, so that it accepts full images.

    A dense layer on an `h x w x c` feature map, flattened in any axis order, becomes a convolution with `h x w x c`
    kernels. A dense layer on a vector becomes a 1x1 convolution. Output cell (i, j) equals the classifier's output on
    the crop at `(i * stride[0], j * stride[1])`, where `stride` is the product of the strides of the network's layers.
    The classifier is not modified and shares no variable with the result.

    Args:
        classifier: An NNX module that maps one `[h, w, C]` crop, or a batch of crops, to scores. Its dense layers must
            be `nnx.Linear`.
        window: The size of a crop. Defaults to `classifier.window`.
        channels: The channel count C of a crop. Defaults to the first value that the classifier accepts among 3, 1 and
            the input channel counts of its convolutions.
        borders: The padding mode of a network that pads. "crop" pads each crop, as the classifier does. "image" pads
            only at the image border, as OverFeat does, which is much cheaper but gives different values. See
            `jaxdet.sweep`.

    Raises:
        InputError: The window is unknown or the classifier rejects it, or a dense layer has no convolutional form.

    Example:
        >>> from jaxdet.nn import TextbookNet
        >>> net = convolutionalize(TextbookNet(rngs=nnx.Rngs(0)))
        >>> net.layers.dense1.kernel.shape, net.stride
        ((5, 5, 16, 400), (2, 2))
        >>> net(jnp.zeros((28, 28, 3))).shape
        (8, 8, 4)
    """
    if not isinstance(classifier, nnx.Module) or not callable(classifier):
        raise InputError(f"classifier must be a Flax NNX module, not a {type(classifier).__name__}; use jaxdet.sweep")
    if window is None:
        window = getattr(classifier, "window", None)
    if window is None:
        raise InputError(f"{type(classifier).__name__} has no attribute window: pass its input size as window=")
    window = as_size(window, "window")

    crop = _infer_input_shape(classifier, window, channels)
    input_factors = iter(_infer_dense_input_factors(classifier, crop))
    layers = _replace_layers(classifier, nnx.Linear, lambda dense: DenseAsConv(dense, next(input_factors)))
    batched = crop.ndim == 4
    classify = _classify_crop_as_batch if batched else _classify_crop
    plan = explain(classify, window=window, stride=1)(jnp.zeros(crop.shape[-3:]), layers)
    return ConvolutionalNet(layers, window=window, stride=plan.network_stride, borders=borders, batched=batched)


def _classify_crop(crop: jax.Array, layers: nnx.Module) -> PyTree:
    classifier = _replace_layers(layers, DenseAsConv, DenseAsConv.as_dense)
    old_leaves = jax.tree.leaves(classifier)
    scores = classifier(crop)
    if any(old is not new for old, new in zip(old_leaves, jax.tree.leaves(classifier), strict=False)):
        raise InputError(
            "classifier updates its state, as BatchNorm and Dropout do in training mode; call classifier.eval()"
        )
    return scores


def _classify_crop_as_batch(crop: jax.Array, layers: nnx.Module) -> PyTree:
    return jax.tree.map(lambda scores: scores[0], _classify_crop(crop[None], layers))


def _copy_module(module: nnx.Module) -> PyTree:
    """Returns a copy with new modules and variables, which share only the arrays with `module`."""
    return jax.tree.map(lambda array: array, module)


def _replace_layers[L](module: nnx.Module, layer_class: type[L], replace: Callable[[L], nnx.Module]) -> PyTree:
    """Returns a copy of `module` with `replace` applied to each `layer_class`, in the order of `_find_layers`."""
    nodes, structure = jax.tree.flatten(_copy_module(module), is_leaf=lambda node: isinstance(node, layer_class))
    return jax.tree.unflatten(structure, [replace(node) if isinstance(node, layer_class) else node for node in nodes])


def _find_layers[L](module: nnx.Module, layer_class: type[L]) -> dict[str, L]:
    """Returns the instances of `layer_class` in `module`, by their dotted paths."""
    nodes = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, layer_class))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): node
        for path, node in nodes
        if isinstance(node, layer_class)
    }


def _trace_outputs(classifier: nnx.Module, inputs: jax.ShapeDtypeStruct) -> list[jax.ShapeDtypeStruct]:
    return jax.tree.leaves(jax.eval_shape(lambda module, x: module(x), classifier, inputs))


def _get_output_batch_shapes(classifier: nnx.Module, inputs: jax.ShapeDtypeStruct) -> set[tuple[int, ...]] | None:
    """Returns the `shape[:1]` of the classifier's outputs, or None if the classifier rejects `inputs`."""
    try:
        return {output.shape[:1] for output in _trace_outputs(classifier, inputs)}
    except _SHAPE_ERRORS:
        return None


def _infer_input_shape(classifier: nnx.Module, window: tuple[int, int], channels: int | None) -> jax.ShapeDtypeStruct:
    """Returns the input for one crop that `classifier` accepts: `[h, w, C]`, or `[1, h, w, C]` if it needs a batch."""
    if channels is None:
        conv_channels = sorted(conv.in_features for conv in _find_layers(classifier, nnx.Conv).values())
        channel_counts = list(dict.fromkeys([3, 1, *conv_channels]))
    else:
        channel_counts = [channels]

    errors = []
    for channel_count in channel_counts:
        crop = jax.ShapeDtypeStruct((*window, channel_count), jnp.float32)
        single_batch = jax.ShapeDtypeStruct((1, *crop.shape), jnp.float32)
        larger_batch = jax.ShapeDtypeStruct((_PROBE_BATCH_SIZE, *crop.shape), jnp.float32)
        # Code written for batches can also run on an unbatched crop, with the wrong axes, so batches are tried first.
        single_batch_shapes = _get_output_batch_shapes(classifier, single_batch)
        larger_batch_shapes = _get_output_batch_shapes(classifier, larger_batch)
        if single_batch_shapes == {(1,)} and larger_batch_shapes == {(_PROBE_BATCH_SIZE,)}:
            return single_batch
        try:
            _trace_outputs(classifier, crop)
        except _SHAPE_ERRORS as error:
            errors.append(error)
        else:
            return crop
        if single_batch_shapes is not None:
            return single_batch
    raise InputError(
        f"{type(classifier).__name__} fails on one {[*window, channel_counts[0]]} crop; "
        f"check window= and channels=: {errors[0]}"
    ) from errors[0]


def _infer_dense_input_factors(classifier: nnx.Module, crop: jax.ShapeDtypeStruct) -> list[Factors]:
    """Returns the factors of the input axis of each `nnx.Linear`, in the order of `_find_layers`."""
    layers = _find_layers(classifier, nnx.Linear)

    def classify_with_kernels(crop: jax.Array, kernels: list[jax.Array]) -> PyTree:
        copy = _copy_module(classifier)
        for layer, kernel in zip(_find_layers(copy, nnx.Linear).values(), kernels, strict=True):
            layer.kernel.set_value(kernel)
        return copy(crop)

    uses = find_matmul_uses(classify_with_kernels, crop, [layer.kernel[...] for layer in layers.values()])
    hint = "so the classifier has no convolutional form; use jaxdet.sweep, which supports any classifier"
    if any(use.kernel_index is None for use in uses):
        raise InputError(f"{type(classifier).__name__} has a matrix product that is not an nnx.Linear, {hint}")

    input_factors = []
    for index, (name, layer) in enumerate(layers.items()):
        candidates = {use.contracted_factors for use in uses if use.kernel_index == index}
        if not candidates:  # The layer is never applied to the crop.
            candidates = {(("c", layer.in_features),)}
        factors = candidates.pop() if len(candidates) == 1 else None
        if factors is None or not {axis_name for axis_name, _ in factors} <= set(_KERNEL_AXES):
            raise InputError(f"the input of the dense layer {name} is not one flattened map or vector, {hint}")
        input_factors.append(factors)
    return input_factors
