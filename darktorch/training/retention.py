"""How far the preserved classes have moved from the starting model, measured without labels for them."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch

from darktorch.datasets.annotations import OBJECT_DTYPE, AnnotationTable
from darktorch.errors import format_truncated_list
from darktorch.evaluation.evaluate import create_scoring_detector, predict_images
from darktorch.evaluation.result import EvaluationResult
from darktorch.formatting import format_count
from darktorch.imaging.boxes import compute_iou
from darktorch.model.checkpoint import TrainedModel

MAX_RETENTION_IMAGES = 100
MIN_SCORE = 0.01  # of the compared detections
CONFIDENT_SCORE = 0.25  # the default conf_thres of detection
TOP_REFERENCE_COUNT = 200  # If fewer detections of the starting model are confident, this many best ones are used.
MIN_REFERENCE_COUNT = 10  # for a measurement
MIN_IOU = 0.5
LOW_AGREEMENT = 0.8
SCORE_COLUMNS = slice(4, 6)  # objectness and class probability, in the rows of `predict_images`
CLASS_COLUMN = 6


@dataclass(frozen=True)
class Retention:
    """A comparison with the starting model on validation images. Its best detections are the *references*."""

    agreement: float | None  # the trained model's mAP50 with the references as labels; None if they are too few
    score_ratio: float | None  # the trained model's total score on the references, over the starting model's
    reference_count: int
    image_count: int
    measured_class_count: int  # preserved classes that have references
    preserved_class_count: int
    object_count: int  # labelled objects in the images
    confused_object_count: int  # those that the trained model also detects confidently as a preserved class
    confused_names: list[str]  # these preserved classes, the most frequent first

    def format_lines(self) -> list[str]:
        classes_text = format_count(self.preserved_class_count, "pretrained class")
        images_text = format_count(self.image_count, "validation image")
        if self.agreement is None:
            lines = [
                f"The change in the {classes_text} without labels is unknown: the starting model has "
                f"{format_count(self.reference_count, 'detection')} of them on {images_text}."
            ]
        else:
            lines = [
                f"The {classes_text} without labels: mAP {self.agreement:.3f} against the starting model's "
                f"{format_count(self.reference_count, 'best detection')} on {images_text} (1 is unchanged), at "
                f"{self.score_ratio:.0%} of its scores. They cover {self.measured_class_count} of the classes."
            ]
            if self.agreement < LOW_AGREEMENT:
                lines.append("That is a large change. Test these classes on labelled images before relying on them.")
        if self.confused_object_count:
            lines.append(
                f"{self.confused_object_count} of {format_count(self.object_count, 'labelled object')} are also "
                f"detected as {format_truncated_list(self.confused_names, 3)}. To separate the classes, add labelled "
                "images of those."
            )
        return lines


def _compute_scores(rows: np.ndarray) -> np.ndarray:
    return rows[:, SCORE_COLUMNS].prod(1)


def _find_best_scores(rows: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return the highest score of the detections `rows` on each of one image's `objects`, in the object's class."""
    is_match = compute_iou(objects["box"][:, None], rows[:, :4]) >= MIN_IOU
    is_match &= objects["class_id"][:, None] == rows[:, CLASS_COLUMN]
    return (is_match * _compute_scores(rows)).max(1, initial=0)


def _select_references(outputs: list[np.ndarray], annotations: AnnotationTable) -> tuple[AnnotationTable, float]:
    """Return the references as the objects of the images in `annotations`, and the sum of their scores."""
    rows = np.concatenate(outputs)
    scores = _compute_scores(rows)
    is_reference = scores >= np.sort(scores)[-TOP_REFERENCE_COUNT:].min(initial=CONFIDENT_SCORE)
    objects = np.zeros(len(rows), OBJECT_DTYPE)
    objects["image"] = np.repeat(np.arange(len(outputs)), list(map(len, outputs)))
    objects["class_id"] = rows[:, CLASS_COLUMN]
    objects["box"] = rows[:, :4]
    objects["area"] = np.nan
    return replace(annotations, objects=objects[is_reference]), float(scores[is_reference].sum())


def compare_detections(
    starting_outputs: list[np.ndarray],
    outputs: list[np.ndarray],
    annotations: AnnotationTable,
    names: list[str],
    preserved_class_count: int,
) -> Retention:
    """Compare two models' [n, 7] detections of the preserved classes on each image of `annotations`."""
    references, starting_score_sum = _select_references(starting_outputs, annotations)
    is_measurable = len(references.objects) >= MIN_REFERENCE_COUNT
    score_sum = 0.0
    confused_object_count = 0
    confusion_counts: Counter[str] = Counter()
    for image_index, rows in enumerate(outputs):
        score_sum += float(_find_best_scores(rows, references.get_objects(image_index)).sum())
        rows = rows[_compute_scores(rows) >= CONFIDENT_SCORE]
        objects = annotations.get_objects(image_index)
        is_confused = compute_iou(objects["box"][:, None], rows[:, :4]) >= MIN_IOU
        is_confused &= objects["class_id"][:, None] != rows[:, CLASS_COLUMN]
        confused_object_count += int(is_confused.any(1).sum())
        confusion_counts.update(names[int(class_id)] for class_id in rows[is_confused.any(0), CLASS_COLUMN])
    return Retention(
        agreement=EvaluationResult(outputs, references, names).mean_ap if is_measurable else None,
        score_ratio=score_sum / starting_score_sum if is_measurable else None,
        reference_count=len(references.objects),
        image_count=len(annotations),
        measured_class_count=len(np.unique(references.objects["class_id"])),
        preserved_class_count=preserved_class_count,
        object_count=len(annotations.objects),
        confused_object_count=confused_object_count,
        confused_names=[name for name, _ in confusion_counts.most_common()],
    )


def measure_retention(
    starting_model: TrainedModel,
    model: TrainedModel,
    class_id_map: dict[int, int],
    annotations: AnnotationTable,
    device: torch.device,
) -> Retention:
    """Run both models on up to MAX_RETENTION_IMAGES of the validation images, and compare their preserved classes.

    Args:
        starting_model: The pretrained model, with its own class list.
        model: The trained model.
        class_id_map: Each preserved class's ID in `model`, by its ID in `starting_model`.
        annotations: Of the readable validation images.
        device: Where the models run.
    """
    annotations = annotations.select_images(
        np.random.default_rng(0).permutation(len(annotations))[:MAX_RETENTION_IMAGES]
    )

    def predict_classes(source: TrainedModel, class_ids: list[int]) -> list[np.ndarray]:
        detector = create_scoring_detector(source, MIN_SCORE, classes=class_ids, device=device)
        return [rows for rows in predict_images(detector, annotations.paths, set()) if rows is not None]

    starting_outputs = predict_classes(starting_model, list(class_id_map))
    for rows in starting_outputs:
        rows[:, CLASS_COLUMN] = [class_id_map[int(class_id)] for class_id in rows[:, CLASS_COLUMN]]
    outputs = predict_classes(model, list(class_id_map.values()))
    return compare_detections(starting_outputs, outputs, annotations, model.metadata.class_names, len(class_id_map))


def drop_unscored_detections(result: EvaluationResult, class_ids: list[int]) -> EvaluationResult:
    """Remove the detections of those `class_ids` that have no labels, which a report would count as errors."""
    unscored_ids = np.setdiff1d(class_ids, result.annotations.objects["class_id"])
    outputs = [None if rows is None else rows[~np.isin(rows[:, CLASS_COLUMN], unscored_ids)] for rows in result.outputs]
    return replace(result, outputs=outputs)
