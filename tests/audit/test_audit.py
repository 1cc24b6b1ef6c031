import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import make_boxes, make_yolo_labels, run_cli, write_dataset, write_file, write_image

from darktorch import export, train
from darktorch.audit import cross_validation
from darktorch.audit.api import audit
from darktorch.datasets.image_record import ImageRecord
from darktorch.datasets.label_marks import MARK_KEY, compute_mark
from darktorch.model.checkpoint import save_checkpoint
from darktorch.model.loading import load_model

pytestmark = pytest.mark.usefixtures("disable_plots")


@pytest.fixture
def copied_dataset(trained_run):
    return shutil.copytree(trained_run.data.parent, Path("copy")) / trained_run.data.name


@pytest.fixture
def fold_runs(monkeypatch):
    """The options and the last checkpoint of each fold's training."""
    runs = []

    def record_run(**options):
        result = train(**options)
        runs.append((options, load_model(result.last)))
        return result

    monkeypatch.setattr(cross_validation, "train", record_run)
    return runs


@pytest.fixture
def unseen_dataset():
    """A data set of 30 images that `trained_run` has not seen."""
    for index in range(100, 130):
        write_image(f"new/images/{index}.png", seed=index, boxes=make_boxes(index))
        write_file(f"new/labels/{index}.txt", make_yolo_labels(make_boxes(index)))
    return Path("new")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def save_variant(trained_run, path, **changes):
    save_checkpoint(Path(path), replace(load_model(trained_run.best), **changes))
    return path


def test_unseen_images_are_audited_without_training(trained_run, unseen_dataset, fold_runs):
    deleted_label, kept_label = make_boxes(100)
    write_file("new/labels/100.txt", make_yolo_labels([kept_label]))
    first_label, (class_id, *relabelled_box) = make_boxes(101)
    write_file("new/labels/101.txt", make_yolo_labels([first_label, ((class_id + 1) % 3, *relabelled_box)]))
    files = read_files(unseen_dataset)
    assert run_cli("audit", unseen_dataset, "--weights_path", trained_run.best, "--json", "findings.json") == 0
    findings = {finding["kind"]: finding for finding in json.loads(Path("findings.json").read_text())[:2]}
    assert Path(findings["missing"]["image"]).name == "100.png"
    assert findings["missing"]["box"] == pytest.approx(deleted_label[1:], abs=5)
    assert findings["wrong_class"]["box"] == pytest.approx(relabelled_box, abs=0.1)
    assert (Path(findings["wrong_class"]["label_file"]).name, findings["wrong_class"]["line"]) == ("101.txt", 2)
    assert not fold_runs
    assert read_files(unseen_dataset) == files


def test_no_image_is_predicted_by_a_model_that_was_trained_on_it(trained_run, copied_dataset, monkeypatch, fold_runs):
    predicted_paths = []
    predict_dataset = cross_validation.predict_dataset

    def check_images(detector, dataset, annotations):
        assert not detector.backend.image_record.find_identical_images(annotations, dataset.image_fingerprints).any()
        predicted_paths.extend(annotations.paths)
        return predict_dataset(detector, dataset, annotations)

    monkeypatch.setattr(cross_validation, "predict_dataset", check_images)
    files = read_files(copied_dataset.parent)
    result = audit(copied_dataset, trained_run.best, epochs=1, folds=3)
    unseen_count, *fold_sizes = (source.image_count for source in result.sources)
    assert 0 < unseen_count <= 13
    assert len(predicted_paths) == len(set(predicted_paths)) == 61
    assert [61 - len(model.image_record.trained_digests) for _, model in fold_runs] == fold_sizes
    assert len(fold_sizes) == 3
    assert "AP50 is below 0.4 for fold 1 of 3" in result.page_path.read_text()
    assert read_files(copied_dataset.parent) == files
    assert {path.name for path in Path().iterdir()} <= {"copy", "output", ".cache"}


def test_copies_and_model_labels_are_cross_validated(trained_run, unseen_dataset):
    Image.open(trained_run.images / "000.png").resize((160, 120)).save("new/images/resized.png")
    write_file("new/labels/resized.txt", make_yolo_labels(make_boxes(0)))
    rows = np.array(make_boxes(100))
    write_file(f"new/labels/{MARK_KEY}.csv", compute_mark("100.png", rows[:, 0].tolist(), rows[:, 1:]))
    result = audit(unseen_dataset, trained_run.best, epochs=1)
    assert [source.image_count for source in result.sources] == [29, 1, 1]


