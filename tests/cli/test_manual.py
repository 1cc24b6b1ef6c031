"""The manual's commands and examples, run as they are written on files of the names that they use."""

import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import ROOT, make_small_cfg, read_detections, run_cli, write_dataset, write_file, write_image

from darktorch import Detector
from darktorch.optional_imports import import_optional
from darktorch.training.timing import TimeBudget
from models import Darknet

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def example_files(disable_plots, monkeypatch):
    write_dataset("path/to/data")
    shutil.copytree("path/to/data/images", "path/to/images")
    shutil.copy("path/to/images/000.png", "photo.jpg")
    for name in ("train.txt", "valid.txt"):
        write_file(name, "path/to/data/images/000.png\n")
    write_file("coco.names", "red\ngreen\nblue\n")
    write_file("my.cfg", make_small_cfg())
    Darknet(write_file("yolov3.cfg", make_small_cfg(width=416, height=416))).save_darknet_weights("yolov3.weights")
    monkeypatch.setattr(TimeBudget, "remaining_seconds", 0)  # A time limit ends after one step.


def run_code_blocks(page):
    """Run a page's code blocks, except pip and make. Return the command names and the Python variables."""
    commands = []
    variables = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        if language == "python":
            exec(code, variables)
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            if program not in ("pip", "make"):
                assert program == "darktorch" or (program == "python" and (ROOT / arguments[0]).is_file())
                commands.append(arguments[0].removesuffix(".py"))
                assert run_cli(commands[-1], *arguments[1:]) == 0
    return commands, variables


def test_readme_examples_run(example_files):
    commands, variables = run_code_blocks("README.md")
    assert commands == ["detect", "train", "test", "detect"] and len(read_detections()) == 11
    assert variables["detections"].size == (80, 60)


def test_python_page_examples_run(example_files):
    variables = run_code_blocks("docs/python.md")[1]
    assert variables["result"].best.is_file() and variables["loss"].isfinite()


def test_opencv_example_gives_the_same_detections_as_detector(example_files, trained_run, monkeypatch):
    read_network = cv2.dnn.readNetFromONNX

    def read_network_with_static_shape(path):
        # The example needs OpenCV 5 for dynamic shapes, but the tests need OpenCV 4 for its Darknet importer.
        onnx = import_optional("onnx")
        model = onnx.load(path)
        for dimension, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 3, 416, 416)):
            dimension.dim_value = size
        onnx.save(model, "static.onnx")
        onnxruntime = import_optional("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # constant folding
        options.optimized_model_filepath = "folded.onnx"
        onnxruntime.InferenceSession("static.onnx", options)
        return read_network("folded.onnx")

    monkeypatch.setattr(cv2.dnn, "readNetFromONNX", read_network_with_static_shape)
    assert run_cli("export", "--weights_path", trained_run.best, "--output", "trained.weights") == 0
    for suffix in (".cfg", ".weights"):
        Path(f"trained{suffix}").replace(f"yolov3{suffix}")
    write_image(
        "photo.jpg", (832, 416), boxes=[(0, 100, 60, 140, 80), (1, 400, 200, 436, 224), (2, 640, 320, 684, 338)]
    )

    commands, variables = run_code_blocks("docs/migrating.md")

    assert "export" in commands
    keep_indices = variables["keep_indices"]
    assert 3 <= len(keep_indices) < len(variables["boxes"])
    resized_image = cv2.resize(cv2.imread("photo.jpg"), (416, 416))[..., ::-1]
    expected = Detector("yolov3.weights", "yolov3.cfg", "coco.names", img_size=416, conf_thres=0.25, nms_thres=0.45)(
        resized_image
    )
    boxes = variables["boxes"][keep_indices]
    actual_boxes = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) / [2, 1, 2, 1]
    assert variables["class_ids"][keep_indices].tolist() == expected.class_ids.tolist()
    np.testing.assert_allclose(actual_boxes.clip(0, 416), expected.boxes, atol=0.05)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = Path(page.parent, file) if file else page
        assert target.is_file(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
