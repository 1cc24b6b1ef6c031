"""The training loop: steps, evaluations and checkpoints, until the step limit, the time limit or early stopping."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from darktorch.darknet.spec import NetworkSpec
from darktorch.data.batches import BatchLoader, BatchSpec
from darktorch.evaluation.result import EvaluationResult
from darktorch.interrupts import Interrupted, InterruptHandler
from darktorch.prefetch import prefetch
from darktorch.training.checkpointer import Checkpointer
from darktorch.training.compile import CompilePolicy, StepCompiler
from darktorch.training.config import TrainConfig
from darktorch.training.epoch_log import EpochLog, EpochSummary
from darktorch.training.evaluation_schedule import EvaluationSchedule
from darktorch.training.graphed_step import GraphedStep
from darktorch.training.recipe import Hyperparameters
from darktorch.training.state import TrainerState
from darktorch.training.step import StepInput, TrainStep
from darktorch.training.timing import DeviceQueue, StepTimer, TimeBudget
from darktorch.training.validation import Validator, get_evaluation_interval

logger = logging.getLogger(__name__)

FINITE_CHECK_INTERVAL = 50  # steps, on an accelerator, where the check synchronizes with the device
MIN_TIMED_STEPS = 50  # before the estimate of the remaining time is used to decide on compilation
COMPUTE_MAP_INTERVAL = 10  # micro-batches between the evaluations of --compute_map


def get_frozen_layer_count(config: TrainConfig, spec: NetworkSpec, state: TrainerState) -> int:
    """Return the number of frozen layers in the next step: that of --freeze, else the cfg's."""
    return spec.count_frozen_layers(state.step_count) if config.freeze is None else config.freeze


class Hook:
    """An observer of a run, such as a logger. Hooks run on the main process only, so they must call no collective."""

    def after_step(self, trainer: "Trainer", metrics: list[Tensor]) -> None:
        """Receive a [heads, metrics] device tensor for each micro-batch of the step."""

    def after_evaluation(self, result: EvaluationResult, log_step: int, tag_prefix: str) -> None:
        """Receive a validation result, with the step and tag prefix of its TensorBoard scalars."""

    def after_epoch(self, summary: EpochSummary) -> None:
        """Receive the summary of the epoch that has ended."""

    def before_resume_state_save(self) -> None:
        """Write out buffered data, which a resumed run would not produce again."""


