"""Geometric augmentation of uint8 images and their boxes.

Coordinates are computed for a whole batch at once, and pixels either here or, from the same `MosaicLayout`, by warp.py
on a device. A sample consists of cells that each show one source image: four in a mosaic, else one.
Sizes and points are (x, y) pairs, and boxes are (x1, y1, x2, y2) in pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from darktorch.data.class_balance import ClassBalancedSampler
from darktorch.data.image_cache import ImageCache
from darktorch.data.resample import resample_image
from darktorch.data.ssd_crops import expand_and_crop
from darktorch.data.tiled import clip_and_filter_boxes
from darktorch.datasets.annotations import ImageAnnotation
from darktorch.imaging.boxes import xyxy_to_normalized_xywh
from darktorch.imaging.images import to_uint8_array
from darktorch.imaging.resize import PAD_VALUE, Resizer, Size

type SampleRngs = Sequence[np.random.Generator]  # One per sample, so that a sample does not depend on its batch.

# Limits on the size of the focus box, as fractions of the cell's side.
_MAX_FILL_BEFORE_ZOOM = 0.6  # or the fraction of its source image that it covers, if that is larger
_MAX_FILL_AFTER_ZOOM = 1.15
_ASPECT_JITTER = 0.3  # relative to AugmentationConfig.scale


@dataclass(frozen=True)
class AugmentationConfig:
    flip: float = 0.5  # probability
    vertical_flip: float = 0.0  # probability
    rotation: float = 0.0  # maximum angle in either direction, in degrees
    scale: float = 0.4  # zoom between 1 / (1 + scale) and 1 + scale
    shift: float = 0.1  # maximum translation, as a fraction of the side
    hue: float = 0.015  # maximum hue rotation, as a fraction of a full turn
    saturation: float = 1.5  # factor between 1 / saturation and saturation
    exposure: float = 1.3  # factor between 1 / exposure and exposure
    mosaic: float = 0.5  # probability that a sample consists of four images
    stretch: float = 0.0  # probability that an image is stretched to the input's aspect ratio
    ssd_crops: bool = False  # use SSD's expand and crop instead of scale, shift and mosaic


class Objects(NamedTuple):
    """The n objects of a batch."""

    image_indices: np.ndarray  # [n], ascending
    boxes: np.ndarray  # [n, 4]
    class_ids: np.ndarray  # [n]

    def to_targets(self, size: Size) -> np.ndarray:
        """Return float32 [n, 6]: image index, class id, and cx, cy, w, h as fractions of the image `size`."""
        normalized_boxes = xyxy_to_normalized_xywh(self.boxes, size)
        return np.column_stack([self.image_indices, self.class_ids, normalized_boxes]).astype(np.float32)


class Samples(NamedTuple):
    """A batch of augmented images, followed by the fields of its `Objects`."""

    images: np.ndarray  # uint8 [batch, height, width, channels]
    image_indices: np.ndarray
    boxes: np.ndarray
    class_ids: np.ndarray

    def to_targets(self) -> np.ndarray:
        return Objects(*self[1:]).to_targets((self.images.shape[2], self.images.shape[1]))


class MosaicLayout(NamedTuple):
    """The geometry of a batch: each cell shows a region of its source image, resized and flipped."""

    cells: np.ndarray  # from `sample_mosaic_cells`
    source_regions: np.ndarray  # integer [cells, 4], in the cached source image
    target_regions: np.ndarray  # integer [cells, 4], in the sample
    flips: np.ndarray  # boolean [cells, 2]
    is_visible: np.ndarray  # [cells]
    objects: Objects


def sample_mosaic_cells(
    indices: Sequence[int], sampler: ClassBalancedSampler, size: Size, config: AugmentationConfig, rngs: SampleRngs
) -> np.ndarray:
    """Return [cells, 6]: the sample index, the source image's index, and the cell's box in the sample."""
    width, height = size
    cells = []
    for sample_index, (index, rng) in enumerate(zip(indices, rngs)):
        mosaic_draw, x_draw, y_draw, cell_draw, *source_draws = rng.random(8).tolist()
        if mosaic_draw < config.mosaic:
            x = round(width * (0.35 + 0.3 * x_draw))
            y = round(height * (0.35 + 0.3 * y_draw))
            cell_boxes = (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)
            source_indices = sampler.sample_images(source_draws)
            source_indices[int(4 * cell_draw)] = index
            cells += [(sample_index, source_index, *box) for source_index, box in zip(source_indices, cell_boxes)]
        else:
            cells.append((sample_index, index, 0, 0, width, height))
    return np.array(cells)


def _sample_crops(
    cell_sizes: np.ndarray,
    base_scales: np.ndarray,
    image_sizes: np.ndarray,
    focus_boxes: np.ndarray,
    config: AugmentationConfig,
    draws: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Choose the zoom and position of each cell's source image, keeping one focus box visible.

    The image is cropped around a small focus box and shrunk for a large one, so small cells suit any object size.

    Args:
        cell_sizes: [cells, 2].
        base_scales: [cells, 2] factors by which detection would resize each image.
        image_sizes: [cells, 2] original sizes.
        focus_boxes: [cells, 2, 2] corners in original pixels; NaN for an image without boxes.
        config: Its `scale` and `shift` are used.
        draws: [cells, 4] uniform in [0, 1), for aspect ratio, zoom, x and y.

    Returns:
        The [cells, 2] offsets of the images from their cells' origins, and their [cells, 2] zoomed sizes.
    """
    aspect_factors = (1 + _ASPECT_JITTER * config.scale) ** ((2 * draws[:, :1] - 1) * [1, -1])
    focus_sizes = focus_boxes[:, 1] - focus_boxes[:, 0]

    def limit_zoom(zoom: np.ndarray, max_fill: np.ndarray | float) -> np.ndarray:
        return zoom * np.fmin(1, (max_fill * cell_sizes / (focus_sizes * zoom)).min(1, keepdims=True))

    # Without the first limit, every large box would fill its cell exactly and never vary in size or position.
    zoom = limit_zoom(base_scales, np.maximum(_MAX_FILL_BEFORE_ZOOM, focus_sizes / image_sizes))
    zoom = limit_zoom(zoom * (1 + config.scale) ** (2 * draws[:, 1:2] - 1) * aspect_factors, _MAX_FILL_AFTER_ZOOM)
    zoomed_sizes = zoom * image_sizes
    shift_range = (
        np.minimum(0, cell_sizes - zoomed_sizes) - config.shift * cell_sizes,
        np.maximum(0, cell_sizes - zoomed_sizes) + config.shift * cell_sizes,
    )
    visible_range = np.sort([-focus_boxes[:, 0] * zoom, cell_sizes - focus_boxes[:, 1] * zoom], 0)
    min_offsets, max_offsets = np.fmin(np.fmax(shift_range, visible_range[0]), visible_range[1])
    return min_offsets + (max_offsets - min_offsets) * draws[:, 2:], zoomed_sizes


