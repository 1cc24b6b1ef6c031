"""Estimates the confidence threshold to deploy, also from a validation set of a few images."""

import numpy as np

from darktorch.metrics.average_precision import CONFIDENCE_THRESHOLDS

# Between these image counts, the estimate moves from the break-even threshold to the best-F1 threshold.
MAX_BREAK_EVEN_IMAGES = 10
MIN_BEST_F1_IMAGES = 30
_PRIOR_THRESHOLD = 0.3
_PRIOR_OBJECT_COUNT = 3  # the prior has the weight of this many objects


def _interpolate_log_odds(start: float, end: float, fraction: float) -> float:
    probabilities = np.clip([start, end], CONFIDENCE_THRESHOLDS[0], CONFIDENCE_THRESHOLDS[-1])
    log_odds = np.log(probabilities / (1 - probabilities)) @ [1 - fraction, fraction]
    return float(1 / (1 + np.exp(-log_odds)))


def find_break_even_threshold(scores: np.ndarray, object_count: int) -> float:
    """Return the threshold that keeps `object_count` of the `scores`, at which precision equals recall."""
    sorted_scores = np.concatenate([[1], np.sort(scores)[::-1], np.zeros(object_count + 1)])
    return _interpolate_log_odds(sorted_scores[object_count], sorted_scores[object_count + 1], 0.5)


def estimate_threshold(best_f1_threshold: float, scores: np.ndarray, object_count: int, image_count: int) -> float:
    """Return `best_f1_threshold` if there are enough images to rely on it, else an estimate with less variance.

    On a few images, one object of a rare class can move the maximum of the mean F1 anywhere. The break-even threshold
    is a quantile of all scores, so it is stable, and it is shrunk toward a prior where there are few objects.

    Args:
        best_f1_threshold: The threshold with the highest mean F1.
        scores: [detection_count] scores of all classes.
        object_count: The number of scored objects.
        image_count: The number of images.
    """
    if image_count >= MIN_BEST_F1_IMAGES:
        return best_f1_threshold
    break_even_threshold = find_break_even_threshold(scores, object_count)
    data_weight = object_count / (object_count + _PRIOR_OBJECT_COUNT)
    threshold = _interpolate_log_odds(_PRIOR_THRESHOLD, break_even_threshold, data_weight)
    f1_weight = max(image_count - MAX_BREAK_EVEN_IMAGES, 0) / (MIN_BEST_F1_IMAGES - MAX_BREAK_EVEN_IMAGES)
    return round(_interpolate_log_odds(threshold, best_f1_threshold, f1_weight), 3)
