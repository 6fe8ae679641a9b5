import jax
import jax.numpy as jnp
import numpy as np

from jaxdet.kernels.fusion import call_without_fusion
from tests.support.platforms import emulate_platform, parametrize_platform


@parametrize_platform
def test_call_without_fusion_preserves_values_and_gradients(platform):
    def compute_loss(x, scale):
        return call_without_fusion(lambda x: scale * jnp.square(x), x).sum()

    with emulate_platform(platform):
        loss, (x_gradient, scale_gradient) = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(np.float32([1, 2]), 3.0)
    assert loss == 15
    assert x_gradient.tolist() == [6, 12]
    assert scale_gradient == 5


@parametrize_platform
def test_call_without_fusion_adds_barriers_only_on_cpu(platform):
    function = jax.jit(lambda x: call_without_fusion(jnp.sin, x))
    text = jax.export.export(function, platforms=[platform])(np.float32(1)).mlir_module()
    assert ("optimization_barrier" in text) == (platform == "cpu")
