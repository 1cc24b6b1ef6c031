"""train.py: its steps, flags, logs and files."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    are_state_dicts_equal,
    load_checkpoint,
    make_small_cfg,
    read_events,
    read_scalars,
    run_cli,
    run_script,
    write_dataset,
    write_file,
)

from darktorch import Detector, train
from darktorch.darknet.cfg import parse_cfg
from darktorch.model.heads.training_metrics import METRIC_NAMES
from darktorch.model.loading import load_model
from darktorch.training.schedule import build_cfg_schedule
from darktorch.training.step import TrainStep
from darktorch.training.timing import TimeBudget
from models import Darknet

LAST_PATH = "checkpoints/small_last.pth"
BIAS_STATE_INDEX = 6  # a parameter of the small network that AdamW updates, and so has a step counter


@pytest.fixture
def inputs(monkeypatch):
    """Record the images and targets of every training forward pass. The dry step is disabled."""
    recorded_inputs = []
    loss = Darknet.compute_loss

    def record_inputs(self, images, targets):
        recorded_inputs.append((images, targets))
        return loss(self, images, targets)

    monkeypatch.setattr(Darknet, "compute_loss", record_inputs)
    monkeypatch.setattr(TrainStep, "find_max_batch_size", lambda *_: None)
    return recorded_inputs


@pytest.mark.parametrize(("accumulations", "steps"), [(1, 8), (2, 4), (4, 2), (3, 3)])
def test_step_count_follows_gradient_accumulations(train_arguments, accumulations, steps):
    assert run_cli(*train_arguments, "--epochs", 1, "--batch_size", 1, "--gradient_accumulations", accumulations) == 0
    assert load_checkpoint(LAST_PATH)["training"]["optimiser"]["state"][BIAS_STATE_INDEX]["step"] == steps
    assert [step for step, _ in read_scalars("logs/small", "loss")] == list(range(8))


def test_the_tables_and_scalars_have_every_row(train_arguments, capsys):
    assert (
        run_cli(*train_arguments, "--epochs", 2, "--batch_size", 4, "--log_interval", 1, "--evaluation_interval", 1)
        == 0
    )
    output = capsys.readouterr().out
    assert re.findall(r"---- \[Epoch (\d)/2, Batch (\d)/2\] ----", output) == [(e, b) for e in "01" for b in "01"]
    assert re.search(r"YOLO Layer 0 +\| YOLO Layer 1", output)
    assert all(output.count(f"| {row} ") == 4 for row in ("grid_size", *METRIC_NAMES))
    assert [output.count(words) for words in ("Total loss", "---- ETA", "---- mAP")] == [4, 4, 2]
    tags = {f"{row}_{head}" for row in METRIC_NAMES for head in (1, 2)} | {"val_precision", "val_recall", "val_f1"}
    assert tags <= set(read_events("logs/small").Tags()["scalars"])
    assert [step for step, _ in read_scalars("logs/small", "val_mAP")] == [0, 1]


def test_run_writes_dataset_plots(trained_run):
    assert {"data/samples", "data/classes", "data/anchors"} == set(read_events(trained_run.logs).Tags()["images"])
    assert (trained_run.logs / "samples.jpg").stat().st_size > 10_000


def test_no_run_overwrites_another(train_arguments):
    for _ in range(2):
        assert run_cli(*train_arguments, "--epochs", 5, "--checkpoint_interval", 2) == 0
    suffixes = ("best", "last", "ckpt_1", "ckpt_3", "ckpt_4")
    expected = {f"{name}_{suffix}.pth" for name in ("small", "small-2") for suffix in suffixes}
    assert {path.name for path in Path("checkpoints").glob("*.pth")} == expected


def test_compute_map_evaluates_every_tenth_batch(train_arguments):
    assert run_cli(*train_arguments, "--epochs", 3, "--batch_size", 1, "--compute_map") == 0
    assert [step for step, _ in read_scalars("logs/small", "batch_val_mAP")] == [10, 20]


def test_heads_and_anchors_fit_the_data_and_are_written_in_the_cfg(train_arguments):
    write_file("small.cfg", make_small_cfg(80).replace("classes=80", "classes=3", 1))
    assert run_cli(*train_arguments, "--epochs", 1) == 0
    spec = load_model(LAST_PATH).network.spec
    assert spec.class_count == 3 and spec.net.get_bool("letter_box") and {head.scale_x_y for head in spec.heads} == {2}
    assert all(10 <= side <= 32 for anchor in spec.heads[1].anchors for side in anchor)
    assert all(32 < max(anchor) <= 128 for anchor in spec.heads[0].anchors)  # no object is large enough for this grid


def test_inputs_grow_to_the_shape_of_the_images(train_arguments, inputs):
    assert run_cli(*train_arguments, "--epochs", 10, "--img_size", 160) == 0
    shapes = [tuple(images.shape[2:]) for images, _ in inputs]
    assert shapes == sorted(shapes) and (shapes[0], shapes[-1]) == ((96, 128), (128, 160))


@pytest.mark.parametrize(("flags", "size"), [((), (640, 352)), (("--img_size", 608), (608, 608))])
def test_input_size_is_preserved_from_training_to_export(train_arguments, inputs, flags, size):
    write_file("small.cfg", make_small_cfg(width=640, height=352))
    assert run_cli(*train_arguments, "--epochs", 2, "--multiscale_training", "False", *flags) == 0
    assert {tuple(images.shape[:1:-1]) for images, _ in inputs} == {size}
    assert run_cli("export", "--weights_path", LAST_PATH, "--output", "x.weights") == 0
    assert Detector(LAST_PATH).resizer.size == Detector("x.weights").resizer.size == size


@pytest.mark.parametrize(
    ("net", "flags", "flips"), [("", (), True), ("flip=0", (), False), ("flip=0", ("--flip",), True)]
)
def test_flip_flag_overrides_the_cfg(train_arguments, inputs, net, flags, flips):
    write_file("small.cfg", make_small_cfg(net=net))
    for label in Path("set/labels").iterdir():
        write_file(label, "0 0.15 0.5 0.2 0.3\n")
    fixed_geometry_flags = "--mosaic", "False", "--scale", 0, "--shift", 0, "--multiscale_training", "False"
    assert run_cli(*train_arguments, "--epochs", 3, *fixed_geometry_flags, *flags) == 0
    assert any((targets[:, 2] > 0.5).any() for _, targets in inputs) == flips


def test_grayscale_network_trains_and_detects(train_arguments, inputs):
    write_file("small.cfg", make_small_cfg(channels=1))
    assert run_cli(*train_arguments, "--epochs", 1, "--rotation", 20) == 0
    assert inputs[0][0].shape[1] == 1
    assert len(Detector(LAST_PATH, conf_thres=0)("set/images/000.png"))


def test_cfg_recipe_uses_the_keys_that_auto_reports_as_unused(train_arguments, capsys):
    net = "batch=4\nsubdivisions=2\nlearning_rate=0.002\nmomentum=0.8\nmax_batches=5\npolicy=steps\nsteps=4\nscales=.1"
    write_file("small.cfg", make_small_cfg(net=net))
    assert run_cli(*train_arguments, "--epochs", 1, "--name", "auto") == 0
    assert "does not use: batch, subdivisions, learning_rate" in capsys.readouterr().out
    assert run_cli(*train_arguments, "--recipe", "cfg") == 0
    assert "does not use" not in capsys.readouterr().out
    state = load_checkpoint(LAST_PATH)["training"]
    assert (state["batch_size"], state["step_images"], state["position"]["steps"]) == (2, 4, 5)
    assert [state["optimiser"]["param_groups"][0][key] for key in ("lr", "momentum")] == pytest.approx([0.0002, 0.8])


@pytest.mark.parametrize(
    ("keys", "iteration", "expected_factor"),
    [
        ("burn_in=10", 5, 0.5**4),
        ("policy=steps\nsteps=40,60\nscales=.1,.5", 39, 1),
        ("policy=steps\nsteps=40,60\nscales=.1,.5", 60, 0.05),
        ("policy=step\nstep=20\nscale=.5", 45, 0.25),
        ("policy=exp\ngamma=.9", 2, 0.81),
        ("policy=poly\npower=2", 50, 0.25),
        ("policy=sigmoid\ngamma=.1\nstep=50", 60, 1 / (1 + math.e)),
        ("policy=sgdr\nsgdr_cycle=20\nlearning_rate_min=0", 40, 0.5),
    ],
)
def test_darknets_schedules(keys, iteration, expected_factor):
    schedule = build_cfg_schedule(parse_cfg(f"[net]\nmax_batches=100\n{keys}", "")[0])
    assert schedule(iteration - 1, (iteration - 1) / 100) == pytest.approx(expected_factor)


def test_a_time_limit_anneals_and_ends_a_run_that_is_too_long(train_arguments, monkeypatch):
    # A clock on which each step takes a second, so that a busy machine changes nothing.
    learning_rates = []
    run_step = TrainStep.run
    monkeypatch.setattr(
        TrainStep, "run", lambda *arguments: learning_rates.append(arguments[3]) or run_step(*arguments)
    )
    monkeypatch.setattr(TimeBudget, "elapsed_seconds", property(lambda _: len(learning_rates)))
    monkeypatch.setattr(TimeBudget, "remaining_seconds", property(lambda _: 30 - len(learning_rates)))
    assert run_cli(*train_arguments, "--epochs", 1000, "--time_limit", 30, "--lr", 0.01) == 0
    assert 28 <= len(learning_rates) <= 30 and max(learning_rates) == 0.01 and learning_rates[-1] < 0.0015
    assert load_checkpoint("checkpoints/small_best.pth")["best_threshold"]


def test_seed_reproduces_a_run_for_any_n_cpu(train_arguments):
    write_file("small.cfg", make_small_cfg(extra="[dropout]\n"))
    for name, seed, workers in (("a", 1, 0), ("b", 1, 3), ("c", 2, 0)):
        assert (
            run_cli(
                *train_arguments, "--epochs", 3, "--batch_size", 3, "--seed", seed, "--n_cpu", workers, "--name", name
            )
            == 0
        )
    a, b, c = (load_checkpoint(f"checkpoints/{name}_last.pth")["weights"] for name in "abc")
    assert are_state_dicts_equal(a, b) and not are_state_dicts_equal(a, c)


@pytest.mark.parametrize("by_flag", [True, False])
def test_frozen_layers_are_unchanged(train_arguments, by_flag):
    write_file(
        "small.cfg", make_small_cfg().replace("filters=16\n", "filters=16\n" + "stopbackward=1\n" * (not by_flag), 1)
    )
    assert run_cli(*train_arguments, "--epochs", 2, *("--freeze", 2) * by_flag) == 0
    torch.manual_seed(0)
    before = Darknet("small.cfg").module_list
    after = load_model(LAST_PATH).network.module_list
    assert [are_state_dicts_equal(before[i].state_dict(), after[i].state_dict()) for i in range(3)] == [
        True,
        True,
        False,
    ]


def test_early_stopping_ends_a_run_without_detections(train_arguments, monkeypatch):
    monkeypatch.setattr(
        "darktorch.training.validation.predict_images", lambda _, paths, *__: [np.zeros((0, 7)) for _ in paths]
    )
    assert run_cli(*train_arguments, "--epochs", 50, "--patience", 3) == 0
    assert read_scalars("logs/small", "val_mAP") == [(epoch, 0) for epoch in range(4)]
    assert Path("checkpoints/small_ckpt_3.pth").exists()


def test_truncated_image_is_reported_once(train_arguments, capsys):
    for name in ("set/images/001.png", "set/images/009.png"):
        write_file(name, Path(name).read_bytes()[:2000])
    assert run_cli(*train_arguments, "--epochs", 3, "--evaluation_interval", 1) == 0
    output = capsys.readouterr().out
    assert output.count("001.png") == output.count("009.png") == 1


def test_every_format_trains_to_the_same_loss(disable_plots):
    cfg = write_file("small.cfg", make_small_cfg())
    dataset_formats = ("darknet", "yaml", "voc", "coco")
    runs = [train(cfg, write_dataset(name, name), epochs=4, name=name, device="cpu") for name in dataset_formats]
    losses = [read_scalars(result.logs, "loss") for result in runs]
    assert len(losses[0]) == 4 and all(curve == losses[0] for curve in losses)


@pytest.mark.parametrize(
    "flags",
    [("--epochs", 0), ("--lr", "nan"), ("--img_size", "big"), ("--device", "tpu"), ("--name", "a/b"), ("--freeze", 99)],
)
def test_invalid_value_error_names_the_flag(train_arguments, capsys, flags):
    assert run_cli(*train_arguments, *flags) == 2
    assert flags[0] in capsys.readouterr().err


def test_input_error_exits_2_without_a_traceback():
    result = run_script("train.py", "--data_config", "nowhere")
    assert (result.returncode, "Traceback" in result.stderr, "nowhere" in result.stderr) == (2, False, True)


def test_demo_trains_evaluates_and_detects_with_default_paths(disable_plots):
    assert (
        run_cli("train", "--epochs", 1, "--img_size", 64)
        == run_cli("test", "--report", "False")
        == run_cli("detect")
        == 0
    )
    assert len(list(Path("output").glob("*.jpg"))) == 8
