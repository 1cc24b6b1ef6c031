"""The hook that reports training metrics: tables, a progress bar and TensorBoard scalars."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from terminaltables import AsciiTable
from torch import Tensor

from darktorch.evaluation.result import EvaluationResult
from darktorch.model.heads.training_metrics import METRIC_NAMES
from darktorch.progress import create_progress_bar
from darktorch.training.event_writer import EventWriter
from darktorch.training.trainer import Hook, Trainer

logger = logging.getLogger(__name__)

TABLE_INTERVAL_SECONDS = 30
MAX_PENDING_BATCHES = 200
MIN_BATCHES_PER_LOSS_POINT = 10
LOSS_POINT_SPACING = 0.01  # of the batches so far, so that a run of a million batches has under 1,000 points


class IterationInfo(NamedTuple):
    """The progress of a run after a micro-batch. Indices count from 0."""

    epoch: int
    epoch_count: int  # an estimate if there is a time limit
    batch_index: int  # within the epoch
    batches_per_epoch: int
    global_batch_index: int  # within the run
    remaining_seconds: float
    batch_seconds: float
    data_seconds: float


def _sum_losses(head_metrics: list[list[float]]) -> float:
    return sum(values[0] for values in head_metrics)


def format_metric_table(iteration: IterationInfo, grid_sizes: list[int], head_metrics: list[list[float]]) -> str:
    """Format a table with one column for each head. `head_metrics` is [heads, metrics], with the loss first."""
    rows = [["Metrics", *(f"YOLO Layer {index}" for index in range(len(head_metrics)))], ["grid_size", *grid_sizes]]
    for name, values in zip(METRIC_NAMES, zip(*head_metrics)):
        rows.append([name, *(f"{value:.2f}%" if name == "cls_acc" else f"{value:.6f}" for value in values)])
    return (
        f"\n---- [Epoch {iteration.epoch}/{iteration.epoch_count}, "
        f"Batch {iteration.batch_index}/{iteration.batches_per_epoch}] ----\n"
        f"{AsciiTable(rows).table}\n"
        f"Total loss {_sum_losses(head_metrics):.6f}\n"
        f"---- ETA {timedelta(seconds=round(iteration.remaining_seconds))}, "
        f"batch time {iteration.batch_seconds:.3f} s, data time {iteration.data_seconds:.3f} s"
    )


def _describe_iterations(trainer: Trainer, micro_batch_count: int) -> Iterator[IterationInfo]:
    """Yield the progress after each micro-batch of the step that has just run."""
    state = trainer.state
    hyperparameters = trainer.hyperparameters
    remaining_steps, remaining_seconds = trainer.estimate_remaining()
    full_step_count, remainder = divmod(len(trainer.loader.image_cache), hyperparameters.global_batch_size)
    batches_per_step = trainer.train_step.count_micro_batches(hyperparameters.global_batch_size)
    for index in range(micro_batch_count):
        yield IterationInfo(
            epoch=state.epoch,
            epoch_count=trainer.count_epochs(remaining_steps),
            batch_index=(state.epoch_step_count - 1) * batches_per_step + index,
            batches_per_epoch=full_step_count * batches_per_step + trainer.train_step.count_micro_batches(remainder),
            global_batch_index=state.micro_batch_count - micro_batch_count + index,
            remaining_seconds=remaining_seconds,
            batch_seconds=trainer.step_timer.step_seconds / batches_per_step,
            data_seconds=trainer.step_timer.data_seconds / batches_per_step,
        )


class MetricLogger(Hook):
    """Buffers metrics on the device, and reads them back only for a table, a checkpoint or a full buffer.

    Args:
        log_directory: The directory of the TensorBoard events.
        log_interval: Micro-batches between tables, or None for one every TABLE_INTERVAL_SECONDS.
        loss_history: [epoch, mean loss] points are appended to this list.
    """

    def __init__(self, log_directory: Path, log_interval: int | None, loss_history: list[list[float]]) -> None:
        self._writer = EventWriter(log_directory)
        self._log_interval = log_interval
        self._loss_history = loss_history
        bar_format = "{l_bar}{bar}| {elapsed}{postfix}"
        self._progress_bar = create_progress_bar(None, "Training", total=100, bar_format=bar_format)
        self._pending_batches: list[tuple[IterationInfo, Tensor]] = []
        self._unwritten_batches: deque[tuple[int, list[list[float]]]] = deque()  # log step, [heads, metrics]
        self._recent_losses: list[float] = []
        self._next_table_time = 0.0
        self._has_write_failed = False

    def after_step(self, trainer: Trainer, metrics: list[Tensor]) -> None:
        for iteration, batch_metrics in zip(_describe_iterations(trainer, len(metrics)), metrics):
            self._pending_batches.append((iteration, batch_metrics))
            is_table_due = self._is_table_due(iteration)
            if is_table_due:
                self._next_table_time = time.monotonic() + TABLE_INTERVAL_SECONDS
                grid_sizes = [head.grid_size for head in trainer.train_step.network.heads]
                logger.info(format_metric_table(iteration, grid_sizes, batch_metrics.tolist()))
            if is_table_due or len(self._pending_batches) >= MAX_PENDING_BATCHES:
                self._read_pending_batches()
        # Writing all events at once would leave a GPU idle.
        self._write_events(2 * len(metrics))
        percentage = min(100 * trainer.get_progress(trainer.state.step_count), 99.9)
        self._progress_bar.set_postfix_str(f"epoch {iteration.epoch}/{iteration.epoch_count}", refresh=False)
        self._progress_bar.update(percentage - self._progress_bar.n)

    def after_evaluation(self, result: EvaluationResult, log_step: int, tag_prefix: str) -> None:
        logger.info(f"\n{result.format_table()}")
        scalars = [(f"{tag_prefix}_{name}", value) for name, value in result.get_summary().items()]
        with self._tolerate_write_errors():
            self._writer.write_scalars(scalars, log_step)
            self._writer.flush()

    def before_resume_state_save(self) -> None:
        self._flush_pending_batches()

    def log_image(self, tag: str, encoded_image: bytes) -> None:
        with self._tolerate_write_errors():
            self._writer.write_image(tag, encoded_image, 0)

    def close(self) -> None:
        self._progress_bar.close()
        self._flush_pending_batches()
        with self._tolerate_write_errors():
            self._writer.close()

    def _is_table_due(self, iteration: IterationInfo) -> bool:
        if self._log_interval:
            return iteration.global_batch_index % self._log_interval == 0
        return time.monotonic() >= self._next_table_time

    def _flush_pending_batches(self) -> None:
        self._read_pending_batches()
        self._write_events(len(self._unwritten_batches))
        with self._tolerate_write_errors():
            self._writer.flush()

    def _read_pending_batches(self) -> None:
        if not self._pending_batches:
            return
        iterations, tensors = zip(*self._pending_batches)
        self._pending_batches = []
        for iteration, head_metrics in zip(iterations, torch.stack(tensors).tolist()):
            self._unwritten_batches.append((iteration.global_batch_index, head_metrics))
            if math.isfinite(total_loss := _sum_losses(head_metrics)):
                self._recent_losses.append(total_loss)
            min_batch_count = min(iteration.batches_per_epoch, MIN_BATCHES_PER_LOSS_POINT)
            if len(self._recent_losses) >= max(min_batch_count, LOSS_POINT_SPACING * iteration.global_batch_index):
                fractional_epoch = iteration.epoch + (iteration.batch_index + 1) / iteration.batches_per_epoch
                self._loss_history.append([fractional_epoch, fmean(self._recent_losses)])
                self._recent_losses = []

    def _write_events(self, max_batch_count: int) -> None:
        for _ in range(min(max_batch_count, len(self._unwritten_batches))):
            log_step, head_metrics = self._unwritten_batches.popleft()
            scalars = [
                (f"{name}_{head_number}", value)
                for head_number, values in enumerate(head_metrics, 1)
                for name, value in zip(METRIC_NAMES, values)
            ]
            with self._tolerate_write_errors():
                self._writer.write_scalars([*scalars, ("loss", _sum_losses(head_metrics))], log_step)

    @contextmanager
    def _tolerate_write_errors(self) -> Iterator[None]:
        """Warn about the first OSError and suppress all of them, so that losing the events does not abort training."""
        try:
            yield
        except OSError as error:
            if not self._has_write_failed:
                logger.warning(f"TensorBoard events cannot be written ({error.strerror}). Training continues.")
            self._has_write_failed = True
