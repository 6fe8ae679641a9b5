"""User-defined modules, for tests of customization."""

from flax import nnx


class CustomBackbone(nnx.Module):
    """An unpadded backbone whose BatchNorm and Dropout are in training mode by default."""

    def __init__(self, stride=4, *, rngs):
        self.conv = nnx.Conv(3, 6, (stride + 3, stride + 3), stride, padding="VALID", rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.conv(x)))
