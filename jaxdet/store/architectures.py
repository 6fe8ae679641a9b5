"""The classifier architectures that can be built from a name."""

from collections.abc import Callable
from functools import partial

from jaxdet.nn import VGG, Classifier, MobileNetV3, ResNet
from jaxdet.nn.classifiers import resnet, vgg

ARCHITECTURES: dict[str, Callable[..., Classifier]] = {
    **{name: partial(ResNet, *variant) for name, variant in resnet.VARIANTS.items()},
    **{f"vgg{depth}": partial(VGG, depth) for depth in vgg.CONV_COUNTS},
    "mobilenetv3_large_075": partial(MobileNetV3, "large", width=0.75),
    "mobilenetv3_large_100": partial(MobileNetV3, "large"),
    "mobilenetv3_small_050": partial(MobileNetV3, "small", width=0.5),
    "mobilenetv3_small_075": partial(MobileNetV3, "small", width=0.75),
    "mobilenetv3_small_100": partial(MobileNetV3, "small"),
    "tf_mobilenetv3_large_075": partial(MobileNetV3, "large", width=0.75, tensorflow=True),
    "tf_mobilenetv3_large_100": partial(MobileNetV3, "large", tensorflow=True),
    "tf_mobilenetv3_small_075": partial(MobileNetV3, "small", width=0.75, tensorflow=True),
    "tf_mobilenetv3_small_100": partial(MobileNetV3, "small", tensorflow=True),
}
"""The timm architectures that `load_classifier` supports. Maps each name to a function that builds the classifier."""
