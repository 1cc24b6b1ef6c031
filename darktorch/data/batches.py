"""The order, size and contents of training batches, as functions of the seed and the training progress."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from darktorch.data.augment import (
    AugmentationConfig,
    SampleRngs,
    augment_batch,
    rotate_objects,
    sample_mosaic_cells,
    sample_mosaic_layout,
    sample_rotations,
)
from darktorch.data.batch_types import Batch, TrainingBatch, WarpBatch, map_tensors
from darktorch.data.color import sample_color_matrices
from darktorch.data.device_cache import DeviceImageCache
from darktorch.data.image_cache import ImageCache
from darktorch.data.warp import build_cell_table
from darktorch.imaging.resize import Size

_STEPS_PER_SORTED_CHUNK = 8  # The images of this many steps are sorted by aspect ratio together.
_RESIZE_START_PROGRESS = 0.35
_FULL_SIZE_PROGRESS = 0.8  # From here on, inputs have the full size and mosaic is off.
_STATIC_SCALE_COUNT = 3
_STATIC_ASPECT_QUANTILES = (1 / 2, 1 / 8, 7 / 8)  # the median first


class BatchSpec(NamedTuple):
    """Everything that determines one process's batch for one step, apart from the seed."""

    epoch: int
    indices: np.ndarray
    size: Size
    augmentation: AugmentationConfig


