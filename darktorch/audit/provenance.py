"""Which images a model may have memorized, and the initial weights of fold models that have memorized none."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from darktorch.darknet.weights import PRETRAINED_DIRECTORY, resolve_weights_path
from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import DatasetIndex, load_split
from darktorch.datasets.groups import group_related_images
from darktorch.datasets.image_record import ImageRecord
from darktorch.errors import InputError
from darktorch.evaluation.selection import find_trained_images
from darktorch.files import PathLike, write_text
from darktorch.model.checkpoint import StateDict, TrainedModel
from darktorch.model.network import Darknet
from darktorch.model.spec import load_spec
from darktorch.model.transfer import read_pretrained
from darktorch.names import match_names

logger = logging.getLogger(__name__)

# The options of the audited model's run that depend on the data, such as a flip that would change a class.
_INHERITED_OPTIONS = ("flip", "vertical_flip", "rotation", "scale", "shift", "colour", "mosaic", "stretch")
_MIN_SHARED_TENSOR_FRACTION = 0.8  # of initial weights that fit a network; the predictors depend on the class count


def has_image_digests(record: ImageRecord | None) -> bool:
    return record is not None and record.version1_dataset_path is None


@dataclass
class AuditedImages:
    """The images of all splits of a data set."""

    data_paths: list[str]
    unlabelled: str | None
    dataset: DatasetIndex
    annotations: AnnotationTable

    @cached_property
    def group_ids(self) -> np.ndarray:
        return group_related_images(self.annotations, self.dataset.image_fingerprints)

    @cached_property
    def _train_split_mask(self) -> np.ndarray:
        """All true for data without splits."""
        _, train = load_split(self.data_paths, "train", unlabelled=self.unlabelled)
        return np.isin(self.annotations.paths, train.paths)

    def are_classes_known(self, names: list[str] | None, class_count: int) -> bool:
        """Return whether a model with `class_count` classes named `names` has every class that is annotated."""
        if names is None or not self.dataset.has_class_names:
            return class_count == len(self.dataset.names)
        model_ids = match_names(self.dataset.names, names)
        return all(model_ids[class_id] is not None for class_id in np.unique(self.annotations.objects["class_id"]))

    def find_seen_images(self, record: ImageRecord | None, are_classes_known: bool) -> np.ndarray:
        """Return the mask of a model's training images and their near-duplicates.

        A model without image digests is assumed to be trained on the training split if it has the data's classes.
        """
        if record is not None and has_image_digests(record):
            trained_mask = find_trained_images(self.dataset, self.annotations, record)
        else:
            trained_mask = self._train_split_mask if are_classes_known else np.zeros(len(self.annotations), bool)
        return np.isin(self.group_ids, self.group_ids[trained_mask]) if trained_mask.any() else trained_mask


def _fits_network(state_dict: StateDict, network_state_dict: StateDict) -> bool:
    shapes = {key: tensor.shape for key, tensor in network_state_dict.items()}
    shared_count = sum(shapes.get(key) == tensor.shape for key, tensor in state_dict.items())
    return shared_count > _MIN_SHARED_TENSOR_FRACTION * len(state_dict)


def _find_initial_weights(
    candidates: list[tuple[PathLike, PathLike | None]], cfg_path: Path, network: Darknet, images: AuditedImages
) -> dict[str, Any]:
    """Return the `train` options of the first (weights, class_path) that fits `network` and has seen no image."""
    for path, class_path in candidates:
        try:
            weights = read_pretrained(resolve_weights_path(path), cfg_path, class_path)
        except InputError:  # The file has moved since the run, or it belongs to another network.
            continue
        has_predictors = weights.has_compatible_heads(weights.spec)
        are_classes_known = has_predictors and images.are_classes_known(weights.names, weights.spec.class_count)
        if weights.is_bundled:  # They were trained on COCO, so sharing only some of its classes implies nothing.
            are_classes_known &= len(images.dataset.names) == weights.spec.class_count
        fits_network = _fits_network(weights.state_dict, network.state_dict())
        if fits_network and not images.find_seen_images(weights.image_record, are_classes_known).any():
            return {"pretrained_weights": weights.path, "class_path": class_path}
    return {}


def build_fold_options(
    model: TrainedModel,
    weights_path: PathLike,
    class_path: PathLike | None,
    fold_model_def: PathLike | None,
    images: AuditedImages,
    directory: Path,
) -> dict[str, Any]:
    """Return the `train` options of the fold models.

    Their initial weights are the first of these that fits the network and was not trained on `images`: the audited
    model, the initial weights of its run, and the bundled weights.

    Args:
        model: The audited model, which supplies the network, the tile size and the augmentation.
        weights_path: The file of `model`.
        class_path: The class names of `weights_path`, if it stores none.
        fold_model_def: A cfg that replaces the network of `model`.
        images: The audited images.
        directory: A temporary directory for the cfg.
    """
    network = model.network if fold_model_def is None else Darknet(load_spec(fold_model_def, len(images.dataset.names)))
    write_text(cfg_path := directory / "fold.cfg", network.spec.to_cfg_text())
    settings = model.run_metadata.get("settings") or {}
    options = {name: settings.get(name) for name in _INHERITED_OPTIONS}
    options |= {"model_def": cfg_path, "tile": model.tile or False}
    candidates: list[tuple[PathLike, PathLike | None]] = [(weights_path, class_path)]
    run_weights = settings.get("pretrained_weights")
    if run_weights and run_weights.lower() != "none":
        candidates.append((run_weights, settings.get("class_path")))
    elif run_weights and fold_model_def is None:
        options["pretrained_weights"] = "none"  # The run did not download a backbone, so the folds do not either.
    candidates += [(path, None) for path in sorted(PRETRAINED_DIRECTORY.glob("*.pth"))]
    initial_options = _find_initial_weights(candidates, cfg_path, network, images)
    loads_backbone = network.backbone and network.backbone.spec.pretrained and "pretrained_weights" not in options
    default_source = "a pretrained backbone" if loads_backbone else "random weights"
    logger.info(f"The fold models start from {initial_options.get('pretrained_weights', default_source)}.")
    return options | initial_options
