"""Files that were written in format version 1 must keep opening."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, load_checkpoint

from darktorch import Detector, InputError, evaluate, train

FIXTURE_DIRECTORY = ROOT / "tests/fixtures/version1"


@pytest.fixture(autouse=True)
def copy_fixtures(isolate_test):
    shutil.copytree(FIXTURE_DIRECTORY, Path.cwd(), dirs_exist_ok=True)


@pytest.mark.parametrize("file_name", ["small_last.pth", "small_ckpt_39.pth", "small.onnx"])
def test_fixture_contains_no_absolute_path(file_name):
    assert not re.search(rb"/(work|tmp|home|usr|opt|root|Users)/|site-packages", Path(file_name).read_bytes())


@pytest.mark.parametrize("file_name", ["small_ckpt_39.pth", "small.onnx"])
def test_model_gives_the_recorded_detections(file_name):
    if file_name.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    detections = Detector(file_name, conf_thres=0.25, device="cpu")("dataset/train/images/000.png")
    for name, expected in json.loads(Path("detections.json").read_text()).items():
        np.testing.assert_allclose(getattr(detections, name), expected, atol=1e-3)
    assert list(detections.names) == ["red", "red", "green"]
    # The stored best-F1 threshold is 0.587, which only the first detection exceeds.
    assert len(Detector(file_name, conf_thres="best", device="cpu")("dataset/train/images/000.png")) == 1


def test_checkpoint_gives_its_stored_scores_on_its_stored_dataset(monkeypatch):
    # Version 1 computed precision, recall and F1 at the best-F1 threshold for any number of images.
    monkeypatch.setattr("darktorch.metrics.threshold.MIN_BEST_F1_IMAGES", 1)
    expected = load_checkpoint("small_ckpt_39.pth")["facts"]["scores"]
    assert evaluate("small_ckpt_39.pth", device="cpu").get_summary() == pytest.approx(expected, abs=2e-3)


def test_resumed_run_reaches_the_recorded_weights_and_keeps_all_keys(disable_plots):
    original = load_checkpoint("small_last.pth")
    resumed = load_checkpoint(train(resume="small_last.pth", device="cpu").last)
    expected = load_checkpoint("small_ckpt_39.pth")
    torch.testing.assert_close(resumed["weights"], expected["weights"], atol=1e-4, rtol=1e-4)
    assert resumed["seen"] == expected["seen"] == 320
    assert resumed.keys() == original.keys() | {"images", "intensity_range"}
    assert resumed["facts"]["settings"].keys() >= original["facts"]["settings"].keys()
    assert resumed["training"].keys() >= original["training"].keys()
    position = resumed["training"]["position"]
    assert position.keys() >= original["training"]["position"].keys()
    assert position["history"]["mAP"][:-1] == original["training"]["position"]["history"]["mAP"]
    assert (position["steps"], position["best_epoch"], position["finished"]) == (80, 39, True)


@pytest.mark.parametrize("keys", [("facts", "settings"), ("training", "position"), ("training",)])
def test_resume_rejects_an_unknown_key(keys):
    checkpoint = load_checkpoint("small_last.pth")
    section = checkpoint
    for key in keys:
        section = section[key]
    section["future_option"] = 1
    torch.save(checkpoint, "small_last.pth")
    with pytest.raises(InputError, match=r"small_last\.pth cannot be resumed \(unknown .*: future_option\)"):
        train(resume="small_last.pth")


def test_resume_rejects_a_missing_key():
    checkpoint = load_checkpoint("small_last.pth")
    del checkpoint["training"]["position"]["epoch_steps"]
    torch.save(checkpoint, "small_last.pth")
    with pytest.raises(InputError, match="missing key 'epoch_steps'"):
        train(resume="small_last.pth")
