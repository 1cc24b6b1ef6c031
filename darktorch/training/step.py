"""One optimizer step: forward and backward over the micro-batches, then the parameter and EMA updates.

A step reads no value back from the device, and updates all of its persistent tensors in place. A non-finite step is
skipped by a mask on the device, not by a branch on the host.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from darktorch.data.batch_types import TrainingBatch, count_images, move_to_device
from darktorch.model.checkpoint import get_cpu_state_dict
from darktorch.model.heads.training_metrics import LossOutput, clamp_loss_normalizer
from darktorch.model.network import Darknet
from darktorch.training.distributed import DistributedContext
from darktorch.training.ema import ModelEma, get_float_tensors
from darktorch.training.memory import BatchSizeLimiter
from darktorch.training.nonfinite import BatchNormStatistics, NonFiniteMonitor
from darktorch.training.optimizer import (
    get_optimizer_state_dict,
    load_optimizer_state_dict,
    set_learning_rate,
    use_capturable_groups,
)
from darktorch.training.parallel import DataParallelLoss, LossFunction
from darktorch.training.precision import MixedPrecision
from darktorch.training.preservation_loss import PreservationLoss


class StepInput(NamedTuple):
    local_batch: TrainingBatch  # this rank's images, on the host
    global_image_count: int  # over all ranks; less than the global batch size in the last step of an epoch


class AccumulatedLoss(NamedTuple):
    loss_sum: Tensor  # scalar, over all micro-batches and ranks
    normalizer: Tensor  # scalar, over all micro-batches and ranks
    metrics: list[Tensor]  # [heads, metrics] for each micro-batch of this rank


class TrainStep:
    """Updates `network` and `ema`. `batch_size` is the initial number of images in a micro-batch.

    `preservation_loss`, if given, replaces the network's loss.
    """

    STATE_KEYS = ("weights", "optimiser", "batch_size", "loss_scale")  # of state_dict

    def __init__(
        self,
        network: Darknet,
        optimizer: Optimizer,
        ema: ModelEma,
        precision: MixedPrecision,
        distributed: DistributedContext,
        batch_size: int,
        preservation_loss: PreservationLoss | None = None,
    ) -> None:
        self.network = network.train(preservation_loss is None or not preservation_loss.freezes_statistics)
        self.eager_loss_function: LossFunction = preservation_loss or network.compute_loss
        self._preservation_loss = preservation_loss
        self.optimizer = optimizer
        self.ema = ema
        self.precision = precision
        self.distributed = distributed
        self.parallel_loss = DataParallelLoss(network, distributed.world_size)
        self.parallel_loss.set_loss_function(self.eager_loss_function)
        self.nonfinite_monitor = NonFiniteMonitor(precision, distributed)
        self._batch_size_limiter = BatchSizeLimiter(batch_size, distributed)
        self._batch_norm_statistics = BatchNormStatistics(network, distributed.device)
        ema.bind_model(network)  # after BatchNormStatistics, which reallocates the buffers

    @property
    def batch_size(self) -> int:
        return self._batch_size_limiter.batch_size

    def count_micro_batches(self, global_image_count: int) -> int:
        """Return the number of forward passes that each rank runs in a step of `global_image_count` images."""
        return math.ceil(math.ceil(global_image_count / self.distributed.world_size) / self.batch_size)

    def freeze_layers(self, layer_count: int) -> None:
        has_changed = layer_count != self.network.frozen_layer_count
        self.parallel_loss.freeze_layers(layer_count)
        if has_changed:
            self.ema.bind_model(self.network)

    def get_graph_settings(self) -> Hashable:
        """Return the values, other than input shapes, that can change a step's operations during a run."""
        return self.batch_size, self.precision.dtype, self.network.frozen_layer_count, self.parallel_loss.loss_function

    def get_state_tensors(self) -> dict[str, list[Tensor]]:
        """Return all floating-point tensors that a step updates, in non-empty groups that are named for messages."""
        groups = {
            "weights": [parameter.detach() for parameter in self.network.parameters()],
            "batch norm statistics": [self._batch_norm_statistics.values],
            "weight average": get_float_tensors(self.ema.network),
            "loss scale": [self.precision.loss_scale],
            "non-finite count": [self.nonfinite_monitor.consecutive_count],
        }
        for state in self.optimizer.state.values():
            for name, tensor in state.items():
                groups.setdefault(f"optimizer {name}", []).append(tensor)
        return {name: tensors for name, tensors in groups.items() if tensors[0].numel()}

    def run(
        self,
        step_input: StepInput,
        step_index: int,
        learning_rate: float,
        check_interrupt: Callable[[], None] = lambda: None,
    ) -> list[Tensor]:
        """Run one optimizer step.

        Args:
            step_input: The images and targets.
            step_index: The number of completed steps, which determines the EMA decay.
            learning_rate: The scheduled rate, before the per-layer multipliers.
            check_interrupt: Called before each micro-batch. If it raises, the model and optimizer are unchanged.

        Returns:
            A [heads, metrics] device tensor for each micro-batch.
        """
        batch, image_count = step_input
        loss = self._batch_size_limiter.retry_on_out_of_memory(
            lambda: self._accumulate_gradients(batch.split(self.batch_size), image_count, check_interrupt), image_count
        )
        set_learning_rate(self.optimizer, learning_rate)
        self._update_parameters(loss, image_count)
        self.ema.update(self.ema.get_source_weight(step_index))
        return loss.metrics

    def run_capturable_step(
        self, micro_batches: Sequence[TrainingBatch], learning_rate: Tensor, ema_weight: Tensor
    ) -> Tensor:
        """Like `run` for one process, with every varying input in a device tensor, so that a graph can capture it.

        Returns:
            [micro-batches, heads, metrics].
        """
        image_count = sum(map(count_images, micro_batches))
        loss = self._accumulate_gradients(micro_batches, image_count, lambda: None)
        try:
            with use_capturable_groups(self.optimizer, learning_rate):
                self._update_parameters(loss, image_count)
        finally:  # The eager step that follows a failed capture must not add to these gradients.
            self.network.zero_grad()
        self.ema.update(ema_weight)
        return torch.stack(loss.metrics)

    def _compute_loss(self, loss_function: LossFunction, batch: TrainingBatch) -> LossOutput:
        batch = move_to_device(batch, self.distributed.device)
        images = batch.to_network_input()
        with self.precision.autocast():
            return loss_function(images, batch.targets)

    def _accumulate_gradients(
        self, micro_batches: Sequence[TrainingBatch], global_image_count: int, check_interrupt: Callable[[], None]
    ) -> AccumulatedLoss:
        """Sum the gradients of the unnormalized loss over the micro-batches. An exception leaves no side effect."""
        # All ranks must run the same number of passes. A rank with too few images repeats some with a weight of 0.
        pass_count = self.count_micro_batches(global_image_count)
        weighted_pass_count = len(micro_batches) if self.distributed.rank < global_image_count else 0
        loss_and_normalizer = torch.zeros(2, device=self.distributed.device)
        metrics = []
        self._batch_norm_statistics.save_snapshot()
        try:
            for pass_index in range(pass_count):
                check_interrupt()
                micro_batch = micro_batches[min(pass_index, len(micro_batches) - 1)]
                pass_weight = int(pass_index < weighted_pass_count)
                with self.parallel_loss.set_gradient_sync(pass_index == pass_count - 1):
                    loss = self._compute_loss(self.parallel_loss, micro_batch)
                    (loss.loss_sum * self.precision.loss_scale * pass_weight).backward()
                loss_and_normalizer += torch.stack([loss.loss_sum.detach(), loss.normalizer]) * pass_weight
                metrics.append(loss.metrics)
        except BaseException:
            self._discard_gradients_and_statistics()
            raise
        loss_sum, normalizer = self.distributed.all_reduce_sum(loss_and_normalizer)
        return AccumulatedLoss(loss_sum, normalizer, metrics)

    def _update_parameters(self, loss: AccumulatedLoss, global_image_count: int) -> None:
        """Normalize and apply the gradients. A non-finite step leaves parameters and statistics as they were."""
        gradients = [parameter.grad for parameter in self.network.parameters() if parameter.grad is not None]
        checksum = torch.nn.utils.get_total_norm(gradients) + loss.loss_sum + self._batch_norm_statistics.values.sum()
        is_nonfinite = self.nonfinite_monitor.record_step(checksum)
        normalizer = clamp_loss_normalizer(loss.normalizer, global_image_count)
        # DistributedDataParallel has already divided the gradients by world_size.
        gradient_divisor = normalizer * self.precision.loss_scale / self.distributed.world_size
        if self.distributed.device.type != "mps":
            # GradScaler's protocol: a fused optimizer divides by grad_scale, and skips the update if found_inf is 1.
            vars(self.optimizer).update(grad_scale=gradient_divisor, found_inf=is_nonfinite.float())
            self.optimizer.step()
        elif not is_nonfinite:  # MPS kernels do not implement that protocol, so there the host decides.
            torch._foreach_div_(gradients, gradient_divisor)
            self.optimizer.step()
        if self._preservation_loss is not None:
            self._preservation_loss.restore_class_channels()
        self.network.zero_grad()
        self._batch_norm_statistics.restore_snapshot_if(is_nonfinite)
        self.precision.update_loss_scale(is_nonfinite)

    def _discard_gradients_and_statistics(self) -> None:
        self._batch_norm_statistics.restore_snapshot()
        self.network.zero_grad()

    def run_dry_step(self, loss_function: LossFunction, batch: TrainingBatch) -> None:
        """Run forward and backward on the first micro-batch of `batch`, on this rank only, and discard all effects."""
        self._batch_norm_statistics.save_snapshot()
        try:
            loss_sum = self._compute_loss(loss_function, batch.split(self.batch_size)[0]).loss_sum
            loss_sum.backward()
            loss_sum.item()  # Synchronize, so that asynchronous device errors are raised here.
        finally:
            self._discard_gradients_and_statistics()

    def find_max_batch_size(self, largest_batch: TrainingBatch) -> None:
        """Halve `batch_size` until a micro-batch of `largest_batch` fits in memory."""
        self._batch_size_limiter.find_max_batch_size(
            lambda: self.run_dry_step(self.eager_loss_function, largest_batch),
            count_images(largest_batch),
            self.optimizer,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state under its version-1 keys. The EMA weights are stored as the checkpoint's model."""
        return {
            "weights": get_cpu_state_dict(self.network),
            "optimiser": get_optimizer_state_dict(self.optimizer),
            **self._batch_size_limiter.state_dict(),
            **self.precision.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.network.load_state_dict(state_dict["weights"])
        self.ema.bind_model(self.network)
        load_optimizer_state_dict(self.optimizer, state_dict["optimiser"])
        self._batch_size_limiter.load_state_dict(state_dict)
        self.precision.load_state_dict(state_dict)
