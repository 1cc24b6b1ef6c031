"""test.py and its report."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    load_checkpoint,
    make_coco_json,
    run_cli,
    write_dataset,
    write_file,
)

from darktorch import InputError, evaluate
from darktorch.datasets.dataset import load_dataset
from darktorch.evaluation.plots import plot_confusion_matrix


def test_test_command_reports_the_same_map_as_training(trained_run, capsys):
    assert trained_run.mean_ap > 0.9
    assert (
        run_cli("test", "--weights_path", trained_run.best, "--json", "a.json", "--report", "False", "--batch_size", 5)
        == 0
    )
    stdout = capsys.readouterr().out
    metrics = json.loads(Path("a.json").read_text())
    assert re.search(r"\| Index \| Class name \| AP +\|", stdout) and f"---- mAP {trained_run.mean_ap:.5f}" in stdout
    assert metrics["mAP"] == pytest.approx(trained_run.mean_ap) == pytest.approx(sum(metrics["classes"].values()) / 3)
    assert metrics["best_threshold"] == load_checkpoint(trained_run.best)["best_threshold"]


def test_classes_are_matched_by_name_whatever_their_order(trained_run):
    directory = write_dataset(dataset_format="voc", train_count=48, valid_count=13)
    (directory / "set.names").unlink()  # The names are then sorted: blue, green, red.
    result = evaluate(trained_run.best, directory)
    assert list(result.classes) == ["blue", "green", "red"]
    assert result.classes == pytest.approx(evaluate(trained_run.best).classes)


def test_names_that_do_not_match_are_an_error(trained_run):
    data = write_dataset()
    write_file("set/set.names", "red\ngreen\nyellow\n")
    with pytest.raises(InputError, match="classes that the model does not: yellow"):
        evaluate(trained_run.best, data, include_trained=True)


def test_training_and_testing_both_score_a_repeated_image_once(trained_run):
    data = write_dataset()
    write_file("set/val.txt", "images/008.png\nimages/009.png\nimages/008.png\n")
    result = evaluate(trained_run.best, data, include_trained=True)
    assert len(load_dataset(data).splits["valid"]) == len(result.annotations) == 2


def test_each_split_can_be_scored(trained_run):
    assert len(evaluate(trained_run.best, split="train").annotations) == 48
    with pytest.raises(InputError, match="no test split"):
        evaluate(trained_run.best, split="test")


@pytest.mark.parametrize("dataset_format", ["darknet", "coco"])
def test_saved_detections_score_the_same_again(trained_run, dataset_format):
    data = write_dataset(dataset_format=dataset_format)
    first = evaluate(trained_run.best, data, include_trained=True, save_detections="detections.json")
    assert first.mean_ap > 0.5
    assert evaluate(data_config=data, detections="detections.json").coco == pytest.approx(first.coco)


def test_json_output_rejects_existing_annotation_file(trained_run):
    labels = write_dataset(dataset_format="coco") / "annotations/instances_val2017.json"
    before = labels.read_bytes()
    for flag in ("--json", "--save_detections"):
        assert run_cli("test", "--weights_path", trained_run.best, "--data_config", labels, flag, labels) == 2
    assert run_cli("check", labels, "--json", labels) == 2
    assert labels.read_bytes() == before


def test_detections_of_other_images_are_an_error():
    write_file("detections.json", json.dumps([{"image_id": 5, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 1}]))
    with pytest.raises(InputError, match="image_id 5"):
        evaluate(data_config=write_file("truths.json", json.dumps(make_coco_json([0]))), detections="detections.json")


@pytest.mark.parametrize(
    "invalid_fields", [{"bbox": [1, 2, 3]}, {"score": None}, {"score": float("nan")}, {"image_id": [100]}]
)
def test_malformed_detection_error_names_its_index(invalid_fields):
    valid_entry = {"image_id": "100", "category_id": 1.0, "bbox": [0, 0, 5, 5], "score": 1}
    write_file("detections.json", json.dumps([valid_entry, {**valid_entry, **invalid_fields}]))
    with pytest.raises(InputError, match="entry 1 needs"):
        evaluate(data_config=write_file("truths.json", json.dumps(make_coco_json([0]))), detections="detections.json")


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.urls = []
        self.text = ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_names():
    name = "<script>$\\frac{$ & 猫</script>"
    ground_truth = make_coco_json(range(3))
    ground_truth["categories"][0]["name"] = name
    ground_truth["images"][0]["file_name"] = "a&lt;b.png"
    shutil.copy(write_dataset(dataset_format="coco") / "train2017/000.png", "a&lt;b.png")
    write_file("truths.json", json.dumps(ground_truth))
    assert (
        run_cli(
            "test", "--data_config", "truths.json", "--detections", write_file("none.json", "[]"), "--output", "out"
        )
        == 0
    )
    page = ReportParser("out/report.html")
    assert page.tags.count("script") == 1 and name in page.text and "a&lt;b.png: 2 mistakes" in page.text
    assert "6 objects are missed" in page.text
    assert all(url.startswith("data:") for url in page.urls)
    assert len(list(Path("out").glob("*.png"))) == 4


def test_layout_warning_is_logged_once(trained_run, capsys):
    write_dataset()
    write_dataset(dataset_format="voc")
    arguments = "--data_config", "set", "--include_trained", "--report", "False"
    assert run_cli("test", "--weights_path", trained_run.best, *arguments) == 0
    assert capsys.readouterr().out.count("is read as Pascal VOC") == 1


def test_background_row_is_normalized_by_detection_count(monkeypatch):
    plotted_matrices = []
    monkeypatch.setattr(
        "matplotlib.axes.Axes.imshow", lambda _, fractions, **options: plotted_matrices.append(fractions.tolist())
    )
    analysis = SimpleNamespace(count_confusions=lambda _: (np.array([[0, 0], [0, 1], [1, 0]]), np.array([9, 3, 1])))
    plot_confusion_matrix(analysis, ["cat"])
    assert plotted_matrices == [[[0.75, 0.25], [0.1, 0]]]


def test_training_ends_with_a_report_that_has_its_curves(trained_run):
    assert f"{trained_run.mean_ap:.3f}" in ReportParser(trained_run.logs / "report.html").text
    assert {"loss.png", "mean_ap.png", "confusion_matrix.png"} <= {path.name for path in trained_run.logs.iterdir()}
