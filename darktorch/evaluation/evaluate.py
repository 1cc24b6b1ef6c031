"""Evaluation of a model on a data set, shared by test.py and by validation during training."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import DatasetIndex, load_split
from darktorch.errors import InputError, check_keywords, format_truncated_list
from darktorch.evaluation.result import EvaluationResult, check_scoring_options, sort_for_scoring
from darktorch.evaluation.results_file import read_results, write_results
from darktorch.evaluation.selection import (
    DEFAULT_DATA_CONFIG,
    SPLITS,
    DataConfig,
    find_covered_images,
    load_scored_images,
    to_path_list,
)
from darktorch.files import PathLike, normalize_path
from darktorch.imaging.images import UnreadableImageError
from darktorch.inference.backends import ModelSource
from darktorch.inference.detector import Detector
from darktorch.metadata import ModelMetadata
from darktorch.metrics.statistics import Outputs
from darktorch.names import match_names
from darktorch.progress import create_progress_bar

logger = logging.getLogger(__name__)

MAX_UNREADABLE_FRACTION = 0.1  # A single unreadable image is always tolerated, unless it is the only image.
_LOADING_OPTIONS = ("model_def", "class_path", "device", "half")


def create_scoring_detector(
    model: ModelSource | Detector, conf_thres: float = 0.001, nms_thres: float = 0.5, **options: Any
) -> Detector:
    """Return a detector with a low default `conf_thres`, because AP needs the full precision-recall curve.

    From a `Detector`, it takes the model, resizing, tiling and batching, but not the thresholds or selected classes.
    """
    if not isinstance(model, Detector):
        return Detector(model, conf_thres=conf_thres, nms_thres=nms_thres, **options)
    if loading_options := [name for name in _LOADING_OPTIONS if options.get(name)]:
        raise InputError(f"{', '.join(loading_options)}: the Detector is already loaded. Pass this to Detector().")
    inherited_options: dict[str, Any] = {
        "img_size": model.resizer.size,
        "tile": model.tile or False,
        "batch_size": model.batch_size,
        "n_cpu": model.worker_count,
    }
    detector = Detector(model.backend, conf_thres=conf_thres, nms_thres=nms_thres, **inherited_options | options)
    if options.get("letterbox") is None:
        detector.resizer = replace(detector.resizer, mode=model.resizer.mode)
    return detector


def _check_unreadable_count(unreadable_count: int, image_count: int, example: object) -> None:
    if unreadable_count > max(MAX_UNREADABLE_FRACTION * image_count, 1) or unreadable_count == image_count:
        raise InputError(
            f"At least {unreadable_count:,} of the {image_count:,} images to score cannot be decoded, and the limit is "
            f"{MAX_UNREADABLE_FRACTION:.0%}. For example, {example}. Copy the files again, or remove them from the "
            "data set."
        )


def predict_images(
    detector: Detector, paths: Sequence[str], reported_paths: set[str], clip: bool = True
) -> Iterator[np.ndarray | None]:
    """Yield each image's [n, 7] detections in the format of `Outputs`, or None if it cannot be decoded.

    Args:
        detector: The detector to run.
        paths: The image files.
        reported_paths: The unreadable files that were already logged. New ones are logged and added.
        clip: Clip the boxes to the image.

    Raises:
        InputError: If more than MAX_UNREADABLE_FRACTION of the images cannot be decoded.
    """
    predictions = detector.predict_instances(paths, clip)
    progress_bar = create_progress_bar(predictions, "Detecting objects", total=len(paths), unit="image", delay=1)
    unreadable_count = 0
    for prediction, path in zip(progress_bar, paths):
        if isinstance(prediction, UnreadableImageError):
            unreadable_count += 1
            _check_unreadable_count(unreadable_count, len(paths), prediction)
            if path not in reported_paths:
                reported_paths.add(path)
                logger.warning(f"{prediction}. It is not scored.")
            yield None
        else:
            yield prediction.instances.to_array()


def exclude_unreadable_images(
    outputs: Outputs, annotations: AnnotationTable
) -> tuple[list[np.ndarray], AnnotationTable]:
    """Remove the images for which `predict_images` yielded None, so that their objects do not count as missed."""
    indices = [index for index, rows in enumerate(outputs) if rows is not None]
    readable_annotations = annotations if len(indices) == len(annotations) else annotations.select_images(indices)
    return [rows for rows in outputs if rows is not None], readable_annotations


def _map_class_ids(
    metadata: ModelMetadata, dataset: DatasetIndex, annotations: AnnotationTable
) -> tuple[np.ndarray, list[str]]:
    """Return the data set's class id, or -1, for each class of the model; and the data set's class names."""
    class_count = metadata.classes
    annotated_ids = sorted(set(annotations.objects["class_id"].tolist()))
    if metadata.names is None or not dataset.has_class_names:
        if annotated_ids[-1] >= class_count or (dataset.has_class_names and class_count != len(dataset.names)):
            raise InputError(
                f"The model has {class_count} classes and {dataset.path} has {len(dataset.names)}, and without names "
                "for both they cannot be matched. Give the model's with --class_path, or the data's in a classes.txt."
            )
        return np.arange(class_count), dataset.names if dataset.has_class_names else metadata.class_names
    model_ids = match_names(dataset.names, metadata.names)
    if unknown_names := [dataset.names[class_id] for class_id in annotated_ids if model_ids[class_id] is None]:
        raise InputError(
            f"{dataset.path} has classes that the model does not: {format_truncated_list(unknown_names)}. "
            f"The model's are {format_truncated_list(metadata.names)}. "
            "Check --data_config, or rename the model's classes with --class_path."
        )
    dataset_ids = {model_id: dataset_id for dataset_id, model_id in enumerate(model_ids)}
    return np.array([dataset_ids.get(model_id, -1) for model_id in range(class_count)]), dataset.names


def predict_dataset(
    detector: Detector, dataset: DatasetIndex, annotations: AnnotationTable
) -> tuple[list[np.ndarray], AnnotationTable, list[str]]:
    """Return the detections with the data set's class ids, the images that were decoded, and the class names."""
    class_id_map, names = _map_class_ids(detector.backend.metadata, dataset, annotations)
    predictions = list(predict_images(detector, annotations.paths, set()))
    outputs, readable_annotations = exclude_unreadable_images(predictions, annotations)
    for rows in outputs:
        rows[:, 6] = class_id_map[rows[:, 6].astype(np.int64)]
    return [rows[rows[:, 6] >= 0] for rows in outputs], readable_annotations, names


