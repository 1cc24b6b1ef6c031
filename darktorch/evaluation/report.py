"""A self-contained HTML report of a model's metrics and errors."""

from pathlib import Path
from typing import Any

import numpy as np

from darktorch.evaluation import plots
from darktorch.evaluation.advice import MIN_OBJECT_COUNT, ReportContext, generate_advice
from darktorch.evaluation.gallery import render_gallery
from darktorch.evaluation.result import EvaluationResult
from darktorch.evaluation.templates import render_template
from darktorch.files import OutputDirectory, write_text
from darktorch.inference.detector import Detector
from darktorch.metrics.bootstrap import compute_bootstrap_interval, group_matches_by_class
from darktorch.metrics.coco import SIZE_RANGES
from darktorch.metrics.error_analysis import ERROR_LABELS, MISSED, ErrorAnalysis, analyze_errors

_ERROR_PHRASES = (
    "objects are missed",
    "detections are on the background",
    "detections repeat another",
    "boxes are badly placed",
    "objects get the wrong class",
    "detections give an object an extra class",
)


def _describe_weakest_class(result: EvaluationResult) -> str:
    metrics = result.class_metrics
    at_threshold = result.class_metrics_at_threshold
    gt_counts = np.bincount(result.gt_class_ids)[metrics.classes]
    # A class with very few objects can have an AP of 0 by chance, so such classes are sorted last.
    index = np.lexsort((metrics.ap, gt_counts < min(MIN_OBJECT_COUNT, gt_counts.max())))[0]
    has_rare_classes = gt_counts.min() < MIN_OBJECT_COUNT <= gt_counts.max()
    qualifier = f" with {MIN_OBJECT_COUNT} objects or more" if has_rare_classes else ""
    return (
        f"The weakest class{qualifier} is {result.names[metrics.classes[index]]}: AP {metrics.ap[index]:.2f}, "
        f"with precision {at_threshold.precision[index]:.2f} and recall {at_threshold.recall[index]:.2f}."
    )


def _summarize_findings(result: EvaluationResult, analysis: ErrorAnalysis) -> list[str]:
    """Return the sentences at the top of the report."""
    error_counts = analysis.count_errors_by_size()
    if not error_counts.any():
        return ["There are no mistakes at the threshold."]
    totals = error_counts.sum(1)
    top_types = [error_type for error_type in np.argsort(-totals, kind="stable")[:2] if totals[error_type]]
    phrases = [f"{totals[error_type]:,} {_ERROR_PHRASES[error_type]}" for error_type in top_types]
    findings = [f"Of {totals.sum():,} mistakes, {' and '.join(phrases)}."]
    if len(result.class_metrics.classes) > 1:
        findings.append(_describe_weakest_class(result))
    gt_counts = analysis.count_objects_by_size()
    miss_rates = np.where(gt_counts >= MIN_OBJECT_COUNT, error_counts[MISSED] / gt_counts.clip(min=1), np.nan)
    if np.count_nonzero(~np.isnan(miss_rates)) > 1 and np.nanmax(miss_rates) > np.nanmin(miss_rates) + 0.1:
        size_names = list(SIZE_RANGES)
        findings.append(
            f"It misses {np.nanmax(miss_rates):.0%} of {size_names[np.nanargmax(miss_rates)]} objects, "
            f"and {np.nanmin(miss_rates):.0%} of {size_names[np.nanargmin(miss_rates)]} ones."
        )
    names = result.names
    cells, counts = analysis.count_confusions(len(names))
    counts = counts * ((cells[:, 0] != cells[:, 1]) & (cells < len(names)).all(1))
    if counts.max(initial=0) > 1:
        true_id, predicted_id = cells[counts.argmax()]
        findings.append(
            f"The commonest confusion is {names[true_id]} detected as {names[predicted_id]}, {counts.max():,} times."
        )
    return findings


def _build_class_rows(result: EvaluationResult, analysis: ErrorAnalysis) -> list[list[Any]]:
    """Return the rows of the per-class table, by ascending AP and then descending object count."""
    presence = analysis.compute_presence_metrics(len(result.annotations), len(result.names))
    gt_counts = np.bincount(result.gt_class_ids)
    metrics = result.class_metrics_at_threshold
    columns = zip(metrics.classes, result.class_metrics.ap, metrics.precision, metrics.recall, metrics.f1)
    rows = [
        [result.names[class_id], gt_counts[class_id], *values, *presence[class_id]] for class_id, *values in columns
    ]
    return sorted(rows, key=lambda row: (row[2], -row[1]))


