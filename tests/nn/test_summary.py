from flax import nnx

from jaxdet.nn.classifiers.base import Classifier
from jaxdet.nn.freezing import freeze


def test_classifier_repr_counts_frozen_and_trainable_parameters():
    rngs = nnx.Rngs(0)
    classifier = Classifier(nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs), ["cat", "dog"])
    freeze(classifier.trunk)
    expected = "<Classifier: architecture custom, 2 classes ('cat', 'dog'), 26 parameters>"
    assert repr(classifier) == str(classifier) == expected
