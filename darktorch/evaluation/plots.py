"""The report's plots, each as the bytes of a PNG file."""

from collections.abc import Mapping, Sequence
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from darktorch.evaluation.result import EvaluationResult
from darktorch.metrics.average_precision import (
    CONFIDENCE_THRESHOLDS,
    compute_pr_curve,
    compute_precision_envelope,
    group_rows_by_class,
)
from darktorch.metrics.coco import SIZE_RANGES
from darktorch.metrics.error_analysis import ERROR_LABELS, ErrorAnalysis
from darktorch.plotting import HIGHLIGHT_COLOR, MUTED_COLOR, PALETTE, PRIMARY_COLOR, create_plot, truncate_label

History = Mapping[str, Sequence[Sequence[float]]]  # (epoch, value) pairs by curve name

_MAX_MATRIX_CLASSES = 20


def _draw_class_curves(axes: Axes, result: EvaluationResult, x: np.ndarray, curves: np.ndarray) -> list[Line2D]:
    """Draw each class and their mean. With many classes, only those with the lowest AP are labeled."""
    labeled_indices = np.argsort(result.class_metrics.ap, kind="stable")[
        : len(PALETTE) if len(curves) <= len(PALETTE) else 4
    ]
    axes.plot(x, np.delete(curves, labeled_indices, 0)[:200].T, color=MUTED_COLOR, linewidth=0.5)
    lines = []
    for index, color in zip(labeled_indices, PALETTE):
        name = result.names[result.class_metrics.classes[index]]
        label = f"{truncate_label(name)}, AP {result.class_metrics.ap[index]:.2f}"
        lines += axes.plot(x, curves[index], color=color, linewidth=1.3, label=label)
    if len(curves) > 1:
        lines += axes.plot(
            x, curves.mean(0), color=PRIMARY_COLOR, linewidth=2.6, label=f"all classes, {result.mean_ap:.2f}"
        )
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.grid()
    return lines


def _add_legend(axes: Axes, lines: list[Line2D]) -> None:
    # The leading space is needed because matplotlib omits a label that starts with an underscore.
    labels = [" " + str(line.get_label()) for line in lines]
    axes.legend(
        lines, labels, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=min(3, len(lines) or 1), fontsize=8
    )


def plot_precision_recall(result: EvaluationResult) -> bytes:
    true_positives, scores, class_ids = result.statistics
    present_ids, gt_counts = np.unique(result.gt_class_ids, return_counts=True)
    recalls = np.linspace(0, 1, 201)
    curves = np.zeros((len(present_ids), len(recalls)))
    for index, rows in enumerate(group_rows_by_class(scores, class_ids, present_ids)):
        recall, precision = compute_pr_curve(true_positives[rows], gt_counts[index])
        curves[index] = np.append(compute_precision_envelope(precision), 0)[np.searchsorted(recall, recalls)]
    with create_plot("Precision against recall", png := BytesIO()) as axes:
        _add_legend(axes, _draw_class_curves(axes, result, recalls, curves))
        axes.set(xlabel="recall", ylabel="precision")
    return png.getvalue()


def plot_f1_confidence(result: EvaluationResult) -> bytes:
    with create_plot(f"F1 against confidence: threshold to deploy {result.threshold:.3f}", png := BytesIO()) as axes:
        _add_legend(axes, _draw_class_curves(axes, result, CONFIDENCE_THRESHOLDS, result.f1_curves))
        axes.axvline(result.threshold, color=HIGHLIGHT_COLOR, linestyle="--", linewidth=1)
        axes.set(xlabel="confidence threshold", ylabel="F1")
    return png.getvalue()


def plot_error_types(analysis: ErrorAnalysis) -> bytes:
    counts = analysis.count_errors_by_size()
    with create_plot("Mistakes by kind and object size", png := BytesIO()) as axes:
        for size_index, (name, color) in enumerate(zip(SIZE_RANGES, ("#9ec5f0", "#4a8ad4", "#173f6e"))):
            bars = axes.barh(
                ERROR_LABELS, counts[:, size_index], left=counts[:, :size_index].sum(1), color=color, label=name
            )
        axes.bar_label(bars, [f"{total:,}" for total in counts.sum(1)], padding=3)
        axes.set(xlim=(0, 1.12 * max(1, counts.sum(1).max())), ylim=(len(ERROR_LABELS) - 0.4, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=len(SIZE_RANGES))
    return png.getvalue()


def plot_confusion_matrix(analysis: ErrorAnalysis, names: list[str]) -> bytes:
    """Plot the classes with the most errors, and merge the remaining ones into one row and column."""
    cells, counts = analysis.count_confusions(len(names))
    error_counts = np.bincount(cells.ravel(), (counts * (cells[:, 0] != cells[:, 1])).repeat(2), len(names) + 1)[:-1]
    present_ids = np.setdiff1d(cells, len(names))
    shown_ids = np.sort(present_ids[np.argsort(-error_counts[present_ids], kind="stable")[:_MAX_MATRIX_CLASSES]])
    labels = [truncate_label(names[class_id], 18) for class_id in shown_ids]
    labels += [f"{len(present_ids) - len(shown_ids)} others"] * (len(present_ids) > len(shown_ids)) + ["background"]
    matrix_indices = np.full(len(names) + 1, len(shown_ids))
    matrix_indices[shown_ids] = np.arange(len(shown_ids))
    matrix_indices[-1] = len(labels) - 1
    matrix = np.zeros((len(labels), len(labels)), np.int64)
    np.add.at(matrix, tuple(matrix_indices[cells].T), counts)
    # The merged classes' diagonal cell also has the confusions among them, which are printed separately.
    is_merged_cell = (matrix_indices[cells] == len(shown_ids)).all(1)
    merged_error_count = counts[is_merged_cell & (cells[:, 0] != cells[:, 1])].sum()
    is_large = len(labels) > 8
    fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    # The background row has no meaningful total, so it is normalized by each class's detection count.
    fractions[-1] = matrix[-1] / matrix.sum(0).clip(min=1)
    with create_plot("Confusion matrix", png := BytesIO(), (7.0, 6.4) if is_large else (5.6, 4.0)) as axes:
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for row, column in np.argwhere(matrix).tolist():
            color = "white" if fractions[row, column] > 0.55 else "black"
            text = str(matrix[row, column])
            if row == column == len(shown_ids) and merged_error_count:
                text = f"{matrix[row, column] - merged_error_count}\n+{merged_error_count}"
            axes.text(column, row, text, color=color, ha="center", va="center", size=7 if is_large else 10)
        axes.set_xticks(range(len(labels)), labels, rotation=90 if len(labels) > 5 else 0)
        axes.set_yticks(range(len(labels)), labels)
        note = f" (+{merged_error_count}: confusions among the others)" if merged_error_count else ""
        axes.set(xlabel=f"detected as{note}", ylabel="labelled as")
    return png.getvalue()


def plot_training_curves(history: History, title: str, curves: Sequence[str]) -> bytes:
    with create_plot(title, png := BytesIO(), (5.6, 3.2)) as axes:
        for name, color in zip(curves, (PRIMARY_COLOR, PALETTE[0])):
            epochs, values = np.array(history[name]).reshape(-1, 2).T
            axes.plot(epochs, values, color=color, label=name, marker="o" if len(epochs) < 40 else "", markersize=3)
        axes.update_datalim([(0, 0)])  # The margin above the highest point is a fraction of the data's range.
        axes.autoscale_view()
        axes.set(xlabel="epochs", xlim=(0, None), ylim=(0, None))
        axes.grid()
        if len(curves) > 1:
            axes.legend(loc="lower right")
    return png.getvalue()
