"""Classification of a detector's errors."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from darktorch.metrics.coco import SIZE_RANGES
from darktorch.metrics.matching import (
    FALSE_POSITIVE,
    TRUE_POSITIVE,
    GroundTruth,
    Predictions,
    Protocol,
    compute_box_areas,
    find_overlapping_pairs,
    match_detections,
    select_best_pairs,
)

ERROR_LABELS = ("missed", "false", "duplicate", "badly placed", "wrong class", "extra class")  # as in the report
MISSED, BACKGROUND, DUPLICATE, LOCALIZATION_ERROR, CLASSIFICATION_ERROR, EXTRA_CLASS = range(len(ERROR_LABELS))
NO_ERROR = -1
_MIN_LOCALIZATION_IOU = 0.1  # A false positive with a lower IoU is a background error.


def _get_size_indices(areas: np.ndarray) -> np.ndarray:
    """Return the index in SIZE_RANGES of each area."""
    return np.searchsorted([max_area for _, max_area in SIZE_RANGES.values()][:-1], areas)


class ErrorTable(NamedTuple):
    """One row for each false positive and each missed object."""

    image_indices: np.ndarray
    error_types: np.ndarray  # indices of ERROR_LABELS
    class_ids: np.ndarray  # [n, 2]: the object's and the detection's; equal if only one of them exists
    boxes: np.ndarray  # [n, 4]: x1, y1, x2, y2 of the detection, or of the missed object
    areas: np.ndarray  # of the object, else of the detection


@dataclass(frozen=True)
class ErrorAnalysis:
    predictions: Predictions
    ground_truth: GroundTruth
    true_positives: np.ndarray  # [predictions] mask
    error_types: np.ndarray  # [predictions]: an index of ERROR_LABELS, or NO_ERROR
    matched_gt_indices: np.ndarray  # [predictions]: the object that the match or the error refers to, or -1
    is_detected: np.ndarray  # [ground truth] mask of the objects with a true positive

    @property
    def is_missed(self) -> np.ndarray:
        """The mask of undetected objects, except those already counted as localization or classification errors."""
        is_missed = self.ground_truth.is_scored & ~self.is_detected
        is_missed[self.matched_gt_indices[self.matched_gt_indices >= 0]] = False
        return is_missed

    @cached_property
    def errors(self) -> ErrorTable:
        ground_truth = self.ground_truth
        is_error = self.error_types != NO_ERROR
        predictions = self.predictions.select_rows(is_error)
        gt_indices = self.matched_gt_indices[is_error]
        has_object = gt_indices >= 0
        class_ids = np.column_stack([predictions.class_ids, predictions.class_ids])
        class_ids[has_object, 0] = ground_truth.class_ids[gt_indices[has_object]]
        areas = compute_box_areas(predictions.boxes)
        areas[has_object] = ground_truth.areas[gt_indices[has_object]]
        missed_indices = np.flatnonzero(self.is_missed)
        return ErrorTable(
            np.concatenate([predictions.image_indices, ground_truth.image_indices[missed_indices]]),
            np.concatenate([self.error_types[is_error], np.full(len(missed_indices), MISSED)]),
            np.concatenate([class_ids, ground_truth.class_ids[missed_indices, None].repeat(2, 1)]),
            np.concatenate([predictions.boxes, ground_truth.boxes[missed_indices]]),
            np.concatenate([areas, ground_truth.areas[missed_indices]]),
        )

    def count_errors_by_size(self) -> np.ndarray:
        """Return [ERROR_LABELS, SIZE_RANGES] counts."""
        counts = np.zeros((len(ERROR_LABELS), len(SIZE_RANGES)), np.int64)
        np.add.at(counts, (self.errors.error_types, _get_size_indices(self.errors.areas)), 1)
        return counts

    def count_objects_by_size(self) -> np.ndarray:
        areas = self.ground_truth.areas[self.ground_truth.is_scored]
        return np.bincount(_get_size_indices(areas), minlength=len(SIZE_RANGES))

    def count_confusions(self, class_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sparse confusion matrix: [n, 2] (true, predicted) class ids and their [n] counts.

        The id `class_count` is the background. Each object and each detection is counted once, so the cells of two
        different classes sum to the number of classification errors.
        """
        is_paired = self.true_positives | (self.error_types == CLASSIFICATION_ERROR)
        is_unpaired = ~is_paired & (self.error_types != NO_ERROR)
        is_unpaired_gt = self.ground_truth.is_scored
        is_unpaired_gt[self.matched_gt_indices[is_paired]] = False
        cells = [
            (self.ground_truth.class_ids[self.matched_gt_indices[is_paired]], self.predictions.class_ids[is_paired]),
            (np.full(is_unpaired.sum(), class_count), self.predictions.class_ids[is_unpaired]),
            (self.ground_truth.class_ids[is_unpaired_gt], np.full(is_unpaired_gt.sum(), class_count)),
        ]
        return np.unique(np.concatenate([np.column_stack(cell) for cell in cells]), axis=0, return_counts=True)

    def compute_presence_metrics(self, image_count: int, class_count: int) -> np.ndarray:
        """Return [class_count, 3]: accuracy, sensitivity and specificity of image-level presence; NaN if undefined."""

        def count_by_class(keys: np.ndarray) -> np.ndarray:
            return np.bincount(keys % class_count, minlength=class_count)

        predicted_keys = np.unique(self.predictions.image_indices * class_count + self.predictions.class_ids)
        gt_keys = self.ground_truth.image_indices * class_count + self.ground_truth.class_ids
        positive_keys = np.unique(gt_keys[~self.ground_truth.difficult])
        # An image whose objects of a class are all difficult is neither positive nor negative for that class.
        ignored_keys = np.setdiff1d(gt_keys[self.ground_truth.difficult], positive_keys)
        positives = count_by_class(positive_keys)
        negatives = image_count - positives - count_by_class(ignored_keys)
        true_positives = count_by_class(np.intersect1d(predicted_keys, positive_keys))
        true_negatives = negatives - count_by_class(np.setdiff1d(predicted_keys, gt_keys))
        correct = np.column_stack([true_positives + true_negatives, true_positives, true_negatives])
        total = np.column_stack([positives + negatives, positives, negatives])
        return np.divide(correct, total, out=np.full(correct.shape, np.nan), where=total > 0)


