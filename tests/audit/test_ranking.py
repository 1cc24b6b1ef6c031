import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from darktorch.audit.calibration import fit_probabilities
from darktorch.audit.folds import NO_FOLD, assign_folds
from darktorch.audit.page import get_crop_region
from darktorch.audit.ranking import rank_findings
from darktorch.datasets.annotations import CROWD, DIFFICULT, OBJECT_DTYPE, ORDINARY, AnnotationTable
from darktorch.evaluation.result import EvaluationResult

NAMES = ["cat", "dog"]
BOX = (20, 20, 60, 60)
SHIFTED_BOX = (44, 20, 84, 60)


def rank_image(labels, detections):
    """Return the findings of one image among 60 others, whose labels agree with their confident detections.

    A label is (class_id, box) or (class_id, box, flag), and a detection is (class_id, box, score).
    """
    all_labels = [labels, *([(index % 2, BOX)] for index in range(60))]
    all_detections = [
        detections,
        *([(index % 2, BOX, 0.9), (index % 2, (70, 70, 99, 99), 0.05)] for index in range(60)),
    ]
    rows = [
        (image_index, class_id, box, flag[0] if flag else ORDINARY, np.nan, line)
        for image_index, image_labels in enumerate(all_labels)
        for line, (class_id, box, *flag) in enumerate(image_labels, 1)
    ]
    paths = [f"{index}.png" for index in range(61)]
    table = AnnotationTable(paths, np.full((61, 2), 100), np.array(rows, OBJECT_DTYPE), [""] * 61, [None] * 61)
    outputs = [
        np.array([[*box, score, 1, class_id] for class_id, box, score in image_detections]).reshape(-1, 7)
        for image_detections in all_detections
    ]
    findings = rank_findings(EvaluationResult(outputs, table, NAMES))
    assert {finding.image for finding in findings} <= {"0.png"}
    return findings


@pytest.mark.parametrize(
    ("labels", "detections", "expected_kind", "expected_box"),
    [
        ([], [(0, BOX, 0.9)], "missing", BOX),
        ([], [(0, BOX, 0.9), (1, BOX, 0.8)], "missing", BOX),
        ([(1, BOX)], [(0, BOX, 0.9)], "wrong_class", BOX),
        ([(0, SHIFTED_BOX)], [(0, BOX, 0.9)], "bad_box", SHIFTED_BOX),
        ([(0, BOX)], [], "spurious", BOX),
        ([(1, BOX)], [(1, BOX, 0.9), (0, (20, 20, 60, 50), 0.9)], "missing", (20, 20, 60, 50)),
        ([(0, SHIFTED_BOX)], [(0, SHIFTED_BOX, 0.9), (0, BOX, 0.9)], "missing", BOX),
    ],
)
def test_each_error_gives_one_finding_of_its_kind(labels, detections, expected_kind, expected_box):
    assert [(finding.kind, finding.box) for finding in rank_image(labels, detections)] == [
        (expected_kind, expected_box)
    ]


@pytest.mark.parametrize(
    ("labels", "detections"),
    [
        ([(0, BOX)], [(0, (22, 21, 61, 60), 0.9)]),
        ([(0, BOX)], [(0, BOX, 0.9), (0, (20, 20, 35, 60), 0.9)]),
        ([(0, BOX), (1, BOX)], [(0, BOX, 0.9), (1, BOX, 0.9)]),
        ([(0, BOX, DIFFICULT)], []),
        ([(0, BOX, DIFFICULT)], [(0, BOX, 0.9)]),
        ([(0, (0, 0, 100, 100), CROWD)], [(0, BOX, 0.9)]),
        ([], [(0, BOX, 0.02)]),
    ],
)
def test_consistent_labels_give_no_finding(labels, detections):
    assert rank_image(labels, detections) == []


def test_findings_are_sorted_by_detection_score():
    findings = rank_image([], [(0, (0, 0, 40, 40), 0.8), (0, (50, 50, 90, 90), 0.9)])
    assert [finding.box for finding in findings] == [(50, 50, 90, 90), (0, 0, 40, 40)]


def test_calibration_recovers_the_probabilities_of_each_class():
    generator = np.random.default_rng(0)
    features = generator.normal(size=(4000, 1))
    class_ids = generator.integers(2, size=4000)
    expected = 1 / (1 + np.exp(-2 * features[:, 0] + 3 * class_ids))
    actual = fit_probabilities(features, class_ids, generator.random(4000) < expected)
    assert np.abs(actual - expected).mean() < 0.02


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=40), st.integers(2, 5))
def test_folds_cover_the_mask_and_keep_small_groups_together(entries, fold_count):
    group_ids, mask = map(np.array, zip(*entries))
    mask[0] = True
    fold_indices = assign_folds(group_ids, mask, fold_count)
    assert ((fold_indices != NO_FOLD) == mask).all()
    assert set(fold_indices[mask]) == set(range(fold_indices.max() + 1))
    assert min(mask.sum(), 2) <= fold_indices.max() + 1 <= fold_count
    for group_id in set(group_ids):
        group_folds = fold_indices[mask & (group_ids == group_id)]
        assert len(set(group_folds)) <= 1 or len(group_folds) > mask.sum() / fold_count


def test_single_video_is_divided_into_consecutive_ranges():
    assert assign_folds(np.zeros(6, int), np.ones(6, bool), 2).tolist() == [0, 0, 0, 1, 1, 1]


@given(st.lists(st.floats(-50, 400), min_size=4, max_size=4), st.integers(1, 300), st.integers(1, 300))
def test_crop_region_is_inside_the_image_and_contains_the_box(coordinates, width, height):
    box = np.sort(np.reshape(coordinates, (2, 2)), 0).reshape(1, 4)
    region = get_crop_region(box, np.array([width, height]))
    clipped_box = box[0].clip(0, [width, height] * 2)
    assert (region[:2] >= 0).all()
    assert (region[2:] <= [width, height]).all()
    assert (region[:2] <= clipped_box[:2] + 1e-6).all()
    assert (region[2:] >= clipped_box[2:] - 1e-6).all()
