"""The network that a new run starts from: its cfg, its anchors and its initial weights."""

import logging
from pathlib import Path

import numpy as np
import torch

from darktorch.darknet.cfg import read_cfg
from darktorch.darknet.heads import format_anchors, get_declared_class_count
from darktorch.darknet.spec import NetworkSpec
from darktorch.darknet.weights import PRETRAINED_DIRECTORY
from darktorch.data.anchors import compute_anchor_recall, fit_spec_anchors, get_anchors
from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import DatasetIndex
from darktorch.files import BUNDLE, find_config
from darktorch.imaging.resize import Resizer, get_training_resize_mode
from darktorch.model.checkpoint import TrainedModel
from darktorch.model.heads.dynamic_assignment import is_anchor_free
from darktorch.model.network import Darknet
from darktorch.model.spec import load_spec
from darktorch.model.transfer import PretrainedWeights, read_pretrained, transfer_weights
from darktorch.training.config import TrainConfig
from darktorch.training.optimizer import compute_lr_multipliers

logger = logging.getLogger(__name__)

DEFAULT_NETWORK = "small"
FITTED_SCALE_X_Y = 2  # lets a cell be assigned objects whose centers are in adjacent cells
# The gain in anchor recall from which fitted anchors are used. At equal recall they match the boxes more closely,
# which helps a new head; pretrained box channels are tuned to their original anchors.
MIN_RECALL_GAIN_NEW_HEADS = -0.02
MIN_RECALL_GAIN_PRETRAINED_HEADS = 0.05
CONSTRAINED_PREDICTOR_MULTIPLIER = 1 / 8  # of the learning rate; preserved classes share box and objectness channels


def _find_bundled_weights(model_def: str) -> Path | None:
    cfg_path = find_config(model_def, ".cfg").resolve()
    weights_path = PRETRAINED_DIRECTORY / f"{cfg_path.stem}.pth"
    return weights_path if cfg_path.parent == BUNDLE / "config" and weights_path.is_file() else None


def read_initial_weights(config: TrainConfig) -> PretrainedWeights | None:
    """Read --pretrained_weights, which defaults to the weights of a bundled network that has any."""
    if _is_random_start(config):
        return None
    path = config.pretrained_weights or _find_bundled_weights(config.model_def or DEFAULT_NETWORK)
    return read_pretrained(path, config.model_def, config.class_path) if path else None


def _is_random_start(config: TrainConfig) -> bool:
    return (config.pretrained_weights or "").lower() == "none"


def load_training_spec(config: TrainConfig, pretrained: PretrainedWeights | None, class_count: int) -> NetworkSpec:
    """Load the network spec, with `class_count` classes and the requested input size."""
    if pretrained is not None and config.model_def is None:
        cfg_class_count = pretrained.spec.class_count
        spec = pretrained.spec.with_class_count(class_count)
    else:
        cfg_name = config.model_def or DEFAULT_NETWORK
        spec = load_spec(cfg_name, class_count)
        cfg_class_count = get_declared_class_count(read_cfg(cfg_name))
    if cfg_class_count != class_count:
        source = "the joint list's" if config.add_classes else "the data's"
        logger.info(f"The heads are resized from the cfg's {cfg_class_count} classes to {source} {class_count}.")
    # Images keep their aspect ratio unless the cfg sets letter_box=0 explicitly.
    return spec.with_size(config.img_size).with_net(letter_box=spec.net.get_int("letter_box", 1, minimum=0))


def _copy_anchors(spec: NetworkSpec, source: NetworkSpec) -> NetworkSpec:
    """Return `spec` with the anchors and `scale_x_y` of `source`, which pretrained box channels depend on."""
    anchors = [head.anchors for head in source.heads]
    scales = [head.scale_x_y for head in source.heads]
    is_same = anchors == [head.anchors for head in spec.heads] and scales == [head.scale_x_y for head in spec.heads]
    return spec if is_same else spec.with_anchors(anchors, scales)


