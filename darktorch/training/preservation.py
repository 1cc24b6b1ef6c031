"""The setup of a run with *preserved classes*: pretrained classes that it keeps, and that have no training boxes."""

import logging
import time
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from darktorch.darknet.layers import INPUT_INDEX
from darktorch.darknet.spec import NetworkSpec
from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import DatasetIndex
from darktorch.errors import InputError, format_truncated_list
from darktorch.formatting import format_count
from darktorch.imaging.boxes import compute_iou
from darktorch.imaging.images import UnreadableImageError
from darktorch.inference.detector import Detector
from darktorch.model.checkpoint import StateDict, TrainedModel, build_network_from_state_dict
from darktorch.model.network import Darknet
from darktorch.model.transfer import PretrainedWeights
from darktorch.training.config import TrainConfig
from darktorch.training.distributed import DistributedContext

logger = logging.getLogger(__name__)

# For finding the pretrained classes that a new class resembles:
MAX_IMAGES_PER_CLASS = 32
MIN_SCORE = 0.003
MIN_IOU = 0.5
MAX_TIME_FRACTION = 0.05  # of the remaining time


@dataclass(frozen=True)
class Preservation:
    """What a run stores about its *starting model*, the pretrained model with its own class list."""

    weights: StateDict  # of the starting model
    # [classes, starting classes]: each class's logit as a linear combination of the starting model's. A row is one-hot
    # for a pretrained class. For a new class it sums to 1 if `is_constrained`, and is 0 otherwise.
    class_matrix: Tensor
    class_ids: list[int]  # of the preserved classes
    new_class_ids: list[int]
    # Whether the run also freezes the shared layers and all batch norm statistics, and keeps the resize mode.
    is_constrained: bool

    @property
    def starting_class_ids(self) -> list[int]:
        """The IDs of the preserved classes in the starting model."""
        return self.class_matrix[self.class_ids].argmax(1).tolist()

    def build_starting_network(self, spec: NetworkSpec) -> Darknet:
        """Build the starting model's network at the input size of `spec`, which is the run's."""
        network = Darknet(spec.with_class_count(self.class_matrix.shape[1]))
        network.load_state_dict(self.weights, strict=False)
        return network

    def build_starting_model(self, model: TrainedModel) -> TrainedModel:
        """Build the starting model, with the preprocessing of the run's `model` and without class names."""
        return replace(model, network=self.build_starting_network(model.network.spec), names=None)

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_dict(cls, stored: dict[str, Any] | None) -> Self | None:
        return None if stored is None else cls(**stored)


def plan_preservation(
    config: TrainConfig,
    spec: NetworkSpec,
    pretrained: PretrainedWeights | None,
    dataset: DatasetIndex,
    annotations: AnnotationTable,
) -> Preservation | None:
    """Return the run's `Preservation`, without the rows of new classes, or None if it has no preserved classes."""
    if pretrained is None:
        return None
    class_map = pretrained.match_classes(spec, dataset.names if dataset.has_class_names else None)
    class_ids = sorted(class_map.keys() - set(np.unique(annotations.objects["class_id"]).tolist()))
    if not class_ids and not config.add_classes:
        return None
    names_text = format_truncated_list([dataset.names[class_id] for class_id in class_ids])
    if config.fit_anchors or not pretrained.has_same_layers(spec):
        option = "--fit_anchors" if config.fit_anchors else f"--model_def {config.model_def}"
        cause = f"{option} changes the network of {pretrained.path}"
        if config.add_classes:
            raise InputError(f"--add_classes cannot preserve the pretrained classes, because {cause}. Omit one.")
        logger.warning(f"These classes have no training boxes, and cannot be preserved because {cause}: {names_text}.")
        return None
    if not class_ids:
        return None
    class_matrix = torch.zeros(spec.class_count, pretrained.spec.class_count)
    class_matrix[list(class_map), list(class_map.values())] = 1
    # Constraining a run for a few absent classes would cost its labelled classes more than it saves.
    is_constrained = config.preserve_classes and (config.add_classes or 2 * len(class_ids) > spec.class_count)
    text = f"The training data has no boxes of {format_count(len(class_ids), 'pretrained class')} ({names_text})."
    if config.preserve_classes:
        logger.info(f"{text} They are preserved by distillation from {pretrained.path.name}.")
    else:
        logger.warning(f"{text} With --preserve_classes False, their objects are trained as background.")
    starting_spec = spec.with_class_count(pretrained.spec.class_count)
    return Preservation(
        weights=dict(build_network_from_state_dict(starting_spec, pretrained.state_dict, pretrained.path).state_dict()),
        class_matrix=class_matrix,
        class_ids=class_ids,
        new_class_ids=[class_id for class_id in range(spec.class_count) if class_id not in class_map],
        is_constrained=is_constrained,
    )


