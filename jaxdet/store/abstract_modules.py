"""Building abstract modules, whose weights are `jax.ShapeDtypeStruct`s until saved weights replace them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import jax
from flax import nnx

from jaxdet.nn import Backbone, Classifier
from jaxdet.nn.backbone import SmallTrunk, Trunk
from jaxdet.store.architectures import ARCHITECTURES

if TYPE_CHECKING:  # `load_classifier` uses this module and must not pay for importing the detectors.
    from jaxdet.detectors import Detector, Settings

BACKBONE_NAMES = ("small", *ARCHITECTURES)


def build_abstract_module[M: nnx.Module](build: Callable[[nnx.Rngs], M]) -> M:
    """Returns the module that `build` creates, without allocating or initializing its weights."""

    def build_with_constant_key() -> M:
        # All layers get the same key, because tracing a real `nnx.Rngs` takes quadratic time.
        key = jax.random.key(0)
        return build(cast(nnx.Rngs, SimpleNamespace(params=lambda: key)))

    return nnx.eval_shape(build_with_constant_key)


def build_abstract_detector[D: Detector](
    detector_class: type[D],
    backbone_name: str,
    classes: Sequence[str],
    settings: Settings,
    *,
    frozen_stride: int = 0,
    mean: Sequence[float] = Classifier.mean,
    std: Sequence[float] = Classifier.std,
) -> D:
    """Returns an abstract detector on one of `BACKBONE_NAMES`. The keyword-only arguments are those of `Backbone`."""

    def build_detector(rngs: nnx.Rngs) -> D:
        trunk = _build_trunk(backbone_name, rngs)
        backbone = Backbone(trunk, architecture=backbone_name, frozen_stride=frozen_stride, mean=mean, std=std)
        return detector_class(backbone, classes, rngs=rngs, **dataclasses.asdict(settings))

    return build_abstract_module(build_detector)


def _build_trunk(backbone_name: str, rngs: nnx.Rngs) -> Trunk:
    if backbone_name == "small":
        return SmallTrunk(rngs=rngs)
    return cast(Trunk, ARCHITECTURES[backbone_name](rngs=rngs).trunk)
