"""Scores the disagreements between labels and the detections of a model that was not trained on them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain, count, repeat
from typing import Any, Literal, NamedTuple

import numpy as np

from darktorch.audit.calibration import fit_probabilities, to_logit
from darktorch.evaluation.result import EvaluationResult
from darktorch.imaging.boxes import compute_area, compute_intersection, compute_iou
from darktorch.metrics.matching import GroundTruth, Pairs, Predictions, find_overlapping_pairs

type Kind = Literal["missing", "wrong_class", "bad_box", "spurious"]
type Box = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the upright image

KINDS: tuple[Kind, ...] = ("missing", "wrong_class", "bad_box", "spurious")
MIN_FINDING_SCORE = 0.5
_MATCH_IOU = 0.5
_SAME_OBJECT_IOU = 0.7  # between detections, which NMS keeps if their classes differ
_MIN_RELATED_IOU = 0.05  # between a label and a detection that may show one object
_MIN_DETECTED_IOU = 0.3  # a detection of any score with this IoU shows that a label has an object
_CERTAIN_BAD_BOX_IOU = 0.3  # above it, the model's own localization error is increasingly likely
_MIN_EXPLAINED_FRACTION = 0.6  # of the score for "missing", from which a changed label replaces that finding
_SPURIOUS_WEIGHT = 0.75  # A model misses a hard object far more often than it invents one with a high score.


@dataclass(frozen=True)
class NamedBox:
    name: str
    box: Box


@dataclass(frozen=True)
class Finding:
    image: str
    kind: Kind
    score: float  # from 0 to 1; it orders findings, and is not the probability of an error
    label: NamedBox | None  # None for "missing"
    prediction: NamedBox | None  # None for "spurious"
    label_file: str  # "" if the image has none
    line: int  # of the label in `label_file`; 0 if unknown

    @property
    def box(self) -> Box:
        """The label's box, or the detection's if the label is missing."""
        return next(item.box for item in (self.label, self.prediction) if item)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "image": self.image,
            "box": self.box,
            "score": round(self.score, 4),
            "name": self.label.name if self.label else None,
            "suggested_name": self.prediction.name if self.prediction else None,
            "suggested_box": self.prediction.box if self.prediction else None,
            "label_file": self.label_file or None,
            "line": self.line or None,
        }


class _Candidate(NamedTuple):
    score: float
    prediction_index: int | None
    label_index: int | None


def _compute_maxima(indices: np.ndarray, values: np.ndarray, length: int) -> np.ndarray:
    """Return the [length] maximum of the `values` at each index, or 0."""
    maxima = np.zeros(length)
    np.maximum.at(maxima, indices, values)
    return maxima


def _compute_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over the smaller area, for pairs of [n, 4] boxes."""
    return compute_intersection(first, second) / np.minimum(compute_area(first), compute_area(second)).clip(min=1e-9)


def _compute_redundancies(predictions: Predictions) -> np.ndarray:
    """Return each detection's largest overlap with a detection of its class that has a higher score."""
    no_flags = np.zeros(len(predictions.scores), bool)
    others = GroundTruth(*predictions[:3], no_flags, no_flags, compute_area(predictions.boxes))
    keys = predictions.image_indices * (predictions.class_ids.max(initial=0) + 1) + predictions.class_ids
    pairs = find_overlapping_pairs(predictions, others, keys, keys, _MIN_RELATED_IOU)
    rows, other_rows, _ = pairs.select_rows(
        predictions.scores[pairs.prediction_indices] < predictions.scores[pairs.gt_indices]
    )
    overlaps = _compute_overlaps(predictions.boxes[rows], predictions.boxes[other_rows])
    return _compute_maxima(rows, overlaps, len(predictions.scores))


