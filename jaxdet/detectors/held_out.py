"""The record of the images that a detector was not trained on."""

import msgspec


class HeldOut(msgspec.Struct, frozen=True):
    """The images that `train` held out for validation. The field names are part of the format of `config.json`.

    An instance is a static attribute of a detector, so its fields must be hashable.

    Attributes:
        split: The split that the images were taken from, or None for the entire dataset.
        names: The image names.
        file_sizes: The size of each image file in bytes, or 0 for an array. The sizes distinguish the images from
            others with the same names.
        signatures: A perceptual hash of each image, which identifies it after re-encoding. Early models have none.
    """

    split: str | None
    names: tuple[str, ...]
    file_sizes: tuple[int, ...]
    signatures: tuple[bytes, ...] = ()

    def __post_init__(self) -> None:
        if len(self.names) != len(self.file_sizes):
            raise ValueError(f"file_sizes has {len(self.file_sizes)} entries, but names has {len(self.names)}")
        if self.signatures and len(self.names) != len(self.signatures):
            raise ValueError(f"signatures has {len(self.signatures)} entries, but names has {len(self.names)}")
