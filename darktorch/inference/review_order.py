"""Ranks model-labelled images by how much a correction would teach the model."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

CANDIDATE_FACTOR = 0.25  # detections from this fraction of `conf_thres` count as possibly missed objects
_REDUNDANCY_FACTOR = 0.25  # for each image of the same group that ranks higher


def estimate_error_probabilities(scores: np.ndarray, conf_thres: float) -> np.ndarray:
    """Return, for each detection, the probability that keeping or dropping it at `conf_thres` is wrong.

    The scores' odds are rescaled so that a detection at the threshold is an object with probability 0.5.
    """
    scores = scores.astype(float).clip(1e-6, 1 - 1e-6)
    probabilities = scores * (1 - conf_thres) / (scores * (1 - conf_thres) + (1 - scores) * conf_thres)
    return np.minimum(probabilities, 1 - probabilities)


def compute_priorities(
    errors: Sequence[dict[int, float]], box_counts: Counter[int], group_keys: Sequence[Hashable]
) -> np.ndarray:
    """Return the [image_count] priorities: expected corrections, weighted toward rare classes and distinct scenes.

    Args:
        errors: For each image, the expected number of wrong or missed boxes by class id.
        box_counts: The number of labels of each class id, in all images.
        group_keys: Equal for images that show nearly the same, such as neighboring video frames.
    """
    max_count = max(box_counts.values(), default=0)
    priorities = np.array(
        [
            sum(error * ((max_count + 1) / (box_counts[class_id] + 1)) ** 0.5 for class_id, error in entry.items())
            for entry in errors
        ],
        float,
    )
    ranked_counts = Counter[Hashable]()
    for index in np.argsort(-priorities, kind="stable").tolist():
        priorities[index] *= _REDUNDANCY_FACTOR ** ranked_counts[group_keys[index]]
        ranked_counts[group_keys[index]] += 1
    return priorities
