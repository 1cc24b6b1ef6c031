"""Training on a CPU with a frozen vision transformer, whose features are computed once, before the first step."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from darktorch.data.batches import BatchLoader
from darktorch.data.class_balance import ClassBalancedSampler
from darktorch.data.color import apply_color_jitter
from darktorch.data.feature_batches import FeatureSample
from darktorch.data.image_cache import get_default_cache_budget
from darktorch.data.resample import resample_image
from darktorch.datasets.annotations import AnnotationTable
from darktorch.evaluation.result import sort_for_scoring
from darktorch.files import MEGABYTE
from darktorch.formatting import format_count, format_duration
from darktorch.imaging.boxes import xywh_to_xyxy
from darktorch.imaging.resize import Resizer
from darktorch.inference.backends.pytorch import to_input_tensor
from darktorch.inference.detector import Detector
from darktorch.model.checkpoint import TrainedModel
from darktorch.model.transformer import OutputCache
from darktorch.progress import create_progress_bar
from darktorch.training.factory import TrainerFactory
from darktorch.training.feature_budget import FeatureCost, select_input_size

logger = logging.getLogger(__name__)

FEATURE_TIME_FRACTION = 0.5  # of the time that remains of --time_limit; the heads are trained in the rest
MAX_RESUMED_TIME_FRACTION = 0.8
MAX_VALID_MEMORY_FRACTION = 0.75
# Augmented copies of the images are cached until either limit is reached.
MAX_SAMPLES_PER_IMAGE = 16
MAX_SAMPLES_WITH_COPIES = 3000
MIN_SAMPLE_COUNT = 8  # cached even if no time or memory remains
AUGMENTATION_PROGRESS = 0.5  # the point of a run whose augmentation the copies get


def _measure_cost(model: TrainedModel, annotations: AnnotationTable) -> FeatureCost:
    """Time the backbone on a blank image with the median aspect ratio of `annotations`."""
    network = model.network
    spec = network.spec
    assert network.transformer is not None
    resizer = Resizer(spec.input_size, model.resize, spec.stride)
    elongations = annotations.sizes.max(1) / annotations.sizes.min(1)
    image_size = annotations[int(np.argsort(elongations)[len(elongations) // 2])].size
    width, height = resizer.get_transform(image_size).padded_size
    durations = []
    for _ in range(2):  # The first call includes warm-up.
        start_time = time.monotonic()
        network.transformer(torch.zeros(1, spec.input_shape.channels, height, width))
        durations.append(time.monotonic() - start_time)
    return FeatureCost(
        resizer=resizer,
        image_size=image_size,
        patch_size=network.transformer.stride,
        embedding_size=network.transformer.transformer.embed_dim,
        channel_count=network.transformer.out_channels,
        full_size_seconds=min(durations),
    )


def _fit_input_size(factory: TrainerFactory, deadline: float, budget_bytes: int) -> TrainerFactory:
    """Reduce the input size of a new run if its features cannot be cached by `deadline` within `budget_bytes`."""
    setup = factory.setup
    if setup.resume_state or factory.config.img_size or setup.model.tile:
        return factory
    cost = _measure_cost(setup.model, setup.annotations)
    valid_count = len(setup.dataset.splits["valid"])
    size = select_input_size(cost, len(setup.annotations), valid_count, deadline - time.monotonic(), budget_bytes)
    if size == cost.resizer.size:
        return factory
    logger.info(
        f"The input size is {size[0]}x{size[1]}, so that the backbone's features fit in --time_limit and --cache_mb. "
        "--img_size overrides it."
    )
    network = setup.model.network.copy_with_size(size)
    network.freeze(setup.model.network.frozen_layer_count)
    return replace(factory, setup=replace(setup, model=replace(setup.model, network=network)))


def _cache_validation_features(model: TrainedModel, annotations: AnnotationTable, budget_bytes: int) -> int:
    """Attach a filled OutputCache to the model's transformer, and return its size in bytes."""
    assert model.network.transformer is not None
    cache = model.network.transformer.output_cache = OutputCache(budget_bytes)
    # The duration of an evaluation is estimated from the first images, so those are the ones that may stay uncached.
    paths = sort_for_scoring(annotations).paths[::-1]
    predictions = Detector(model, conf_thres=1, device="cpu").predict_instances(paths)
    with create_progress_bar(predictions, "Computing validation features", total=len(paths), unit="image") as progress:
        for _ in progress:
            if cache.is_full:
                logger.warning("--cache_mb is too small for the validation images, so every evaluation is slow.")
                break
    cache.is_full = True  # Training images must not be added.
    return cache.used_bytes


def order_by_class_rarity(annotations: AnnotationTable, seed: int) -> np.ndarray:
    """Return a random permutation of the images in which those with rare classes tend to come first."""
    weights = ClassBalancedSampler(annotations, exponent=1).image_weights
    return np.argsort(np.random.default_rng(seed).exponential(size=len(weights)) / weights, kind="stable")


def _generate_inputs(loader: BatchLoader) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
    """Yield every training image as detection resizes it, then endless augmented copies.

    Each item is a [1, channels, height, width] network input, its [n, 4] xyxy boxes in pixels, and its [n] class IDs.
    """
    image_cache = loader.image_cache
    order = order_by_class_rarity(image_cache.annotations, loader.seed)
    for index in order.tolist():
        annotation, pixels = image_cache[index]
        transform = image_cache.resizer.get_transform(annotation.size)
        images = to_input_tensor(torch.from_numpy(transform.apply(pixels, resample_image))[None])
        yield images, transform.boxes_to_input(annotation.boxes), annotation.class_ids
    for epoch in count():
        for indices in order[:, None]:
            batch_spec = loader.create_batch_spec(epoch, indices, AUGMENTATION_PROGRESS)
            batch = loader.load_batch(batch_spec)
            targets = batch.targets.numpy()
            boxes = xywh_to_xyxy(targets[:, 2:]) * np.tile(batch_spec.size, 2)
            yield apply_color_jitter(batch.images, batch.color_matrices), boxes, targets[:, 1].astype(np.int32)


