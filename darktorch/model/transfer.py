"""Initialization of a network from partial weights, or from weights trained for other classes."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch

from darktorch.darknet.heads import HeadSpec
from darktorch.darknet.layers import ConvSpec
from darktorch.darknet.spec import NetworkSpec
from darktorch.darknet.weights import PRETRAINED_DIRECTORY, get_convolution_key, read_weights, resolve_weights_path
from darktorch.datasets.image_record import ImageRecord
from darktorch.errors import InputError, format_truncated_list
from darktorch.files import PathLike
from darktorch.imaging.resize import ResizeMode
from darktorch.metadata import load_class_names
from darktorch.model.cfg_settings import read_settings
from darktorch.model.checkpoint import Checkpoint, StateDict, read_torch_weights
from darktorch.model.loading import find_cfg, find_class_names
from darktorch.model.network import Darknet
from darktorch.model.spec import load_spec
from darktorch.names import match_names


@dataclass
class PretrainedWeights:
    path: Path
    spec: NetworkSpec  # the network that the weights were trained in
    state_dict: StateDict
    names: list[str] | None
    resize: ResizeMode  # how the weights expect images to be resized
    tile: tuple[int, int] | None = None
    image_record: ImageRecord | None = None

    @property
    def is_bundled(self) -> bool:
        return self.path.resolve().parent == PRETRAINED_DIRECTORY

    def has_compatible_heads(self, spec: NetworkSpec) -> bool:
        """Return whether the box and objectness channels of the predictors are valid in `spec`."""
        has_predictors = all(_get_predictor_key(head) in self.state_dict for head in self.spec.heads)
        return has_predictors and _get_head_signatures(spec) == _get_head_signatures(self.spec)

    def has_same_layers(self, spec: NetworkSpec) -> bool:
        """Return whether `spec` differs from the pretrained network at most in class count, input size and anchors."""
        pretrained_spec = self.spec.with_class_count(spec.class_count).with_size(spec.input_size)
        layers, pretrained_layers = (
            [layer for layer in each.layers if not isinstance(layer, HeadSpec)] for each in (spec, pretrained_spec)
        )
        return layers == pretrained_layers and self.has_compatible_heads(spec)

    def match_classes(self, spec: NetworkSpec, names: list[str] | None) -> dict[int, int]:
        """Map class IDs of the new network to pretrained class IDs, by name, or by index if either has no names.

        Classes without a pretrained counterpart are omitted. The result is empty if the heads are incompatible.
        """
        if not self.has_compatible_heads(spec):
            return {}
        if names is None or self.names is None:
            is_same_count = spec.class_count == self.spec.class_count
            return {class_id: class_id for class_id in range(spec.class_count)} if is_same_count else {}
        return {new_id: old_id for new_id, old_id in enumerate(match_names(names, self.names)) if old_id is not None}


def _get_predictor_key(head: HeadSpec) -> str:
    return f"{get_convolution_key(head.predictor_index)}.weight"


def _get_head_signatures(spec: NetworkSpec) -> list[tuple[object, ...]]:
    """Return, per head, the properties that must be equal for its predictor's weights to be reusable."""
    signatures: list[tuple[object, ...]] = []
    for head in spec.heads:
        predictor = spec.layers[head.predictor_index]
        in_channels = predictor.in_channels if isinstance(predictor, ConvSpec) else None
        signatures.append((head.index, head.kind, head.new_coords, len(head.mask), in_channels))
    return signatures


def _infer_class_count(state_dict: StateDict, spec: NetworkSpec) -> int:
    """Return the class count that the first predictor in `state_dict` implies, or else that of `spec`."""
    head = spec.heads[0]
    weight = state_dict.get(_get_predictor_key(head))
    class_count = 0 if weight is None else head.infer_class_count(len(weight))
    return class_count if class_count > 0 else spec.class_count