def _compute_size_features(boxes: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Return [n, 2]: the logarithm of each box's side over a fifth of its image's, and the square of that."""
    log_sides = np.log(5 * np.sqrt((compute_area(boxes) / image_sizes.prod(1)).clip(min=1e-8)))
    return np.column_stack([log_sides, log_sides**2])


class _Comparison:
    """The overlaps of one model's detections with the labels, and the evidence for each detection and label."""

    def __init__(self, result: EvaluationResult) -> None:
        self.result = result
        self.predictions = predictions = result.predictions
        self.labels = labels = result.ground_truth
        self.pairs = pairs = find_overlapping_pairs(
            predictions, labels, predictions.image_indices, labels.image_indices, _MIN_RELATED_IOU
        )
        self.is_same_class = predictions.class_ids[pairs.prediction_indices] == labels.class_ids[pairs.gt_indices]
        matches = pairs.select_rows(self.is_same_class & (pairs.ious >= _MATCH_IOU))
        self.is_matched = np.isin(np.arange(len(predictions.scores)), matches.prediction_indices)
        size_features = _compute_size_features(predictions.boxes, result.annotations.sizes[predictions.image_indices])
        features = np.column_stack([to_logit(predictions.scores), size_features, _compute_redundancies(predictions)])
        # The fraction of similar detections that agree with a label.
        self.precisions = fit_probabilities(features, predictions.class_ids, self.is_matched)
        # For each label, the precision of the best detection that agrees with it.
        self.supports = _compute_maxima(
            matches.gt_indices, self.precisions[matches.prediction_indices], len(labels.class_ids)
        )

    def _score_changed_labels(self) -> tuple[Pairs, np.ndarray]:
        """Return the pairs in which an unmatched detection may be the correct form of a label, with their scores."""
        pairs = self.pairs
        is_candidate = self.is_same_class | (pairs.ious >= _MATCH_IOU)
        is_candidate &= ~self.is_matched[pairs.prediction_indices] & ~self.labels.crowd[pairs.gt_indices]
        pairs = pairs.select_rows(is_candidate)
        box_weights = np.interp(pairs.ious, [_CERTAIN_BAD_BOX_IOU, _MATCH_IOU], [1, 0.8])
        scores = self.precisions[pairs.prediction_indices] * (1 - self.supports[pairs.gt_indices])
        # A detection that spans several labels of its class is more often the model's error than theirs.
        same_pairs = self.pairs.select_rows(self.is_same_class)
        iou_sums = np.bincount(same_pairs.prediction_indices, same_pairs.ious, len(self.precisions))
        is_same_class = self.is_same_class[is_candidate]
        other_ious = iou_sums[pairs.prediction_indices] - pairs.ious * is_same_class
        return pairs, scores * (1 - other_ious).clip(min=0) * np.where(is_same_class, box_weights, 1)

    def _score_missing_labels(self) -> np.ndarray:
        """Return a score for each detection. It is lower for a part or a union of objects that are labelled."""
        pairs = self.pairs.select_rows(self.is_same_class)
        overlaps = _compute_overlaps(
            self.predictions.boxes[pairs.prediction_indices], self.labels.boxes[pairs.gt_indices]
        )
        max_overlaps = _compute_maxima(pairs.prediction_indices, overlaps, len(self.precisions))
        return self.precisions * ~self.is_matched * (1 - max_overlaps**2)

    def _score_spurious_labels(self) -> np.ndarray:
        """Return a score for each label: high if it has no detection, although similar labels nearly always do."""
        labels = self.labels
        pairs = self.pairs.select_rows(self.is_same_class & (self.pairs.ious >= _MIN_DETECTED_IOU))
        is_detected = np.isin(np.arange(len(labels.class_ids)), pairs.gt_indices)
        size_features = _compute_size_features(labels.boxes, self.result.annotations.sizes[labels.image_indices])
        recalls = fit_probabilities(size_features, labels.class_ids, self.supports >= 0.5)
        return _SPURIOUS_WEIGHT * recalls * (~is_detected & labels.is_scored)

    def list_candidates(self) -> list[_Candidate]:
        """Return every explanation of a disagreement whose score is at least MIN_FINDING_SCORE."""
        pairs, pair_scores = self._score_changed_labels()
        missing_scores = self._score_missing_labels()
        # One changed label is a simpler explanation than a missing label beside a wrong one.
        is_reported = pair_scores >= MIN_FINDING_SCORE
        is_explained = is_reported & (pair_scores > _MIN_EXPLAINED_FRACTION * missing_scores[pairs.prediction_indices])
        missing_scores[pairs.prediction_indices[is_explained]] = 0
        spurious_scores = self._score_spurious_labels()
        spurious_scores[pairs.gt_indices[is_reported]] = 0
        candidates = chain(
            map(_Candidate, pair_scores, pairs.prediction_indices, pairs.gt_indices),
            map(_Candidate, missing_scores, count(), repeat(None)),
            map(_Candidate, spurious_scores, repeat(None), count()),
        )
        return [candidate for candidate in candidates if candidate.score >= MIN_FINDING_SCORE]

    def create_finding(self, score: float, prediction_index: int | None, label_index: int | None) -> Finding:
        annotations = self.result.annotations
        named_boxes: list[NamedBox | None] = []
        for table, index in ((self.labels, label_index), (self.predictions, prediction_index)):
            if index is None:
                named_boxes.append(None)
                continue
            image_index = table.image_indices[index]
            box = tuple(table.boxes[index].round(2).tolist())
            named_boxes.append(NamedBox(self.result.names[table.class_ids[index]], box))
        label, prediction = named_boxes
        kind: Kind = "spurious" if label else "missing"
        if label and prediction:
            kind = "bad_box" if label.name == prediction.name else "wrong_class"
        line = 0 if label_index is None else int(annotations.objects["line"][label_index])
        image = annotations.paths[image_index]
        return Finding(image, kind, score, label, prediction, annotations.label_files[image_index], line)


def rank_findings(result: EvaluationResult) -> list[Finding]:
    """Return the suspected label errors by descending score. Each label and each object has at most one.

    Args:
        result: The labels, and the detections of one model that was not trained on them, down to a low score.
    """
    comparison = _Comparison(result)
    predictions = result.predictions
    reported_labels: set[int | None] = set()
    reported_boxes: dict[int, list[np.ndarray]] = defaultdict(list)  # of detections, by image index
    findings = []
    for score, prediction_index, label_index in sorted(comparison.list_candidates(), key=lambda item: -item.score):
        if label_index is not None and label_index in reported_labels:
            continue
        if prediction_index is not None:
            box = predictions.boxes[prediction_index]
            image_boxes = reported_boxes[predictions.image_indices[prediction_index]]
            if image_boxes and compute_iou(np.array(image_boxes), box).max() >= _SAME_OBJECT_IOU:
                continue
            image_boxes.append(box)
        reported_labels.add(label_index)
        findings.append(comparison.create_finding(float(score), prediction_index, label_index))
    return findings
