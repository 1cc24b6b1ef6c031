"""Compilation of the network and its loss, for the input sizes at which a run spends most of its time.

Graphs have static image sizes, because torch recompiles a dynamic graph for many sizes anyway.
"""

import logging
import warnings
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from darktorch.data.batch_types import TrainingBatch
from darktorch.errors import get_first_line
from darktorch.model.heads.training_metrics import LossOutput
from darktorch.training.parallel import LossFunction
from darktorch.training.step import TrainStep

logger = logging.getLogger(__name__)

MIN_REMAINING_SECONDS = 600  # for compiling by default: a graph takes up to two minutes to compile
MIN_SECONDS_AT_SIZE = 300  # after this long at one of several input sizes, as long again is likely
MAX_GRAPH_COUNT = 8  # torch's recompilation limit


@dataclass
class CompilePolicy:
    """Decides when compiling a graph is worth its cost."""

    requested: bool | None  # the value of --compile
    on_cuda: bool
    has_variable_sizes: bool
    attempted_graphs: set[Hashable] = field(default_factory=set)
    _seconds_by_graph: dict[Hashable, float] = field(default_factory=lambda: defaultdict(float))

    def should_compile(self, graph_key: Hashable, step_seconds: float, remaining_seconds: float) -> bool:
        """Record a step that the graph `graph_key` would have run, and return whether to compile that graph now."""
        self._seconds_by_graph[graph_key] += step_seconds
        is_long_cuda_run = self.on_cuda and remaining_seconds > MIN_REMAINING_SECONDS
        is_enabled = is_long_cuda_run if self.requested is None else self.requested
        is_frequent = not self.has_variable_sizes or self._seconds_by_graph[graph_key] >= MIN_SECONDS_AT_SIZE
        can_add_graph = graph_key not in self.attempted_graphs and len(self.attempted_graphs) < MAX_GRAPH_COUNT
        return is_enabled and is_frequent and can_add_graph


class CompiledLoss:
    """Compiles only in `compile_for`. An input that matches no graph runs eagerly, so training never stalls."""

    def __init__(self, loss_function: LossFunction) -> None:
        self._compiled_function = torch.compile(loss_function, dynamic=False)

    def compile_for(self, images: Tensor, targets: Tensor) -> LossOutput:
        """Compile a graph for the shape of `images`. The returned loss is valid only for a dry step.

        Two dummy targets are appended, because torch specializes a graph on a dimension of size 0 or 1.
        """
        targets = torch.cat([targets, targets.new_tensor([[0, 0, 0.5, 0.5, 0.5, 0.5]] * 2)])
        torch._dynamo.maybe_mark_dynamic(targets, 0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lru_cache")  # The cached functions are pure.
            return self._compiled_function(images, targets)

    def __call__(self, images: Tensor, targets: Tensor) -> LossOutput:
        torch._dynamo.maybe_mark_dynamic(targets, 0)
        with torch.compiler.set_stance("eager_on_recompile"):
            return self._compiled_function(images, targets)


@dataclass
class StepCompiler:
    """Replaces the loss function of `train_step` by a compiled one when `policy` decides to."""

    train_step: TrainStep
    policy: CompilePolicy

    def _get_graph_key(self, batch: TrainingBatch) -> Hashable:
        """Return every value that a graph is specialized on and that can change during a run."""
        step = self.train_step
        return batch.size, step.batch_size, step.precision.dtype, step.network.frozen_layer_count

    def should_compile(self, batch: TrainingBatch, step_seconds: float, remaining_seconds: float) -> bool:
        return self.policy.should_compile(self._get_graph_key(batch), step_seconds, remaining_seconds)

    def compile_for(self, batch: TrainingBatch) -> None:
        """Compile for the shape of `batch`. A failure on any rank disables compilation on all ranks."""
        step = self.train_step
        width, height = batch.size
        logger.info(f"Compiling the network for {width}x{height}, which may take minutes.")
        self.policy.attempted_graphs.add(self._get_graph_key(batch))
        compiled_loss = CompiledLoss(step.eager_loss_function)
        error_message = None
        try:
            step.run_dry_step(compiled_loss.compile_for, batch)
        except Exception as error:  # The C++ compiler may be missing, or the backend may not support the device.
            error_message = get_first_line(error)
        if step.distributed.all_reduce_any(error_message is not None):
            logger.warning(f"Compilation failed ({error_message or 'on another rank'}). Training continues eagerly.")
            self.policy.requested = False
            step.parallel_loss.set_loss_function(step.eager_loss_function)
        else:
            step.parallel_loss.set_loss_function(compiled_loss)
