"""Each epoch's summary line and row of results.csv, and when a run evaluates."""

import csv
import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import load_checkpoint, read_scalars, run_cli, write_dataset

from darktorch import train
from darktorch.datasets.annotations import OBJECT_DTYPE, AnnotationTable
from darktorch.interrupts import Interrupted
from darktorch.training import checkpointer, validation
from darktorch.training.checkpointer import Checkpointer
from darktorch.training.step import TrainStep
from darktorch.training.timing import TimeBudget
from darktorch.training.validation_subset import select_subset

LAST_PATH = "checkpoints/small_last.pth"


def read_rows(name="small"):
    """Return the rows of a run's results.csv, without the column that depends on the clock."""
    rows = csv.DictReader(Path(f"logs/{name}/results.csv").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def test_each_epoch_has_one_line_and_one_row(train_arguments, capsys):
    assert run_cli(*train_arguments, "--epochs", 3, "--batch_size", 4, "--evaluation_interval", 2) == 0
    lines = re.findall(r"^Epoch (\d)/3: .* loss ([\d.]+)(, mAP)?", capsys.readouterr().out, re.M)
    rows = read_rows()
    losses = np.reshape([loss for _, loss in read_scalars("logs/small", "loss")], (3, 2)).mean(1)
    assert [(epoch, bool(scores)) for epoch, _, scores in lines] == [("0", False), ("1", True), ("2", True)]
    assert [float(loss) for _, loss, _ in lines] == pytest.approx(losses, abs=1e-3)
    assert [float(row["loss"]) for row in rows] == pytest.approx(losses, rel=1e-5)
    assert [row["steps"] for row in rows] == ["2", "4", "6"] and rows[0]["mAP"] == ""
    mean_aps = [value for _, value in read_scalars("logs/small", "val_mAP")]
    assert [float(row["mAP"]) for row in rows[1:]] == pytest.approx(mean_aps, abs=1e-5)


@pytest.mark.parametrize(("error", "step_index"), [(Interrupted(2), 3), (SystemExit(), 5), (SystemExit(), 4)])
def test_resumed_run_has_the_rows_of_an_uninterrupted_one(train_arguments, monkeypatch, error, step_index):
    """SystemExit stands for a kill, which saves nothing, so epochs that already have a row are repeated."""
    monkeypatch.setattr(checkpointer, "MIN_EPOCH_SAVE_INTERVAL_SECONDS", 1000)
    options = {"epochs": 4, "batch_size": 4, "evaluation_interval": 3, "device": "cpu"}
    train(train_arguments[2], train_arguments[4], name="uninterrupted", **options)
    run_step = TrainStep.run

    def run_step_or_raise(*arguments):
        if arguments[2] == step_index:
            raise error
        return run_step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(TrainStep, "run", run_step_or_raise)
        train(train_arguments[2], train_arguments[4], **options)
    train(resume=LAST_PATH, name="branch", device="cpu")
    train(resume=LAST_PATH, device="cpu")
    assert read_rows() == read_rows("branch") == read_rows("uninterrupted") and len(read_rows()) == 4


def test_extending_a_run_replaces_the_row_of_its_partial_epoch(train_arguments, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TimeBudget, "remaining_seconds", 0)
        assert run_cli(*train_arguments, "--time_limit", 100, "--batch_size", 4) == 0
    assert [(row["epoch"], row["steps"]) for row in read_rows()] == [("0", "1")]
    assert run_cli("train", "--resume", LAST_PATH, "--epochs", 2) == 0
    assert [(row["epoch"], row["steps"]) for row in read_rows()] == [("0", "2"), ("1", "4")]


def test_unwritable_results_file_is_completed_later(train_arguments):
    path = Path("logs/small/results.csv")

    def toggle_file(summary):
        if summary.epoch == 0:
            path.unlink()
            path.mkdir()
        elif summary.epoch == 1:
            path.rmdir()

    train(train_arguments[2], train_arguments[4], epochs=3, epoch_callback=toggle_file)
    assert len(read_rows()) == 3


@pytest.mark.parametrize(("epoch_count", "expected_epochs"), [(3, [1, 2, 3]), (16, [2, 4, 6, 8, 10, 12, 14, 16])])
def test_short_run_has_a_curve(train_arguments, epoch_count, expected_epochs):
    result = train(train_arguments[2], train_arguments[4], epochs=epoch_count, device="cpu")
    assert [epoch for epoch, _ in result.history["mAP"]] == expected_epochs


@pytest.mark.parametrize(("valid_count", "patience", "expected_epoch"), [(9, None, 1), (10, None, 0), (9, 5, 0)])
def test_few_validation_images_select_later_weights_unless_far_worse(
    train_arguments, monkeypatch, valid_count, patience, expected_epoch
):
    write_dataset(valid_count=valid_count)
    fitness_values = iter([0.8, 0.7, 0.6])
    monkeypatch.setattr(validation, "compute_fitness", lambda _: next(fitness_values))
    result = train(train_arguments[2], train_arguments[4], epochs=3, patience=patience, device="cpu")
    assert load_checkpoint(result.best)["facts"]["epoch"] == expected_epoch


@pytest.fixture
def fake_clock(monkeypatch):
    """A clock that only steps, saves, predictions and the report advance. A test sets their durations."""
    clock = SimpleNamespace(now=0.0, step_seconds=1, get_image_seconds=None, evaluation_seconds=0, learning_rates=[])
    run_step = TrainStep.run
    create_detector = validation.create_scoring_detector

    def run_timed_step(*arguments):
        clock.now += clock.step_seconds
        clock.learning_rates.append(arguments[3])
        return run_step(*arguments)

    def create_timed_detector(*arguments, **options):
        detector = create_detector(*arguments, **options, max_detections=10)
        predict_instances = detector.predict_instances

        def predict_timed_instances(*arguments):
            for prediction in predict_instances(*arguments):
                seconds = clock.get_image_seconds()
                clock.now += seconds
                clock.evaluation_seconds += seconds
                yield prediction

        detector.predict_instances = predict_timed_instances
        return detector

    def advance_clock(seconds):
        clock.now += seconds
        return Path("report.html")

    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(TrainStep, "run", run_timed_step)
    monkeypatch.setattr(validation, "create_scoring_detector", create_timed_detector)
    monkeypatch.setattr(Checkpointer, "_write_content", lambda *_: advance_clock(0.01))
    monkeypatch.setattr("darktorch.training.build.write_report", lambda *_: advance_clock(2))
    return clock


@pytest.mark.parametrize(("first_seconds", "last_seconds"), [(2, 2), (0.5, 5), (5, 1)])
def test_short_time_limit_is_met_and_used(train_arguments, fake_clock, first_seconds, last_seconds):
    """The duration of an evaluation changes from `first_seconds` to `last_seconds` over the first 20 s."""
    write_dataset(train_count=32, valid_count=40)
    fake_clock.step_seconds = 0.5
    fake_clock.get_image_seconds = lambda: np.interp(fake_clock.now, [0, 20], [first_seconds, last_seconds]) / 40
    train(train_arguments[2], train_arguments[4], time_limit=30, device="cpu")
    assert 26 <= fake_clock.now <= 29.5
    assert fake_clock.learning_rates[-1] < 0.2 * max(fake_clock.learning_rates)


@pytest.mark.parametrize(("evaluation_seconds", "min_count"), [(0.5, 7), (3, 6), (10, 2)])
def test_evaluations_take_about_a_tenth_of_a_time_limit(train_arguments, fake_clock, evaluation_seconds, min_count):
    write_dataset(valid_count=20)
    fake_clock.step_seconds = 8
    fake_clock.get_image_seconds = lambda: evaluation_seconds / 20
    result = train(train_arguments[2], train_arguments[4], time_limit=300, device="cpu")
    assert len(result.history["mAP"]) >= min_count and fake_clock.evaluation_seconds <= 0.115 * 300
    assert 285 <= fake_clock.now <= 300


def test_validation_split_that_would_fill_the_time_limit_is_reduced(train_arguments, fake_clock, capsys):
    write_dataset(valid_count=200)
    fake_clock.step_seconds = 20
    fake_clock.get_image_seconds = lambda: 1.5
    assert run_cli(*train_arguments, "--time_limit", 300, "--device", "cpu") == 0
    output = capsys.readouterr().out
    assert "32 of the 200 validation images" in output and "on a subset of 32 validation images." in output
    assert len(fake_clock.learning_rates) * fake_clock.step_seconds >= 200 and fake_clock.now <= 300


def test_resumed_run_keeps_its_validation_subset(train_arguments, monkeypatch):
    write_dataset(valid_count=40)
    monkeypatch.setattr(validation.Validator, "estimate_seconds", lambda *_: 1000)
    summaries = []
    train(train_arguments[2], train_arguments[4], epochs=1, time_limit=2000, epoch_callback=summaries.append)
    train(resume=LAST_PATH, epochs=2, epoch_callback=summaries.append)
    first_paths, second_paths = (summary.scores.annotations.paths for summary in summaries)
    assert first_paths == second_paths and len(first_paths) == 32


def test_validation_subset_has_every_class():
    objects = np.zeros(1000, OBJECT_DTYPE)
    objects["image"] = np.arange(1000)
    objects["class_id"][[17, 803]] = 1, 2
    annotations = AnnotationTable(list(map(str, range(1000))), np.ones((1000, 2)), objects, [""] * 1000, [None] * 1000)
    assert np.bincount(select_subset(annotations, 32).objects["class_id"]).tolist() == [30, 1, 1]