def _flip_image(pixels: np.ndarray, flips: Sequence[bool]) -> np.ndarray:
    """Flip a [height, width, channels] image along x if `flips[0]` and along y if `flips[1]`."""
    axes = [1 - axis for axis, flip in enumerate(flips) if flip]
    return torch.from_numpy(pixels).flip(axes).numpy() if axes else pixels  # faster than copying np.flip's view


def _flip_boxes(boxes: np.ndarray, image_sizes: np.ndarray | Size, flips: np.ndarray) -> np.ndarray:
    """Flip [n, 4] `boxes` within their images, according to the [n, 2] booleans `flips`."""
    return np.where(np.tile(flips, 2), np.tile(image_sizes, 2) - boxes[:, [2, 3, 0, 1]], boxes)


def sample_mosaic_layout(
    cells: np.ndarray,
    annotations: Sequence[ImageAnnotation],
    cached_sizes: np.ndarray,
    resizer: Resizer,
    sampler: ClassBalancedSampler,
    config: AugmentationConfig,
    rngs: SampleRngs,
) -> MosaicLayout:
    """Sample each cell's zoom, shift and flips, and transform the boxes.

    Args:
        cells: From `sample_mosaic_cells`.
        annotations: Of each cell's source image.
        cached_sizes: [cells, 2] sizes at which the source images are cached.
        resizer: Determines the scale of the objects before zooming.
        sampler: Chooses the box that each cell keeps visible.
        config: The augmentation strengths.
        rngs: One generator per sample.
    """
    sample_indices = cells[:, 0]
    cell_origins = np.tile(cells[:, 2:4], 2)
    cell_sizes = cells[:, 4:] - cells[:, 2:4]
    image_sizes = np.array([annotation.size for annotation in annotations])
    boxes = np.concatenate([annotation.boxes for annotation in annotations])
    class_ids = np.concatenate([annotation.class_ids for annotation in annotations])
    box_counts = np.array([len(annotation.boxes) for annotation in annotations])

    # Columns 0 to 3 choose the crop, 4 the focus box, and 5 and 6 the flips.
    draws = np.array([rngs[sample_index].random(7) for sample_index in sample_indices.tolist()])
    has_boxes = box_counts > 0
    focus_boxes = np.full((len(cells), 4), np.nan)
    focus_boxes[has_boxes] = boxes[sampler.sample_boxes(class_ids, box_counts[has_boxes], draws[has_boxes, 4])]
    base_scales = resizer.get_scales(image_sizes)
    if config.stretch:
        is_stretched = np.array([rng.random() for rng in rngs])[sample_indices] < config.stretch
        base_scales = np.where(is_stretched[:, None], resizer.size / image_sizes, base_scales)
    offsets, zoomed_sizes = _sample_crops(
        cell_sizes, base_scales, image_sizes, focus_boxes.reshape(-1, 2, 2), config, draws[:, :4]
    )
    flips = draws[:, 5:] < (config.flip, config.vertical_flip)

    # The source and target regions are rounded to whole pixels; the boxes use the mapping that results.
    target_start = np.maximum(offsets, 0).round()
    target_end = np.minimum(offsets + zoomed_sizes, cell_sizes).round()
    source_start = ((target_start - offsets) / zoomed_sizes * cached_sizes).round().clip(0, cached_sizes)
    source_end = ((target_end - offsets) / zoomed_sizes * cached_sizes).round().clip(0, cached_sizes)
    is_visible = ((target_end > target_start) & (source_end > source_start)).all(1)
    source_regions = np.hstack([source_start, source_end]).astype(int)
    target_regions = _flip_boxes(np.hstack([target_start, target_end]), cell_sizes, flips).astype(int) + cell_origins

    cell_indices = np.arange(len(cells)).repeat(box_counts)
    crop_scales = (target_end - target_start) / np.maximum(source_end - source_start, 1)
    box_scales = np.tile(cached_sizes / image_sizes * crop_scales, 2)[cell_indices]
    box_offsets = np.tile(target_start - source_start * crop_scales, 2)[cell_indices]
    boxes, keep_mask = clip_and_filter_boxes(boxes * box_scales + box_offsets, cell_sizes[cell_indices])
    boxes = _flip_boxes(boxes, cell_sizes[cell_indices], flips[cell_indices]) + cell_origins[cell_indices]
    keep_mask &= is_visible[cell_indices]
    objects = Objects(sample_indices[cell_indices[keep_mask]], boxes[keep_mask], class_ids[keep_mask])
    return MosaicLayout(cells, source_regions, target_regions, flips, is_visible, objects)


