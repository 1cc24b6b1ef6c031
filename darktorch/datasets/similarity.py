"""Decides whether two images are copies or neighboring video frames, from their thumbnails and their boxes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from darktorch.datasets.alignment import align_thumbnails
from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.cache import hash_arrays, parse_with_cache
from darktorch.datasets.candidates import find_best_views
from darktorch.imaging.boxes import compute_iou

_PAIRS_PER_CHUNK = 128
_MIN_TEXTURED_FRACTION = 0.4
_MIN_PLAIN_CORRELATION = 0.9  # for images with less texture
_MAX_COMPARED_BOXES = 200  # of each image


class MatchCriteria(NamedTuple):
    min_view_score: float  # below it, a pair is not aligned
    min_correlation: float
    max_plain_distortion: float  # of a transform's entries, from those of a flip or a right-angle rotation
    box_growth: float  # boxes are enlarged by this factor before they are compared, which tolerates motion
    min_box_iou: float


COPY_CRITERIA = MatchCriteria(
    min_view_score=0.7, min_correlation=0.7, max_plain_distortion=0.02, box_growth=1, min_box_iou=0.8
)
FRAME_CRITERIA = MatchCriteria(
    min_view_score=0.6, min_correlation=0.55, max_plain_distortion=0.15, box_growth=1.5, min_box_iou=0.3
)


class PairMatches(NamedTuple):
    has_same_scene: np.ndarray  # [n] mask; also true for unrelated images of a fixed camera
    has_same_objects: np.ndarray  # [n] mask; implies `has_same_scene`


def _get_normalized_boxes(annotations: AnnotationTable, image_index: int) -> np.ndarray:
    """Return [n, 5] rows: an xyxy box in the coordinates of `alignment`, from -1 to 1, and its class id."""
    objects = annotations.get_objects(image_index)
    boxes = (objects["box"] / np.tile(annotations.sizes[image_index], 2) * 2 - 1).clip(-1, 1)
    return np.column_stack([boxes, objects["class_id"]])


def _count_matching_boxes(
    boxes: np.ndarray, other_boxes: np.ndarray, transform: np.ndarray, criteria: MatchCriteria
) -> tuple[int, int]:
    """Return how many of `boxes` match one of `other_boxes` after `transform`, and how many remain visible."""
    is_same_class = boxes[:_MAX_COMPARED_BOXES, 4:] == other_boxes[:, 4]
    boxes = boxes[:_MAX_COMPARED_BOXES, :4]
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2 @ transform[:2, :2].T + transform[:2, 2]
    extents = (boxes[:, 2:] - boxes[:, :2]) / 2 @ np.abs(transform[:2, :2].T)
    is_visible = (np.abs(centers) < 1).all(1)
    visible_boxes = np.hstack([centers - extents, centers + extents])[is_visible].clip(-1, 1)

    def enlarge_boxes(xyxy: np.ndarray) -> np.ndarray:
        # The constant covers the error of the transform, which would dominate for tiny boxes.
        margins = (xyxy[:, 2:] - xyxy[:, :2]) * (criteria.box_growth - 1) / 2 + 0.03
        return xyxy + np.hstack([-margins, margins])

    ious = (
        compute_iou(enlarge_boxes(visible_boxes)[:, None], enlarge_boxes(other_boxes[:, :4]))
        * is_same_class[is_visible]
    )
    return int((ious.max(1, initial=0) >= criteria.min_box_iou).sum()), len(visible_boxes)


def _have_same_objects(
    source_boxes: np.ndarray, target_boxes: np.ndarray, transform: np.ndarray, criteria: MatchCriteria
) -> bool:
    """Return whether most boxes in the overlap have a counterpart, which holds if there are none."""
    target_matches, target_count = _count_matching_boxes(target_boxes, source_boxes, transform, criteria)
    source_matches, source_count = _count_matching_boxes(source_boxes, target_boxes, np.linalg.inv(transform), criteria)
    return 3 * (source_matches + target_matches) >= 2 * (source_count + target_count)


def match_image_pairs(
    annotations: AnnotationTable, thumbnails: np.ndarray, pairs: np.ndarray, criteria: MatchCriteria
) -> PairMatches:
    """Align and compare pairs of images.

    Args:
        annotations: The images and their boxes.
        thumbnails: One for each image of `annotations`.
        pairs: [n, 2] image indices. Of a crop and its original, the original must be first.
        criteria: COPY_CRITERIA or FRAME_CRITERIA.
    """
    matches = PairMatches(np.zeros(len(pairs), bool), np.zeros(len(pairs), bool))
    for start in range(0, len(pairs), _PAIRS_PER_CHUNK):
        views, scores = find_best_views(thumbnails, pairs[start : start + _PAIRS_PER_CHUNK])
        rows = start + np.flatnonzero(scores >= criteria.min_view_score)
        if not len(rows):
            continue
        sources, targets = thumbnails[pairs[rows].T]
        transforms, correlations, textured_fractions = align_thumbnails(sources, targets, views[rows - start])
        # Any two images of one simple shape on a plain background can be aligned, so those must already coincide.
        distortions = np.abs(transforms - transforms.round()).max((1, 2))
        is_coincident = (correlations >= _MIN_PLAIN_CORRELATION) & (distortions <= criteria.max_plain_distortion)
        is_match = (correlations >= criteria.min_correlation) & (textured_fractions >= _MIN_TEXTURED_FRACTION)
        is_match |= is_coincident
        for row, transform in zip(rows[is_match], transforms[is_match]):
            source_boxes, target_boxes = (_get_normalized_boxes(annotations, index) for index in pairs[row])
            matches.has_same_scene[row] = True
            matches.has_same_objects[row] = _have_same_objects(source_boxes, target_boxes, transform, criteria)
    return matches


def find_pairs_with_cache(
    namespace: str, annotations: AnnotationTable, thumbnails: np.ndarray, find_pairs: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return the result of `find_pairs`, from the disk cache if possible.

    It may depend only on `namespace`, `thumbnails`, and the paths, sizes, boxes and class ids of `annotations`.
    """
    columns = (annotations.objects[name] for name in ("image", "class_id", "box"))
    digest = hash_arrays(thumbnails, annotations.sizes, *columns)
    return parse_with_cache(f"{namespace} {digest}", annotations.paths, lambda: (find_pairs(), None), uses_pixels=True)[
        0
    ]
