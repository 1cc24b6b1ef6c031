"""Resuming, faults and several processes."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support import (
    ROOT,
    are_state_dicts_equal,
    load_checkpoint,
    make_script_command,
    make_small_cfg,
    read_scalars,
    run_cli,
    run_script,
    write_dataset,
    write_file,
)

from darktorch import evaluate
from darktorch.training.checkpointer import Checkpointer
from darktorch.training.run_files import lock_run_name
from darktorch.training.timing import TimeBudget
from models import Darknet

LAST_PATH = Path("checkpoints/small_last.pth")
BIAS_STATE_INDEX = 6  # a parameter of the small network that AdamW updates, and so has a step counter
requires_signals = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")


def assert_same_run(name, other_name):
    for suffix in ("best", "last"):
        first = load_checkpoint(f"checkpoints/{name}_{suffix}.pth")
        second = load_checkpoint(f"checkpoints/{other_name}_{suffix}.pth")
        assert are_state_dicts_equal(first["weights"], second["weights"]) and first["seen"] == second["seen"]
    assert are_state_dicts_equal(first["training"]["weights"], second["training"]["weights"])
    for tag in ("loss", "val_mAP"):
        assert dict(read_scalars(f"logs/{name}", tag)) == dict(read_scalars(f"logs/{other_name}", tag))


@requires_signals
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_interrupted_run_resumes_to_identical_weights(train_arguments, signal_name):
    write_file("small.cfg", make_small_cfg(extra="[dropout]\n"))
    flags = (
        *train_arguments[1:],
        "--epochs",
        12,
        "--batch_size",
        1,
        "--gradient_accumulations",
        2,
        "--evaluation_interval",
        2,
    )
    flags += "--device", "cpu"
    command = make_script_command("train.py", *flags, "--n_cpu", 2, "--log_interval", 1)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        next(line for line in process.stdout if "Epoch 3/12, Batch 2" in line)
        assert not psutil.Process(process.pid).children()
        process.send_signal(getattr(signal, signal_name))
        output = process.stdout.read()
    if signal_name != "SIGKILL":
        assert process.returncode == 128 + getattr(signal, signal_name) and f"--resume {LAST_PATH}" in output
    assert not load_checkpoint(LAST_PATH)["training"]["position"]["finished"]
    assert (
        run_cli("train", "--resume", LAST_PATH, "--device", "cpu")
        == run_cli("train", *flags, "--name", "uninterrupted")
        == 0
    )
    assert_same_run("small", "uninterrupted")


def test_finished_run_continues_only_with_more_epochs(train_arguments, capsys):
    assert run_cli(*train_arguments, "--epochs", 2) == run_cli("train", "--resume", LAST_PATH) == 0
    assert "has finished" in capsys.readouterr().out
    assert run_cli("train", "--resume", LAST_PATH, "--epochs", 4) == 0
    assert sorted(step for step, _ in read_scalars("logs/small", "loss")) == [0, 1, 2, 3]
    assert load_checkpoint("checkpoints/small_ckpt_3.pth")["seen"] == 32


def test_repeating_the_command_with_resume_continues_the_same_run(train_arguments):
    flags = *train_arguments, "--epochs", 2, "--name", "small", "--checkpoint_dir", "checkpoints"
    assert (
        run_cli(*flags)
        == run_cli(*flags, "--resume", LAST_PATH)
        == run_cli(*flags, "--resume", LAST_PATH, "--epochs", 3)
        == 0
    )
    assert load_checkpoint(LAST_PATH)["seen"] == 24 and not list(Path("checkpoints").glob("*-2_*"))
    assert run_cli("train", "--resume", LAST_PATH, "--epochs", 1) == 2


@pytest.fixture
def save_every_epoch(monkeypatch):
    monkeypatch.setattr(Checkpointer, "is_epoch_save_due", True)


def test_time_limit_extends_a_finished_run(train_arguments, save_every_epoch, monkeypatch):
    assert run_cli(*train_arguments, "--epochs", 2) == 0
    monkeypatch.setattr(
        TimeBudget, "remaining_seconds", property(lambda _: 100 * (load_checkpoint(LAST_PATH)["seen"] < 40))
    )
    assert run_cli("train", "--resume", LAST_PATH, "--time_limit", 100) == 0
    assert load_checkpoint(LAST_PATH)["seen"] >= 40


def test_broken_stdout_pipe_does_not_abort_training(train_arguments, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        assert run_cli(*train_arguments, "--epochs", 2) == 0
    assert load_checkpoint(LAST_PATH)["seen"] == 16


def test_save_retries_while_the_checkpoint_is_locked(train_arguments, monkeypatch):
    pending_errors = [PermissionError(13, "Access is denied")] * 2
    replace = Path.replace

    def replace_locked_file(source, target):
        if pending_errors:
            raise pending_errors.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_locked_file)
    assert run_cli(*train_arguments, "--epochs", 1) == 0 and not pending_errors


def test_event_write_error_does_not_abort_training(train_arguments, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("torch.utils.tensorboard.FileWriter.add_summary", raise_disk_full)
    assert run_cli(*train_arguments, "--epochs", 3) == 0
    assert capsys.readouterr().out.count("No space left") == 1


def test_resume_accepts_a_moved_dataset_and_rejects_a_modified_one(train_arguments, capsys):
    assert run_cli(*train_arguments, "--epochs", 1) == 0
    Path("set").rename("moved")
    assert run_cli("train", "--resume", LAST_PATH, "--epochs", 2, "--data_config", "moved/set.data") == 0
    write_file("moved/labels/000.txt", "0 0.5 0.5 0.1 0.1")
    assert run_cli("train", "--resume", LAST_PATH, "--epochs", 3) == 2
    assert "has changed" in capsys.readouterr().err


def test_resume_rejects_immutable_options_and_checkpoints_without_state(train_arguments, capsys):
    assert run_cli(*train_arguments, "--epochs", 1) == 0
    assert (
        run_cli("train", "--resume", LAST_PATH, "--img_size", 128)
        == run_cli("train", "--resume", "checkpoints/small_best.pth")
        == 2
    )
    assert capsys.readouterr().err.count("--pretrained_weights") == 2


def test_resuming_a_copy_does_not_modify_the_original(train_arguments):
    assert run_cli(*train_arguments, "--epochs", 1) == 0
    before = LAST_PATH.read_bytes()
    assert run_cli("train", "--resume", write_file("checkpoints/copy.pth", before), "--epochs", 2) == 0
    assert LAST_PATH.read_bytes() == before and Path("checkpoints/small-2_best.pth").exists()


def test_concurrent_runs_use_distinct_names(train_arguments, capsys):
    with lock_run_name("small", Path("checkpoints"), Path("other logs"), resuming=False):
        assert run_cli(*train_arguments, "--epochs", 1) == 0
    with lock_run_name("small-2", Path("checkpoints"), Path("logs"), resuming=True):
        assert run_cli("train", "--resume", "checkpoints/small-2_last.pth", "--epochs", 2) == 2
    assert "still running" in capsys.readouterr().err


@requires_signals
def test_failed_write_preserves_the_previous_checkpoint(train_arguments):
    import resource

    assert run_cli(*train_arguments, "--epochs", 1) == 0
    before = LAST_PATH.read_bytes()
    write_file("logs/small/anchors.png", "")  # The resumed run then writes no plots, which also exceed the limit.
    limit = len(before) // 2, len(before) // 2
    result = run_script(
        "train.py",
        "--resume",
        LAST_PATH,
        "--epochs",
        3,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    )
    assert result.returncode == 2 and "cannot be written" in result.stderr and f"--resume {LAST_PATH}" in result.stderr
    assert LAST_PATH.read_bytes() == before and not list(Path("checkpoints").glob(".*.part"))


@pytest.fixture
def inject_nan(monkeypatch):
    """Return a function that makes the images NaN in each forward pass whose index satisfies a predicate."""

    def install_predicate(predicate):
        loss = Darknet.compute_loss
        passes = iter(range(10**6))
        monkeypatch.setattr(
            Darknet,
            "compute_loss",
            lambda self, images, targets: loss(self, images * (math.nan if predicate(next(passes)) else 1), targets),
        )

    return install_predicate


@pytest.mark.parametrize("recipe", ["auto", "cfg"])
def test_nonfinite_step_is_skipped(train_arguments, inject_nan, recipe):
    write_file("small.cfg", make_small_cfg(net="batch=8\nmax_batches=9"))
    inject_nan(lambda pass_index: pass_index in (1, 3))
    assert run_cli(*train_arguments, "--epochs", 4, "--recipe", recipe, "--device", "cpu") == 0
    state = load_checkpoint(LAST_PATH)["training"]
    assert [math.isnan(loss) for _, loss in read_scalars("logs/small", "loss")] == [True, False, True, False]
    assert all(tensor.isfinite().all() for tensor in state["weights"].values())
    assert recipe == "cfg" or state["optimiser"]["state"][BIAS_STATE_INDEX]["step"] == 2


def test_persistent_nonfinite_loss_aborts_and_preserves_checkpoints(train_arguments, inject_nan, capsys):
    inject_nan(lambda pass_index: pass_index > 2)
    assert (
        run_cli(
            *train_arguments, "--epochs", 40, "--evaluation_interval", 1, "--precision", "float32", "--device", "cpu"
        )
        == 2
    )
    assert "not been finite" in capsys.readouterr().err
    assert load_checkpoint(LAST_PATH)["training"]["position"]["steps"] == 2
    assert load_checkpoint("checkpoints/small_best.pth")["facts"]["epoch"] < 2


def test_mixed_precision_falls_back_to_float32(train_arguments, inject_nan, capsys):
    inject_nan(lambda _: torch.is_autocast_enabled("cpu"))
    assert run_cli(*train_arguments, "--epochs", 15, "--precision", "bfloat16", "--device", "cpu") == 0
    assert "continues in float32" in capsys.readouterr().out
    assert math.isfinite(read_scalars("logs/small", "loss")[-1][1])


@pytest.mark.parametrize("from_pass", [0, 3])
def test_out_of_memory_preserves_the_global_batch_size(train_arguments, monkeypatch, capsys, from_pass):
    loss = Darknet.compute_loss
    sizes = []

    def compute_loss_with_memory_limit(self, images, targets):
        sizes.append(len(images))
        # From the start only the largest inputs fail, and those come late in the run.
        if len(sizes) > from_pass and len(images) > 2 and (from_pass or images.shape[3] == 128):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss(self, images, targets)

    monkeypatch.setattr(Darknet, "compute_loss", compute_loss_with_memory_limit)
    assert run_cli(*train_arguments, "--epochs", 6, "--img_size", 128) == 0
    output = capsys.readouterr().out
    state = load_checkpoint(LAST_PATH)["training"]
    assert (output.index("Using batch_size=2") < output.index("Epoch 0")) == (from_pass == 0)
    assert (state["batch_size"], state["step_images"], state["optimiser"]["state"][BIAS_STATE_INDEX]["step"]) == (
        2,
        8,
        6,
    )


def test_host_memory_budget_is_enforced(train_arguments, monkeypatch, capsys):
    monkeypatch.setattr("darktorch.training.memory.get_available_memory", lambda: 1000)
    assert run_cli(*train_arguments, "--device", "cpu") == 2
    assert "Out of memory on cpu with batch_size=1" in capsys.readouterr().err


# Without batch norm, and with plain SGD, the weights after a step show its gradient.
SGD_CFG = make_small_cfg(net="batch=4\nmax_batches=1\nlearning_rate=0.1\nmomentum=0\ndecay=0").replace(
    "batch_normalize=1\n", ""
)


def assert_same_gradient(first, second):
    torch.manual_seed(0)
    start = Darknet("small.cfg").state_dict()
    first, second = (load_checkpoint(f"checkpoints/{name}_last.pth")["weights"] for name in (first, second))
    for key, before in start.items():
        assert (first[key] - before).abs().max() > 1e-5
        torch.testing.assert_close(first[key] - before, second[key] - before, rtol=1e-3, atol=1e-6)


def test_accumulations_give_the_gradient_of_one_large_batch(train_arguments):
    write_file("small.cfg", SGD_CFG)
    write_file("set/labels/002.txt", "")
    for size in (8, 2):
        flags = "--batch_size", size, "--gradient_accumulations", 8 // size, "--precision", "float32"
        assert run_cli(*train_arguments, "--recipe", "cfg", *flags, "--name", size) == 0
    assert_same_gradient(8, 2)


def run_torchrun(*arguments, options=()):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", *options]
    launcher += ["--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"]
    result = subprocess.run([*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@requires_signals
def test_two_ranks_match_one_process_when_a_rank_has_no_targets(disable_plots):
    # One image of three has boxes, and the second step has fewer images than there are processes.
    data = write_dataset(train_count=5)
    cfg = write_file("small.cfg", SGD_CFG.replace("max_batches=1", "max_batches=4"))
    for index in range(1, 5):
        write_file(f"set/labels/00{index}.txt", "")
    flags = "--model_def", cfg, "--data_config", data, "--recipe", "cfg", "--mosaic", 0, "--device", "cpu"
    flags += "--precision", "float32", "--gradient_accumulations", 2
    output = run_torchrun(ROOT / "train.py", *flags, "--batch_size", 1, "--name", "two")
    assert run_cli("train", *flags, "--batch_size", 2, "--name", "one") == 0
    assert_same_gradient("one", "two")
    assert output.count("---- mAP") == 2 and len(list(Path("logs/two").glob("events*"))) == 1
    assert run_cli("train", "--resume", "checkpoints/two_last.pth", "--epochs", 3) == 0
    assert load_checkpoint("checkpoints/two_last.pth")["training"]["position"]["steps"] == 6


CRASH_SCRIPT = """
import os, sys
sys.path.insert(0, {root!r})
from darktorch.cli.main import main
from darktorch.training.step import TrainStep
from darktorch.training.trainer import Trainer