def _apply_mosaic(
    image_cache: ImageCache, indices: Sequence[int], size: Size, config: AugmentationConfig, rngs: SampleRngs
) -> Samples:
    """Apply mosaic, zoom, shift and flips, with one resampling per cell."""
    cells = sample_mosaic_cells(indices, image_cache.sampler, size, config, rngs)
    annotations, sources = zip(*(image_cache[index] for index in cells[:, 1].tolist()))
    cached_sizes = np.array([source.shape[1::-1] for source in sources])
    layout = sample_mosaic_layout(
        cells, annotations, cached_sizes, image_cache.resizer, image_cache.sampler, config, rngs
    )
    images = np.full((len(indices), size[1], size[0], image_cache.channels), PAD_VALUE, np.uint8)
    rows = np.c_[cells[:, 0], layout.source_regions, layout.target_regions, layout.flips][layout.is_visible].tolist()
    for cell_index, row in zip(np.flatnonzero(layout.is_visible), rows):
        sample_index, x1, y1, x2, y2, left, top, right, bottom, *cell_flips = row
        crop = resample_image(sources[cell_index][y1:y2, x1:x2], (right - left, bottom - top))
        images[sample_index, top:bottom, left:right] = _flip_image(crop, cell_flips)
    return Samples(images, *layout.objects)