def test_weights_without_a_record_do_not_predict_the_training_split(trained_run, copied_dataset, fold_runs, capsys):
    export(trained_run.best, "model.weights")
    assert run_cli("audit", copied_dataset, "--weights_path", "model.weights", "--epochs", 1) == 0
    output = capsys.readouterr().out
    assert "model.weights does not record its training images" in output
    assert 0 < int(re.search(r"AP50 of model.weights on (\d+) images", output)[1]) <= 13
    assert [options.get("pretrained_weights") for options, _ in fold_runs] == [None, None]


def test_model_of_other_classes_initializes_the_folds(trained_run, fold_runs):
    path = save_variant(trained_run, "other.pth", names=["a", "b", "c"], image_record=None)
    result = audit(write_dataset(), path, epochs=1)
    assert [source.model_name for source in result.sources] == ["fold 1 of 2", "fold 2 of 2"]
    assert sum(source.image_count for source in result.sources) == 11
    assert [options["pretrained_weights"] for options, _ in fold_runs] == [Path(path)] * 2


def test_folds_skip_initial_weights_that_were_trained_on_the_images(trained_run, fold_runs, monkeypatch):
    monkeypatch.setattr("darktorch.audit.provenance.PRETRAINED_DIRECTORY", Path("bundled"))
    bundled_path = save_variant(trained_run, "bundled/a.pth", image_record=ImageRecord(np.ones(1, np.uint64)))
    settings = {"pretrained_weights": str(trained_run.last), "flip": 0.0}
    audit(write_dataset(), save_variant(trained_run, "tuned.pth", run_metadata={"settings": settings}), epochs=1)
    assert [(options["pretrained_weights"], options["flip"]) for options, _ in fold_runs] == [
        (Path(bundled_path), 0)
    ] * 2


def test_folds_start_from_bundled_weights_although_those_have_all_classes_of_the_data(fold_runs):
    data_path = write_dataset()
    for names_path in Path("set").glob("*.names"):
        names_path.write_text("person\ncar\ndog\n")
    audit(data_path, "small", epochs=1)
    assert [options["pretrained_weights"].name for options, _ in fold_runs] == ["small.pth"] * 2


def test_page_escapes_names_and_earlier_output_is_kept(trained_run, unseen_dataset):
    names = ["<script>a", "<script>b", "<script>c"]
    write_file("new/classes.txt", "\n".join(names))
    write_file("new/labels/100.txt", "")
    Path("new/images/100.png").rename("new/images/a&b.png")
    Path("new/labels/100.txt").rename("new/labels/a&b.txt")
    command = "audit", "new", "--weights_path", save_variant(trained_run, "m.pth", names=names), "--json", "a.json"
    assert run_cli(*command) == 0
    html = Path("output/audit/audit.html").read_text()
    findings_text = Path("a.json").read_text()
    assert "Missing &lt;script&gt;" in html
    assert "a&amp;b.png" in html
    assert "<script" not in html
    assert html.count("data:image/jpeg") == len(json.loads(findings_text))
    assert run_cli(*command, "--max_crops", 1) == 0
    assert Path("output/audit/audit.html").read_text().count("data:image/jpeg") == 1
    assert Path("output/audit/.earlier/1/audit.html").read_text() == html
    assert Path(".earlier/1/a.json").read_text() == findings_text


def test_invalid_options_are_rejected_before_training(trained_run, copied_dataset, capsys):
    command = "audit", copied_dataset, "--weights_path", trained_run.best
    write_file("labels.json", '[{"image": "a.png", "label": []}]')
    assert run_cli(*command, "--json", "labels.json") == 2
    assert "labels.json exists and was not written by this command" in capsys.readouterr().err
    assert run_cli(*command, "--folds", 1) == 2
    assert "--folds 1: expected a number from 2" in capsys.readouterr().err


def test_single_labelled_image_is_rejected(trained_run, capsys):
    write_image("one/images/0.png", boxes=make_boxes(0))
    write_file("one/labels/0.txt", make_yolo_labels(make_boxes(0)))
    assert run_cli("audit", "one", "--weights_path", trained_run.best) == 2
    assert "too few distinct labelled images" in capsys.readouterr().err
