"""Replay of the whole optimizer step as one graph, which removes the cost of launching its kernels one by one.

The first step with a new input shape runs eagerly, and its graph is then captured. The second runs both ways from the
same state. Only if the results agree is the graph used; any failure leaves the rest of the run eager.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from darktorch.data.batch_types import TrainingBatch, map_tensors, pad_targets
from darktorch.errors import get_first_line
from darktorch.training.cuda_graphs import CudaGraphPool
from darktorch.training.step import StepInput, TrainStep

logger = logging.getLogger(__name__)

MAX_GRAPH_COUNT = 32
MIN_TARGET_CAPACITY = 256  # rows
# The forward pass is deterministic. Gradients are not, and Muon and Adam amplify the differences.
LOSS_TOLERANCE = 0.01  # relative
UPDATE_TOLERANCE = 0.25  # relative to the norm of the eager step's change
ROUNDING_TOLERANCE = 1e-6  # relative to the norm of the values

type StateSnapshot = dict[str, list[Tensor]]


@dataclass
class _Graph:
    replay: Callable[[], None]
    micro_batches: list[TrainingBatch]  # the static inputs
    metrics: Tensor  # the static output, [micro-batches, heads, metrics]
    grid_sizes: list[int]  # of the heads, which a replay does not set
    is_verified: bool = False


def _copy_state(state: StateSnapshot) -> StateSnapshot:
    return {name: [tensor.clone() for tensor in tensors] for name, tensors in state.items()}


def _assign_state(destination: StateSnapshot, source: StateSnapshot) -> None:
    for name, tensors in destination.items():
        torch._foreach_copy_(tensors, source[name])


def _find_mismatched_state(initial: StateSnapshot, expected: StateSnapshot, actual: StateSnapshot) -> list[str]:
    """Return the names of the tensor groups in which `actual` differs from `expected` by more than the tolerance."""
    compute_norm = torch.nn.utils.get_total_norm
    names = []
    for name, tensors in expected.items():
        error_norm = compute_norm(torch._foreach_sub(actual[name], tensors))
        update_norm = compute_norm(torch._foreach_sub(initial[name], tensors))
        if not error_norm <= UPDATE_TOLERANCE * update_norm + ROUNDING_TOLERANCE * compute_norm(tensors):
            names.append(name)
    return names


class GraphedStep:
    """Runs the steps of `train_step`, which must have a world_size of 1."""

    def __init__(self, train_step: TrainStep) -> None:
        self.is_enabled = True
        self._train_step = train_step
        self._device = train_step.distributed.device
        self._lr_and_ema_weight = torch.zeros(2, device=self._device)  # the learning rate and the EMA's source weight
        self._target_capacity = MIN_TARGET_CAPACITY
        self._graph_settings: Hashable = None
        self._graphs: dict[Hashable, _Graph] = {}

    def run(
        self, step_input: StepInput, step_index: int, learning_rate: float, check_interrupt: Callable[[], None]
    ) -> list[Tensor]:
        """Equivalent to `TrainStep.run`."""

        def run_eagerly() -> list[Tensor]:
            return self._train_step.run(step_input, step_index, learning_rate, check_interrupt)

        def replay_graph(graph: _Graph) -> list[Tensor]:
            return self._replay_graph(graph, micro_batches, step_index, learning_rate)

        if not self.is_enabled:
            return run_eagerly()
        if self._graph_settings != self._train_step.get_graph_settings():
            self._graph_settings = self._train_step.get_graph_settings()
            self._discard_graphs()
        micro_batches = self._pad_micro_batches(step_input.local_batch)
        shape_key = (step_input.local_batch.size, step_input.global_image_count, self._target_capacity)
        if graph := self._graphs.get(shape_key):
            return replay_graph(graph) if graph.is_verified else self._verify_graph(graph, run_eagerly, replay_graph)
        with self._pool.use_capture_stream():
            metrics = run_eagerly()
        # An out-of-memory error in the eager step changes the configuration.
        if len(self._graphs) < MAX_GRAPH_COUNT and self._graph_settings == self._train_step.get_graph_settings():
            try:
                self._graphs[shape_key] = self._capture_graph(micro_batches)
            except Exception as error:
                self._disable_graphs(f"The step cannot be captured as a CUDA graph ({get_first_line(error)}).")
        return metrics

    def _discard_graphs(self) -> None:
        self._graphs = {}
        self._pool = CudaGraphPool(self._device)

    def _pad_micro_batches(self, batch: TrainingBatch) -> list[TrainingBatch]:
        """Split `batch`, and pad the targets to the capacity. The capacity grows, so that no target is dropped."""
        micro_batches = batch.split(self._train_step.batch_size)
        target_count = max(len(micro_batch.targets) for micro_batch in micro_batches)
        if target_count > self._target_capacity:
            self._target_capacity = 1 << (2 * target_count).bit_length()
            self._discard_graphs()  # No later step has their shape.
        return [pad_targets(micro_batch, self._target_capacity) for micro_batch in micro_batches]

    def _capture_graph(self, micro_batches: list[TrainingBatch]) -> _Graph:
        step = self._train_step
        inputs = [map_tensors(lambda tensor: tensor.to(self._device, copy=True), batch) for batch in micro_batches]
        replay, metrics = self._pool.capture(lambda: step.run_capturable_step(inputs, *self._lr_and_ema_weight))
        return _Graph(replay, inputs, metrics, [head.grid_size for head in step.network.heads])

    def _replay_graph(
        self, graph: _Graph, micro_batches: list[TrainingBatch], step_index: int, learning_rate: float
    ) -> list[Tensor]:
        step = self._train_step
        copy_pairs = [(self._lr_and_ema_weight, torch.tensor([learning_rate, step.ema.get_source_weight(step_index)]))]
        for static_batch, batch in zip(graph.micro_batches, micro_batches):
            copy_pairs += [pair for pair in zip(static_batch, batch) if isinstance(pair[0], Tensor)]  # type: ignore[misc]
        for destination, source in copy_pairs:
            # A copy from pageable memory would wait for the previous step.
            destination.copy_(source.pin_memory() if destination.is_cuda else source, non_blocking=True)
        graph.replay()
        for head, grid_size in zip(step.network.heads, graph.grid_sizes):
            head.grid_size = grid_size
        return list(graph.metrics.clone())

    def _verify_graph(
        self, graph: _Graph, run_eagerly: Callable[[], list[Tensor]], replay_graph: Callable[[_Graph], list[Tensor]]
    ) -> list[Tensor]:
        """Run the step eagerly and by replay, and compare the results. The eager result is the one that is kept."""
        state = self._train_step.get_state_tensors()
        try:
            initial = _copy_state(state)
            expected = _copy_state(state)
        except torch.OutOfMemoryError:
            self._disable_graphs("There is not enough memory to compare the CUDA graph with an eager step.")
            return run_eagerly()
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):  # for equal dropout masks
            metrics = run_eagerly()
        is_step_finite = self._train_step.nonfinite_monitor.is_last_step_finite()
        if not is_step_finite or self._graph_settings != self._train_step.get_graph_settings():
            return metrics  # Inconclusive, so the next step is compared instead.
        _assign_state(expected, state)
        _assign_state(state, initial)
        try:
            losses = torch.stack(replay_graph(graph))[..., 0].sum(1)
            mismatches = _find_mismatched_state(initial, expected, state)
            if not torch.allclose(losses, torch.stack(metrics)[..., 0].sum(1), rtol=LOSS_TOLERANCE):
                mismatches.append("loss")
        except RuntimeError as error:
            self._disable_graphs(f"The CUDA graph cannot be replayed ({get_first_line(error)}).")
            return metrics
        finally:
            _assign_state(state, expected)
        if mismatches:
            self._disable_graphs(f"The CUDA graph and the eager step differ in: {', '.join(mismatches)}.")
        graph.is_verified = not mismatches
        return metrics

    def _disable_graphs(self, reason: str) -> None:
        logger.warning(f"{reason} Training continues eagerly, which is slower.")
        self.is_enabled = False
        self._graphs = {}
