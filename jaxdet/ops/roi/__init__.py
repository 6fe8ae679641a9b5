"""Region-of-interest pooling and cropping."""