def _fit_anchors(
    spec: NetworkSpec, box_sizes: np.ndarray, scale_x_y: float | None, min_recall_gain: float
) -> NetworkSpec:
    """Return `spec` with anchors fitted to [n, 2] `box_sizes`, unless the recall gains less than `min_recall_gain`."""
    fitted_spec = fit_spec_anchors(spec, box_sizes, scale_x_y)
    fitted_anchors = get_anchors(fitted_spec)
    recall = compute_anchor_recall(box_sizes, get_anchors(spec))
    fitted_recall = compute_anchor_recall(box_sizes, fitted_anchors)
    if fitted_recall - recall < min_recall_gain:
        logger.info(f"The anchors are kept. They cover {recall:.1%} of the boxes, and fitted ones {fitted_recall:.1%}.")
        if scale_x_y is None:
            return spec
        return spec.with_anchors([head.anchors for head in spec.heads], [scale_x_y] * len(spec.heads))
    logger.info(
        f"Anchors fitted to the data: {format_anchors(sorted(fitted_anchors.round().tolist(), key=np.prod))}. "
        f"They cover {fitted_recall:.1%} of its boxes, and the cfg's {recall:.1%}."
    )
    return fitted_spec


def _select_anchors(
    spec: NetworkSpec,
    box_sizes: np.ndarray,
    fit_anchors: bool | None,
    head_source: NetworkSpec | None,
    reuses_classes: bool,
) -> NetworkSpec:
    """Return `spec` with the cfg's anchors, pretrained ones or fitted ones.

    Args:
        spec: The network to train.
        box_sizes: [n, 2] widths and heights of the training boxes, in input pixels.
        fit_anchors: The value of --fit_anchors. None fits them only where they suit the boxes better.
        head_source: The network whose box and objectness channels are reused, if any.
        reuses_classes: Whether class channels are reused too.
    """
    if not spec.has_anchors:
        return spec
    if head_source is not None:
        spec = _copy_anchors(spec, head_source)
    keeps_decoding = reuses_classes or is_anchor_free(spec.heads)
    if fit_anchors is False or (fit_anchors is None and keeps_decoding):
        return spec
    min_gain = MIN_RECALL_GAIN_PRETRAINED_HEADS if head_source else MIN_RECALL_GAIN_NEW_HEADS
    return _fit_anchors(spec, box_sizes, None if keeps_decoding else FITTED_SCALE_X_Y, -1 if fit_anchors else min_gain)


def initialize_model(
    config: TrainConfig,
    spec: NetworkSpec,
    pretrained: PretrainedWeights | None,
    dataset: DatasetIndex,
    annotations: AnnotationTable,
    is_constrained: bool = False,
) -> tuple[TrainedModel, list[float]]:
    """Return the initial model, and the learning-rate multiplier of each layer.

    `is_constrained` is the field of the run's `Preservation`.
    """
    if pretrained is not None and is_constrained:  # Another resize mode alone can cost a tenth of the pretrained mAP.
        spec = spec.with_net(letter_box=int(pretrained.resize not in ("stretch", "squash")))
    class_names = dataset.names if dataset.has_class_names else None
    resize_mode = get_training_resize_mode(spec.net.get_bool("letter_box"))
    reused_classes = pretrained.match_classes(spec, class_names) if pretrained else {}
    box_sizes = annotations.get_resized_box_sizes(Resizer(spec.input_size, resize_mode))
    head_source = pretrained.spec if pretrained and pretrained.has_compatible_heads(spec) else None
    spec = _select_anchors(spec, box_sizes, config.fit_anchors, head_source, bool(reused_classes))
    torch.manual_seed(config.seed)
    network = Darknet(spec)
    if config.recipe == "auto":
        network.scale_predictors()
    pretrained_indices: set[int] = set()
    if pretrained is not None:
        loaded_indices, transfer_report = transfer_weights(pretrained, network, reused_classes, dataset.names)
        logger.info(transfer_report)
        has_new_classes = len(reused_classes) < spec.class_count  # Their channels need the full learning rate.
        pretrained_indices = set(loaded_indices) - (spec.predictor_indices if has_new_classes else set())
    backbone = network.backbone
    if backbone and backbone.spec.pretrained and 0 not in pretrained_indices and not _is_random_start(config):
        logger.info(f"Loading the pretrained {backbone.spec.model_name}. It is downloaded on first use.")
        backbone.load_pretrained()
        pretrained_indices.add(0)
    model = TrainedModel(network, class_names, resize_mode)
    if config.recipe != "auto":
        return model, [1.0] * len(spec.layers)
    if not is_constrained:
        return model, compute_lr_multipliers(network, pretrained_indices)
    lr_multipliers = compute_lr_multipliers(network, pretrained_indices - spec.predictor_indices)
    for index in spec.predictor_indices:
        lr_multipliers[index] *= CONSTRAINED_PREDICTOR_MULTIPLIER
    return model, lr_multipliers
