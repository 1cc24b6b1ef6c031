"""The GPU's training path, on CPU tensors and with simulated graphs. tests/cuda runs it with real ones."""

import math
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from graph_simulation import OperatorRecorder, SimulatedGraphPool
from support import SSD_CFG, load_checkpoint, make_small_cfg, read_scalars, run_cli, write_dataset, write_file
from torch.utils._pytree import tree_leaves

from darktorch.data.batch_types import Batch, move_to_device, pad_targets
from darktorch.data.batches import BatchLoader
from darktorch.model.checkpoint import TrainedModel, save_checkpoint
from darktorch.model.network import Darknet
from darktorch.training import graphed_step
from darktorch.training.factory import TrainerFactory
from darktorch.training.gpu_setup import cache_images_on_device
from darktorch.training.graphed_step import GraphedStep
from darktorch.training.step import TrainStep

ANCHOR_FREE_CFG = make_small_cfg().replace("filters=16\nsize=1", "filters=8\nsize=1")
ANCHOR_FREE_CFG = ANCHOR_FREE_CFG.replace("mask=2,3", "mask=3\nscale_x_y=4").replace("mask=0,1", "mask=1\nscale_x_y=4")
CFGS = {"anchors": make_small_cfg(), "anchor_free": ANCHOR_FREE_CFG, "multibox": SSD_CFG}


@pytest.fixture
def simulation(monkeypatch):
    """Cache the images on the "device", and use simulated graphs in runs named "graph"."""
    record = SimpleNamespace(step=None, replay_count=0)
    replay = OperatorRecorder.replay

    def count_replay(self):
        record.replay_count += 1
        replay(self)

    def fit_to_device(self, train_step, loader, worker_count):
        cache_images_on_device(loader, torch.device("cpu"), math.inf, worker_count, math.inf)
        monkeypatch.setattr(graphed_step, "CudaGraphPool", lambda _: SimulatedGraphPool(train_step))
        if self.files.name == "graph":
            record.step = GraphedStep(train_step)
            return record.step
        return None

    monkeypatch.setattr(OperatorRecorder, "replay", count_replay)
    monkeypatch.setattr(TrainerFactory, "_fit_to_device", fit_to_device)
    return record


