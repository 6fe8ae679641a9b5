"""The JSON encoding of all output files."""

import json


def encode_json(value: object) -> bytes:
    """Encodes `value` as standard JSON, which has no NaN. NumPy arrays and scalars become lists and numbers."""
    text = json.dumps(value, indent=2, allow_nan=False, default=lambda array: array.tolist())
    return f"{text}\n".encode()