def analyze_errors(
    predictions: Predictions, ground_truth: GroundTruth, iou_threshold: float, protocol: Protocol
) -> ErrorAnalysis:
    """Assign an error type to each false positive. `predictions` must already be filtered by confidence."""
    matches = match_detections(predictions, ground_truth, [iou_threshold], protocol)
    true_positives = matches.outcomes[0, 0] == TRUE_POSITIVE
    false_positives = matches.outcomes[0, 0] == FALSE_POSITIVE
    min_iou = min(_MIN_LOCALIZATION_IOU, iou_threshold)
    pairs = find_overlapping_pairs(
        predictions, ground_truth, predictions.image_indices, ground_truth.image_indices, min_iou
    )
    pairs = pairs.select_rows(false_positives[pairs.prediction_indices] & ground_truth.is_scored[pairs.gt_indices])
    is_same_class = predictions.class_ids[pairs.prediction_indices] == ground_truth.class_ids[pairs.gt_indices]
    is_localized = pairs.ious >= iou_threshold
    error_types = np.where(false_positives, BACKGROUND, NO_ERROR)
    matched_gt_indices = np.where(true_positives, matches.matched_gt_indices, -1)
    # In ascending order of precedence.
    for error_type, mask in (
        (LOCALIZATION_ERROR, is_same_class & ~is_localized),
        (CLASSIFICATION_ERROR, ~is_same_class & is_localized),
        (DUPLICATE, is_same_class & is_localized),
    ):
        best_pairs = select_best_pairs(pairs.select_rows(mask))
        error_types[best_pairs.prediction_indices] = error_type
        matched_gt_indices[best_pairs.prediction_indices] = best_pairs.gt_indices
    is_detected = np.zeros(len(ground_truth.image_indices), bool)
    is_detected[matches.matched_gt_indices[true_positives]] = True
    # An undetected object has one classification error, its highest-scoring one. Any other is an extra class.
    rows = np.flatnonzero(error_types == CLASSIFICATION_ERROR)
    error_types[rows] = EXTRA_CLASS
    rows = rows[~is_detected[matched_gt_indices[rows]]]
    rows = rows[np.argsort(-predictions.scores[rows], kind="stable")]
    error_types[rows[np.unique(matched_gt_indices[rows], return_index=True)[1]]] = CLASSIFICATION_ERROR
    return ErrorAnalysis(predictions, ground_truth, true_positives, error_types, matched_gt_indices, is_detected)