def count_shared_layers(spec: NetworkSpec) -> int:
    """Return 1 + the index of the last layer on which all predictors depend."""
    ancestors: dict[int, set[int]] = {INPUT_INDEX: set()}
    for layer in spec.layers:
        ancestors[layer.index] = set(layer.inputs).union(*(ancestors[source] for source in layer.inputs))
    return 1 + max(set.intersection(*(ancestors[index] for index in spec.predictor_indices)))


def freeze_shared_layers(config: TrainConfig, spec: NetworkSpec, preservation: Preservation | None) -> TrainConfig:
    """Set `freeze` for a new constrained run that has none. The stored options then apply on resuming."""
    if preservation is None or not preservation.is_constrained or config.freeze is not None:
        return config
    layer_count = max(count_shared_layers(spec), spec.count_frozen_layers())
    logger.info(
        f"For the preserved classes, the {layer_count} layers that all heads share are frozen. --freeze overrides it."
    )
    return replace(config, freeze=layer_count)


def _sample_images(annotations: AnnotationTable, class_ids: list[int]) -> list[int]:
    """Return up to MAX_IMAGES_PER_CLASS image indices for each class, alternating between the classes."""
    objects = annotations.objects
    rng = np.random.default_rng(0)
    indices_by_class = [
        rng.permutation(np.unique(objects["image"][objects["class_id"] == class_id]))[:MAX_IMAGES_PER_CLASS].tolist()
        for class_id in class_ids
    ]
    return list(
        dict.fromkeys(index for group in zip_longest(*indices_by_class) for index in group if index is not None)
    )


def _sum_class_scores(
    detector: Detector, annotations: AnnotationTable, class_ids: list[int], deadline: float
) -> np.ndarray:
    """Return [len(class_ids), detector's classes]: the best score on each object, summed over a class's objects."""
    row_by_class_id = {class_id: row for row, class_id in enumerate(class_ids)}
    score_sums = np.zeros((len(class_ids), len(detector.class_names)))
    image_indices = _sample_images(annotations, class_ids)
    predictions = detector.predict_instances(annotations.paths[index] for index in image_indices)
    for image_index, prediction in zip(image_indices, predictions):
        if not isinstance(prediction, UnreadableImageError):
            instances = prediction.instances
            objects = annotations.get_objects(image_index)
            for label in objects[np.isin(objects["class_id"], class_ids)]:
                is_match = compute_iou(instances.boxes, label["box"]) >= MIN_IOU
                scores = np.zeros(score_sums.shape[1])
                np.maximum.at(scores, instances.class_ids[is_match], instances.scores[is_match])
                score_sums[row_by_class_id[label["class_id"]]] += scores
        if time.monotonic() > deadline:
            break
    return score_sums


@torch.no_grad()
def initialize_new_classes(
    preservation: Preservation,
    model: TrainedModel,
    annotations: AnnotationTable,
    distributed: DistributedContext,
    deadline: float,
) -> None:
    """Initialize each new class as the mean of the pretrained classes, weighted by their scores on its objects.

    Images of a new class rarely show other objects, so a randomly initialized class would learn to detect any object.
    The pretrained channels already reject them. This modifies `model` and `preservation.class_matrix` in place.

    Args:
        preservation: The result of `plan_preservation`.
        model: The initial model.
        annotations: Of the whole training images.
        distributed: Every rank must call this, and gets the same result.
        deadline: The end of the run on the monotonic clock, or infinity.
    """
    class_ids = preservation.new_class_ids
    network = model.network
    starting_model = preservation.build_starting_model(model)
    detector = Detector(starting_model, conf_thres=MIN_SCORE, device=distributed.device)
    start_time = time.monotonic()
    score_sums = _sum_class_scores(
        detector, annotations, class_ids, start_time + MAX_TIME_FRACTION * (deadline - start_time)
    )
    score_sums = distributed.broadcast_object(score_sums) + 1e-9  # Without any detection, all weights are equal.
    class_weights = torch.from_numpy(score_sums / score_sums.sum(1, keepdims=True)).float()
    preservation.class_matrix[class_ids] = class_weights
    for head in network.spec.heads:
        predictors = (each.module_list[head.predictor_index] for each in (network, starting_model.network))
        for parameter, starting_parameter in zip(*(predictor.parameters() for predictor in predictors)):
            source = starting_parameter.unflatten(0, (len(head.mask), -1))[:, head.class_offset :]
            destination = parameter.unflatten(0, (len(head.mask), -1))[:, head.class_offset :]
            destination[:, class_ids] = torch.einsum("ns,as...->an...", class_weights, source)
