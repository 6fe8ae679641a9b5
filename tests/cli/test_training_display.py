import pytest
from flax import nnx

from jaxdet.cli.output.console import create_progress_bar
from jaxdet.cli.training_display import TrainingDisplay
from jaxdet.training import Options, Plan, Status
from jaxdet.training.validation import Score
from tests.support.synthetic_data import make_tiny_detector


def show_plan(**fields):
    detector = nnx.eval_shape(lambda: make_tiny_detector("overfeat"))
    display = TrainingDisplay(create_progress_bar())
    display(Plan(detector, Options(), canvas=(64, 64), images=9, validation="", step=0, devices=1, **fields))
    return display


@pytest.mark.parametrize(
    ("validation_images", "shared_images", "expected_suffix"),
    [
        (22, 0, "on 22 images"),
        (500, 0, "on 22 images, a sample of the 500 that `jaxdet eval` scores"),
        (22, 3, "on 22 images (3 of 22 are training images)"),
    ],
)
def test_display_says_which_images_score_covers(validation_images, shared_images, expected_suffix):
    display = show_plan(validation_images=validation_images, shared_images=shared_images)
    display(Status(step=1, epoch=1, fraction=1, seconds_left=0, losses={}, score=Score(0.5, 0.9, 22)))
    assert display.summary.endswith(expected_suffix)


def test_display_prints_changed_and_suggested_settings(capsys):
    show_plan(changed_settings={"strides": ((16,), (8,))}, suggested_settings={"image_size": 640})
    stderr = capsys.readouterr().err
    assert "strides from 16 to 8" in stderr
    assert "--set image_size=640" in stderr