def _apply_ssd_crops(
    image_cache: ImageCache, indices: Sequence[int], size: Size, config: AugmentationConfig, rngs: SampleRngs
) -> Samples:
    """Apply SSD's expand and crop, then flips."""
    crops = [expand_and_crop(*image_cache[index], size, rng) for index, rng in zip(indices, rngs)]
    images, boxes, class_ids = zip(*crops)
    flips = np.array([rng.random(2) for rng in rngs]) < (config.flip, config.vertical_flip)
    image_indices = np.arange(len(indices)).repeat([len(image_boxes) for image_boxes in boxes])
    flipped_boxes = _flip_boxes(np.concatenate(boxes), size, flips[image_indices])
    return Samples(
        np.stack(list(map(_flip_image, images, flips))), image_indices, flipped_boxes, np.concatenate(class_ids)
    )


def sample_rotations(config: AugmentationConfig, rngs: SampleRngs) -> list[float]:
    """Return each sample's counterclockwise rotation in degrees."""
    return [rng.uniform(-config.rotation, config.rotation) for rng in rngs]


def rotate_objects(objects: Objects, size: Size, degrees: list[float]) -> Objects:
    """Rotate the boxes counterclockwise about the center of their images of `size`, by each image's `degrees`."""
    radians = np.array(degrees)[objects.image_indices] * math.pi / 180
    rotations = np.c_[np.cos(radians), -np.sin(radians), np.sin(radians), np.cos(radians)].reshape(-1, 2, 2)
    image_center = np.array(size) / 2
    top_left = objects.boxes[:, None, :2]
    bottom_right = objects.boxes[:, None, 2:]
    centers = (((top_left + bottom_right) / 2 - image_center) @ rotations + image_center)[:, 0]
    # Objects rarely fill the corners of their boxes, so the new box bounds the rotated inscribed ellipse.
    half_sizes = np.sqrt(np.square((bottom_right - top_left) / 2) @ np.square(rotations))[:, 0]
    boxes, keep_mask = clip_and_filter_boxes(np.hstack([centers - half_sizes, centers + half_sizes]), size)
    return Objects(objects.image_indices[keep_mask], boxes[keep_mask], objects.class_ids[keep_mask])


def _rotate_samples(samples: Samples, degrees: list[float]) -> Samples:
    """Rotate each image counterclockwise about its center, in place, and return the samples with the new boxes."""
    _, height, width, channels = samples.images.shape
    for pixels, angle in zip(samples.images, degrees):
        image = Image.fromarray(pixels if channels == 3 else pixels[..., 0])
        pixels[:] = to_uint8_array(image.rotate(angle, Image.Resampling.BILINEAR, fillcolor=(PAD_VALUE,) * channels))
    return Samples(samples.images, *rotate_objects(Objects(*samples[1:]), (width, height), degrees))


def augment_batch(
    image_cache: ImageCache, indices: Sequence[int], size: Size, config: AugmentationConfig, rngs: SampleRngs
) -> Samples:
    """Return one augmented sample per index, with objects at about the scale that they have during detection.

    Args:
        image_cache: The source images and annotations.
        indices: The index in `image_cache` of each sample's main image.
        size: The (width, height) of the samples.
        config: The augmentation strengths. Color is changed later, by `apply_color_jitter`.
        rngs: One generator per index.
    """
    samples = (_apply_ssd_crops if config.ssd_crops else _apply_mosaic)(image_cache, indices, size, config, rngs)
    return _rotate_samples(samples, sample_rotations(config, rngs)) if config.rotation else samples
