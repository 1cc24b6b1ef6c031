"""Validation on a fixed subset, where the whole split would take too much of a time limit."""

import logging
import math

import numpy as np

from darktorch.datasets.annotations import AnnotationTable
from darktorch.formatting import format_duration
from darktorch.training.state import TrainerState
from darktorch.training.validation import Validator

logger = logging.getLogger(__name__)

# Fractions of the time that remains after startup, for one evaluation.
MAX_SPLIT_TIME_FRACTION = 0.2
SUBSET_TIME_FRACTION = 0.05  # leaves time for more than the final evaluation
MIN_SUBSET_SIZE = 32


def select_subset(annotations: AnnotationTable, image_count: int) -> AnnotationTable:
    """Return a random subset that is the same in every run, in the original order. One image per class comes first."""
    ranks = np.random.default_rng(0).permutation(len(annotations))
    objects = annotations.objects[np.argsort(ranks[annotations.objects["image"]], kind="stable")]
    ranks[objects["image"][np.unique(objects["class_id"], return_index=True)[1]]] -= len(annotations)
    return annotations.select_images(np.sort(np.argsort(ranks)[:image_count]))


def fit_validation_to_time_limit(
    validator: Validator, state: TrainerState, evaluation_seconds: float, available_seconds: float
) -> float:
    """Reduce `validator.annotations` to a subset if necessary. Every rank must call this.

    A run that has evaluated keeps its images on resuming, so that its scores stay comparable.

    Args:
        validator: Has the whole validation split.
        state: Stores the subset's size.
        evaluation_seconds: The estimated duration of evaluating the whole split.
        available_seconds: The time until the deadline; infinite without a time limit.

    Returns:
        The estimated duration of an evaluation on the images that remain.
    """
    split_size = len(validator.annotations)
    if not state.history["mAP"]:
        time_fraction = validator.distributed.all_reduce_max(evaluation_seconds / max(available_seconds, 1e-3))[0]
        state.validation_subset_size = None
        if time_fraction > MAX_SPLIT_TIME_FRACTION and split_size > MIN_SUBSET_SIZE:
            affordable_size = math.floor(split_size * SUBSET_TIME_FRACTION / time_fraction)
            state.validation_subset_size = max(affordable_size, MIN_SUBSET_SIZE)
            logger.info(f"Evaluating all validation images would take about {format_duration(evaluation_seconds)}.")
    if state.validation_subset_size is None:
        return evaluation_seconds
    validator.annotations = select_subset(validator.annotations, state.validation_subset_size)
    logger.warning(
        f"To leave time for training, this run validates on a fixed subset: {len(validator.annotations):,} of the "
        f"{split_size:,} validation images. The test command scores all of them."
    )
    return evaluation_seconds * len(validator.annotations) / split_size
