"""The checkpoint format, and the only code that distinguishes checkpoints from other weights files."""

import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from darktorch.darknet.cfg import parse_cfg
from darktorch.darknet.spec import NetworkSpec, build_spec, check_sections
from darktorch.darknet.weights import check_not_html_or_lfs_pointer
from darktorch.datasets.image_record import DatasetPaths, ImageRecord
from darktorch.errors import InputError, format_truncated_list
from darktorch.files import write_atomically
from darktorch.imaging.intensity import IntensityRule
from darktorch.imaging.resize import ResizeMode, Size
from darktorch.metadata import ModelMetadata
from darktorch.model.network import Darknet
from darktorch.model.relocation import relocate_dataset_path
from darktorch.model.spec import inspect_timm_model

_FORMAT_NAME = "darktorch"
_FORMAT_VERSION = 2  # Version 1 has no "images" or "intensity_range", and its "data" is a single path.
_RECORD_DTYPES = {
    "trained_digests": np.uint64,
    "validation_digests": np.uint64,
    "perceptual_hashes": np.uint8,
    "box_summaries": np.float32,
}
_TORCH_SIGNATURES = (b"PK\x03\x04", b"\x80\x02\x8a")  # zip archive; pickle stream of torch before 1.6

type StateDict = dict[str, Tensor]


@dataclass
class TrainedModel:
    """A network with the information that inference and evaluation need."""

    network: Darknet
    names: list[str] | None  # class names, or None if unknown
    resize: ResizeMode
    best_threshold: float | None = None  # the `threshold` of the validation result
    dataset_path: DatasetPaths | None = None  # the training data set, or several
    run_metadata: dict[str, Any] = field(default_factory=dict)  # "epoch", "scores" and "settings" of the training run
    tile: Size | None = None  # tile size in image pixels, if trained on tiles
    intensity_range: IntensityRule = None  # how images of more than 8 bits are scaled
    image_record: ImageRecord | None = None  # the images that it was trained on, or None if unknown

    @property
    def metadata(self) -> ModelMetadata:
        spec = self.network.spec
        return ModelMetadata(
            spec.input_size,
            spec.stride,
            spec.input_shape.channels,
            self.resize,
            spec.class_count,
            self.names,
            spec.nms_exponent,
            self.best_threshold,
            self.tile,
            intensity_range=self.intensity_range,
            image_record=self.image_record.to_text() if self.image_record else None,
        )


@dataclass(frozen=True)
class Checkpoint:
    model: TrainedModel
    training_state: dict[str, Any] | None  # present in checkpoints from which training can resume


def get_cpu_state_dict(network: torch.nn.Module) -> StateDict:
    return {key: tensor.detach().cpu() for key, tensor in network.state_dict().items()}


def _encode_image_record(record: ImageRecord | None) -> dict[str, Any] | None:
    """Store each array as its bytes, since torch does not support uint64 in all operations."""
    if record is None:
        return None
    tensors = {name: torch.from_numpy(getattr(record, name).view(np.uint8).copy()) for name in _RECORD_DTYPES}
    return {
        **tensors,
        "run_digest_count": record.run_digest_count,
        "unlabelled": record.unlabelled,
        "is_version1": record.version1_dataset_path is not None,
    }


def _decode_image_record(content: dict[str, Any], dataset_path: DatasetPaths | None) -> ImageRecord | None:
    stored_record: dict[str, Any] | None = {"is_version1": True} if content["version"] == 1 else content["images"]
    if stored_record is None:
        return None
    if stored_record["is_version1"]:
        if not isinstance(dataset_path, str):
            return None
        return ImageRecord(unlabelled="background", version1_dataset_path=dataset_path)
    arrays = {name: np.asarray(stored_record[name]).view(dtype) for name, dtype in _RECORD_DTYPES.items()}
    return ImageRecord(
        **arrays,
        run_digest_count=stored_record.get("run_digest_count", 0),
        unlabelled=stored_record["unlabelled"],
        version1_dataset_path=None,
    )


def _convert_to_float16(state_dict: StateDict) -> StateDict:
    """Convert the weight matrices that float16 can represent. Biases and normalization statistics stay float32."""
    max_value = torch.finfo(torch.float16).max
    return {
        key: tensor.half()
        if tensor.ndim > 1 and tensor.is_floating_point() and tensor.abs().max() < max_value
        else tensor
        for key, tensor in state_dict.items()
    }


