"""Model labels: their review order, the import files of labelling tools, and their exclusion from validation."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import (
    make_boxes,
    make_voc_xml,
    make_yolo_labels,
    read_detections,
    run_cli,
    write_dataset,
    write_file,
    write_image,
)

from darktorch.datasets.dataset import load_dataset, load_split
from darktorch.datasets.formats.yolo_text import format_yolo_labels
from darktorch.datasets.groups import find_sequence_pairs
from darktorch.datasets.label_marks import compute_mark, round_boxes
from darktorch.errors import InputError
from darktorch.files import OutputDirectory
from darktorch.inference.dataset_writer import DatasetWriter
from darktorch.inference.detections import Detections
from darktorch.inference.review_order import compute_priorities
from darktorch.inference.sources import SourceFrame

NAMES = ["cat", 'dog & "<fox>"']
SIZE = (80, 60)
IMAGE_COUNT = 6  # the last has no boxes


def write_model_labels(label_format="yolo", first_seed=0, directory="output"):
    """Write images with two boxes each. The higher an image's index, the closer its scores are to the threshold."""
    writer = DatasetWriter(OutputDirectory(Path(directory)), label_format, NAMES, 0.25, None)
    for index in range(IMAGE_COUNT):
        seed = first_seed + index
        boxes = np.array([[5.5, 6.26, 30.1, 31.496], [40, 20, 60.7, 50]]) + seed
        detections = Detections(boxes, np.full(2, 0.9 - index / 10), np.arange(2), SIZE, NAMES)
        path = write_image(f"in/day 1/{seed}.png", seed=seed)
        writer.write(SourceFrame(f"day 1/{seed}.png", str(path)), detections[: 0 if index == IMAGE_COUNT - 1 else 2])
    writer.write_labels()


def read_review_order():
    (path,) = Path("output/dataset/labels").glob("model_labels_*.csv")
    return [row["image"] for row in csv.DictReader(path.read_text("utf-8-sig").splitlines())]


def list_model_labelled(path="output/dataset"):
    """Return the last character of the stem of each model-labelled image."""
    return sorted(int(Path(path).stem[-1]) for path in load_split(path, "all")[0].model_labelled)


def get_stems(annotations):
    return {Path(path).stem for path in annotations.paths}


def correct_yolo_labels(indices):
    for index in indices:
        write_file(f"output/dataset/labels/day 1/{index}.txt", make_yolo_labels([(0, 1, 2, 20 + index, 30)]))


@given(
    st.lists(st.floats(0, 1) | st.just(0.5), min_size=4, max_size=4),
    st.sampled_from([(81, 61), (641, 479), (20_001, 15_001)]),
)
def test_mark_is_unchanged_by_conversion_to_yolo_text(fractions, size):
    scale = np.tile(size, 2)
    boxes = round_boxes(np.sort(np.reshape(fractions, (2, 2)), axis=0).reshape(1, 4) * scale, size)
    center, extent = np.array(format_yolo_labels([0], boxes, size).split()[1:], float).reshape(2, 2)
    converted = (np.concatenate([center - extent / 2, center + extent / 2]) * scale).round(2)
    assert compute_mark("b.jpg", ["Cat"], converted[None]) == compute_mark("a.png", ["cat"], boxes)


def test_mark_has_its_stored_value():
    assert compute_mark("a.png", ["cat"], np.array([[1.2, 2, 30, 40]])) == "model-labelled-ae05979ff88d1975"


@pytest.mark.parametrize(
    ("edit_rows", "is_corrected"),
    [
        (lambda rows: rows[::-1], False),
        (lambda rows: rows[:1], True),
        (lambda rows: [], True),
        (lambda rows: [*rows, "0 0.5 0.5 0.1 0.1"], True),
        (lambda rows: ["1" + rows[0][1:], rows[1]], True),
        (lambda rows: [rows[0][:-8] + "0.460000", rows[1]], True),
    ],
)
def test_deleting_adding_relabelling_or_resizing_a_box_is_a_correction(edit_rows, is_corrected):
    write_model_labels()
    path = Path("output/dataset/labels/day 1/0.txt")
    path.write_text("\r\n".join(edit_rows(path.read_text().splitlines())))
    assert list_model_labelled() == list(range(is_corrected, IMAGE_COUNT))


