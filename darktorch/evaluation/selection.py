"""Selects the images to score: a split of a data set, without the images that the model was trained on."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import DatasetIndex, load_dataset, load_split
from darktorch.datasets.groups import group_related_images
from darktorch.datasets.image_record import ImageRecord
from darktorch.datasets.issues import format_issues
from darktorch.datasets.leaks import find_leaks, is_comparison_affordable
from darktorch.datasets.splits import MAX_VALIDATION_FRACTION, compute_version1_mask
from darktorch.errors import InputError, format_truncated_list
from darktorch.files import PathLike, normalize_path
from darktorch.inference.backends import Backend

logger = logging.getLogger(__name__)

DEFAULT_DATA_CONFIG = "config/coco.data"
SPLITS = ("valid", "test", "train", "all")
_MIN_COVERED_IMAGES = 3  # fewer could all be in the validation split by chance

type DataConfig = PathLike | Sequence[PathLike]


def to_path_list(data_config: DataConfig | None) -> list[str]:
    if data_config is None:
        return []
    return [str(path) for path in data_config] if isinstance(data_config, list | tuple) else [str(data_config)]


def _is_training_dataset(paths: list[str], backend: Backend) -> bool:
    """Return whether `paths` name the model's training data, by its descriptor file or by that file's directory."""
    stored_paths = [Path(path).resolve() for path in to_path_list(backend.dataset_path)]
    return len(paths) == len(stored_paths) and all(
        normalize_path(path).resolve() in (stored_path, stored_path.parent if stored_path.is_file() else None)
        for path, stored_path in zip(paths, stored_paths)
    )


def find_trained_images(dataset: DatasetIndex, annotations: AnnotationTable, record: ImageRecord) -> np.ndarray:
    """Return the mask of the images that are training images or copies of them."""
    fingerprints = dataset.image_fingerprints
    digests = fingerprints.get_digests(annotations.paths)
    if record.version1_dataset_path is not None:
        has_holdout_split = not dataset.has_splits and record.is_version1_dataset(str(dataset.path))
        return ~compute_version1_mask(digests) if has_holdout_split else np.zeros(len(annotations), bool)
    trained_mask = record.find_identical_images(annotations, fingerprints)
    # The run's own validation images are always scored, so that the result equals the one that training printed.
    unknown_mask = ~trained_mask & ~np.isin(digests, record.validation_digests)
    if not unknown_mask.any():
        return trained_mask
    unknown_images = annotations.select_images(np.flatnonzero(unknown_mask))
    trained_mask[unknown_mask] = record.find_copies(unknown_images, fingerprints)
    if not dataset.has_splits and trained_mask.any():
        group_ids = group_related_images(annotations, fingerprints)
        trained_mask |= unknown_mask & np.isin(group_ids, group_ids[trained_mask])
    return trained_mask


def _exclude_trained_images(annotations: AnnotationTable, trained_mask: np.ndarray) -> AnnotationTable:
    unseen_images = annotations.select_images(np.flatnonzero(~trained_mask))
    if not len(unseen_images.objects):
        raise InputError(
            f"The model was trained on {trained_mask.sum():,} of these {len(annotations):,} images, and no labelled "
            "image remains to score. Give other images with --data_config, or add --include_trained."
        )
    examples = format_truncated_list((annotations.paths[index] for index in np.flatnonzero(trained_mask)), 2)
    logger.warning(
        f"Scoring {len(unseen_images):,} of {len(annotations):,} images. The model was trained on the others or on "
        f"copies of them: {examples}. --include_trained scores them too."
    )
    return unseen_images


def _report_leaks(paths: list[str], split: str, annotations: AnnotationTable, dataset: DatasetIndex) -> None:
    """Log the images of a given split that are related to images of the same data set's training split."""
    if not is_comparison_affordable(annotations):
        return
    try:
        train_dataset, train = load_split(paths, "train", unlabelled="skip")
    except InputError:  # Scoring does not need the training images, which may be absent.
        return
    fingerprints = dataset.image_fingerprints
    fingerprints.digests |= train_dataset.image_fingerprints.digests
    if train.paths != annotations.paths and (issues := find_leaks({"train": train, split: annotations}, fingerprints)):
        logger.warning(format_issues(issues, max_examples=3))


