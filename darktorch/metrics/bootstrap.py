"""Bootstrap confidence intervals for a detector's mAP, and for the difference between two detectors."""

from typing import NamedTuple

import numpy as np

from darktorch.metrics.average_precision import compute_ap, compute_pr_curve, group_rows_by_class
from darktorch.metrics.matching import IGNORED, TRUE_POSITIVE, GroundTruth, Predictions, Protocol, match_detections

_SAMPLE_COUNT = 200


class ClassMatches(NamedTuple):
    """One class's detections by descending score, up to the last true positive, and its scored objects."""

    true_positives: np.ndarray  # [detections] mask
    image_indices: np.ndarray  # [detections]
    gt_image_indices: np.ndarray  # [objects]


def group_matches_by_class(
    predictions: Predictions, ground_truth: GroundTruth, iou_threshold: float, protocol: Protocol
) -> list[ClassMatches]:
    """Return the matches of each class that has scored objects."""
    outcomes = match_detections(predictions, ground_truth, [iou_threshold], protocol).outcomes[0, 0]
    class_ids = np.unique(ground_truth.class_ids[ground_truth.is_scored])
    groups = []
    for class_id, rows in zip(class_ids, group_rows_by_class(predictions.scores, predictions.class_ids, class_ids)):
        rows = rows[outcomes[rows] != IGNORED]
        rows = rows[: np.flatnonzero(outcomes[rows] == TRUE_POSITIVE).max(initial=-1) + 1]
        gt_image_indices = ground_truth.image_indices[ground_truth.is_scored & (ground_truth.class_ids == class_id)]
        groups.append(ClassMatches(outcomes[rows] == TRUE_POSITIVE, predictions.image_indices[rows], gt_image_indices))
    return groups


def sample_mean_aps(class_matches: list[ClassMatches], image_count: int, metric: str, sample_count: int) -> np.ndarray:
    """Return the mAP of each sample of the images, drawn with replacement. Samples without objects are omitted.

    The samples depend only on `image_count`, so the results of two detectors on the same ground truth are paired.
    """
    rng = np.random.default_rng(0)
    mean_aps = []
    for _ in range(sample_count):
        repeat_counts = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
        class_aps = [
            compute_ap(*compute_pr_curve(np.repeat(true_positives, repeat_counts[image_indices]), gt_count), metric)
            for true_positives, image_indices, gt_image_indices in class_matches
            if (gt_count := repeat_counts[gt_image_indices].sum())
        ]
        if class_aps:
            mean_aps.append(np.mean(class_aps))
    return np.array(mean_aps)


def compute_percentile_interval(samples: np.ndarray) -> tuple[float, float]:
    """Return the central 95% interval of `samples`, or (0, 0) if there are none."""
    lower, upper = np.percentile(samples if len(samples) else [0.0], [2.5, 97.5])
    return float(lower), float(upper)


def compute_bootstrap_interval(class_matches: list[ClassMatches], image_count: int, metric: str) -> tuple[float, float]:
    """Return the 95% percentile interval of the mAP."""
    return compute_percentile_interval(sample_mean_aps(class_matches, image_count, metric, _SAMPLE_COUNT))