def read_pretrained(name: PathLike, model_def: PathLike | None, class_path: PathLike | None) -> PretrainedWeights:
    """Read a weights file like `load_model`, but accept a partial file and a class count other than the cfg's."""
    path = resolve_weights_path(name)
    weights = read_torch_weights(path)
    if isinstance(weights, Checkpoint):
        model = weights.model
        spec = model.network.spec
        names = model.names if class_path is None else load_class_names(class_path, spec.class_count)
        state_dict = model.network.state_dict()
        return PretrainedWeights(path, spec, state_dict, names, model.resize, model.tile, model.image_record)
    cfg_path = find_cfg(path, model_def)
    spec = load_spec(cfg_path, class_count=1)
    with suppress(InputError):  # `classes` may have been edited without updating `filters`.
        spec = load_spec(cfg_path)
    if weights is not None:
        spec = load_spec(cfg_path, _infer_class_count(weights, spec))
        return PretrainedWeights(path, spec, weights, find_class_names(path, spec.class_count, class_path), "pad")
    file = read_weights(path, spec, allow_partial=True, allow_other_class_count=True)
    names = find_class_names(path, file.spec.class_count, class_path) if file.cutoff is None else None
    state_dict = {key: torch.from_numpy(array) for key, array in file.tensors.items()}
    return PretrainedWeights(path, file.spec, state_dict, names, read_settings(file.spec.net)["resize"])


def _copy_layer(source: StateDict, destination: StateDict) -> bool:
    """Copy the tensors of one layer if all shapes match, and return whether they did."""
    if any(source[key].shape != tensor.shape for key, tensor in destination.items()):
        return False
    for key, tensor in destination.items():
        tensor.copy_(source[key])
    return True


def _copy_predictor(source: StateDict, destination: StateDict, head: HeadSpec, class_map: dict[int, int]) -> bool:
    """Copy the box, objectness and `class_map` channels of each anchor, and return whether that was possible."""
    if any(source[key].shape[1:] != tensor.shape[1:] for key, tensor in destination.items()):
        return False
    offset = head.class_offset
    destination_channels = [*range(offset), *(offset + class_id for class_id in class_map)]
    source_channels = [*range(offset), *(offset + class_id for class_id in class_map.values())]
    for key, tensor in destination.items():
        values = source[key].unflatten(0, (len(head.mask), -1))[:, source_channels]
        tensor.unflatten(0, (len(head.mask), -1))[:, destination_channels] = values.to(tensor)
    return True


def _format_ranges(indices: list[int], all_indices: list[int]) -> str:
    """Format `indices` like "0-14, 18", merging those that are adjacent in `all_indices`."""
    runs = [list(run) for is_selected, run in groupby(all_indices, set(indices).__contains__) if is_selected]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@torch.no_grad()
def transfer_weights(
    source: PretrainedWeights, network: Darknet, class_map: dict[int, int], names: list[str]
) -> tuple[list[int], str]:
    """Copy every layer of matching shape into `network`, and the predictor channels that remain valid.

    Args:
        source: The pretrained weights.
        network: The network to modify in place.
        class_map: The result of `source.match_classes`.
        names: Class names of `network`, for the report.

    Returns:
        The indices of the loaded layers, and a report for the user.
    """
    head_by_predictor = {head.predictor_index: head for head in network.spec.heads}
    reuses_heads = source.has_compatible_heads(network.spec)
    loaded_indices = []
    weighted_indices = []
    for index, module in enumerate(network.module_list):
        layer_state = module.state_dict(prefix=f"module_list.{index}.")
        layer_state = {key: tensor for key, tensor in layer_state.items() if tensor.is_floating_point()}
        if not layer_state:
            continue
        weighted_indices.append(index)
        if not layer_state.keys() <= source.state_dict.keys():
            continue
        if index in head_by_predictor:
            head = head_by_predictor[index]
            is_loaded = reuses_heads and _copy_predictor(source.state_dict, layer_state, head, class_map)
        else:
            is_loaded = _copy_layer(source.state_dict, layer_state)
        if is_loaded:
            loaded_indices.append(index)
    if not loaded_indices:
        raise InputError(f"No layer of {source.path} matches {network.spec.net.source}. Check --model_def.")

    lines = [
        f"Loaded {len(loaded_indices)} of {len(weighted_indices)} weighted layers from {source.path}: "
        f"{_format_ranges(loaded_indices, weighted_indices)}."
    ]
    if skipped_indices := [index for index in weighted_indices if index not in loaded_indices]:
        lines.append(f"Not loaded, and trained from scratch: {_format_ranges(skipped_indices, weighted_indices)}.")
    if reuses_heads:
        mapped_names = format_truncated_list(["boxes", "objectness", *(names[class_id] for class_id in class_map)])
        lines.append(f"The heads keep the output channels of {mapped_names}.")
        if new_names := [name for class_id, name in enumerate(names) if class_id not in class_map]:
            lines.append(f"New output channels are initialized for {format_truncated_list(new_names)}.")
    return loaded_indices, "\n".join(lines)