@dataclass
class BatchLoader:
    """Samples and loads training batches. It has no iteration state, so threads can load batches in any order."""

    image_cache: ImageCache
    augmentation: AugmentationConfig
    global_batch_size: int  # images per optimizer step, over all accumulated batches and processes
    seed: int
    rectangular_batches: bool = True  # Inputs have the aspect ratio of their images instead of the cfg's.
    progressive_resize: bool = True  # See get_resolution_scale.
    pin_memory: bool = False
    resolution_scales: tuple[float, float] = (0.5, 1)  # at the start and the end of progressive resizing
    static_sizes: bool = False  # Use at most five input sizes, for a device on which each new size has a setup cost.
    device_cache: DeviceImageCache | None = None

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.image_cache) // self.global_batch_size)

    def sample_epoch(self, epoch: int) -> list[np.ndarray]:
        """Return the image indices of each optimizer step, grouped by aspect ratio. An incomplete step comes last."""
        rng = np.random.default_rng([self.seed, epoch])
        sizes = self.image_cache.annotations.sizes
        order = rng.permutation(len(sizes))
        remainder_start = len(order) - len(order) % self.global_batch_size
        chunk_size = self.global_batch_size * _STEPS_PER_SORTED_CHUNK
        steps = []
        for start in range(0, remainder_start, chunk_size):
            chunk = order[start : min(start + chunk_size, remainder_start)]
            aspect_ratios = sizes[chunk, 0] / sizes[chunk, 1]
            steps += list(chunk[np.argsort(aspect_ratios, kind="stable")].reshape(-1, self.global_batch_size))
        steps = [steps[index] for index in rng.permutation(len(steps))]
        return steps + ([order[remainder_start:]] if remainder_start < len(order) else [])

    def get_resolution_scale(self, progress: float) -> float:
        """Return the factor on the input's sides under progressive resizing, at `progress` in [0, 1]."""
        if not self.progressive_resize:
            return 1
        fraction = float(np.interp(progress, [_RESIZE_START_PROGRESS, _FULL_SIZE_PROGRESS], [0, 1]))
        if self.static_sizes:
            fraction = round(fraction * (_STATIC_SCALE_COUNT - 1)) / (_STATIC_SCALE_COUNT - 1)
        initial_scale, final_scale = self.resolution_scales
        return final_scale - (1 - fraction) * (final_scale - initial_scale)

    @cached_property
    def _representative_sizes(self) -> np.ndarray:
        """The [quantiles, 2] sizes of the images at _STATIC_ASPECT_QUANTILES of the aspect ratio."""
        sizes = self.image_cache.annotations.sizes
        order = np.argsort(sizes[:, 0] / sizes[:, 1], kind="stable")
        return sizes[order[[int(quantile * len(order)) for quantile in _STATIC_ASPECT_QUANTILES]]]

    def _select_image_size(self, indices: np.ndarray, scale: float) -> Size:
        """Return the size of the image whose aspect ratio the batch of `indices` gets."""
        size = self.image_cache.annotations.sizes[indices[len(indices) // 2]]
        if self.static_sizes:
            is_full_batch = scale == 1 and len(indices) == self.global_batch_size
            candidates = self._representative_sizes if is_full_batch else self._representative_sizes[:1]
            size = candidates[np.abs(np.diff(np.log(candidates / size))).argmin()]
        return int(size[0]), int(size[1])

    def _get_input_size(self, image_size: Size, scale: float) -> Size:
        resizer = self.image_cache.resizer
        if not self.rectangular_batches:
            return resizer.size
        full_size = resizer.get_transform(image_size).padded_size
        # At least two cells per side, because batch norm needs more than one value per channel.
        width, height = (max(2, round(side * scale / resizer.stride)) * resizer.stride for side in full_size)
        return width, height

    def create_batch_spec(self, epoch: int, indices: np.ndarray, progress: float) -> BatchSpec:
        """Choose the input size and augmentation for one step's `indices`, at `progress` in [0, 1]."""
        scale = self.get_resolution_scale(progress)
        size = self._get_input_size(self._select_image_size(indices, scale), scale)
        augmentation = self.augmentation if progress < _FULL_SIZE_PROGRESS else replace(self.augmentation, mosaic=0)
        return BatchSpec(epoch, indices, size, augmentation)

    def load_largest_batch(self, image_count: int) -> Batch:
        """Load the `image_count` images with the most boxes, at the largest input size, to measure peak memory."""
        annotations = self.image_cache.annotations
        box_counts = np.bincount(annotations.objects["image"], minlength=len(annotations))
        indices = np.argsort(-box_counts, kind="stable")[:image_count]
        resized_areas = (self.image_cache.resizer.get_scales(annotations.sizes) * annotations.sizes).prod(1)
        batch_spec = self.create_batch_spec(0, resized_areas.argmax(keepdims=True), progress=1)
        if self.static_sizes:
            sizes = [self._get_input_size((width, height), 1) for width, height in self._representative_sizes.tolist()]
            batch_spec = batch_spec._replace(size=max(sizes, key=math.prod))
        return self.load_batch(batch_spec._replace(indices=indices))

    def load_batch(self, batch_spec: BatchSpec) -> Batch:
        """Load and augment a batch on the host."""
        rngs = self._create_rngs(batch_spec)
        config = batch_spec.augmentation
        samples = augment_batch(self.image_cache, batch_spec.indices.tolist(), batch_spec.size, config, rngs)
        color_matrices = sample_color_matrices(self.image_cache.channels, config, rngs)
        return self._pin_batch(Batch(*map(torch.from_numpy, (samples.images, color_matrices, samples.to_targets()))))

    def load_training_batch(self, batch_spec: BatchSpec) -> TrainingBatch:
        """Like `load_batch`, but with `device_cache` only sample the parameters, which leaves pixels to the device."""
        cache = self.device_cache
        if cache is None:
            return self.load_batch(batch_spec)
        _, indices, size, config = batch_spec
        rngs = self._create_rngs(batch_spec)
        sampler = self.image_cache.sampler
        cells = sample_mosaic_cells(indices.tolist(), sampler, size, config, rngs)
        annotations = [cache.annotations[index] for index in cells[:, 1].tolist()]
        resizer = self.image_cache.resizer
        layout = sample_mosaic_layout(cells, annotations, cache.sizes[cells[:, 1]], resizer, sampler, config, rngs)
        degrees = sample_rotations(config, rngs) if config.rotation else None
        objects = layout.objects if degrees is None else rotate_objects(layout.objects, size, degrees)
        batch = WarpBatch(
            cell_table=torch.from_numpy(build_cell_table(layout, cache.offsets, cache.sizes[:, 0])),
            rotation_degrees=None if degrees is None else torch.tensor(degrees),
            color_matrices=torch.from_numpy(sample_color_matrices(self.image_cache.channels, config, rngs)),
            targets=torch.from_numpy(objects.to_targets(size)),
            size=size,
            cache=cache,
        )
        return self._pin_batch(batch)

    def _create_rngs(self, batch_spec: BatchSpec) -> SampleRngs:
        """Seed each sample's generator from the seed, the epoch and the image index."""
        return [np.random.default_rng([self.seed, batch_spec.epoch, index, 1]) for index in batch_spec.indices.tolist()]

    def _pin_batch[AnyBatch: TrainingBatch](self, batch: AnyBatch) -> AnyBatch:
        return map_tensors(torch.Tensor.pin_memory, batch) if self.pin_memory else batch
