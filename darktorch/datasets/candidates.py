"""A coarse search for thumbnails that show the same scene, under flips, crops, shifts and rotations.

A view is a transform, as in `alignment`. The query's descriptor under each view is compared with the descriptor of
the reference's central window.
"""

from functools import cache
from itertools import product

import numpy as np

from darktorch.datasets.alignment import create_grid
from darktorch.datasets.fingerprints import THUMBNAIL_SIDE

CANDIDATE_COUNT = 4
_WINDOW_SCALE = 0.8  # The border is left out, since augmentation crops or fills it.
_FREQUENCY_COUNT = 6  # along each axis
_SHIFT_COUNT_BY_SCALE = {1: 2, 0.86: 2, 0.74: 2, 0.64: 3, 0.55: 4}  # of a crop, in each direction
_SHIFT_STEP = 0.17  # for scale 1, in coordinates from -1 to 1
_MAX_COMPARISON_COUNT = 10**9  # queries × references × views; above it, the less likely views are omitted
_MIN_VIEW_COUNT = 2  # the identity and the horizontal flip
_SCORES_PER_CHUNK = 2**22
# [2, descriptor_size] factors for a view and for its flip, which negates the odd horizontal frequencies.
_FLIP_SIGNS = (np.array([[1], [-1]]) ** np.arange(1, _FREQUENCY_COUNT + 1).repeat(_FREQUENCY_COUNT)).astype(np.float32)


def _create_view(
    scale: float = 1, shift_x: float = 0, shift_y: float = 0, degrees: float = 0, aspect_ratio: float = 1
) -> np.ndarray:
    cosine = scale * np.cos(np.radians(degrees))
    sine = scale * np.sin(np.radians(degrees))
    return np.array([[cosine, -sine / aspect_ratio, shift_x], [sine * aspect_ratio, cosine, shift_y], [0, 0, 1]])


@cache
def get_views() -> np.ndarray:
    """Return the float32 [view_count, 3, 3] views, the likeliest first. Each is followed by its horizontal flip."""
    views = [_create_view(degrees=degrees) for degrees in (0, 180, 90, 270)]
    rotations = product((10, 20, 30, 41), (1, -1), (1.1, 1.8, 0.65))
    views += [_create_view(degrees=sign * degrees, aspect_ratio=ratio) for degrees, sign, ratio in rotations]
    crops = [
        (scale, _SHIFT_STEP * scale * column, _SHIFT_STEP * scale * row)
        for scale, step_count in _SHIFT_COUNT_BY_SCALE.items()
        for column, row in product(range(-step_count, step_count + 1), repeat=2)
    ]
    crops.sort(key=lambda crop: np.hypot(*crop[1:]) - crop[0])
    views += [_create_view(*crop) for crop in crops[1:]]
    return np.array([view @ np.diag([flip, 1, 1]) for view in views for flip in (1, -1)], np.float32)


@cache
def _get_projections() -> np.ndarray:
    """Return float32 [view_count / 2, descriptor_size, pixel_count] matrices for the DCT of the unflipped views.

    They apply to thumbnails of half the side. Frequency 0 is omitted on both axes, so that
    letterbox bars and horizons do not contribute.
    """
    points = np.linalg.inv(get_views()[::2])[:, :2] @ create_grid(THUMBNAIL_SIDE // 2) / _WINDOW_SCALE
    frequencies = np.arange(1, _FREQUENCY_COUNT + 1, dtype=np.float32)[:, None]
    taper = ((1 - np.abs(points)) * 5).clip(0, 1)[:, :, None]
    # The factor `frequencies` whitens the spectrum, which decays with frequency in photographs.
    waves = np.cos(np.pi / 2 * frequencies * (points[:, :, None] + 1)) * taper * np.sqrt(frequencies)
    waves -= taper * waves.sum(-1, keepdims=True) / taper.sum(-1, keepdims=True)
    projections = (waves[:, 0, :, None] * waves[:, 1, None]).reshape(len(points), _FREQUENCY_COUNT**2, -1)
    window = (taper[:, 0] * taper[:, 1]).astype(np.float32)
    return projections - window * projections.sum(-1, keepdims=True) / window.sum(-1, keepdims=True)


def _compute_descriptors(thumbnails: np.ndarray, view_count: int) -> np.ndarray:
    """Return [n, view_count, descriptor_size] unit vectors; a uniform image gives zeros."""
    row_sums = thumbnails[:, ::2].astype(np.float32) + thumbnails[:, 1::2]
    pixels = (row_sums[:, :, ::2] + row_sums[:, :, 1::2]).reshape(len(thumbnails), -1)
    projections = _get_projections()[: (view_count + 1) // 2]
    descriptors = (pixels - pixels.mean(1, keepdims=True)) @ projections.reshape(-1, pixels.shape[1]).T
    descriptors = descriptors.reshape(len(pixels), len(projections), 1, -1)
    descriptors /= np.sqrt(np.einsum("...i,...i", descriptors, descriptors)).clip(min=1)[..., None]
    return (descriptors * _FLIP_SIGNS).reshape(len(pixels), 2 * len(projections), -1)[:, :view_count]


def find_best_views(thumbnails: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the [n, 3, 3] best view and its [n] score for [n, 2] query and reference indices of `thumbnails`."""
    views = get_views()
    query_indices, query_rows = np.unique(pairs[:, 0], return_inverse=True)
    query_descriptors = _compute_descriptors(thumbnails[query_indices], len(views))[query_rows]
    scores = (query_descriptors @ _compute_descriptors(thumbnails[pairs[:, 1]], 1).swapaxes(1, 2))[..., 0]
    return views[scores.argmax(1)], scores.max(1)


def find_candidate_pairs(
    queries: np.ndarray,
    references: np.ndarray | None = None,
    candidate_count: int = CANDIDATE_COUNT,
    min_score: float = 0.7,
) -> np.ndarray:
    """Return the [n, 2] query and reference indices of each query's best matches.

    Args:
        queries: uint8 [query_count, THUMBNAIL_SIDE, THUMBNAIL_SIDE], not empty.
        references: Thumbnails, not empty. None compares the queries with each other.
        candidate_count: The maximum number of matches for each query.
        min_score: The minimum cosine similarity of the descriptors.
    """
    reference_descriptors = _compute_descriptors(queries if references is None else references, 1)[:, 0]
    reference_count = len(reference_descriptors)
    view_count = _MAX_COMPARISON_COUNT // (len(queries) * reference_count)
    view_count = min(max(view_count, _MIN_VIEW_COUNT), len(get_views()))
    chunk_size = max(_SCORES_PER_CHUNK // (view_count * max(reference_count, 256)), 32)
    pairs = []
    for start in range(0, len(queries), chunk_size):
        descriptors = _compute_descriptors(queries[start : start + chunk_size], view_count)
        scores = descriptors.reshape(-1, descriptors.shape[2]) @ reference_descriptors.T
        scores = scores.reshape(len(descriptors), view_count, reference_count).max(1)
        rows = np.arange(len(scores))
        if references is None:
            scores[rows, start + rows] = -1
        for _ in range(candidate_count):
            columns = scores.argmax(1)
            pairs.append(np.column_stack([start + rows, columns])[scores[rows, columns] >= min_score])
            scores[rows, columns] = -1
    return np.unique(np.concatenate(pairs), axis=0)
