import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxdet import ops
from tests.support.platforms import emulate_platform, parametrize_platform

parametrize_antialias = pytest.mark.parametrize("antialias", [True, False])

# On CPU, an image of this shape selects banded resampling, and one of its channels selects dense resampling.
LARGE_IMAGE_SHAPE = (120, 171, 3)
LARGE_IMAGE_BOXES = np.float32(
    [[3.2, 5.5, 170.1, 118], [-30, -9, 20.5, 30], [150, 100, 400, 300], [60, 60, 63.5, 61], [200, 0, 220, 9]]
)


def crop_large_image(image, boxes):
    return ops.crop_and_resize(image, boxes, output_size=(40, 23), context=2, fill=0.5)


@parametrize_antialias
def test_crop_and_resize_copies_box_of_output_size(ramp, antialias):
    crops = ops.crop_and_resize(ramp.astype(np.uint8), [[1, 2, 4, 4]], output_size=(2, 3), antialias=antialias)
    assert crops.dtype == np.float32
    np.testing.assert_array_equal(crops[0], ramp[2:4, 1:4])


@parametrize_antialias
def test_crop_and_resize_fills_context_outside_image(ramp, antialias):
    crops = ops.crop_and_resize(ramp, [[0, 3, 2, 5]], output_size=4, context=1, fill=-1, antialias=antialias)
    expected = np.pad(ramp[2:, :3, 0], ((0, 1), (1, 0)), constant_values=-1)
    np.testing.assert_array_equal(crops[0, :, :, 0], expected)


def test_crop_and_resize_handles_fractional_empty_and_outside_boxes(ramp):
    crops = ops.crop_and_resize(ramp, [[1.5, 1, 2.5, 2], [2, 2, 2, 4], [9, 9, 12, 12]], output_size=1, fill=[7])
    assert crops.ravel().tolist() == [6.5, 0, 7]


@pytest.mark.parametrize(("antialias", "expected"), [(True, 1 / 3), (False, 1)])
def test_crop_and_resize_averages_stripes_only_with_antialias(antialias, expected):
    stripes = np.tile(np.float32([0, 1, 0]), 10).reshape(1, 30, 1)
    crops = ops.crop_and_resize(stripes, [[0, 0, 30, 1]], output_size=(1, 10), antialias=antialias)
    np.testing.assert_allclose(crops.ravel()[1:-1], expected, atol=1e-6)


@pytest.mark.parametrize(("antialias", "platform"), [(True, "cpu"), (False, "cpu"), (False, "cuda")])
def test_crop_and_resize_matches_torchvision(torch, torchvision, rng, make_random_boxes, antialias, platform):
    image = rng.random((60, 80, 3), np.float32)
    boxes = make_random_boxes(12, (20, 40), (2, 40)).astype(int)
    tensor = torch.tensor(image, requires_grad=True)
    resized_crop = torchvision.transforms.functional.resized_crop
    expected_crops = [
        resized_crop(tensor.permute(2, 0, 1), y1, x1, y2 - y1, x2 - x1, [9, 14], antialias=antialias)
        for x1, y1, x2, y2 in boxes.tolist()
    ]
    expected = torch.stack(expected_crops).permute(0, 2, 3, 1)
    expected.square().sum().backward()

    def crop_image(image):
        return ops.crop_and_resize(image, boxes, output_size=(9, 14), antialias=antialias)

    with emulate_platform(platform):
        crops, vjp = jax.vjp(crop_image, image)
        (gradient,) = vjp(2 * crops)

    np.testing.assert_allclose(crops, expected.detach().numpy(), atol=2e-5)
    np.testing.assert_allclose(gradient, tensor.grad.numpy(), atol=2e-4)


@parametrize_antialias
def test_crop_and_resize_box_gradients_match_finite_differences(rng, antialias):
    image = rng.random((8, 8, 1), np.float32)
    crop_boxes = jax.jit(lambda boxes: ops.crop_and_resize(image, boxes, output_size=2, antialias=antialias))
    check_grads(crop_boxes, (np.float32([[1.3, 0.7, 6.6, 5.3]]),), order=1, modes=["rev"], eps=1e-2)


@parametrize_platform
def test_crop_and_resize_on_large_image_matches_per_channel_values_and_gradients(rng, platform):
    image = rng.random(LARGE_IMAGE_SHAPE, np.float32)

    def crop_each_channel(image, boxes):
        return jax.vmap(crop_large_image, (2, None), 3)(image[..., None], boxes)[..., 0]

    def compute_crops_and_gradients(crop_function):
        crops, vjp = jax.vjp(crop_function, image, LARGE_IMAGE_BOXES)
        return crops, *vjp(crops)

    expected_results = compute_crops_and_gradients(crop_each_channel)
    with emulate_platform(platform):
        actual_results = compute_crops_and_gradients(crop_large_image)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def test_crop_and_resize_on_large_image_propagates_nan_only_to_boxes_that_contain_it(rng):
    images = np.tile(rng.random(LARGE_IMAGE_SHAPE, np.float32), (2, 1, 1, 1))
    images[1, 70, 100] = np.nan
    finite_crops, crops_with_nan = jax.vmap(crop_large_image, (0, None))(images, LARGE_IMAGE_BOXES)
    assert 0 < np.isnan(crops_with_nan[0]).mean() < 0.05
    np.testing.assert_array_equal(crops_with_nan[1:], finite_crops[1:])


def test_crop_and_resize_on_large_image_preserves_integer_scale():
    crops = crop_large_image(np.full(LARGE_IMAGE_SHAPE, 200, np.uint8), [[20, 20, 150, 100]])
    np.testing.assert_allclose(crops, 200, rtol=1e-6)