def find_covered_images(
    paths: list[str], unlabelled: str | None, annotations: AnnotationTable, has_detections: np.ndarray
) -> np.ndarray:
    """Return the indices of the images of unsplit data that a results file covers: all, or the automatic split's.

    A results file does not list images without detections, and test.py writes one for the validation images only.

    Args:
        paths: The data set, which has no splits.
        unlabelled: As for `evaluate`.
        annotations: All its images.
        has_detections: The [len(annotations)] mask of the images that the results file has detections for.
    """
    if _MIN_COVERED_IMAGES <= has_detections.sum() <= MAX_VALIDATION_FRACTION * len(annotations):
        with suppress(InputError):  # The image files may be absent.
            dataset = load_dataset(paths, unlabelled)
            dataset.raise_on_fatal_issues()
            validation_mask = np.isin(annotations.paths, dataset.splits["valid"].paths)
            if validation_mask[has_detections].all() and 2 * has_detections.sum() > validation_mask.sum():
                logger.warning("All detections are in those images, so only they are scored. --split all scores all.")
                return np.flatnonzero(validation_mask)
        logger.warning(f"Scoring all {len(annotations):,} images, of which {has_detections.sum():,} have detections.")
    return np.arange(len(annotations))


def load_scored_images(
    backend: Backend, data_config: DataConfig | None, split: str, unlabelled: str | None, include_trained: bool
) -> tuple[DatasetIndex, AnnotationTable]:
    """Load the images on which to score the model of `backend`. The other arguments are those of `evaluate`."""
    paths = to_path_list(data_config)
    if not paths:
        paths = to_path_list(backend.dataset_path or DEFAULT_DATA_CONFIG)
        logger.info(f"Scoring on {', '.join(paths)}. --data_config gives another data set.")
    record = backend.image_record
    if record is None and backend.metadata.image_record:
        record = ImageRecord.from_text(backend.metadata.image_record)
    is_training_dataset = _is_training_dataset(paths, backend)
    if is_training_dataset and record is not None:
        unlabelled = unlabelled or record.unlabelled
    dataset, annotations = load_split(paths, split, unlabelled=unlabelled)
    is_annotation_file = any(path.lower().endswith((".json", ".txt")) for path in paths)
    if is_training_dataset and is_annotation_file and dataset.has_splits and split == "valid" and not include_trained:
        # The run took its validation split from another file, which it found beside this one.
        dataset = load_dataset(paths, unlabelled, image_record=record, is_resumed=True)
        dataset.raise_on_fatal_issues()
        annotations = dataset.splits["valid"]
    trained_mask = np.zeros(len(annotations), bool)
    if record is not None:
        trained_mask = find_trained_images(dataset, annotations, record)
    if not dataset.has_splits and not trained_mask.any() and (record is None or record.version1_dataset_path):
        logger.warning(
            f"Scoring all {len(annotations):,} images. This model's file does not record its training images, so the "
            "score is too high if any are among them."
        )
    if split == "train":
        if not dataset.has_splits and trained_mask.any():
            annotations = annotations.select_images(np.flatnonzero(trained_mask))
    elif trained_mask.any() and (include_trained or split == "all"):
        logger.warning(
            f"The model was trained on {trained_mask.sum():,} of these {len(annotations):,} images, so the score is "
            "higher than on new images."
        )
    elif trained_mask.any():
        annotations = _exclude_trained_images(annotations, trained_mask)
    if model_labelled_count := len(dataset.model_labelled.intersection(annotations.paths)):
        logger.warning(
            f"{model_labelled_count:,} of these {len(annotations):,} images have uncorrected model labels, so the "
            "score measures agreement with that model. --split valid excludes them."
        )
    if split == "test":
        _report_leaks(paths, split, annotations, dataset)
    return dataset, annotations
