"""Logistic regression that makes the evidence of different classes and models comparable."""

import numpy as np

_RIDGE = 1.0  # shrinks the weights of a class with few rows toward the shared ones
_NEWTON_STEPS = 25
_MAX_LOGIT = 30


def to_logit(probabilities: np.ndarray) -> np.ndarray:
    clipped = probabilities.clip(1e-4, 1 - 1e-4)
    return np.log(clipped / (1 - clipped))


def _to_probability(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-_MAX_LOGIT, _MAX_LOGIT)))


def _fit_weights(inputs: np.ndarray, outcomes: np.ndarray, prior_weights: np.ndarray) -> np.ndarray:
    """Return the [k] weights for [n, k] `inputs` that minimize the log loss plus an L2 distance to `prior_weights`."""
    weights = prior_weights.astype(float)
    for _ in range(_NEWTON_STEPS):
        probabilities = _to_probability(inputs @ weights)
        gradient = inputs.T @ (probabilities - outcomes) + _RIDGE * (weights - prior_weights)
        hessian = (inputs.T * (probabilities * (1 - probabilities))) @ inputs + _RIDGE * np.eye(len(weights))
        step = np.linalg.solve(hessian, gradient)
        weights -= step / max(1, np.abs(step).max())  # An undamped step can diverge on separable rows.
    return weights


def fit_probabilities(features: np.ndarray, class_ids: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Return the [n] fitted probability that each row's outcome is true.

    Args:
        features: [n, k] values of about unit scale.
        class_ids: [n]. Each class has its own weights, whose prior is the weights of all rows.
        outcomes: [n] booleans.
    """
    inputs = np.column_stack([np.ones(len(features)), features])
    shared_weights = _fit_weights(inputs, outcomes, np.zeros(inputs.shape[1]))
    probabilities = np.zeros(len(inputs))
    for class_id in np.unique(class_ids):
        mask = class_ids == class_id
        probabilities[mask] = _to_probability(inputs[mask] @ _fit_weights(inputs[mask], outcomes[mask], shared_weights))
    return probabilities
