"""All metrics of one evaluation, computed from its detections and annotations."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from terminaltables import AsciiTable

from darktorch.datasets.annotations import CROWD, DIFFICULT, AnnotationTable
from darktorch.errors import InputError, check_range
from darktorch.imaging.intensity import IntensityRule
from darktorch.metrics.average_precision import (
    RECALL_POINTS,
    ClassMetrics,
    ap_per_class,
    compute_f1_curves,
    find_best_threshold,
)
from darktorch.metrics.coco import compute_coco_metrics
from darktorch.metrics.matching import GroundTruth, Predictions, Protocol
from darktorch.metrics.statistics import Outputs, get_batch_statistics, to_ground_truth, to_predictions
from darktorch.metrics.threshold import MIN_BEST_F1_IMAGES, estimate_threshold


def check_scoring_options(iou_thres: float, metric: str) -> None:
    check_range(0.01, 1, iou_thres=iou_thres)
    if metric not in RECALL_POINTS:
        raise InputError(f"--metric {metric}: expected one of {', '.join(RECALL_POINTS)}.")


def sort_for_scoring(annotations: AnnotationTable) -> AnnotationTable:
    """Sort the images by COCO id, if they have ids: the COCO protocol breaks score ties in that order."""
    if None in annotations.image_ids:
        return annotations
    ids = annotations.image_ids
    return annotations.select_images(
        sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))
    )


def _to_targets(annotations: AnnotationTable) -> np.ndarray:
    objects = annotations.objects
    flags = objects["flag"] == DIFFICULT, objects["flag"] == CROWD
    columns = objects["image"], objects["class_id"], objects["box"], *flags, objects["area"]
    return np.column_stack(columns)


@dataclass(eq=False, repr=False)
class EvaluationResult:
    """The metrics of one evaluation. Each is computed on first access."""

    outputs: Outputs  # in pixels of the images, with the data set's class ids
    annotations: AnnotationTable
    names: list[str]
    iou_thres: float = 0.5
    metric: str = "voc"
    intensity_range: IntensityRule = None  # the model's, for drawing the images in the report
    report_path: Path | None = None  # of report.html, if `evaluate` wrote it

    def __repr__(self) -> str:
        return (
            f"<EvaluationResult: mean_ap={self.mean_ap:.4f}, metric={self.metric!r}, iou_thres={self.iou_thres:g}, "
            f"image_count={len(self.annotations)}, class_count={len(self.classes)}>"
        )

    @property
    def protocol(self) -> Protocol:
        return cast(Protocol, self.metric)

    @cached_property
    def predictions(self) -> Predictions:
        return to_predictions(self.outputs)

    @cached_property
    def ground_truth(self) -> GroundTruth:
        return to_ground_truth(_to_targets(self.annotations))

    @property
    def gt_class_ids(self) -> np.ndarray:
        return self.ground_truth.class_ids[self.ground_truth.is_scored]

    @cached_property
    def statistics(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The true-positive flag, score and class id of each detection that is not ignored."""
        rows = get_batch_statistics(self.outputs, _to_targets(self.annotations), self.iou_thres, self.protocol)
        true_positives, scores, class_ids = map(np.concatenate, zip(*rows)) if rows else np.zeros((3, 0))
        return true_positives, scores, class_ids

    @cached_property
    def class_metrics(self) -> ClassMetrics:
        """Per-class metrics over all detections."""
        return ap_per_class(*self.statistics, self.gt_class_ids, self.metric)

    @cached_property
    def f1_curves(self) -> np.ndarray:
        return compute_f1_curves(*self.statistics, self.gt_class_ids)

    @cached_property
    def threshold(self) -> float:
        """The confidence threshold with the highest mean F1, or on few images a more stable estimate."""
        best_f1_threshold = find_best_threshold(self.f1_curves)
        return estimate_threshold(best_f1_threshold, self.statistics[1], len(self.gt_class_ids), len(self.annotations))

    @cached_property
    def class_metrics_at_threshold(self) -> ClassMetrics:
        """Per-class metrics over the detections with score >= `threshold`."""
        true_positives, scores, class_ids = (column[self.statistics[1] >= self.threshold] for column in self.statistics)
        return ap_per_class(true_positives, scores, class_ids, self.gt_class_ids, self.metric)

    @cached_property
    def coco(self) -> dict[str, float]:
        """The twelve COCO metrics; "AP" is AP50-95."""
        return compute_coco_metrics(self.predictions, self.ground_truth)

    @property
    def mean_ap(self) -> float:
        """The mean AP of the classes that have objects."""
        return _compute_mean(self.class_metrics.ap)

    @property
    def classes(self) -> dict[str, float]:
        """The AP of each class that has objects."""
        return {
            self.names[class_id]: float(ap) for class_id, ap in zip(self.class_metrics.classes, self.class_metrics.ap)
        }

    def get_summary(self) -> dict[str, float]:
        """Return the main metrics. Precision, recall and F1 are means over the classes, at `threshold`."""
        means = {
            name: _compute_mean(getattr(self.class_metrics_at_threshold, name))
            for name in ("precision", "recall", "f1")
        }
        return {"mAP": self.mean_ap, "AP50-95": max(self.coco["AP"], 0), **means, "best_threshold": self.threshold}

    def to_dict(self) -> dict[str, Any]:
        image_count = len(self.annotations)
        counts = {"image_count": image_count, "images": image_count, "boxes": len(self.gt_class_ids)}
        options = {"metric": self.metric, "iou_thres": self.iou_thres}
        return {**self.get_summary(), "classes": self.classes, "coco": self.coco, **counts, **options}

    def format_table(self) -> str:
        rows = [
            [class_id, self.names[class_id], f"{ap:.5f}"]
            for class_id, ap in zip(self.class_metrics.classes, self.class_metrics.ap)
        ]
        summary = self.get_summary()
        threshold_kind = "best-F1" if len(self.annotations) >= MIN_BEST_F1_IMAGES else "estimated best"
        return (
            f"{AsciiTable([['Index', 'Class name', 'AP'], *rows]).table}\n"
            f"---- mAP {self.mean_ap:.5f}\n"
            f"---- AP50-95 {summary['AP50-95']:.5f}\n"
            f"---- Precision {summary['precision']:.3f}, recall {summary['recall']:.3f} and F1 {summary['f1']:.3f} "
            f"at the {threshold_kind} threshold, {self.threshold:.3f}"
        )


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0