def test_marks_persist_through_class_renaming_integer_conversion_and_directory_merging():
    write_model_labels()
    write_model_labels(first_seed=6, directory="second")
    shutil.copytree("second/dataset", "output/dataset", dirs_exist_ok=True)
    write_file("output/dataset/labels/classes.txt", "first\nsecond\n")
    assert len(list_model_labelled()) == 2 * IMAGE_COUNT
    write_file("voc/0.xml", make_voc_xml([(0, 6, 6, 30, 31)]).replace("red", "cat"))
    write_image("voc/0.png")
    write_file(
        "voc/model_labels.csv", compute_mark("0.png", ["cat"], round_boxes(np.array([[5.5, 6.3, 30, 31]]), SIZE))
    )
    assert list_model_labelled("voc") == [0]


def test_only_corrected_images_are_held_out_and_the_others_are_trained_on():
    write_model_labels()
    correct_yolo_labels([0, 1])
    dataset = load_dataset("output/dataset")
    dataset.raise_on_fatal_issues()
    assert get_stems(dataset.splits["valid"]) < {"0", "1"} and len(dataset.splits["train"]) == IMAGE_COUNT - 1
    assert get_stems(load_split("output/dataset", "valid")[1]) == {"0", "1"}


def test_single_corrected_image_is_the_only_validation_image():
    write_model_labels()
    correct_yolo_labels([2])
    assert get_stems(load_dataset("output/dataset").splits["valid"]) == {"2"}


def test_uncorrected_data_set_needs_other_validation_images(capsys):
    write_model_labels()
    assert run_cli("check", "output/dataset") == 2
    assert "uncorrected model labels" in capsys.readouterr().err
    with pytest.raises(InputError, match="uncorrected model labels"):
        load_split("output/dataset", "valid")
    write_model_labels(first_seed=12)
    assert run_cli("check", write_dataset(), "output/dataset", "--manifest", "manifest.jsonl") == 0
    records = map(json.loads, Path("manifest.jsonl").read_text().splitlines())
    counts = Counter((record["split"], record.get("model_labelled", False)) for record in records)
    assert counts == {("train", False): 8, ("train", True): IMAGE_COUNT, ("valid", False): 3}


def test_model_labels_are_excluded_from_a_given_validation_split():
    write_model_labels()
    correct_yolo_labels([0])
    shutil.copytree("output/dataset", "set/valid")
    write_image("set/train/images/a.png", seed=50)
    write_file("set/train/labels/a.txt", make_yolo_labels([(0, 1, 2, 20, 30)]))
    dataset = load_dataset("set")
    assert [get_stems(table) for table in dataset.splits.values()] == [{"a"}, {"0"}]
    assert get_stems(load_split("set", "valid")[1]) == {"0"}


def test_model_labelled_copies_of_labelled_images_are_not_trained_on():
    write_model_labels()
    for split, seed in (("train", 0), ("valid", 1)):
        write_image(f"set/{split}/{split}.png", seed=seed)
        write_file(f"set/{split}/{split}.txt", make_yolo_labels([(0, 50, 2, 70, 9)]))
    scene = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize(SIZE)
    scene.save("set/valid/valid.png")
    ImageOps.mirror(scene).save("output/dataset/images/day 1/1.png")
    write_file("set/classes.txt", "\n".join(NAMES))
    assert get_stems(load_dataset(["set", "output/dataset"]).splits["train"]) == {"train", "2", "3", "4", "5"}


def test_uncertain_images_come_first():
    write_model_labels()
    assert read_review_order() == [f"day 1/{index}.png" for index in (4, 3, 2, 1, 0, 5)]


def test_rare_classes_raise_the_priority_and_redundant_frames_lower_it():
    errors = [{0: 1.0}, {0: 0.9}, {0: 0.5}, {1: 0.5}]
    priorities = compute_priorities(errors, Counter({0: 99, 1: 3}), ["clip", "clip", "a", "b"])
    assert np.argsort(-priorities).tolist() == [3, 0, 2, 1]