def assert_graph_run_equals_eager_run(*arguments):
    for name in ("graph", "eager"):
        flags = "--device", "cpu", "--precision", "float32", "--multiscale_training", False
        assert run_cli(*arguments, *flags, "--name", name) == 0
    actual, expected = (load_checkpoint(f"checkpoints/{name}_last.pth") for name in ("graph", "eager"))
    for actual_state, expected_state in ((actual, expected), (actual["training"], expected["training"])):
        for key, tensor in expected_state["weights"].items():
            if tensor.is_floating_point():
                torch.testing.assert_close(actual_state["weights"][key], tensor, rtol=1e-3, atol=1e-4)
    actual, expected = (torch.tensor(read_scalars(f"logs/{name}", "loss")) for name in ("graph", "eager"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("cfg", "flags"),
    [
        (make_small_cfg(extra="[dropout]\n"), ("--rotation", 10)),
        (ANCHOR_FREE_CFG, ("--batch_size", 3, "--gradient_accumulations", 3)),
        (SSD_CFG.replace("batch=4", "batch=8\nadam=1"), ("--recipe", "cfg")),
        (make_small_cfg(net="batch=8\nmax_batches=5\nburn_in=4\npower=1"), ("--recipe", "cfg")),
    ],
    ids=["muon", "accumulation", "multibox_adam", "sgd"],
)
def test_replayed_steps_equal_eager_steps(train_arguments, simulation, cfg, flags):
    write_file("small.cfg", cfg)
    assert_graph_run_equals_eager_run(*train_arguments, "--epochs", 5, *flags)
    assert simulation.step.is_enabled and simulation.replay_count == 4


@pytest.mark.parametrize("head_type", CFGS)
def test_replayed_steps_with_preserved_classes_equal_eager_steps(disable_plots, simulation, head_type):
    network = Darknet(write_file("start.cfg", CFGS[head_type]))
    save_checkpoint(Path("start.pth"), TrainedModel(network, ["cat", "red", "dog"], "fit"))
    arguments = "--pretrained_weights", "start.pth", "--data_config", write_dataset(), "--add_classes"
    assert_graph_run_equals_eager_run("train", *arguments, "--epochs", 3)
    assert simulation.step.is_enabled and simulation.replay_count == 2


def test_target_capacity_grows_and_a_short_last_step_has_a_graph(train_arguments, simulation, monkeypatch):
    monkeypatch.setattr(graphed_step, "MIN_TARGET_CAPACITY", 1)
    write_dataset(train_count=9)
    assert_graph_run_equals_eager_run(*train_arguments, "--epochs", 3)
    assert simulation.step.is_enabled and simulation.replay_count == 4


@pytest.mark.parametrize("nan_step", [1, 3], ids=["comparison", "replay"])
def test_nonfinite_step_is_skipped(train_arguments, simulation, monkeypatch, nan_step):
    load_batch = BatchLoader.load_training_batch

    def load_batch_with_nan(self, batch_spec):
        batch = load_batch(self, batch_spec)
        return batch._replace(color_matrices=batch.color_matrices * (math.nan if batch_spec.epoch == nan_step else 1))

    monkeypatch.setattr("darktorch.data.batches.BatchLoader.load_training_batch", load_batch_with_nan)
    assert_graph_run_equals_eager_run(*train_arguments, "--epochs", 5)
    assert simulation.step.is_enabled
    assert [step for step, loss in read_scalars("logs/graph", "loss") if math.isnan(loss)] == [nan_step]


def test_mismatch_falls_back_to_the_eager_result(train_arguments, simulation, monkeypatch, capsys):
    run_capturable_step = TrainStep.run_capturable_step
    monkeypatch.setattr(
        TrainStep,
        "run_capturable_step",
        lambda self, batches, lr, weight: run_capturable_step(self, batches, lr / 2, weight),
    )
    assert_graph_run_equals_eager_run(*train_arguments, "--epochs", 4)
    assert capsys.readouterr().out.count("differ in: weights") == 1 and simulation.replay_count == 1


def test_failed_replay_falls_back_to_the_eager_result(train_arguments, simulation, monkeypatch, capsys):
    replay_graph = GraphedStep._replay_graph

    def replay_and_fail(*arguments):
        replay_graph(*arguments)
        raise RuntimeError("launch failure")

    monkeypatch.setattr(GraphedStep, "_replay_graph", replay_and_fail)
    assert_graph_run_equals_eager_run(*train_arguments, "--epochs", 4)
    assert capsys.readouterr().out.count("cannot be replayed (launch failure)") == 1


def test_no_memory_for_the_comparison_falls_back_to_eager_steps(train_arguments, simulation, monkeypatch, capsys):
    monkeypatch.setattr(graphed_step, "_copy_state", Mock(side_effect=torch.OutOfMemoryError))
    assert_graph_run_equals_eager_run(*train_arguments, "--epochs", 3)
    assert capsys.readouterr().out.count("not enough memory to compare") == 1 and simulation.replay_count == 0


def test_failed_capture_falls_back_to_eager_steps(train_arguments, simulation, monkeypatch, capsys):
    update_parameters = TrainStep._update_parameters

    def update_and_synchronize(self, loss, image_count):
        loss.loss_sum.item()
        update_parameters(self, loss, image_count)

    monkeypatch.setattr(TrainStep, "_update_parameters", update_and_synchronize)
    assert_graph_run_equals_eager_run(*train_arguments, "--epochs", 3)
    assert capsys.readouterr().out.count("cannot be captured") == 1 and simulation.replay_count == 0


@pytest.mark.parametrize("name", CFGS)
@pytest.mark.parametrize("target_count", [0, 2])
def test_padding_rows_change_neither_loss_nor_gradient(name, target_count):
    network = Darknet(write_file("net.cfg", CFGS[name]))
    targets = torch.tensor([[0, 0, 0.5, 0.5, 0.5, 0.45], [1, 2, 0.2, 0.3, 0.1, 0.2]])[:target_count]
    batch = Batch(torch.rand(2, 3, 64, 64), torch.zeros(2, 0, 0), targets)
    results = []
    for rows in (batch.targets, pad_targets(batch, 7).targets):
        loss = network.compute_loss(batch.images, rows)
        results.append((*loss, torch.autograd.grad(loss.loss_sum, list(network.parameters()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", CFGS)
def test_static_step_uses_no_host_tensor(train_arguments, simulation, monkeypatch, name):
    """The meta device stands in for the GPU: a host tensor would be copied at capture, and never again."""

    write_file("small.cfg", CFGS[name])
    host_operators = []

    def inspect_step(self, _):
        self.distributed.__dict__["device"] = torch.device("meta")
        hyperparameters = self.build_hyperparameters()
        loader = self.build_loader(hyperparameters)
        cache_images_on_device(loader, torch.device("meta"), math.inf, 0, math.inf)
        step = self._build_train_step(hyperparameters)
        batch = loader.load_training_batch(loader.create_batch_spec(0, loader.sample_epoch(0)[0], 0))
        arguments = [move_to_device(pad_targets(batch, 99), torch.device("meta"))], *torch.zeros(2, device="meta")
        step.run_capturable_step(*arguments)
        with OperatorRecorder() as recorder:
            step.run_capturable_step(*arguments)
        assert len(recorder.calls) > 300
        for operator, *values in recorder.calls:
            tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
            # A scalar on the host is passed to a kernel by value, unless the operator is a copy.
            if any(tensor.is_cpu and (tensor.dim() or "copy" in operator.__name__) for tensor in tensors):
                host_operators.append(operator)
        raise SystemExit

    monkeypatch.setattr(TrainerFactory, "build_trainer", inspect_step)
    with pytest.raises(SystemExit):
        run_cli(*train_arguments, "--rotation", 5, "--precision", "float32")
    assert host_operators == [] and not Path("checkpoints/small_last.pth").exists()
