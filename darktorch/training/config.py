"""The options of a run. Field names are the flags of train.py, and are stored in checkpoints."""

import math
import os
import re
from dataclasses import Field, dataclass, field, fields
from typing import Any

from darktorch.errors import InputError, check_range


def _make_field(
    default: Any, help_text: str, minimum: float | None = None, maximum: float = math.inf, **metadata: Any
) -> Any:
    """Define a field. `metadata` may have `choices`, and `if_true`, the number that replaces the value True."""
    return field(default=default, metadata={"help": help_text, "minimum": minimum, "maximum": maximum, **metadata})


def _normalize_option(option: Field[Any], value: Any) -> Any:
    """Validate `value`, and convert it to a built-in type that a checkpoint can store."""
    metadata = option.metadata
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif option.name == "data_config" and isinstance(value, tuple | list):
        value = os.fspath(value[0]) if len(value) == 1 else [os.fspath(path) for path in value]
    elif option.name in ("img_size", "tile") and not isinstance(value, bool):
        value = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    elif metadata["minimum"] is not None:
        value = metadata.get("if_true", value) if value is True else value
        check_range(metadata["minimum"], metadata["maximum"], **{option.name: value})
        value = float(value) if "float" in str(option.type) else int(value)
    elif option.name == "device":
        value = str(value)
    if "choices" in metadata and value not in metadata["choices"]:
        raise InputError(f"--{option.name} {value}: expected one of {', '.join(metadata['choices'])}.")
    return value


@dataclass(frozen=True)
class TrainConfig:
    """A field that is None is derived from the data set, the cfg or the machine."""

    model_def: str | None = _make_field(None, "a .cfg file or a bundled name (default: small)")
    data_config: str | list[str] | None = _make_field(  # noqa: RUF009 (it returns a dataclass field)
        None, "a .data file, data.yaml, annotation file or directory; several are merged (default: the demo)"
    )
    unlabelled: str | None = _make_field(None, "what images with no label file are", choices=("skip", "background"))
    pretrained_weights: str | None = _make_field(
        None, "a .weights, .conv.N or .pth file, a bundled name, or none (default: a bundled network's weights)"
    )
    add_classes: bool = _make_field(False, "keep the classes of --pretrained_weights, and add those of the data")
    preserve_classes: bool = _make_field(True, "distill the pretrained classes that the training data has no boxes of")
    teacher: str | None = _make_field(None, "a checkpoint that labels the unlabelled images, and missed objects")
    class_path: str | None = _make_field(None, "the class names of the pretrained weights, if they carry none")
    resume: str | None = _make_field(None, "the _last.pth file of the run to resume")

    epochs: int | None = _make_field(None, "passes over the training images", 1)
    time_limit: float | None = _make_field(None, "seconds for the whole command; without --epochs, all are used", 1)
    patience: int | None = _make_field(None, "stop after this many epochs without a better validation score", 1)
    batch_size: int | None = _make_field(None, "images in one forward pass of one process", 1)
    gradient_accumulations: int | None = _make_field(None, "batches in one optimizer step", 1)
    recipe: str = _make_field("auto", "cfg takes optimizer, batch and schedule from [net]", choices=("auto", "cfg"))
    lr: float | None = _make_field(None, "the peak learning rate", 0)
    freeze: int | None = _make_field(None, "number of leading layers to freeze (default: from stopbackward)", 0)
    seed: int = _make_field(0, "seeds the initial weights, the image order and the augmentation", 0, 2**32 - 1)
    fit_anchors: bool | None = _make_field(
        None, "fit the anchors to the data (default: unless pretrained heads are kept)"
    )
    keep_difficult: bool = _make_field(True, "train on VOC's difficult objects")

    img_size: str | None = _make_field(
        None, "the input size, as 416 or 640x352 with the width first (default: the cfg's)"
    )
    tile: str | bool | None = _make_field(None, "train on tiles of this many pixels (default size: the input size)")
    multiscale_training: bool | None = _make_field(None, "shape inputs like the images, and grow them during the run")
    flip: float | None = _make_field(None, "probability of a horizontal flip", 0, 1, if_true=0.5)
    vertical_flip: float | None = _make_field(None, "probability of a vertical flip", 0, 1, if_true=0.5)
    rotation: float | None = _make_field(None, "degrees of rotation either way", 0, 180, if_true=10)
    scale: float | None = _make_field(None, "zoom between 1 / (1 + SCALE) and 1 + SCALE", 0, 10, if_true=0.4)
    shift: float | None = _make_field(None, "shift by this fraction of the side either way", 0, 1, if_true=0.1)
    colour: float | None = _make_field(None, "strength of the changes of hue, saturation and exposure", 0, 5, if_true=1)
    mosaic: float | None = _make_field(None, "probability that a sample is made of four images", 0, 1, if_true=0.5)
    stretch: float | None = _make_field(None, "probability of stretching to the input's shape", 0, 1, if_true=0.25)

    device: str | None = _make_field(None, "cpu, mps, cuda or cuda:N (default: the fastest)")
    precision: str = _make_field(
        "auto", "the floating-point format", choices=("auto", "float32", "bfloat16", "float16")
    )
    compile: bool | None = _make_field(None, "compile the network and loss (default: in long runs on CUDA)")
    cuda_graph: bool = _make_field(True, "on a GPU, replay each step as a CUDA graph")
    n_cpu: int | None = _make_field(None, "threads that prepare images", 0, 256)
    cache_mb: int | None = _make_field(None, "megabytes for decoded images (default: a quarter of the free memory)", 0)
    sync_batch_norm: bool = _make_field(False, "under torchrun on GPUs, take batch norm statistics over all processes")

    name: str | None = _make_field(None, "the run's name (default: the cfg's stem)")
    checkpoint_dir: str = _make_field("checkpoints", "directory for checkpoints")
    logdir: str = _make_field("logs", "directory for TensorBoard events, plots and the report")
    checkpoint_interval: int = _make_field(10, "epochs between numbered checkpoints", 1)
    evaluation_interval: int | None = _make_field(None, "epochs between evaluations", 1)
    compute_map: bool = _make_field(False, "also evaluate every tenth batch")
    log_interval: int | None = _make_field(None, "batches between metric tables (default: by time)", 1)

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is not None:
                object.__setattr__(self, option.name, _normalize_option(option, value))
        if self.name is not None and (not self.name.strip(". ") or re.search(r'[\\/:*?"<>|]', self.name)):
            raise InputError(f"--name {self.name}: expected a plain file name. --checkpoint_dir sets the directory.")
