"""Metrics compared with hand-computed values, published values, and pycocotools."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import run_cli, write_file

from darktorch import evaluate
from darktorch.metrics.average_precision import compute_f1_curves, find_best_threshold
from darktorch.metrics.bootstrap import compute_bootstrap_interval, group_matches_by_class
from darktorch.metrics.error_analysis import CLASSIFICATION_ERROR, EXTRA_CLASS, MISSED, analyze_errors
from darktorch.metrics.matching import GroundTruth, Predictions, find_overlapping_pairs
from darktorch.metrics.statistics import to_ground_truth, to_predictions
from utils.utils import ap_per_class, bbox_iou, compute_ap, get_batch_statistics

BOX_A = [0, 0, 10, 10]
BOX_B = [20, 20, 30, 30]
BOX_C = [50, 50, 60, 60]


def compute_class_aps(detections, targets, metric="voc", iou=0.5):
    """Return APs, given [box, objectness, probability, class] and [class, box, difficult, crowd] rows."""
    targets = torch.tensor([[0, *row, 0, 0][:8] for row in targets], dtype=torch.float32)
    outputs = [torch.tensor(detections, dtype=torch.float32) if detections else None]
    rows = get_batch_statistics(outputs, targets, iou, "coco" if metric == "coco" else "voc")
    columns = [np.concatenate(column) for column in zip(*rows)] or [[], [], []]
    return ap_per_class(*columns, targets[targets[:, 6:].sum(1) == 0, 1], metric)[2].tolist()


def test_swapped_classes_have_zero_ap():
    assert compute_class_aps([[*BOX_A, 1, 1, 1], [*BOX_B, 1, 1, 0]], [[0, *BOX_A], [1, *BOX_B]]) == [0, 0]


def test_detections_are_ranked_by_the_full_score():
    assert compute_class_aps([[*BOX_B, 0.9, 0.1, 0], [*BOX_A, 0.8, 0.9, 0]], [[0, *BOX_A]]) == [1]


def test_no_pixel_is_added_to_a_box():
    assert bbox_iou(torch.tensor([[0, 0, 4, 4.0]]), torch.tensor([[1.5, 0, 5.5, 4]])).item() == pytest.approx(10 / 22)


@pytest.mark.parametrize("metric", ["voc", "voc07", "coco"])
def test_a_perfect_detector_of_one_class_among_80_scores_1(metric):
    assert compute_class_aps([[*BOX_A, 1, 1, 79], [*BOX_B, 1, 1, 3]], [[79, *BOX_A]], metric) == [1]


def test_no_detections_score_0():
    assert compute_class_aps([], [[0, *BOX_A]]) == [0]


def test_detections_of_difficult_objects_and_crowds_are_ignored():
    detections = [[*BOX_B, 1, 0.9, 0], [*BOX_B, 1, 0.8, 0], [*BOX_C, 1, 0.7, 0], [*BOX_A, 1, 0.6, 0]]
    assert compute_class_aps(detections, [[0, *BOX_A], [0, *BOX_B, 1], [0, 40, 40, 200, 200, 0, 1]]) == [1]


def test_voc_matches_only_the_best_box_and_coco_the_best_available():
    detections = [[*BOX_A, 1, 0.9, 0], [*BOX_A, 1, 0.8, 0]]
    targets = [[0, *BOX_A], [0, 1, 0, 11, 10]]
    assert compute_class_aps(detections, targets, "voc") == [0.5]
    assert compute_class_aps(detections, targets, "coco") == [1]


def test_500_objects_in_an_image_can_all_be_scored():
    boxes = [[10 * i, 0, 10 * i + 8, 8] for i in range(500)]
    assert compute_class_aps([[*box, 1, 0.5, 0] for box in boxes], [[0, *box] for box in boxes]) == [pytest.approx(1)]


def test_compute_ap_takes_the_area_under_the_envelope():
    assert compute_ap([0.25, 0.25, 0.5, 0.75], [1, 0.5, 2 / 3, 0.75]) == pytest.approx(0.25 + 0.5 * 0.75)


def test_best_threshold_is_midway_between_true_and_false_positives():
    curves = compute_f1_curves(np.array([1, 1, 0]), np.array([0.9, 0.6, 0.2]), np.zeros(3), np.zeros(2))
    assert find_best_threshold(curves) == pytest.approx(0.4, abs=0.002)


def test_the_published_voc_example(shared_directory):
    outputs = []
    targets = []
    for image, path in enumerate(sorted((shared_directory / "vectors/voc/groundtruths").glob("*.txt"))):
        for x, y, w, h in np.loadtxt(path, usecols=range(1, 5), ndmin=2):
            targets.append([image, 0, x, y, x + w + 1, y + h + 1])
        predictions = np.loadtxt(path.parents[1] / "detections" / path.name, usecols=range(1, 6), ndmin=2)
        outputs.append(torch.tensor([[x, y, x + w + 1, y + h + 1, score, 1, 0] for score, x, y, w, h in predictions]))
    columns = [np.concatenate(column) for column in zip(*get_batch_statistics(outputs, torch.tensor(targets), 0.3))]
    for metric, expected in (("voc", 0.2457), ("voc07", 0.2684)):
        assert ap_per_class(*columns, [0] * len(targets), metric).ap[0] == pytest.approx(expected, abs=5e-5)


def compute_pycocotools_metrics(ground_truth, detections):
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO(ground_truth)
        labels.dataset.setdefault("info", {})
        evaluator = COCOeval(labels, labels.loadRes(str(detections)), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return pytest.approx(evaluator.stats.tolist(), abs=1e-6)


def test_a_results_file_is_scored_as_pycocotools_does_without_images(shared_directory):
    ground_truth = shared_directory / "vectors/coco/truths.json"
    detections = shared_directory / "vectors/coco/detections.json"
    assert (
        run_cli(
            "test", "--data_config", ground_truth, "--detections", detections, "--metric", "coco", "--json", "a.json"
        )
        == 0
    )
    metrics = json.loads(Path("a.json").read_text())
    assert list(metrics["coco"]) == "AP AP50 AP75 APs APm APl AR1 AR10 AR100 ARs ARm ARl".split()  # noqa: SIM905
    assert list(metrics["coco"].values()) == compute_pycocotools_metrics(ground_truth, detections)
    assert metrics["mAP"] == pytest.approx(metrics["coco"]["AP50"])


def test_real_detections_score_as_in_darknet_and_in_pycocotools(shared_directory):
    ground_truth = shared_directory / "data/coco80/annotations/instances_val2017.json"
    weights = shared_directory / "weights/yolo-fastest-1.1-coco/yolo-fastest-1.1.weights"
    result = evaluate(weights, ground_truth, conf_thres=0.005, nms_thres=0.45, save_detections="detections.json")
    assert list(result.coco.values()) == compute_pycocotools_metrics(ground_truth, "detections.json")
    assert result.coco["AP50"] > 0.3139 - 0.01


# Few distinct values make ties of score and of IoU, and areas right on the borders of the size ranges.
coordinates = st.sampled_from([0, 4, 8, 16.1, 40])
lengths = st.sampled_from([0, 16, 24, 32, 48, 96, 120])
locations = st.tuples(st.integers(1, 4), st.sampled_from([3, 9]), st.tuples(coordinates, coordinates, lengths, lengths))


@given(
    st.lists(st.tuples(locations, st.integers(0, 4)), min_size=1, max_size=25),
    st.lists(st.tuples(locations, st.sampled_from([0.1, 0.5, 0.9])), min_size=1, max_size=40),
    st.sampled_from([1, 1, 30]),
)
def test_crowds_ties_and_empty_images_score_as_in_pycocotools(objects, predictions, repeat_count):
    # A file with only crowds, or with mostly empty boxes, is rejected.
    assume(any(variant != 0 for _, variant in objects))
    assume(2 * sum(0 in box[2:] for (_, _, box), _ in objects) <= len(objects))

    def make_entry(location, **fields):
        return {"image_id": location[0], "category_id": location[1], "bbox": list(location[2]), **fields}

    ground_truth = {
        "images": [
            {"id": entry_id, "file_name": f"{9 - entry_id}.jpg", "width": 200, "height": 200}
            for entry_id in (3, 1, 5, 2, 4)
        ],
        "categories": [{"id": entry_id, "name": f"class {entry_id}"} for entry_id in (3, 5, 9)],
        "annotations": [
            make_entry(
                location,
                id=annotation_id,
                iscrowd=int(variant == 0),
                area=location[2][2] * location[2][3] * (0.5 if variant == 1 else 1),
            )
            for annotation_id, (location, variant) in enumerate(objects, 1)
        ],
    }
    write_file("truths.json", json.dumps(ground_truth))
    write_file(
        "detections.json",
        json.dumps([make_entry(location, score=score) for location, score in predictions] * repeat_count),
    )
    result = evaluate(data_config="truths.json", detections="detections.json")
    assert list(result.coco.values()) == compute_pycocotools_metrics("truths.json", "detections.json")


def test_each_error_type_is_counted_once():
    large_box = [100, 100, 200, 200]
    ground_truth = to_ground_truth(np.array([[0, 0, *BOX_A], [0, 0, *BOX_B], [0, 1, *BOX_C], [1, 1, *large_box]]))
    predictions = [
        [*BOX_A, 1, 0.9, 0],
        [*BOX_A, 1, 0.8, 0],
        [25, 20, 35, 30, 1, 0.7, 0],
        [*BOX_C, 1, 0.6, 0],
        [70, 0, 110, 40, 1, 0.5, 1],
    ]
    analysis = analyze_errors(to_predictions([np.array(predictions), None, None]), ground_truth, 0.5, "voc")
    assert analysis.count_errors_by_size().tolist() == [
        [0, 0, 1],
        [0, 1, 0],
        [1, 0, 0],
        [1, 0, 0],
        [1, 0, 0],
        [0, 0, 0],
    ]
    cells = {tuple(cell): count for cell, count in zip(*(part.tolist() for part in analysis.count_confusions(2)))}
    assert cells == {(0, 0): 1, (1, 0): 1, (0, 2): 1, (1, 2): 1, (2, 0): 2, (2, 1): 1}
    assert analysis.compute_presence_metrics(3, 2) == pytest.approx(np.array([[1, 1, 1], [2 / 3, 1 / 2, 1]]))
    assert np.bincount(analysis.errors.image_indices).tolist() == [4, 1]


def test_other_class_on_a_detected_object_is_an_extra_class():
    ground_truth = to_ground_truth(np.array([[0, 0, *BOX_A], [0, 0, *BOX_B]]))
    predictions = [[*BOX_A, 1, 0.9, 0], [*BOX_A, 1, 0.95, 1], [*BOX_B, 1, 0.6, 1], [*BOX_B, 1, 0.7, 2]]
    errors = analyze_errors(to_predictions([np.array(predictions)]), ground_truth, 0.5, "voc").errors
    assert errors.error_types.tolist() == [EXTRA_CLASS, EXTRA_CLASS, CLASSIFICATION_ERROR]
    assert errors.class_ids.tolist() == [[0, 1], [0, 1], [0, 2]]


@given(seed=st.integers(0, 10**6), protocol=st.sampled_from(["voc", "coco"]))
def test_error_counts_agree_with_the_confusion_matrix(seed, protocol):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 12, (40, 2))
    boxes = np.hstack([corners, corners + 10])
    class_ids = rng.integers(3, size=40)
    ground_truth = to_ground_truth(np.column_stack([np.zeros(10), class_ids[:10], boxes[:10]]))
    predictions = to_predictions([np.column_stack([boxes[10:], np.ones(30), rng.random(30), class_ids[10:]])])
    analysis = analyze_errors(predictions, ground_truth, 0.5, protocol)
    cells, counts = analysis.count_confusions(3)
    matrix = np.zeros((4, 4), int)
    matrix[tuple(cells.T)] = counts
    error_counts = analysis.count_errors_by_size().sum(1)
    assert matrix[:3, :3].sum() - matrix.trace() == error_counts[CLASSIFICATION_ERROR]
    assert matrix[3].sum() == error_counts.sum() - error_counts[[MISSED, CLASSIFICATION_ERROR]].sum()
    assert (matrix[:3].sum(), matrix[:, :3].sum()) == (10, 30)


@pytest.mark.parametrize("image_count", [25, 400])
def test_bootstrap_interval_matches_that_of_a_binomial_proportion(image_count):
    ground_truth = to_ground_truth(np.array([[image, 0, *BOX_A] for image in range(image_count)]))
    predictions = to_predictions(
        [np.array([[*BOX_A, 1, 1, 0]]) if image % 5 < 3 else None for image in range(image_count)]
    )
    margin = 1.96 * (0.6 * 0.4 / image_count) ** 0.5
    interval = compute_bootstrap_interval(
        group_matches_by_class(predictions, ground_truth, 0.5, "voc"), image_count, "voc"
    )
    assert interval == pytest.approx((0.6 - margin, 0.6 + margin), abs=margin / 3)


@given(seed=st.integers(0, 10**6), min_iou=st.sampled_from([0, 0.01, 0.5]), scale=st.sampled_from([1e-3, 1, 1e5]))
def test_skipping_distant_boxes_loses_no_pair(seed, min_iou, scale):
    rng = np.random.default_rng(seed)
    corners = rng.integers(-20, 60, (2, 40, 2))
    keys = rng.integers(3, size=(2, 40)) * 10**7
    predictions, gt_boxes = np.concatenate([corners, corners + rng.integers(1, 40, corners.shape)], -1) * float(scale)
    ground_truth = GroundTruth(keys[1], keys[1], gt_boxes, *np.zeros((2, 40), bool), np.zeros(40))
    pairs = find_overlapping_pairs(
        Predictions(keys[0], keys[0], predictions, np.ones(40)), ground_truth, *keys, min_iou * (1 + 1e-6)
    )
    iou = bbox_iou(torch.from_numpy(predictions)[:, None], torch.from_numpy(gt_boxes)).numpy()
    np.testing.assert_array_equal(pairs[:2], np.nonzero((keys[0][:, None] == keys[1]) & (iou >= min_iou * (1 + 1e-6))))