run_step = TrainStep.run
save_resume_state = Trainer._save_resume_state
calls = []

def save_and_check_timer(self):
    previous_save_time = self.checkpointer.last_save_time
    save_resume_state(self)
    # A rank whose timer is not reset would trigger a save at every step.
    assert self.checkpointer.last_save_time > previous_save_time

Trainer._save_resume_state = save_and_check_timer

def run_step_or_crash(*arguments):
    calls.append(1)
    if len(calls) == 9 and os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)
    return run_step(*arguments)

TrainStep.run = run_step_or_crash
raise SystemExit(main(command="train"))
"""


@requires_signals
def test_torchrun_restart_resumes_and_reports_the_same_map_as_evaluate(trained_run):
    flags = (
        "--pretrained_weights",
        trained_run.best,
        "--data_config",
        trained_run.data,
        "--epochs",
        2,
        "--device",
        "cpu",
    )
    output = run_torchrun(
        write_file("crash.py", CRASH_SCRIPT.format(root=str(ROOT))), *flags, options=["--max_restarts", "1"]
    )
    assert "Resuming" in output and not [*Path("checkpoints").glob("*-2_*"), *Path("checkpoints").glob(".launch*")]
    scores = evaluate("checkpoints/small_best.pth")
    run_metadata = load_checkpoint("checkpoints/small_best.pth")["facts"]
    assert len(scores.annotations) % 2 and 0.3 < scores.coco["AP"] < 1
    assert run_metadata["scores"] == pytest.approx(scores.get_summary(), abs=1e-6)
