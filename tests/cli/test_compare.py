"""darktorch compare."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, load_checkpoint, make_small_cfg, run_cli, write_dataset, write_file

from darktorch import train
from darktorch.metrics.bootstrap import ClassMatches, compute_percentile_interval, sample_mean_aps


def run_compare(*arguments):
    assert run_cli("compare", *arguments, "--json", "comparison.json") == 0
    return json.loads(Path("comparison.json").read_text())


def test_paired_interval_is_that_of_the_differing_images():
    def sample_recalls(detected_count):
        matches = ClassMatches(np.ones(detected_count, bool), np.arange(detected_count), np.arange(400))
        return sample_mean_aps([matches], 400, "voc", 1000)

    margin = 1.96 * (0.05 * 0.95 / 400) ** 0.5  # An unpaired interval would be three times as wide.
    interval = compute_percentile_interval(sample_recalls(220) - sample_recalls(200))
    assert interval == pytest.approx((0.05 - margin, 0.05 + margin), abs=margin / 4)


def test_runs_are_compared_by_settings_and_scores(trained_run, disable_plots, capsys):
    short_run = train(write_file("small.cfg", make_small_cfg()), trained_run.data, epochs=1, lr=0.01, name="short")
    comparison = run_compare("short", trained_run.logs, "logs/short")
    first, second, third = comparison["runs"]
    assert (first["mAP"], second["mAP"]) == pytest.approx((short_run.mean_ap, trained_run.mean_ap))
    assert second["mAP_difference"] == pytest.approx(second["mAP"] - first["mAP"])
    assert 0 < second["mAP_difference_interval"][0] < second["mAP_difference_interval"][1]
    assert third["mAP_difference_interval"] == [0, 0]
    assert comparison["settings"].keys() == {"--model_def", "--epochs"}
    assert comparison["settings"]["--epochs"] == ["1", "60", "1"]
    assert comparison["image_count"] == 13 and len(comparison["notes"]) == 1
    output = capsys.readouterr().out
    assert ": better." in output and ": no clear difference." in output


def test_different_data_sets_need_data_config_and_share_only_unseen_images(trained_run, disable_plots, capsys):
    data = write_dataset(train_count=52, valid_count=9)  # It trains on 4 of the other run's 13 validation images.
    train(write_file("small.cfg", make_small_cfg()), data, epochs=1, name="other")
    assert run_cli("compare", trained_run.best, "other") == 2
    assert "validated on different data sets" in capsys.readouterr().err
    comparison = run_compare(trained_run.best, "other", "--data_config", trained_run.data)
    notes = "\n".join(comparison["notes"])
    assert comparison["image_count"] == 9 and "some were trained on them: 4 images" in notes
    assert "small was validated on other images" in notes and "other was validated" not in notes
    assert [text.split()[0] for text in comparison["settings"]["training images"]] == ["48", "52"]
    assert "undecided, with only 9 images" in capsys.readouterr().out


def test_class_that_one_run_lacks_is_excluded_from_the_mean(trained_run, disable_plots):
    data = write_dataset(train_count=48, valid_count=13)
    write_file("set/set.names", "red\ngreen\nyellow\n")
    train(write_file("small.cfg", make_small_cfg()), data, epochs=1, name="other")
    comparison = run_compare(trained_run.best, "other", "--data_config", data)
    first, second = comparison["runs"]
    assert (list(first["classes"]), list(second["classes"])) == (["red", "green"], ["red", "green", "yellow"])
    assert first["mAP"] == pytest.approx(np.mean(list(first["classes"].values()))) and first["mAP"] > 0.8
    assert "some runs lack: yellow" in "".join(comparison["notes"])


def test_version1_checkpoint_is_compared_with_a_new_run(disable_plots):
    shutil.copytree(ROOT / "tests/fixtures/version1", ".", dirs_exist_ok=True)
    stored = load_checkpoint("small_ckpt_39.pth")
    train(write_file("new.cfg", make_small_cfg()), stored["data"], epochs=1, stretch=0.5)
    comparison = run_compare("small_ckpt_39.pth", "small_last.pth", "new")
    assert comparison["runs"][0]["mAP"] == pytest.approx(stored["facts"]["scores"]["mAP"], abs=2e-3)
    assert comparison["settings"]["--stretch"] == ["not stored", "not stored", "0.5"]
    assert "--teacher" not in comparison["settings"]
    assert "small_ckpt_39 does not list its training images" in "".join(comparison["notes"])


def test_invalid_run_error_names_the_cause(trained_run, capsys):
    assert run_cli("compare", "smal", "--checkpoint_dir", trained_run.best.parent) == 2
    assert "The runs there are small." in capsys.readouterr().err
    assert run_cli("compare", write_file("model.weights", bytes(100))) == 2
    assert "not a checkpoint of a training run" in capsys.readouterr().err
