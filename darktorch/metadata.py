"""The backend-independent description of a model. Exported files store it as JSON."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from darktorch.errors import InputError
from darktorch.files import PathLike, find_config
from darktorch.imaging.intensity import IntensityRule
from darktorch.imaging.resize import ResizeMode, Size
from darktorch.names import load_classes

METADATA_KEY = "darktorch"
_VERSION = 1


@dataclass(frozen=True)
class ModelMetadata:
    """The field names are the stored JSON keys, so renaming one requires a new format version."""

    size: Size  # input width and height
    stride: int  # the input's sides must be multiples of this
    channels: int
    resize: ResizeMode
    classes: int  # class count
    names: list[str] | None  # None if the class names are unknown
    nms_exponent: float | None  # for DIoU suppression; None for plain IoU
    best_threshold: float | None  # the `threshold` of the validation result
    tile: Size | None  # in image pixels, if the model was trained on tiles
    intensity_range: IntensityRule = None  # for images with more than 8 bits per channel
    # Hashes of the training images, from ImageRecord.to_text.
    image_record: str | None = field(default=None, repr=False, compare=False)

    @property
    def class_names(self) -> list[str]:
        return self.names or [str(class_id) for class_id in range(self.classes)]

    @property
    def visible_class_ids(self) -> list[int]:
        """The classes that are reported by default. As in Darknet, a name that starts with `dont_show` hides one."""
        return [class_id for class_id, name in enumerate(self.class_names) if not name.startswith("dont_show")]

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    @staticmethod
    def from_json(text: str | None, path: Path) -> "ModelMetadata":
        """Parse the metadata `text` of the exported file `path`. Raise InputError if it is missing or invalid."""
        try:
            content = json.loads(text or "{}")
            if content["version"] != _VERSION:
                raise InputError(f"{path} was exported by a newer darktorch. Upgrade darktorch.")
            content.setdefault("intensity_range", "version1")
            content.setdefault("image_record", None)
            pair_keys = ("size", "tile", "intensity_range")
            content |= {key: tuple(content[key]) for key in pair_keys if isinstance(content[key], list)}
            return ModelMetadata(**{item.name: content[item.name] for item in fields(ModelMetadata)})
        except (KeyError, TypeError, json.JSONDecodeError):
            raise InputError(f"{path} has no darktorch metadata, so `darktorch export` did not write it.") from None


def load_class_names(class_path: PathLike, class_count: int) -> list[str]:
    """Read a class names file, and raise InputError unless it has `class_count` names."""
    names = load_classes(find_config(class_path, ".names", "data"))
    if len(names) != class_count:
        raise InputError(
            f"{class_path} has {len(names)} names, but the network has {class_count} classes. "
            "Pass the names file of this network."
        )
    return names
