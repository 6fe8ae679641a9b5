import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxdet import InputError, ops
from tests.support.platforms import emulate_platform, parametrize_platform


@pytest.mark.parametrize(
    ("box", "aligned", "expected"),
    [
        ([1, 1, 3, 3], True, [[6, 7], [11, 12]]),
        ([1, 1, 3, 3], False, [[9, 10], [14, 15]]),
        ([2, 2, 2, 2], True, [[9, 9], [9, 9]]),
        ([20, 20, 30, 30], True, [[0, 0], [0, 0]]),
        ([np.nan, 1, 3, 3], True, [[0, 0], [0, 0]]),
    ],
)
def test_roi_align_returns_known_values(ramp, box, aligned, expected):
    pooled = ops.roi_align(ramp, [box], output_size=2, spatial_scale=1, aligned=aligned)
    np.testing.assert_allclose(pooled[0, :, :, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "output_size", "sampling_ratio", "aligned", "platform"),
    [
        ((13, 17, 64), (7, 7), 2, True, "cpu"),
        ((13, 17, 3), (3, 5), 2, False, "cpu"),
        ((13, 17, 3), (3, 5), 2, False, "cuda"),
        ((1, 1, 2), (2, 2), 1, True, "cpu"),
        ((13, 17, 2), (2, 3), 3, True, "cpu"),
        ((13, 17, 2), (2, 3), 6, False, "cpu"),
        ((13, 17, 2), (2, 3), -1, True, "cpu"),
        ((13, 17, 2), (4, 1), 0, False, "cpu"),
    ],
)
def test_roi_align_matches_torchvision_values_and_gradients(
    torch, torchvision, rng, make_random_boxes, shape, output_size, sampling_ratio, aligned, platform
):
    random_boxes = make_random_boxes(37, (4 * shape[0], 4 * shape[1]), (0, 60), margin=12)
    edge_cases = np.float32([[8, 8, 8, 8], [30, 30, 10, 10], [-400, -300, 500, 600], [-4, -4, 68, 52]])
    boxes = np.concatenate([random_boxes, edge_cases])
    features = rng.normal(size=shape).astype(np.float32)
    cotangent = rng.normal(size=(len(boxes), *output_size, shape[2])).astype(np.float32)
    options = {"output_size": output_size, "spatial_scale": 0.25, "sampling_ratio": sampling_ratio, "aligned": aligned}
    tensor = torch.tensor(features, requires_grad=True)
    expected = torchvision.ops.roi_align(tensor.permute(2, 0, 1)[None], [torch.tensor(boxes)], **options)
    expected = expected.permute(0, 2, 3, 1)
    expected.backward(torch.tensor(cotangent))

    with emulate_platform(platform):
        pooled, vjp = jax.vjp(lambda features: ops.roi_align(features, boxes, **options), features)
        (gradient,) = vjp(cotangent)

    np.testing.assert_allclose(pooled, expected.detach().numpy(), atol=2e-5)
    np.testing.assert_allclose(gradient, tensor.grad.numpy(), atol=5e-5)


@parametrize_platform
def test_roi_align_derivatives_match_finite_differences(rng, platform):
    def align_regions(features, boxes):
        return ops.roi_align(features, boxes, output_size=2, spatial_scale=1, sampling_ratio=1)

    features = rng.normal(size=(6, 6, 2)).astype(np.float32)
    boxes = np.float32([[1.3, 0.7, 4.1, 5.1]])
    with emulate_platform(platform):
        check_grads(jax.jit(align_regions), (features, boxes), order=1, modes=["fwd", "rev"], eps=1e-2)


def test_roi_align_supports_second_derivatives(ramp):
    def sum_region(features):
        return ops.roi_align(features, [[0.6, 1.2, 3.5, 4]], output_size=1, spatial_scale=1).sum()

    gradient = jax.grad(sum_region)(ramp).ravel()
    hessian = jax.jit(jax.hessian(lambda features: sum_region(features) ** 2))(ramp)
    np.testing.assert_allclose(hessian.reshape(25, 25), 2 * np.outer(gradient, gradient), atol=1e-6)


def test_roi_align_gradient_does_not_materialize_all_taps():
    def compute_loss(features, boxes):
        return jnp.square(ops.roi_align(features, boxes, output_size=7, spatial_scale=1)).sum()

    features = np.zeros((38, 50, 256), np.float32)
    boxes = np.zeros((512, 4), np.float32)
    compiled = jax.jit(jax.grad(compute_loss)).lower(features, boxes).compile()
    output_bytes = 512 * 49 * 256 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * output_bytes


@pytest.mark.parametrize(("dtype", "expected_dtype"), [(jnp.bfloat16, jnp.bfloat16), (np.uint8, np.float32)])
def test_roi_align_returns_floating_dtype(ramp, dtype, expected_dtype):
    pooled = ops.roi_align(ramp.astype(dtype), [[1, 1, 3, 3]], output_size=2, spatial_scale=1)
    assert pooled.dtype == expected_dtype
    assert pooled.ravel().tolist() == [6, 7, 11, 12]


@parametrize_platform
def test_roi_align_accumulates_bfloat16_gradients_in_float32(platform):
    def sum_regions(features):
        return ops.roi_align(features, np.float32([[0, 0, 1, 1]] * 1024), output_size=1, spatial_scale=1).sum()

    with emulate_platform(platform):
        gradient = jax.grad(sum_regions)(jnp.ones((1, 1, 1), jnp.bfloat16))
    assert gradient.item() == 1024


