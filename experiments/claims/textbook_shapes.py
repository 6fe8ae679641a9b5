"""The textbook network with its dense layers as convolutions: the shape of each layer, and equality with the crops.

Expected: outputs of 1x1x4, 2x2x4 and 8x8x4 for images of 14, 16 and 28 pixels, within 1e-6 of the crops' probabilities.
"""

import jax
import numpy as np
from flax import nnx

import jaxdet
from experiments.benchmarks.common.results import create_parser, write_result
from experiments.benchmarks.common.sample_image import load_float_image
from experiments.benchmarks.common.tables import Column, Table

IMAGE_SIDES = (14, 16, 28)


@jax.jit
def compute_activations(layers: nnx.Module, image: jax.Array) -> list[jax.Array]:
    """Returns the output of each layer, from plain convolutions on the full image. It does not use `sweep`."""
    convolved = nnx.relu(layers.conv(image))
    pooled = nnx.max_pool(convolved, (2, 2), (2, 2))
    first_dense = nnx.relu(layers.dense1(pooled))
    second_dense = nnx.relu(layers.dense2(first_dense))
    return [convolved, pooled, first_dense, second_dense, nnx.softmax(layers.output(second_dense))]


def measure_layers(image_side: int) -> tuple[list[str], float]:
    """Returns the shapes from a square image to the output, and the output's maximum difference from the crops'."""
    classifier = jaxdet.nn.TextbookNet(rngs=nnx.Rngs(0))
    image = load_float_image((image_side, image_side))
    activations = compute_activations(jaxdet.convolutionalize(classifier).layers, image)
    expected = jaxdet.sweep_crops(classifier, window=14, stride=2)(image)
    shapes = ["x".join(map(str, array.shape)) for array in (image, *activations)]
    return shapes, float(np.abs(activations[-1] - expected).max())


def main() -> None:
    parser = create_parser(__doc__)
    arguments = parser.parse_args()
    layer_titles = ("Input", "Convolution", "Pool", "Dense 1", "Dense 2", "Output")
    table = Table(
        section="claims",
        title="Dense layers are convolutions",
        method=(
            "The untrained textbook network runs as plain convolutions. Output cell (i, j) is compared with the "
            "probabilities of the 14x14 crop at (2i, 2j)."
        ),
        columns=[*map(Column, layer_titles), Column("Maximum difference", ".0e")],
    )
    for image_side in IMAGE_SIDES[:1] if arguments.quick else IMAGE_SIDES:
        shapes, max_difference = measure_layers(image_side)
        table.add_row(*shapes, max_difference)
    write_result([table], parser, arguments)


if __name__ == "__main__":
    main()