@pytest.mark.parametrize("has_mark_file", [True, False])
def test_cvat_round_trip(has_mark_file):
    write_model_labels("cvat")
    tree = ElementTree.parse("output/cvat_annotations.xml")
    images = tree.findall("image")
    assert [image.get("name") for image in images] == read_review_order()
    assert sorted(path.name for path in Path("output/dataset/images").iterdir()) == read_review_order()
    assert images[0].get("name") == "rank1_day 1_4.png"
    assert [images[4][0].get(key) for key in ("xtl", "ytl", "xbr", "ybr")] == ["5.51", "6.26", "30.10", "31.49"]
    labels = json.loads(Path("output/cvat_labels.json").read_text())
    assert [label["name"] for label in labels] == [box.get("label") for box in images[0]] == NAMES
    assert labels[0]["attributes"][0]["name"] == images[0][0][0].get("name")
    images[0].remove(images[0][0])
    images[1][0].set("label", NAMES[1])
    tree.write("output/dataset/annotations.xml")
    if not has_mark_file:
        shutil.rmtree("output/dataset/labels")
    assert list_model_labelled() == [0, 1, 2] + [5] * has_mark_file


def test_review_rank_does_not_hide_the_order_of_frames():
    paths = [f"rank{rank}_clip_{frame}.jpg" for rank, frame in enumerate((3, 0, 2, 1))]
    assert find_sequence_pairs(paths).tolist() == [[1, 3], [1, 2], [3, 2], [3, 0], [2, 0]]


def test_unknown_class_in_a_corrected_file_is_reported():
    write_model_labels()
    write_file("output/dataset/labels/day 1/0.txt", "7 0.5 0.5 0.1 0.1")
    assert "bad_class" in [issue.kind for issue in load_dataset("output/dataset").issues]


def test_label_studio_round_trip():
    write_model_labels("label_studio")
    tasks = json.loads(Path("output/label_studio_tasks.json").read_text())
    control = ElementTree.parse("output/label_studio_config.xml").find("RectangleLabels")
    assert tasks[0]["data"]["image"] == "/data/local-files/?d=images/day%201/4.png"
    assert (np.diff([task["predictions"][0]["score"] for task in tasks]) > 0).all()
    region = tasks[4]["predictions"][0]["result"][1]
    assert (region["from_name"], region["to_name"]) == (control.get("name"), control.get("toName"))
    assert region["value"]["rectanglelabels"] == [control[1].get("value")] == NAMES[1:]
    actual = [region["value"][key] for key in ("x", "y", "width", "height")]
    assert actual == pytest.approx([50, 100 / 3, 25.875, 50])
    for task in tasks:
        task["annotations"] = [{"result": task.pop("predictions")[0]["result"]}]
    tasks[0]["annotations"][0]["result"].pop()
    tasks[1]["annotations"][0]["result"][0]["value"]["x"] += 3
    write_file("output/dataset/project-1.json", json.dumps(tasks))
    shutil.rmtree("output/dataset/labels")
    assert list_model_labelled() == [0, 1, 2, 5]
    assert {stem[-1] for stem in get_stems(load_split("output/dataset", "valid")[1])} == {"3", "4"}


@pytest.mark.parametrize("label_format", ["cvat", "label_studio"])
def test_detect_writes_import_files_without_changing_its_detections(trained_run, label_format):
    for index, suffix in enumerate(("png", "tif", "jpg")):
        write_image(f"in/{index}.{suffix}", seed=index, boxes=make_boxes(index))
    write_file("in/00.png", "not an image")
    arguments = "detect", "--weights_path", trained_run.best, "--image_folder", "in", "--conf_thres", 0.3
    assert run_cli(*arguments, "--output", "expected") == run_cli(*arguments, "--label_format", label_format) == 1
    assert read_detections() == read_detections("expected")
    assert sorted(name[-3:] for name in read_review_order()) == ["jpg", "png", "png"]
    (path,) = Path("output").glob("cvat_annotations.xml" if label_format == "cvat" else "label_studio_tasks.json")
    box_count = path.read_text().count("<box " if label_format == "cvat" else '"original_width"')
    assert box_count == sum(len(record["detections"]) for record in read_detections().values()) > 0
