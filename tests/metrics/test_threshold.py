"""The threshold that `--conf_thres best` takes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from darktorch.datasets.annotations import OBJECT_DTYPE, AnnotationTable
from darktorch.evaluation.result import EvaluationResult
from darktorch.metrics.threshold import estimate_threshold, find_break_even_threshold


def evaluate_rare_class_images(image_count):
    """Each image has 10 common objects, a rare one that scores 0.05, and 30 false positives from 0.06 to 0.2."""
    boxes = np.array([[20 * index, 0, 20 * index + 10, 10] for index in range(41)])
    class_ids = np.array([1] + [0] * 40)
    scores = np.concatenate([[0.05], np.linspace(0.6, 0.9, 10), np.linspace(0.06, 0.2, 30)])
    objects = np.zeros(11 * image_count, OBJECT_DTYPE)
    objects["image"] = np.arange(image_count).repeat(11)
    objects["class_id"] = np.tile(class_ids[:11], image_count)
    objects["box"] = np.tile(boxes[:11], (image_count, 1))
    sizes = np.full((image_count, 2), 1000)
    annotations = AnnotationTable([""] * image_count, sizes, objects, [""] * image_count, [None] * image_count)
    outputs = [np.column_stack([boxes, scores, np.ones(41), class_ids])] * image_count
    return EvaluationResult(outputs, annotations, ["common", "rare"]), scores


def test_rare_class_in_two_images_does_not_multiply_the_box_count():
    result, scores = evaluate_rare_class_images(2)
    assert (scores >= result.threshold).sum() == 10
    assert "best-F1" not in result.format_table()


def test_thirty_images_give_the_best_f1_threshold():
    result, scores = evaluate_rare_class_images(30)
    assert (scores >= result.threshold).sum() == 41
    assert "best-F1" in result.format_table()


@given(st.lists(st.integers(2, 998), min_size=1, max_size=20, unique=True), st.integers(0, 25))
def test_break_even_threshold_keeps_as_many_detections_as_objects(thousandths, object_count):
    scores = np.array(thousandths) / 1000
    assert (scores >= find_break_even_threshold(scores, object_count)).sum() == min(object_count, len(scores))


@pytest.mark.parametrize("score", [0.02, 0.98])
def test_one_object_moves_the_threshold_less_than_many(score):
    assert 0.15 < estimate_threshold(score, np.full(2, score), 1, 1) < 0.6
    assert estimate_threshold(score, np.full(2000, score), 1000, 1) == pytest.approx(score, abs=0.002)