@pytest.mark.parametrize(
    ("sampling_ratio", "aligned", "platform"),
    [(0, True, "cpu"), (0, False, "cpu"), (5, True, "cpu"), (0, True, "cuda")],
)
def test_roi_align_on_large_map_matches_dense_resampling(rng, make_random_boxes, sampling_ratio, aligned, platform):
    """On CPU, 150 channels select banded resampling and 2 channels select dense resampling."""
    features = rng.standard_normal((41, 53, 150), np.float32)
    edge_cases = [
        [-900, -700, 2000, 3000],
        [-9, -9, -0.4, -0.2],
        [52.9, 40.8, 70, 60],
        [30, 30, 20, 10],
        [5, 5, 5, 5],
        [np.nan] * 4,
    ]
    boxes = np.concatenate([make_random_boxes(8, (41, 53), (1, 40)), np.float32(edge_cases)])
    options = {"output_size": (7, 3), "spatial_scale": 1, "sampling_ratio": sampling_ratio, "aligned": aligned}
    expected = ops.roi_align(features[..., :2], boxes, **options)
    with emulate_platform(platform):
        actual = ops.roi_align(features, boxes, **options)
    np.testing.assert_allclose(actual[..., :2], expected, atol=1e-6)


def test_pyramid_levels_returns_known_values():
    boxes = [[0, 0, side, side] for side in (0, 111, 112, 223.9, 224, 448, 5000)]
    assert ops.pyramid_levels(boxes, strides=(4, 8, 16, 32)).tolist() == [0, 0, 1, 1, 2, 3, 3]
    assert ops.pyramid_levels(boxes, strides=(16,)).tolist() == [0] * 7


@pytest.mark.parametrize(("sampling_ratio", "platform"), [(2, "cpu"), (0, "cpu"), (2, "cuda")])
def test_pyramid_roi_align_matches_torchvision(torch, torchvision, rng, make_random_boxes, sampling_ratio, platform):
    strides = (4, 8, 16, 32)
    pyramid = [rng.normal(size=(256 // stride, 320 // stride, 3)).astype(np.float32) for stride in strides]
    small_boxes = make_random_boxes(30, (200, 200), (4, 120))
    large_boxes = make_random_boxes(30, (50, 50), (100, 600))
    level_boundary_boxes = np.float32([[0, 0, side, side] for side in (112, 224, 448)])
    boxes = np.concatenate([small_boxes, large_boxes, level_boundary_boxes])
    tensors = [torch.tensor(level, requires_grad=True) for level in pyramid]
    named_tensors = {str(index): tensor.permute(2, 0, 1)[None] for index, tensor in enumerate(tensors)}
    reference = torchvision.ops.MultiScaleRoIAlign(list(named_tensors), 5, sampling_ratio)
    expected = reference(named_tensors, [torch.tensor(boxes)], [(256, 320)])
    expected.square().sum().backward()

    options = {"strides": strides, "output_size": 5, "sampling_ratio": sampling_ratio, "aligned": False}
    with emulate_platform(platform):
        pooled, vjp = jax.vjp(lambda pyramid: ops.pyramid_roi_align(pyramid, boxes, **options), pyramid)
        (gradients,) = vjp(2 * pooled)

    np.testing.assert_allclose(pooled, expected.detach().permute(0, 2, 3, 1).numpy(), atol=5e-5)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad.numpy(), atol=2e-4)


@pytest.mark.parametrize("sampling_ratio", [2, 0])
def test_pyramid_roi_align_ignores_padding_beyond_image_size(rng, sampling_ratio):
    pyramid = [rng.normal(size=(*size, 2)).astype(np.float32) for size in ((9, 11), (5, 6))]
    padded_pyramid = [np.pad(level, ((0, 3), (0, 2), (0, 0)), constant_values=1e6) for level in pyramid]
    boxes = [[90, 80, 190, 150], [0, 0, 300, 300]]
    options = {"strides": [16, 32], "canonical_size": 100, "output_size": 3, "sampling_ratio": sampling_ratio}
    expected = ops.pyramid_roi_align(pyramid, boxes, **options)
    actual = ops.pyramid_roi_align(padded_pyramid, boxes, image_size=(140, 170), **options)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": np.zeros((1, 5, 5, 1))}, r"\[H, W, C\].*vmap"),
        ({"boxes": np.zeros((1, 5))}, r"\[N, 4\]"),
        ({"output_size": 0}, "output_size"),
        ({"sampling_ratio": 1.5}, "sampling_ratio"),
    ],
)
def test_roi_align_rejects_invalid_arguments(ramp, arguments, message):
    defaults = {"features": ramp, "boxes": np.zeros((1, 4)), "output_size": 2, "spatial_scale": 1}
    with pytest.raises(InputError, match=message):
        ops.roi_align(**(defaults | arguments))


@pytest.mark.parametrize(
    ("channel_counts", "strides", "message"),
    [([1], [4, 8], "list of 2 maps"), ([1, 1], [8, 4], "increasing"), ([1, 2], [4, 8], "same channels")],
)
def test_pyramid_roi_align_rejects_invalid_arguments(channel_counts, strides, message):
    pyramid = [np.zeros((5, 5, channel_count)) for channel_count in channel_counts]
    with pytest.raises(InputError, match=message):
        ops.pyramid_roi_align(pyramid, np.zeros((1, 4)), strides=strides, output_size=2)
