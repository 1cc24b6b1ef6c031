"""Hyperparameters, in order of precedence from the user's options, the cfg's keys and the size of the data set."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from darktorch.darknet.cfg import Section
from darktorch.darknet.spec import NetworkSpec
from darktorch.darknet.weights import is_darknet_compatible
from darktorch.data.augment import AugmentationConfig
from darktorch.datasets.annotations import AnnotationTable
from darktorch.imaging.resize import Resizer
from darktorch.model.heads.dynamic_assignment import is_anchor_free
from darktorch.training.config import TrainConfig
from darktorch.training.schedule import POLICY_KEYS, Schedule, build_auto_schedule, build_cfg_schedule

# The keys of [net] that every recipe reads, and the additional ones that `--recipe cfg` reads.
COMMON_KEYS = ("width", "height", "channels", "letter_box", "flip", "hue", "saturation", "exposure", "mosaic", "angle")
CFG_RECIPE_KEYS = (
    *("batch", "subdivisions", "learning_rate", "momentum", "decay", "decay_all", "adam", "B1", "B2", "ema_alpha"),
    *("max_batches", "epochs", "burn_in", "power", "policy", "ssd_crops"),
)
STRETCH_PROBABILITY = 0.25
MIN_PROGRESSIVE_SIDE = 192  # pixels; the mosaic cells of a smaller input hold too little of each image
CROP_SIDE_PER_BOX_SIDE = 3  # for a box at the 95th percentile
EQUIVALENT_IMAGES_PER_SECOND = 2  # the data set size whose batch size a time limit on a CPU implies


class BatchSizes(NamedTuple):
    batch_size: int  # images in one forward pass of one rank
    global_batch_size: int  # images in one optimizer step, over all micro-batches and ranks


@dataclass(frozen=True)
class Hyperparameters:
    optimizer_name: str  # "Muon", "Adam" or "SGD"
    lr: float  # the peak learning rate
    betas: tuple[float, float]  # SGD uses the first as its momentum
    weight_decay: float
    decay_all_parameters: bool  # biases and batch norm too
    ema_decay: float  # the maximum; 0 disables averaging
    schedule: Schedule
    batch_size: int  # before any reduction to fit in memory
    global_batch_size: int
    total_steps: float  # infinite if only the time limit ends the run
    augmentation: AugmentationConfig
    rectangular_batches: bool  # inputs have the aspect ratio of their images
    progressive_resize: bool  # the input size increases during the run
    unused_keys: list[str]  # of [net]
    resolution_scales: tuple[float, float]  # of the input's sides, at the start and the end of progressive resizing


def _build_augmentation_config(config: TrainConfig, spec: NetworkSpec) -> AugmentationConfig:
    net = spec.net
    defaults = AugmentationConfig()
    color_strength = 1 if config.colour is None else config.colour
    # Darknet moves each edge by up to `jitter`, which both scales and shifts the image.
    jitter = spec.last_head_section.get_float("jitter", 3 * defaults.shift, 0)
    augmentation = AugmentationConfig(
        flip=defaults.flip * bool(net.get_int("flip", 1, minimum=0)),
        rotation=net.get_float("angle", defaults.rotation, 0),
        scale=max(defaults.scale * jitter / (3 * defaults.shift), spec.last_head_section.get_float("resize", 1, 0) - 1),
        shift=jitter / 3,
        hue=net.get_float("hue", defaults.hue, 0) * color_strength,
        saturation=net.get_float("saturation", defaults.saturation, 0.01) ** color_strength,
        exposure=net.get_float("exposure", defaults.exposure, 0.01) ** color_strength,
        mosaic=defaults.mosaic * bool(net.get_int("mosaic", 1, minimum=0)),
        # Several runtimes of .weights files stretch every image, whatever letter_box says.
        stretch=STRETCH_PROBABILITY if is_darknet_compatible(spec) and not config.tile else 0,
    )
    option_names = ("flip", "vertical_flip", "rotation", "scale", "shift", "mosaic", "stretch")
    overrides = {name: getattr(config, name) for name in option_names if getattr(config, name) is not None}
    if config.recipe == "cfg" and net.get_bool("ssd_crops") and not overrides.keys() & {"scale", "shift", "mosaic"}:
        augmentation = replace(augmentation, ssd_crops=True, scale=0, shift=0, mosaic=0)
    return replace(augmentation, **overrides)


def _get_default_batch_sizes(config: TrainConfig, net: Section, image_count: int, on_cpu: bool) -> BatchSizes:
    if config.recipe == "cfg":
        global_size = net.get_int("batch", 1)
        return BatchSizes(max(1, global_size // net.get_int("subdivisions", 1)), global_size)
    # A small data set gains more from many steps than from low-variance gradients.
    if on_cpu and config.time_limit:  # So does a run that is too short for many epochs.
        image_count = min(image_count, round(config.time_limit * EQUIVALENT_IMAGES_PER_SECOND))
    global_size = 8 if image_count < 2000 else 16 if image_count < 10_000 else 32 if image_count < 50_000 else 64
    if not on_cpu and image_count >= 500:  # A GPU step of few images is bound by kernel latency.
        global_size = min(2 * global_size, 64)
    return BatchSizes(8 if on_cpu else global_size, global_size)  # Larger micro-batches are no faster on a CPU.


def _resolve_batch_sizes(config: TrainConfig, defaults: BatchSizes, world_size: int) -> BatchSizes:
    """Apply --batch_size and --gradient_accumulations to `defaults`."""
    batch_size = config.batch_size or min(defaults.batch_size, math.ceil(defaults.global_batch_size / world_size))
    if config.gradient_accumulations is not None:
        accumulation_count = config.gradient_accumulations
    elif config.batch_size and config.recipe == "auto":
        accumulation_count = 1
    else:
        accumulation_count = max(round(defaults.global_batch_size / batch_size / world_size), 1)
    return BatchSizes(batch_size, batch_size * accumulation_count * world_size)


def _get_total_steps(config: TrainConfig, net: Section, image_count: int, steps_per_epoch: int) -> float:
    if config.epochs:
        return config.epochs * steps_per_epoch
    if config.recipe == "cfg":
        return net.get_int("epochs") * steps_per_epoch if "epochs" in net.options else net.get_int("max_batches")
    if config.time_limit:
        return math.inf
    return min(max(round(30_000 / image_count), 100), 300) * steps_per_epoch


def _get_resolution_scales(spec: NetworkSpec, annotations: AnnotationTable, on_cpu: bool) -> tuple[float, float]:
    """Smaller inputs are crops at the objects' full scale, so images of only small objects never need the full size."""
    short_side = min(spec.input_size)
    final_scale = 1.0
    if on_cpu and spec.has_anchors and is_anchor_free(spec.heads):
        box_sides = annotations.get_resized_box_sizes(Resizer(spec.input_size, "fit")).max(1)
        final_scale = float(np.clip(CROP_SIDE_PER_BOX_SIDE * np.quantile(box_sides, 0.95) / short_side, 0.5, 1))
    initial_scale = float(np.clip(MIN_PROGRESSIVE_SIDE / short_side, final_scale / 2, 0.75))
    return initial_scale, max(initial_scale, final_scale)


