"""What to try next. Each rule states the evidence of the evaluation or the run that it is based on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from darktorch.evaluation.plots import History
from darktorch.evaluation.result import EvaluationResult
from darktorch.formatting import format_count
from darktorch.imaging.resize import Resizer, round_up
from darktorch.metrics.error_analysis import CLASSIFICATION_ERROR, EXTRA_CLASS, ErrorAnalysis

MIN_OBJECT_COUNT = 10  # for a statement about a class or a size range
_MIN_MAP_CHANGE = 0.02  # A smaller change is taken as noise.
_REFERENCE_PROGRESS = 0.7  # The final mAP is compared with that of the last evaluation before this fraction of the run.
_MIN_EPOCHS_FOR_PLATEAU = 30
_HIGH_MAP = 0.95
_SMALL_SIDE = 24  # input pixels, of a square with the box's area
_MIN_GAP = 0.15  # in recall or AP, between a group and the remainder
_MIN_ERROR_FRACTION = 0.2  # of the errors that one cause must account for
_MAX_SCALE_FOR_TILING = 1 / 3  # input pixels per image pixel
_MAX_NAMED_CLASSES = 3
_WIDE_INTERVAL = 0.1


@dataclass(frozen=True, kw_only=True)
class ReportContext:
    """What is known about the evaluated model, besides its detections."""

    settings: Mapping[str, str] = field(default_factory=dict)  # text by label
    notes: Sequence[str] = ()  # shown after the findings
    resizer: Resizer | None = None  # None for tiled detection and for a results file
    history: History | None = None  # the "loss", "mAP" and "AP50-95" curves of a training run
    train_box_counts: np.ndarray | None = None  # [classes]
    longer_run_flag: str = "a larger --epochs"  # the flag that doubles the run's length
    deadline: float = math.inf  # on the monotonic clock; the gallery has fewer images if it passes


def _advise_on_length(context: ReportContext, interval_width: float) -> str | None:
    if context.history is None or not context.history["mAP"]:
        return None
    epochs, mean_aps = np.array(context.history["mAP"]).T
    best_index = int(mean_aps.argmax())
    has_fallen = mean_aps.max() - mean_aps[-1] > max(2 * _MIN_MAP_CHANGE, interval_width / 2)
    if has_fallen and epochs[best_index] <= _REFERENCE_PROGRESS * epochs[-1]:
        return (
            f"Add images or augmentation, not epochs: mAP fell from {mean_aps.max():.3f} after "
            f"{_format_epochs(epochs[best_index])} to {mean_aps[-1]:.3f} at the end, which suggests overfitting."
        )
    if mean_aps.max() >= _HIGH_MAP:
        return None
    earlier_indices = np.flatnonzero(epochs <= _REFERENCE_PROGRESS * epochs[-1])
    if len(earlier_indices):
        index = earlier_indices[mean_aps[earlier_indices].argmax()]
        evidence = (
            f"mAP went from {mean_aps[index]:.3f} after {_format_epochs(epochs[index])} "
            f"to {mean_aps[-1]:.3f} after {_format_epochs(epochs[-1])}"
        )
        if mean_aps[-1] - mean_aps[index] >= _MIN_MAP_CHANGE:
            return f"Train longer, with {context.longer_run_flag}: {evidence}."
        if epochs[-1] >= _MIN_EPOCHS_FOR_PLATEAU:
            return f"Try more images, pretrained weights or a larger network before more epochs: {evidence}."
    if epochs[-1] < _MIN_EPOCHS_FOR_PLATEAU:
        return f"Train longer, with {context.longer_run_flag}: the run had only {_format_epochs(epochs[-1])}."
    return None


def _format_epochs(epoch_count: float) -> str:
    return format_count(round(epoch_count, 1), "epoch")


def _advise_on_input_size(result: EvaluationResult, analysis: ErrorAnalysis, resizer: Resizer | None) -> str | None:
    if resizer is None:
        return None
    is_scored = analysis.ground_truth.is_scored
    is_small = result.annotations.get_resized_box_sizes(resizer).prod(1)[is_scored] < _SMALL_SIDE**2
    is_undetected = ~analysis.is_detected[is_scored]
    if is_small.sum() < MIN_OBJECT_COUNT or is_undetected[is_small].sum() < _MIN_ERROR_FRACTION * is_undetected.sum():
        return None
    small_miss_rate = is_undetected[is_small].mean()
    has_larger_objects = (~is_small).sum() >= MIN_OBJECT_COUNT
    other_miss_rate = is_undetected[~is_small].mean() if has_larger_objects else _MIN_GAP
    if small_miss_rate < other_miss_rate + _MIN_GAP:
        return None
    width, height = (round_up(1.5 * side, resizer.stride) for side in resizer.size)
    flag = f"--img_size {width}" if width == height else f"--img_size {width}x{height}"
    if np.median(resizer.get_scales(result.annotations.sizes)) < _MAX_SCALE_FOR_TILING:
        flag += ", or --tile"
    comparison = f", and {1 - other_miss_rate:.0%} of the larger ones" if has_larger_objects else ""
    return (
        f"Train with a larger input, {flag}: it finds {1 - small_miss_rate:.0%} of the {is_small.sum():,} objects "
        f"under {_SMALL_SIDE} pixels at the present input size{comparison}."
    )


def _advise_on_classes(result: EvaluationResult, train_box_counts: np.ndarray | None) -> list[str]:
    """Name the classes that have both a low AP and few training boxes."""
    class_ids = result.class_metrics.classes
    if train_box_counts is None or len(class_ids) < 2:
        return []
    aps = result.class_metrics.ap
    box_counts = train_box_counts[class_ids]
    gt_counts = np.bincount(result.gt_class_ids)[class_ids]
    advice: list[str] = []
    for index in np.argsort(aps, kind="stable"):
        other_ap = np.median(np.delete(aps, index))
        other_box_count = np.median(np.delete(box_counts, index))
        is_weak = aps[index] <= other_ap - _MIN_GAP and gt_counts[index] >= MIN_OBJECT_COUNT / 2
        if is_weak and box_counts[index] <= other_box_count / 2 and len(advice) < _MAX_NAMED_CLASSES:
            advice.append(
                f"Label more of {result.names[class_ids[index]]}: its AP is {aps[index]:.2f} from "
                f"{box_counts[index]:,} training boxes, and the other classes' medians are {other_ap:.2f} and "
                f"{other_box_count:,.0f}."
            )
    return advice


def _advise_on_labels(analysis: ErrorAnalysis) -> str | None:
    error_counts = analysis.count_errors_by_size().sum(1)
    class_error_count = error_counts[[CLASSIFICATION_ERROR, EXTRA_CLASS]].sum()
    if class_error_count < max(MIN_OBJECT_COUNT, _MIN_ERROR_FRACTION * error_counts.sum()):
        return None
    return (
        f"Check that the classes are labelled consistently, with darktorch audit: {class_error_count:,} of the "
        f"{error_counts.sum():,} mistakes are a good box with another class."
    )


def generate_advice(
    result: EvaluationResult, analysis: ErrorAnalysis, interval: tuple[float, float], context: ReportContext
) -> list[str]:
    """Return the sentences under "What to try next". `interval` is the confidence interval of the mAP."""
    advice = [
        _advise_on_length(context, interval[1] - interval[0]),
        _advise_on_input_size(result, analysis, context.resizer),
        *_advise_on_classes(result, context.train_box_counts),
        _advise_on_labels(analysis),
    ]
    if interval[1] - interval[0] > _WIDE_INTERVAL:
        advice.append(
            f"Label more validation images before trusting a small gain: with {len(result.annotations):,}, the mAP's "
            f"interval is {interval[1] - interval[0]:.2f} wide."
        )
    return [sentence for sentence in advice if sentence]