def _get_max_sample_count(factory: TrainerFactory) -> int:
    resume_state = factory.setup.resume_state
    if resume_state and resume_state.constants.feature_sample_count:
        return resume_state.constants.feature_sample_count
    image_count = len(factory.setup.annotations)
    samples_per_image = min(MAX_SAMPLES_PER_IMAGE, factory.config.epochs or MAX_SAMPLES_PER_IMAGE)
    return max(image_count, min(image_count * samples_per_image, MAX_SAMPLES_WITH_COPIES))


def _compute_samples(factory: TrainerFactory, deadline: float, budget_bytes: int) -> list[FeatureSample]:
    """Compute training samples until `deadline`, `budget_bytes` or the maximum count is reached."""
    network = factory.setup.model.network
    assert network.backbone is not None and network.transformer is not None
    # Decoded images would use as much memory as their features, to save 1% of the time.
    uncached_factory = replace(factory, config=replace(factory.config, cache_mb=0))
    loader = replace(uncached_factory.build_loader(factory.build_hyperparameters()), progressive_resize=False)
    max_count = _get_max_sample_count(factory)
    inputs = islice(_generate_inputs(loader), max_count)
    samples: list[FeatureSample] = []
    with create_progress_bar(inputs, "Computing training features", total=max_count, unit="image") as progress:
        for images, boxes, class_ids in progress:
            (features,) = network.backbone(images)
            sample = FeatureSample.from_features(features[0], boxes / network.transformer.stride, class_ids)
            budget_bytes -= sample.values.nbytes + sample.channel_scales.nbytes
            if len(samples) >= MIN_SAMPLE_COUNT and (budget_bytes < 0 or time.monotonic() > deadline):
                break
            samples.append(sample)
    return samples


def _log_samples(sample_count: int, image_count: int, seconds: float) -> None:
    text = f"{min(sample_count, image_count):,} of {format_count(image_count, 'training image')}"
    if sample_count > image_count:
        text += f" and {sample_count - image_count:,} augmented copies"
    logger.info(f"The frozen backbone's features of {text} are cached, after {format_duration(seconds)}.")
    if sample_count < image_count:
        logger.warning("The other images are not trained on. A larger --time_limit or --cache_mb includes more.")


def _freeze_by_default(factory: TrainerFactory) -> TrainerFactory:
    """Freeze a pretrained transformer in a new run without --freeze. The stored options then apply on resuming."""
    config = factory.config
    network = factory.setup.model.network
    assert network.backbone is not None
    is_pretrained = network.backbone.spec.pretrained or config.pretrained_weights not in (None, "none")
    if config.freeze is not None or factory.setup.resume_state or not is_pretrained:
        return factory
    logger.info("The backbone is frozen, because this run is on a CPU. --freeze 0 fine-tunes it.")
    return replace(factory, config=replace(config, freeze=max(1, network.spec.count_frozen_layers())))


def reuse_validation_features(source: TrainedModel, destination: TrainedModel) -> None:
    """Give `destination`, an earlier checkpoint of the run that trains `source`, the cached features of `source`."""
    if source.network.transformer is not None and destination.network.transformer is not None:
        destination.network.transformer.output_cache = source.network.transformer.output_cache


@torch.no_grad()
def cache_backbone_features(factory: TrainerFactory, start_time: float) -> TrainerFactory:
    """Return a factory that trains on cached features, or `factory` itself unless it trains a transformer on a CPU.

    Args:
        factory: Describes the run.
        start_time: The time on the monotonic clock from which --time_limit counts.
    """
    if factory.setup.model.network.transformer is None or factory.distributed.device.type != "cpu":
        return factory
    factory = _freeze_by_default(factory)
    config = factory.config
    resume_state = factory.setup.resume_state
    # After any fine-tuning, the backbone's EMA keeps changing even if it is frozen, which would invalidate the cache.
    was_always_cached = resume_state is None or resume_state.constants.feature_sample_count is not None
    if not config.freeze or not was_always_cached or factory.distributed.world_size > 1:
        return factory
    factory.setup.model.network.freeze(config.freeze)
    cache_start_time = time.monotonic()
    command_deadline = start_time + (config.time_limit or math.inf)
    time_fraction = MAX_RESUMED_TIME_FRACTION if resume_state else FEATURE_TIME_FRACTION
    cache_deadline = cache_start_time + time_fraction * (command_deadline - cache_start_time)
    budget_bytes = get_default_cache_budget() if config.cache_mb is None else config.cache_mb * MEGABYTE

    factory = _fit_input_size(factory, cache_deadline, budget_bytes)
    setup = factory.setup
    valid_budget_bytes = int(MAX_VALID_MEMORY_FRACTION * budget_bytes)
    budget_bytes -= _cache_validation_features(setup.model, setup.dataset.splits["valid"], valid_budget_bytes)
    samples = _compute_samples(factory, cache_deadline, budget_bytes)
    seconds = time.monotonic() - cache_start_time
    _log_samples(len(samples), len(setup.annotations), seconds)
    # A resumed run has already paid for its features, so their recomputation does not shorten its remaining time.
    return replace(factory, feature_samples=samples, deadline=min(factory.deadline + seconds, command_deadline))
