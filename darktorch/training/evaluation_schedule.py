"""When a run evaluates, and when it estimates again how long its final evaluation will take."""

import math
import time
from dataclasses import dataclass

from darktorch.training.config import TrainConfig
from darktorch.training.distributed import DistributedContext
from darktorch.training.timing import TimeBudget

TRAINING_SECONDS_PER_EVALUATION_SECOND = 10  # at least, by default, in a run whose schedule need not be repeatable
# With less time than this many evaluations left, it is better spent on the last steps of the annealing.
MIN_REMAINING_EVALUATIONS = 3
# The duration of NMS depends on the number of candidate boxes, which can change tenfold as the heads train.
REESTIMATION_PROGRESS = (0.5, 0.75)  # of a time limit; a later increase would leave no time to anneal
MIN_REPRESENTATIVE_PROGRESS = 0.4  # An evaluation that was timed after this fraction makes estimates unnecessary.


@dataclass
class EvaluationSchedule:
    """Its decisions to evaluate depend on local clocks, so they are collectives that every rank must call."""

    config: TrainConfig
    time_budget: TimeBudget
    distributed: DistributedContext

    def __post_init__(self) -> None:
        self._last_evaluation_time = time.monotonic()
        self._pending_estimates = [point for point in REESTIMATION_PROGRESS if point > self.time_budget.progress]

    def has_time_to_evaluate(self) -> bool:
        budget = self.time_budget
        min_seconds = MIN_REMAINING_EVALUATIONS * budget.evaluation_seconds
        return not self.distributed.all_reduce_any(budget.remaining_seconds < min_seconds)

    def is_evaluation_due(self, epoch_count: int, evaluated_epoch_count: int, interval: int) -> bool:
        """Return whether to evaluate after an epoch that is not the last.

        Args:
            epoch_count: The number of completed epochs.
            evaluated_epoch_count: That number at the previous evaluation, or 0.
            interval: Epochs between evaluations. Under a time limit, it can differ between ranks and calls.
        """
        if self.config.evaluation_interval is not None:
            return epoch_count % interval == 0 and self.has_time_to_evaluate()
        is_postponed = epoch_count - evaluated_epoch_count < interval
        is_time_based = self.distributed.device.type != "cpu" or math.isfinite(self.time_budget.deadline)
        if is_time_based and not self.config.patience:
            min_seconds = TRAINING_SECONDS_PER_EVALUATION_SECOND * self.time_budget.evaluation_seconds
            is_postponed |= time.monotonic() - self._last_evaluation_time < min_seconds
            is_postponed |= self.time_budget.remaining_seconds < min_seconds / 2  # The final evaluation follows soon.
        return not self.distributed.all_reduce_any(is_postponed) and self.has_time_to_evaluate()

    def record_evaluation(self, start_time: float, time_progress: float) -> None:
        """Record an evaluation that has just ended. `time_progress` is the elapsed fraction of the time limit."""
        self._last_evaluation_time = time.monotonic()
        self.time_budget.evaluation_seconds = self._last_evaluation_time - start_time
        if time_progress >= MIN_REPRESENTATIVE_PROGRESS:
            self._pending_estimates = []

    def is_estimate_due(self, time_progress: float) -> bool:
        """Return True once for each point of REESTIMATION_PROGRESS that `time_progress` has passed."""
        pending_count = len(self._pending_estimates)
        self._pending_estimates = [point for point in self._pending_estimates if point > time_progress]
        return len(self._pending_estimates) < pending_count and time_progress < 1