def build_checkpoint_content(model: TrainedModel, training_state: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return what a checkpoint stores. `training_state`, for resuming, may contain only tensors and built-in types."""
    return {
        "format": _FORMAT_NAME,
        "version": _FORMAT_VERSION,
        "cfg": model.network.spec.to_cfg_text(),
        "names": model.names,
        "resize": model.resize,
        "tile": model.tile,
        "intensity_range": model.intensity_range,
        "weights": get_cpu_state_dict(model.network),
        "seen": int(model.network.seen),
        "best_threshold": model.best_threshold,
        "data": model.dataset_path,
        "images": _encode_image_record(model.image_record),
        "facts": model.run_metadata,
        "training": training_state,
    }


def save_checkpoint(
    path: Path, model: TrainedModel, training_state: dict[str, Any] | None = None, half: bool = False
) -> None:
    """Atomically write a checkpoint. With `half`, weights are stored in float16; they always load as float32."""
    content = build_checkpoint_content(model, training_state)
    if half:
        content["weights"] = _convert_to_float16(content["weights"])
    write_checkpoint_content(path, content)


def write_checkpoint_content(path: Path, content: dict[str, Any]) -> None:
    """Atomically write the result of `build_checkpoint_content`."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # On a full disk, torch's failure to close the archive masks the OSError.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_torch_weights(path: Path) -> Checkpoint | StateDict | None:
    """Identify a weights file by its content, and read it if it is in torch's format. No pickled code is executed.

    Returns:
        A `Checkpoint` for a darktorch checkpoint, a dict for the bare state dict of a Darknet network, and None for
        a file that is not in torch's format, such as a .weights file.

    Raises:
        InputError: If the file is corrupt, has an unknown format version, or contains anything else.
    """
    if not _is_torch_file(path):
        return None
    content = _load_torch_file(path)
    if content.get("format") == _FORMAT_NAME:
        return _parse_checkpoint(content, path)
    state_dict = {str(key).removeprefix("module."): value for key, value in content.items()}  # DataParallel's prefix
    is_valid = all(key.startswith("module_list.") and isinstance(value, Tensor) for key, value in state_dict.items())
    if not state_dict or not is_valid:
        raise InputError(f"{path} is neither a darktorch checkpoint nor the state dict of a Darknet network.")
    return state_dict


def load_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint at `path`, or None if it is a bare state dict or a .weights file."""
    weights = read_torch_weights(path)
    return weights if isinstance(weights, Checkpoint) else None


def build_network_from_state_dict(spec: NetworkSpec, state_dict: StateDict, path: Path) -> Darknet:
    """Build `spec` and load `state_dict`, whose keys and shapes must match. `path` is for the error message."""
    network = Darknet(spec)
    expected_shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
    actual_shapes = {key: tensor.shape for key, tensor in state_dict.items()}
    mismatched_keys = [
        key
        for key in expected_shapes | actual_shapes
        if not key.endswith("num_batches_tracked") and expected_shapes.get(key) != actual_shapes.get(key)
    ]
    if mismatched_keys:
        raise InputError(
            f"{path} does not match {spec.net.source}: {format_truncated_list(mismatched_keys, 3)} differ. "
            "Pass the cfg that it was trained with as --model_def."
        )
    network.load_state_dict(state_dict, strict=False)
    return network


def _is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        first_bytes = file.read(512)
    check_not_html_or_lfs_pointer(path, first_bytes)
    return first_bytes.startswith(_TORCH_SIGNATURES) or path.suffix.lower() in (".pth", ".pt")


def _load_torch_file(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A corrupt archive can raise almost any exception type.
        if isinstance(error, pickle.UnpicklingError) and (match := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} contains pickled objects ({match[1]}) and is rejected, since loading it would run code. "
                "In the program that wrote it, save `model.state_dict()` instead."
            ) from None
        raise InputError(f"{path} is truncated, corrupt or not a PyTorch checkpoint. Copy it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} contains a {type(content).__name__}; expected a checkpoint or a state dict.")
    return content


def _parse_checkpoint(content: dict[str, Any], path: Path) -> Checkpoint:
    if content.get("version") not in range(1, _FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has checkpoint format version {content.get('version')}, and this darktorch reads versions "
            f"up to {_FORMAT_VERSION}. Upgrade darktorch."
        )
    try:
        sections = parse_cfg(content["cfg"], str(path))
        check_sections(sections, path)
        network = build_network_from_state_dict(build_spec(sections, inspect_timm_model), content["weights"], path)
        network.seen = content["seen"]
        dataset_path = content["data"]
        if isinstance(dataset_path, list):
            dataset_path = [relocate_dataset_path(entry, path) for entry in dataset_path]
        elif dataset_path is not None:
            dataset_path = relocate_dataset_path(dataset_path, path)
        model = TrainedModel(
            network,
            names=content["names"],
            resize=content["resize"],
            best_threshold=content["best_threshold"],
            dataset_path=dataset_path,
            run_metadata=content["facts"],
            tile=content["tile"],
            intensity_range="version1" if content["version"] == 1 else content["intensity_range"],
            image_record=_decode_image_record(content, dataset_path),
        )
    except KeyError as error:
        raise InputError(f"{path} is an incomplete checkpoint: the key {error} is missing.") from None
    return Checkpoint(model, content.get("training"))
