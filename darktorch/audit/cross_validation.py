"""Out-of-fold predictions: each image is predicted by a temporary model that was trained without it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from darktorch.audit.folds import write_fold_dataset
from darktorch.datasets.annotations import ORDINARY, AnnotationTable
from darktorch.datasets.dataset import DatasetIndex
from darktorch.errors import InputError
from darktorch.evaluation.evaluate import create_scoring_detector, predict_dataset
from darktorch.formatting import format_count, format_duration
from darktorch.inference.backends import ModelSource
from darktorch.training.build import train

logger = logging.getLogger(__name__)

DEFAULT_MAX_EPOCHS = 100  # ends the training of a small data set before the time limit
MIN_SCORE = 0.01
_NMS_THRESHOLD = 0.5


class HeldOutPredictions(NamedTuple):
    """The detections of one model on images that it was not trained on."""

    model_name: str
    annotations: AnnotationTable  # of the images that were decoded
    outputs: list[np.ndarray]  # for each image, [n, 7] rows of `Outputs` with the data set's class ids


@dataclass(frozen=True)
class FoldBudget:
    time_limit: float | None  # seconds for the training of all folds
    epochs: int | None  # for each fold


def predict_held_out(
    model: ModelSource, model_name: str, dataset: DatasetIndex, annotations: AnnotationTable, device: str | None
) -> HeldOutPredictions:
    detector = create_scoring_detector(model, MIN_SCORE, _NMS_THRESHOLD, device=device)
    outputs, readable_annotations, _ = predict_dataset(detector, dataset, annotations)
    return HeldOutPredictions(model_name, readable_annotations, outputs)


@contextmanager
def _suppress_training_log() -> Iterator[None]:
    """Hide the messages of `train`, which name temporary files."""
    package_logger = logging.getLogger("darktorch")
    previous_level = package_logger.level
    package_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)


def _split_fold(
    dataset: DatasetIndex, annotations: AnnotationTable, held_out_mask: np.ndarray
) -> tuple[AnnotationTable, AnnotationTable]:
    """Return the training images and the held-out images of one fold. No file content is in both."""
    digests = dataset.image_fingerprints.get_digests(annotations.paths)
    train_images = annotations.select_images(np.flatnonzero(~np.isin(digests, digests[held_out_mask])))
    held_out_images = annotations.select_images(np.flatnonzero(held_out_mask))
    if not (train_images.objects["flag"] == ORDINARY).any():
        raise InputError(
            f"{dataset.path} has too few distinct labelled images for cross-validation: the training set of a fold "
            "has no boxes. Label more images, or raise --folds."
        )
    return train_images, held_out_images


def predict_out_of_fold(
    dataset: DatasetIndex,
    annotations: AnnotationTable,
    fold_indices: np.ndarray,
    budget: FoldBudget,
    train_options: dict[str, Any],
) -> list[HeldOutPredictions]:
    """Train one model for each fold on all other images, and return its predictions for the fold.

    Args:
        dataset: The class names and image digests.
        annotations: All images.
        fold_indices: The result of `assign_folds`. Images with NO_FOLD are in every training set.
        budget: The length of the training. Time that one fold does not use goes to the later ones.
        train_options: Passed to `train`: the network, its initial weights, the augmentation and the device.
    """
    folds = [_split_fold(dataset, annotations, fold_indices == index) for index in range(fold_indices.max() + 1)]
    elapsed_seconds = 0.0
    results = []
    for index, (train_images, held_out_images) in enumerate(folds):
        name = f"fold {index + 1} of {len(folds)}"
        epochs = budget.epochs or DEFAULT_MAX_EPOCHS
        limits = [format_count(epochs, "epoch")]
        time_limit = None
        if budget.time_limit is not None:
            time_limit = max((budget.time_limit - elapsed_seconds) / (len(folds) - index), 1)
            limits.insert(0, format_duration(time_limit))
        logger.info(
            f"Training {name} on {format_count(len(train_images), 'image')}, for at most {' or '.join(limits)}."
        )
        start_time = time.monotonic()
        with TemporaryDirectory(prefix="darktorch-audit-") as directory:
            with _suppress_training_log():
                result = train(
                    data_config=write_fold_dataset(Path(directory), train_images, held_out_images, dataset.names),
                    unlabelled="skip",
                    epochs=epochs,
                    time_limit=time_limit,
                    evaluation_interval=epochs,
                    checkpoint_interval=epochs,
                    checkpoint_dir=directory,
                    logdir=directory,
                    **train_options,
                )
            elapsed_seconds += time.monotonic() - start_time
            results.append(predict_held_out(result.last, name, dataset, held_out_images, train_options.get("device")))
    return results