def _find_unused_keys(config: TrainConfig, net: Section) -> list[str]:
    used_keys = set(COMMON_KEYS)
    if config.recipe == "cfg":
        used_keys.update(CFG_RECIPE_KEYS, POLICY_KEYS.get(net.options.get("policy", ""), ()))
    return [key for key in net.options if key not in used_keys]


def build_hyperparameters(
    config: TrainConfig,
    spec: NetworkSpec,
    annotations: AnnotationTable,
    world_size: int,
    on_cpu: bool,
    resumed_batch_sizes: BatchSizes | None = None,
) -> Hyperparameters:
    """Resolve every hyperparameter of a run.

    Args:
        config: The user's options.
        spec: The network, whose cfg supplies the augmentation and, with `--recipe cfg`, the optimizer and schedule.
        annotations: Of the training images.
        world_size: The number of processes.
        on_cpu: Whether the device is a CPU.
        resumed_batch_sizes: The sizes of a resumed run, which replace the derived ones.
    """
    net = spec.net
    image_count = len(annotations)
    default_sizes = _get_default_batch_sizes(config, net, image_count, on_cpu)
    batch_sizes = resumed_batch_sizes or _resolve_batch_sizes(config, default_sizes, world_size)
    steps_per_epoch = math.ceil(image_count / batch_sizes.global_batch_size)
    augmentation = _build_augmentation_config(config, spec)
    cfg_allows_resize = bool(spec.last_head_section.get_float("random", 1)) and not augmentation.ssd_crops
    hyperparameters = Hyperparameters(
        optimizer_name="Muon",
        lr=0.01 if config.lr is None else config.lr,
        betas=(0.9, 0.99),
        weight_decay=0.1,
        decay_all_parameters=False,
        ema_decay=0.9998,
        schedule=build_auto_schedule(steps_per_epoch),
        batch_size=batch_sizes.batch_size,
        global_batch_size=batch_sizes.global_batch_size,
        total_steps=_get_total_steps(config, net, image_count, steps_per_epoch),
        augmentation=augmentation,
        rectangular_batches=config.multiscale_training is not False,
        progressive_resize=cfg_allows_resize if config.multiscale_training is None else config.multiscale_training,
        unused_keys=_find_unused_keys(config, net),
        resolution_scales=_get_resolution_scales(spec, annotations, on_cpu),
    )
    if config.recipe != "cfg":
        return hyperparameters
    uses_adam = net.get_bool("adam")
    return replace(
        hyperparameters,
        optimizer_name="Adam" if uses_adam else "SGD",
        lr=net.get_float("learning_rate", 0.001, 0) if config.lr is None else config.lr,
        betas=(net.get_float("B1" if uses_adam else "momentum", 0.9, 0), net.get_float("B2", 0.999, 0)),
        weight_decay=net.get_float("decay", 0.0001, 0),
        decay_all_parameters=net.get_bool("decay_all"),
        ema_decay=net.get_float("ema_alpha", 0, 0),
        schedule=build_cfg_schedule(net),
    )
