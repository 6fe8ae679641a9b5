import json

import numpy as np

from jaxdet.cli.output.json_encoding import encode_json


def test_encode_json_accepts_numpy_values_and_non_ascii_keys():
    content = encode_json({"개": np.arange(2), "score": np.float32(0.5)})
    assert json.loads(content) == {"개": [0, 1], "score": 0.5}
