"""The report's gallery: images with errors, and their boxes as SVG paths that the page can filter."""

import time
from collections import defaultdict
from contextlib import suppress
from io import BytesIO
from typing import NamedTuple

import numpy as np

from darktorch.evaluation.result import EvaluationResult
from darktorch.imaging.images import UnreadableImageError, apply_exif_orientation, open_image
from darktorch.metrics.error_analysis import ERROR_LABELS, ErrorAnalysis, ErrorTable

_LONG_SIDE = 640  # pixels
_MIN_IMAGES = 6  # those with the most errors, which are rendered even after the deadline
_MAX_IMAGES = 36


class ErrorGroup(NamedTuple):
    """The errors of one image that have the same type and classes."""

    error_type: int
    class_ids: list[int]  # the object's class if it differs from the detection's, then that of the box
    caption: str
    error_count: int
    outline: str  # SVG path data


class GalleryImage(NamedTuple):
    path: str
    size: tuple[int, int]  # of the JPEG, in whose pixels the outlines are
    jpeg: bytes
    error_count: int
    label_outline: str
    true_positive_outline: str
    error_groups: list[ErrorGroup]


def _format_outline(boxes: np.ndarray) -> str:
    """Return the SVG path data of [n, 4] xyxy `boxes`."""
    return "".join(f"M{x1:.1f} {y1:.1f}H{x2:.1f}V{y2:.1f}H{x1:.1f}Z" for x1, y1, x2, y2 in boxes.tolist())


def _group_errors(errors: ErrorTable, image_index: int, scale: float, names: list[str]) -> list[ErrorGroup]:
    rows_by_key = defaultdict(list)
    for row in np.flatnonzero(errors.image_indices == image_index):
        rows_by_key[int(errors.error_types[row]), *errors.class_ids[row].tolist()].append(row)
    groups = []
    for (error_type, *class_pair), rows in sorted(rows_by_key.items()):
        class_ids = list(dict.fromkeys(class_pair))
        caption = f"{ERROR_LABELS[error_type]}: {' as '.join(names[class_id] for class_id in class_ids)}"
        outline = _format_outline(errors.boxes[rows] * scale)
        groups.append(ErrorGroup(error_type, class_ids, caption, len(rows), outline))
    return groups


def _render_image(image_index: int, result: EvaluationResult, analysis: ErrorAnalysis) -> GalleryImage:
    annotation = result.annotations[image_index]
    scale = _LONG_SIDE / max(annotation.size)
    width, height = (max(1, round(side * scale)) for side in annotation.size)
    with open_image(annotation.path) as file:
        image = apply_exif_orientation(file, 3, scale, result.intensity_range).resize((width, height))
    image.info.clear()
    image.save(jpeg := BytesIO(), "JPEG", quality=80)
    ground_truth = analysis.ground_truth
    predictions = analysis.predictions
    label_boxes = ground_truth.boxes[(ground_truth.image_indices == image_index) & ground_truth.is_scored]
    true_positive_boxes = predictions.boxes[(predictions.image_indices == image_index) & analysis.true_positives]
    error_groups = _group_errors(analysis.errors, image_index, scale, result.names)
    return GalleryImage(
        path=annotation.path,
        size=(width, height),
        jpeg=jpeg.getvalue(),
        error_count=sum(group.error_count for group in error_groups),
        label_outline=_format_outline(label_boxes * scale),
        true_positive_outline=_format_outline(true_positive_boxes * scale),
        error_groups=error_groups,
    )


def _find_worst_image_by_key(keys: np.ndarray, image_indices: np.ndarray) -> list[int]:
    """Return, for each value of the errors' `keys` by descending frequency, the image that has it most often."""
    pairs, counts = np.unique(np.column_stack([keys, image_indices]), axis=0, return_counts=True)
    key_counts = np.bincount(keys)[pairs[:, 0]]
    pairs = pairs[np.lexsort((-counts, pairs[:, 0], -key_counts))]
    return pairs[np.diff(pairs[:, 0], prepend=-1) != 0, 1].tolist()


def select_gallery_images(errors: ErrorTable) -> list[int]:
    """Return image indices by priority: the worst overall, then the worst for each filter, then the next worst."""
    error_counts = np.bincount(errors.image_indices)
    worst_indices = np.argsort(-error_counts, kind="stable")[: np.count_nonzero(error_counts)].tolist()
    class_ids = errors.class_ids[:, 0]
    indices = worst_indices[:_MIN_IMAGES]
    for keys in (errors.error_types, class_ids, class_ids * len(ERROR_LABELS) + errors.error_types):
        indices += _find_worst_image_by_key(keys, errors.image_indices)
    return list(dict.fromkeys(indices + worst_indices))[:_MAX_IMAGES]


def render_gallery(result: EvaluationResult, analysis: ErrorAnalysis, deadline: float) -> list[GalleryImage]:
    """Render images until `deadline`, on the monotonic clock, and return them by descending error count."""
    images = []
    for priority, image_index in enumerate(select_gallery_images(analysis.errors)):
        if priority >= _MIN_IMAGES and time.monotonic() > deadline:
            break
        with suppress(UnreadableImageError):  # A results file can be evaluated without its images.
            images.append(_render_image(image_index, result, analysis))
    return sorted(images, key=lambda image: -image.error_count)