@dataclass(kw_only=True)
class Trainer:
    config: TrainConfig
    hyperparameters: Hyperparameters
    state: TrainerState
    loader: BatchLoader
    train_step: TrainStep
    validator: Validator
    checkpointer: Checkpointer
    time_budget: TimeBudget
    hooks: Sequence[Hook] = ()
    graphed_step: GraphedStep | None = None  # runs `train_step`, if given

    def __post_init__(self) -> None:
        self.distributed = self.train_step.distributed
        self.step_timer = StepTimer(self.loader.get_resolution_scale)
        self._interrupt_handler = InterruptHandler()
        self._device_queue = DeviceQueue(self.distributed.device)
        self._evaluation_schedule = EvaluationSchedule(self.config, self.time_budget, self.distributed)
        results_path = self.checkpointer.files.results_path if self.distributed.is_main_process else None
        self._epoch_log = EpochLog(self.state, results_path)
        self._time_progress = self.distributed.all_reduce_max(self.time_budget.progress)[0]
        on_cuda = self.distributed.device.type == "cuda"
        policy = CompilePolicy(self.config.compile, on_cuda, self.hyperparameters.rectangular_batches)
        self._compiler = StepCompiler(self.train_step, policy)

    def get_progress(self, step_index: int) -> float:
        """Return the completed fraction of the run, by steps or by time, whichever is larger. All ranks agree on it."""
        return max(step_index / self.hyperparameters.total_steps, self._time_progress)

    def get_frozen_layer_count(self) -> int:
        return get_frozen_layer_count(self.config, self.train_step.network.spec, self.state)

    def estimate_remaining(self) -> tuple[float, float]:
        """Estimate the remaining step count and its duration in seconds."""
        progress = self.get_progress(self.state.step_count)
        step_seconds = self.step_timer.estimate_future_step_seconds(progress)
        if self.step_timer.step_count == 0:  # A run that is resumed at the end of an epoch has timed no step yet.
            step_seconds = self.state.elapsed_seconds / max(self.state.step_count, 1)
        step_seconds = max(step_seconds, 1e-6)
        steps_within_time_limit = max(self.time_budget.remaining_seconds, 0) / step_seconds
        step_count = min(self.hyperparameters.total_steps - self.state.step_count, steps_within_time_limit)
        return step_count, step_count * step_seconds

    def count_epochs(self, remaining_steps: float) -> int:
        """Return the run's number of epochs. Under a time limit, it follows from the estimate `remaining_steps`."""
        has_time_limit = math.isfinite(self.time_budget.deadline)
        total_steps = self.state.step_count + remaining_steps if has_time_limit else self.hyperparameters.total_steps
        return math.ceil(total_steps / self.loader.steps_per_epoch)

    def run(self) -> None:
        """Train to the end. On SIGINT or SIGTERM, save the resume state and raise Interrupted."""
        try:
            with self._interrupt_handler.defer_signals():
                while not self.state.is_finished:
                    is_out_of_time = self._train_epoch()
                    self._finish_epoch(is_out_of_time or self.state.step_count >= self.hyperparameters.total_steps)
                self.checkpointer.wait_for_writes()
        except Interrupted:
            self._save_resume_state()
            self.checkpointer.wait_for_writes()
            if resume_command := self.checkpointer.format_resume_command():
                logger.info(f"\nInterrupted. To resume:\n  {resume_command}")
            raise

    def _check_interrupt(self) -> None:
        # With world_size > 1, signals are handled after the all-reduce in _train_epoch, so all ranks stop together.
        if self.distributed.world_size == 1:
            self._interrupt_handler.raise_if_received()

    def _generate_batch_specs(self) -> Iterator[tuple[BatchSpec, int]]:
        """Yield this rank's batch spec and the global image count, for each remaining step of the epoch."""
        epoch = self.state.epoch
        remaining_steps = self.loader.sample_epoch(epoch)[self.state.epoch_step_count :]
        for step_index, image_indices in enumerate(remaining_steps, self.state.step_count):
            if step_index >= self.hyperparameters.total_steps:
                return
            batch_spec = self.loader.create_batch_spec(epoch, image_indices, self.get_progress(step_index))
            # With fewer images than ranks, the surplus ranks get duplicates, which TrainStep gives a weight of 0.
            local_indices = image_indices[self.distributed.rank % len(image_indices) :: self.distributed.world_size]
            yield batch_spec._replace(indices=local_indices), len(image_indices)

    def _load_step_input(self, spec_and_image_count: tuple[BatchSpec, int]) -> StepInput:
        batch_spec, global_image_count = spec_and_image_count
        return StepInput(self.loader.load_training_batch(batch_spec), global_image_count)

    def _train_epoch(self) -> bool:
        """Run the remaining steps of the epoch, and return whether the time limit ended it."""
        start_time = time.monotonic()
        # With the images on the device, loading holds the GIL throughout, and runs while earlier steps are queued.
        worker_count = self.validator.worker_count if self.loader.device_cache is None else 0
        for step_input in prefetch(self._load_step_input, self._generate_batch_specs(), worker_count):
            data_wait_seconds = time.monotonic() - start_time if self._device_queue.is_empty else 0
            metrics = self._run_step(step_input)
            self._device_queue.record_step()
            self.step_timer.record_step(time.monotonic() - start_time, data_wait_seconds)
            for hook in self.hooks:
                hook.after_step(self, metrics)
            if self.distributed.device.type == "cpu" or self.state.step_count % FINITE_CHECK_INTERVAL == 0:
                self.train_step.nonfinite_monitor.check_finite()
            if self._should_compute_map(len(metrics)):
                self._evaluate(self.state.micro_batch_count, "batch_val")
            if self._evaluation_schedule.is_estimate_due(self._time_progress):
                self.time_budget.evaluation_seconds = self.validator.estimate_seconds(self.train_step.batch_size)

            # These depend on local clocks and signals, so all ranks adopt the maximum.
            self._time_progress, signal_number, is_out_of_time, should_save, should_compile = (
                self.distributed.all_reduce_max(
                    self.time_budget.progress,
                    self._interrupt_handler.signal_number,
                    self.time_budget.remaining_seconds < self.step_timer.step_seconds,
                    self.checkpointer.is_save_due,
                    self._should_compile(step_input),
                )
            )
            if signal_number:
                raise Interrupted(int(signal_number))
            if is_out_of_time:
                return True
            if should_save:
                self._save_resume_state()
            if should_compile:
                self._compiler.compile_for(step_input.local_batch)
            start_time = time.monotonic()
        return False

    def _get_learning_rate(self, step_index: int) -> float:
        return self.hyperparameters.lr * self.hyperparameters.schedule(step_index, self.get_progress(step_index))

    def _run_step(self, step_input: StepInput) -> list[Tensor]:
        step_index = self.state.step_count
        self.train_step.freeze_layers(self.get_frozen_layer_count())
        # Seeding dropout from the step index leaves no generator state to store.
        seed_generator = np.random.default_rng([self.config.seed, step_index, self.distributed.rank])
        torch.manual_seed(int(seed_generator.integers(2**62)))
        step_runner = self.graphed_step or self.train_step
        metrics = step_runner.run(step_input, step_index, self._get_learning_rate(step_index), self._check_interrupt)
        self._epoch_log.record_step(metrics)
        self.train_step.ema.network.seen += step_input.global_image_count
        self.state.step_count += 1
        self.state.epoch_step_count += 1
        self.state.micro_batch_count += len(metrics)
        return metrics

    def _should_compile(self, step_input: StepInput) -> bool:
        if step_input.global_image_count != self.hyperparameters.global_batch_size:
            return False
        remaining_seconds = self.estimate_remaining()[1] if self.step_timer.step_count >= MIN_TIMED_STEPS else 0
        return self._compiler.should_compile(step_input.local_batch, self.step_timer.step_seconds, remaining_seconds)

    def _should_compute_map(self, micro_batch_count: int) -> bool:
        has_crossed_interval = self.state.micro_batch_count % COMPUTE_MAP_INTERVAL < micro_batch_count
        return self.config.compute_map and has_crossed_interval and self._evaluation_schedule.has_time_to_evaluate()

    def _should_evaluate_epoch(self) -> bool:
        state = self.state
        image_counts = len(self.loader.image_cache), len(self.validator.annotations)
        interval = get_evaluation_interval(self.config, *image_counts, self.count_epochs(self.estimate_remaining()[0]))
        evaluated_epoch_count = round(state.history["mAP"][-1][0]) if state.history["mAP"] else 0
        is_due = self._evaluation_schedule.is_evaluation_due(state.epoch + 1, evaluated_epoch_count, interval)
        # Weights that give a non-finite loss must not become the best checkpoint.
        return is_due and self.train_step.nonfinite_monitor.check_finite()

    def _finish_epoch(self, is_last_epoch: bool) -> None:
        """Save, evaluate and advance the epoch. A run that is resumed from the first save repeats all of this."""
        state = self.state
        should_evaluate = not is_last_epoch and self._should_evaluate_epoch()
        if is_last_epoch:
            self.train_step.nonfinite_monitor.check_finite(state.step_count)
        self.validator.clear_model_scores()
        # Saving before every evaluation keeps the stored best score from lagging behind the best checkpoint.
        if should_evaluate or is_last_epoch or self.distributed.all_reduce_any(self.checkpointer.is_epoch_save_due):
            self._save_resume_state()
        result = None
        is_best = False
        if should_evaluate or is_last_epoch:
            result = self._evaluate(state.epoch, "val")
            fractional_epoch = state.step_count / self.loader.steps_per_epoch
            is_best = self.validator.record_result(result, state, fractional_epoch, bool(self.config.patience))
            if is_best:
                self.checkpointer.save_model("best")
            if not is_last_epoch and state.epoch - state.best_epoch >= (self.config.patience or math.inf):
                logger.info(f"The score has not improved since epoch {state.best_epoch}, so --patience ends the run.")
                is_last_epoch = True
        if is_last_epoch or (state.epoch + 1) % self.config.checkpoint_interval == 0:
            self.checkpointer.save_model(f"ckpt_{state.epoch}")
        epoch_count = self.count_epochs(0 if is_last_epoch else self.estimate_remaining()[0])
        learning_rate = self._get_learning_rate(max(state.step_count - 1, 0))
        summary = self._epoch_log.record_epoch(
            result, is_best, learning_rate, self.time_budget.elapsed_seconds, epoch_count
        )
        if state.epoch_step_count == self.loader.steps_per_epoch:
            state.epoch += 1
            state.epoch_step_count = 0
            state.epoch_loss_sum = 0
            state.epoch_loss_count = 0
        if is_last_epoch:
            state.is_finished = True
            self._save_resume_state()
        for hook in self.hooks:
            hook.after_epoch(summary)

    def _evaluate(self, log_step: int, tag_prefix: str) -> EvaluationResult:
        start_time = time.monotonic()
        result = self.validator.evaluate(self.train_step.batch_size, self._check_interrupt)
        for hook in self.hooks:
            hook.after_evaluation(result, log_step, tag_prefix)
        self._evaluation_schedule.record_evaluation(start_time, self._time_progress)
        return result

    def _save_resume_state(self) -> None:
        """Save the resume state, unless the last step was non-finite and the weights may be the cause."""
        is_finite = self.train_step.nonfinite_monitor.check_finite()
        self.checkpointer.reset_save_timer()  # on every rank, since any rank's timer can trigger a save
        if is_finite or self.state.is_finished:
            self._epoch_log.flush_losses()
            for hook in self.hooks:
                hook.before_resume_state_save()
            self.checkpointer.save_resume_state()