def _format_report_title(model: object, dataset: DatasetIndex, data_config: DataConfig | None, split: str) -> str:
    model_name = Path(model).name if isinstance(model, str | Path) else "The model"
    dataset_names = ", ".join(Path(path).name for path in to_path_list(data_config))
    return f"{model_name} on {dataset_names or f'the {split} images of {dataset.path.name}'}"


def evaluate(
    weights_path: ModelSource | Detector | None = None,
    data_config: DataConfig | None = None,
    *,
    model_def: PathLike | None = None,
    class_path: PathLike | None = None,
    split: str = "valid",
    unlabelled: str | None = None,
    include_trained: bool = False,
    metric: str = "voc",
    iou_thres: float = 0.5,
    detections: PathLike | None = None,
    save_detections: PathLike | None = None,
    report: bool = False,
    output: PathLike = "output/report",
    **detector_options: Any,
) -> EvaluationResult:
    """Evaluate a model or a COCO results file. The arguments are the flags of test.py.

    Args:
        weights_path: A checkpoint, a .weights or exported file, or a `Detector`, whose thresholds are not used.
        data_config: A data set, or a list to merge. Defaults to the checkpoint's training data, else config/coco.data.
        model_def: The cfg of a .weights file.
        class_path: A file with the model's class names.
        split: "valid", "test", "train" or "all". The first two exclude the images that the model was trained on.
        unlabelled: "skip" or "background": what images without a label file are.
        include_trained: Also score the images that the model was trained on.
        metric: "voc", "voc07" or "coco".
        iou_thres: The minimum IoU of a true positive.
        detections: A COCO results file to evaluate instead of running a model.
        save_detections: A path at which to write the detections as a COCO results file.
        report: Write report.html and its plots. The result's `report_path` is its path.
        output: The directory of the report.
        **detector_options: Passed to `Detector`.
    """
    check_keywords("evaluate", detector_options, evaluate, Detector)
    check_scoring_options(iou_thres, metric)
    if split not in SPLITS:
        raise InputError(f"--split {split}: expected one of {', '.join(SPLITS)}.")
    if detections is not None:
        paths = to_path_list(data_config) or [DEFAULT_DATA_CONFIG]
        dataset, annotations = load_split(paths, split, unlabelled=unlabelled, needs_images=False)
        annotations = sort_for_scoring(annotations)
        outputs = read_results(normalize_path(detections), dataset, annotations)
        if split == "valid" and not dataset.has_splits:
            indices = find_covered_images(paths, unlabelled, annotations, np.array([len(rows) > 0 for rows in outputs]))
            outputs = [outputs[index] for index in indices]
            annotations = annotations.select_images(indices)
        result = EvaluationResult(outputs, annotations, dataset.names, iou_thres, metric)
    elif weights_path is None:
        raise InputError("Nothing to evaluate: give weights_path or detections.")
    else:
        detector = create_scoring_detector(weights_path, model_def=model_def, class_path=class_path, **detector_options)
        dataset, annotations = load_scored_images(detector.backend, data_config, split, unlabelled, include_trained)
        outputs, annotations, names = predict_dataset(detector, dataset, sort_for_scoring(annotations))
        intensity_range = detector.backend.metadata.intensity_range
        result = EvaluationResult(outputs, annotations, names, iou_thres, metric, intensity_range)
    if save_detections is not None:
        dataset.names = result.names
        write_results(normalize_path(save_detections), result.predictions, dataset, annotations)
    if report:
        from darktorch.evaluation.report import describe_detector, write_report

        title = _format_report_title(detections or weights_path, dataset, data_config, split)
        context = describe_detector(detector if detections is None else None)
        result.report_path = write_report(result, normalize_path(output), title, context)
    return result
