import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdet import ops


def get_bin_slice(first_cell, last_cell, bin_index, bin_count):
    length = max(last_cell - first_cell + 1, 1)
    start = first_cell + bin_index * length // bin_count
    stop = first_cell - (-(bin_index + 1) * length // bin_count)
    return slice(max(start, 0), max(stop, 0))


def compute_reference_roi_pool(features, boxes, output_size, cotangent):
    """Returns RoIPool of integer boxes, and the gradient of `features` for the output's `cotangent`."""
    pooled = np.zeros_like(cotangent)
    gradient = np.zeros_like(features)
    channels = np.arange(features.shape[2])
    for region, row_bin, column_bin in np.ndindex(cotangent.shape[:3]):
        x1, y1, x2, y2 = boxes[region]
        rows = get_bin_slice(y1, y2, row_bin, output_size[0])
        columns = get_bin_slice(x1, x2, column_bin, output_size[1])
        cells = features[rows, columns]
        if cells.size:
            y, x = np.unravel_index(cells.reshape(-1, len(channels)).argmax(axis=0), cells.shape[:2])
            pooled[region, row_bin, column_bin] = cells[y, x, channels]
            gradient[rows.start + y, columns.start + x, channels] += cotangent[region, row_bin, column_bin]
    return pooled, gradient


def test_roi_pool_bin_edges_are_exact_for_every_height():
    heights = np.arange(1, 131)
    bin_indices = np.arange(7)
    row_indices = np.arange(140, dtype=np.float32).reshape(-1, 1, 1)
    features = np.concatenate([-row_indices, row_indices], axis=2)
    boxes = [[0, 0, 0, height - 1] for height in heights]
    pooled = ops.roi_pool(features, boxes, output_size=7, spatial_scale=1)
    np.testing.assert_array_equal(-pooled[:, :, 0, 0], bin_indices * heights[:, None] // 7)
    np.testing.assert_array_equal(pooled[:, :, 0, 1] + 1, -(-(bin_indices + 1) * heights[:, None] // 7))


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([0, 0, 3, 3], [6, 8, 16, 18]),
        ([0.5, 0.5, 2.5, 2.4], [7, 8, 12, 13]),
        ([2, 2, 2, 2], [12] * 4),
        ([3, 3, 1, 1], [18] * 4),
        ([3, 3, 6, 6], [24, 0, 0, 0]),
        ([20, 20, 30, 30], [0] * 4),
        ([0, 0, 1e12, 1e12], [24, 0, 0, 0]),
        ([0, 0, np.nan, 3], [0] * 4),
    ],
)
def test_roi_pool_returns_known_values(ramp, box, expected):
    assert ops.roi_pool(ramp, [box], output_size=2, spatial_scale=1).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("shape", "output_size", "box_count", "max_side"),
    [
        pytest.param((20, 27, 16), (3, 4), 70, 30, id="direct"),
        pytest.param((40, 53, 3), (3, 2), 101, 60, id="sparse table"),
        pytest.param((90, 70, 2), (2, 2), 40, 90, id="sparse table selected at run time"),
        pytest.param((90, 70, 2), (2, 2), 40, 4, id="direct selected at run time"),
        pytest.param((1, 40, 1), (1, 2), 20, 40, id="single row"),
    ],
)
def test_roi_pool_matches_reference_with_ties(rng, make_random_boxes, shape, output_size, box_count, max_side):
    features = rng.integers(-40, 0, shape).astype(np.float32)
    boxes = make_random_boxes(box_count, np.multiply(shape[:2], 0.6), (0, max_side), margin=5).round().astype(int)
    cotangent = rng.integers(1, 9, (box_count, *output_size, shape[2])).astype(np.float32)
    expected, expected_gradient = compute_reference_roi_pool(features, boxes, output_size, cotangent)

    def pool_regions(features):
        return ops.roi_pool(features, boxes, output_size=output_size, spatial_scale=1)

    pooled, vjp = jax.vjp(pool_regions, features)
    np.testing.assert_array_equal(pooled, expected)
    np.testing.assert_array_equal(vjp(cotangent)[0], expected_gradient)


@pytest.mark.parametrize("channel_count", [3, 32])
def test_roi_pool_matches_torchvision_values_and_gradients(torch, torchvision, rng, make_random_boxes, channel_count):
    features = np.maximum(rng.normal(-1, 1, (38, 50, channel_count)), 0).astype(np.float32)
    boxes = make_random_boxes(50, (500, 700), (1, 400), margin=50)
    tensor = torch.tensor(features, requires_grad=True)
    expected = torchvision.ops.roi_pool(tensor.permute(2, 0, 1)[None], [torch.tensor(boxes)], 7, 1 / 16)
    expected.sum().backward()

    def pool_regions(features):
        return ops.roi_pool(features, boxes, output_size=7, spatial_scale=1 / 16)

    np.testing.assert_array_equal(pool_regions(features), expected.detach().permute(0, 2, 3, 1).numpy())
    gradient = jax.grad(lambda features: pool_regions(features).sum())(features)
    np.testing.assert_array_equal(gradient, tensor.grad.numpy())


def square_region_maximum(features):
    return ops.roi_pool(features, [[0, 0, 1, 1]], output_size=1, spatial_scale=1).sum() ** 2


def test_roi_pool_supports_forward_mode(ramp):
    _, tangent = jax.jvp(square_region_maximum, (ramp,), (np.ones_like(ramp),))
    assert tangent == 12


def test_roi_pool_supports_second_derivatives(ramp):
    hessian = jax.jit(jax.hessian(square_region_maximum))(ramp).reshape(25, 25)
    np.testing.assert_array_equal(hessian, np.diag(2 * (np.arange(25) == 6)))


def test_roi_pool_propagates_non_finite_features_only_to_their_bins(ramp):
    ramp[0, 0] = np.nan
    ramp[2:4, 2:4] = -np.inf
    pooled = ops.roi_pool(ramp, [[0, 0, 3, 3]], output_size=2, spatial_scale=1)
    np.testing.assert_array_equal(pooled.ravel(), [np.nan, 8, 16, -np.inf])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.uint8])
def test_roi_pool_preserves_dtype(ramp, dtype):
    pooled = ops.roi_pool(ramp.astype(dtype), [[0, 0, 3, 3]], output_size=2, spatial_scale=1)
    assert pooled.dtype == dtype
    assert pooled.ravel().tolist() == np.array([6, 8, 16, 18]).astype(dtype).tolist()


def test_roi_pool_accumulates_bfloat16_gradients_in_float32():
    def sum_regions(features):
        return ops.roi_pool(features, np.zeros((1024, 4)), output_size=1, spatial_scale=1).sum()

    assert jax.grad(sum_regions)(jnp.ones((1, 1, 1), jnp.bfloat16)).item() == 1024
