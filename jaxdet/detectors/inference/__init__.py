"""Running a detector on host images: preprocessing, batching, tiling and export.

The rest of `jaxdet.detectors` imports this package, so it describes detectors by the protocols in `protocols.py`.
"""