def _count_confusions_by_region(analysis: ErrorAnalysis, class_count: int) -> dict[str, int]:
    """Return the sums of the parts of the confusion matrix, which the page relates to the error counts."""
    cells, counts = analysis.count_confusions(class_count)
    is_background = cells == class_count
    return {
        "two_classes": int(counts[(cells[:, 0] != cells[:, 1]) & ~is_background.any(1)].sum()),
        "background_row": int(counts[is_background[:, 0]].sum()),
        "background_column": int(counts[is_background[:, 1]].sum()),
    }


def _count_errors_by_filter(analysis: ErrorAnalysis) -> list[list[int]]:
    """Return rows of error type, the object's class id, the detection's class id, and the number of such errors."""
    keys = np.column_stack([analysis.errors.error_types, analysis.errors.class_ids])
    return np.column_stack(np.unique(keys, axis=0, return_counts=True)).tolist()


def describe_detector(detector: Detector | None) -> ReportContext:
    """Return the context of an evaluation outside training. `detector` is None for a results file."""
    if detector is None:
        return ReportContext()
    settings = {
        "input": "x".join(map(str, detector.resizer.size)),
        "tile": "x".join(map(str, detector.tile)) if detector.tile else "none",
        "thresholds": f"conf_thres {detector.conf_thres:g}, nms_thres {detector.nms_thres:g}, "
        f"max_detections {detector.max_detections}",
        "device": detector.backend.device_type,
    }
    return ReportContext(settings=settings, resizer=None if detector.tile else detector.resizer)


def write_report(result: EvaluationResult, output_directory: Path, title: str, context: ReportContext) -> Path:
    """Write report.html and its plots as PNG files, and return the path of report.html.

    Args:
        result: The evaluation to report.
        output_directory: Existing files with the same names are backed up.
        title: The heading of the page.
        context: The settings of the evaluation or of the training run.
    """
    matching_arguments = result.ground_truth, result.iou_thres, result.protocol
    analysis = analyze_errors(
        result.predictions.select_rows(result.predictions.scores >= result.threshold), *matching_arguments
    )
    interval = compute_bootstrap_interval(
        group_matches_by_class(result.predictions, *matching_arguments), len(result.annotations), result.metric
    )
    plot_images = {
        "mistakes": plots.plot_error_types(analysis),
        "confusion_matrix": plots.plot_confusion_matrix(analysis, result.names),
        "precision_recall": plots.plot_precision_recall(result),
        "f1_confidence": plots.plot_f1_confidence(result),
    }
    if (history := context.history) is not None:
        plot_images["loss"] = plots.plot_training_curves(history, "Training loss", ["loss"])
        plot_images["mean_ap"] = plots.plot_training_curves(history, "Validation", ["mAP", "AP50-95"])
    html = render_template(
        Path(__file__).parent,
        "report.html",
        title=title,
        metrics=result.to_dict(),
        coco=[np.nan if value < 0 else value for value in result.coco.values()],
        interval=interval,
        findings=[*_summarize_findings(result, analysis), *context.notes],
        advice=generate_advice(result, analysis, interval, context),
        settings=context.settings,
        confusion_counts=_count_confusions_by_region(analysis, len(result.names)),
        error_counts=dict(zip(ERROR_LABELS, analysis.count_errors_by_size().sum(1))),
        plot_images=plot_images,
        sizes=[
            [size, gt_count, *row]
            for size, gt_count, row in zip(
                SIZE_RANGES, analysis.count_objects_by_size(), analysis.count_errors_by_size().T
            )
        ],
        classes=_build_class_rows(result, analysis),
        gallery_images=render_gallery(result, analysis, context.deadline),
        filter_classes={class_id: result.names[class_id] for class_id in np.unique(analysis.errors.class_ids).tolist()},
        filter_counts=_count_errors_by_filter(analysis),
    )
    output = OutputDirectory(output_directory)
    for name, png in plot_images.items():
        output.reserve_path(f"{name}.png").write_bytes(png)
    write_text(path := output.reserve_path("report.html"), html)
    return path
