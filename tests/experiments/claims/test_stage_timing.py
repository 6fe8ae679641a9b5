import chex
import numpy as np
import pytest
from flax import nnx

import jaxdet
from experiments.claims.stage_timing import STAGES, run_stage


@pytest.mark.parametrize("method", jaxdet.detectors.METHODS)
def test_run_stage_reads_image_only_in_first_stage_and_ends_in_predictions(method):
    detector_class = jaxdet.detectors.METHODS[method]
    detector = nnx.eval_shape(
        lambda: detector_class(jaxdet.nn.Backbone.small(rngs=nnx.Rngs(0)), ["a"], rngs=nnx.Rngs(0))
    )
    proposals = jaxdet.Proposals.padded([], 8) if isinstance(detector, jaxdet.detectors.RegionDetector) else None
    image = np.zeros((64, 64, 3), np.float32)
    outputs = {}
    for method_name in STAGES[method].values():
        lowered = run_stage.lower(method_name, outputs, detector, image, proposals, np.float32([64, 64]))
        reads_image = "tensor<64x64x3xf32>" in lowered.as_text()
        assert reads_image == (not outputs)
        outputs = outputs | {method_name: lowered.out_info}
    chex.assert_shape(outputs["predict"].boxes, (detector.settings.max_detections, 4))
