"""The defaults of a run that starts from bundled weights: its input size and its frozen layers."""

import logging
import math
from dataclasses import replace

import numpy as np
import torch

from darktorch.darknet.spec import NetworkSpec
from darktorch.datasets.annotations import AnnotationTable
from darktorch.imaging.resize import round_up
from darktorch.model.transfer import PretrainedWeights
from darktorch.training.config import TrainConfig
from darktorch.training.distributed import DistributedContext

logger = logging.getLogger(__name__)

MIN_INPUT_SIDE = 256
MAX_INPUT_SIDE = 640
OBJECT_SIZE_QUANTILE = 0.25
TARGET_OBJECT_SIDE = 32  # input pixels, for the object at that quantile
TARGET_EPOCH_COUNT = 8
MIN_IMAGES_PER_EPOCH = 500  # A smaller data set needs as many steps as one of this size.
# Training throughput, in multiply-accumulates of full-size forward passes per second. These are constants, not
# timings, so that equal commands select equal sizes.
CPU_THREAD_THROUGHPUT = 3e10
GPU_THROUGHPUT = 2e12
MAX_FROZEN_STRIDE = 8


def uses_bundled_recipe(config: TrainConfig, spec: NetworkSpec, pretrained: PretrainedWeights | None) -> bool:
    """Return whether this module's defaults apply. With an edited cfg, they could freeze a random layer."""
    if pretrained is None or not pretrained.is_bundled or config.recipe != "auto":
        return False
    return pretrained.has_same_layers(spec) and not spec.count_frozen_layers()


def compute_input_side(spec: NetworkSpec, annotations: AnnotationTable, mac_budget: float | None) -> int:
    """Return the geometric mean of the input side that the objects need and the side that the budget allows.

    Args:
        spec: The network, with a square input.
        annotations: Of the training images.
        mac_budget: The product of throughput and time limit. With None, the budget allows the side of `spec`.
    """
    image_sides = annotations.sizes.max(1)
    boxes = annotations.get_clipped_boxes()
    object_fractions = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)) / image_sides[annotations.objects["image"]]
    required_side = TARGET_OBJECT_SIDE / max(np.quantile(object_fractions, OBJECT_SIZE_QUANTILE), 1e-6)
    affordable_side = float(max(spec.input_size))
    if mac_budget is not None:
        sample_count = TARGET_EPOCH_COUNT * max(len(annotations), MIN_IMAGES_PER_EPOCH)
        affordable_side *= math.sqrt(mac_budget / (sample_count * spec.mac_count))
    side = min(math.sqrt(required_side * affordable_side), MAX_INPUT_SIDE, np.median(image_sides))
    return round_up(max(side, MIN_INPUT_SIDE) - spec.stride / 2, spec.stride)


def fit_input_size(
    config: TrainConfig, spec: NetworkSpec, annotations: AnnotationTable, distributed: DistributedContext
) -> NetworkSpec:
    """Return `spec` at the input size that suits `annotations` and --time_limit, unless --img_size is given."""
    if config.img_size is not None or not len(annotations.objects):
        return spec
    if distributed.device.type == "cuda":
        mac_budget: float | None = (config.time_limit or math.inf) * GPU_THROUGHPUT * distributed.world_size
    else:
        thread_count = torch.get_num_threads() * distributed.world_size
        mac_budget = config.time_limit and config.time_limit * CPU_THREAD_THROUGHPUT * thread_count
    side = distributed.broadcast_object(compute_input_side(spec, annotations, mac_budget))
    reason = "the sizes of the objects and --time_limit" if config.time_limit else "the sizes of the objects"
    logger.info(f"The input size is {side}x{side}, for {reason}. --img_size overrides it.")
    return spec.with_size(side)


def freeze_stem(config: TrainConfig, spec: NetworkSpec, device: torch.device) -> TrainConfig:
    """On a CPU without --freeze, freeze the layers of the largest feature maps, whose backward pass is the slowest."""
    if config.freeze is not None or device.type != "cpu":
        return config
    layer_count = next(layer.index for layer in spec.layers if layer.output_stride[0] > MAX_FROZEN_STRIDE)
    return replace(config, freeze=layer_count)
