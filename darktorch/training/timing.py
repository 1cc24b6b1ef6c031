"""Step durations, and the time that remains of a time limit. All values are in seconds."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

MAX_AVERAGED_STEPS = 20
SAFETY_FACTOR = 1.2  # on the time reserved for the end of a run, for a machine under load
SAFETY_MARGIN_SECONDS = 1  # for the start and exit of the interpreter
FINAL_SAVE_COUNT = 3
MIN_REPORT_SECONDS = 2.0
MAX_QUEUED_STEPS = 3


class DeviceQueue:
    """The steps that a GPU has yet to finish. Limiting them keeps the host's clock a measure of the GPU's progress."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: deque[torch.cuda.Event] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._events or self._events[-1].query()

    def record_step(self) -> None:
        """Mark the end of a step, and block while more than MAX_QUEUED_STEPS are unfinished."""
        if self._device.type == "cuda":
            self._events.append(torch.cuda.current_stream(self._device).record_event())
            if len(self._events) > MAX_QUEUED_STEPS:
                self._events.popleft().synchronize()


@dataclass
class StepTimer:
    get_resolution_scale: Callable[[float], float]  # progress -> factor on the input's sides
    step_seconds: float = 0  # moving average
    data_seconds: float = 0  # the part of step_seconds spent waiting for data
    step_count: int = 0

    def record_step(self, step_seconds: float, data_seconds: float) -> None:
        # The first step includes warm-up, so the second replaces it.
        weight = 1 / min(max(self.step_count, 1), MAX_AVERAGED_STEPS)
        self.step_seconds += weight * (step_seconds - self.step_seconds)
        self.data_seconds += weight * (data_seconds - self.data_seconds)
        self.step_count += 1

    def estimate_future_step_seconds(self, progress: float) -> float:
        """Estimate the mean step duration from `progress`, in [0, 1], to the end, allowing for larger inputs."""
        areas = [self.get_resolution_scale(future_progress) ** 2 for future_progress in np.linspace(progress, 1, 9)]
        return self.step_seconds * sum(areas) / len(areas) / areas[0]


@dataclass
class TimeBudget:
    """The training time that is available before `deadline`. Without a time limit, `progress` stays 0."""

    deadline: float  # on the monotonic clock; infinite without a time limit
    previous_seconds: float = 0  # training time before the run was resumed
    evaluation_seconds: float = 0  # duration of one evaluation
    save_seconds: float = 0  # duration of one checkpoint write
    report_seconds: float = 0  # duration of the final report

    def __post_init__(self) -> None:
        self._start_time = time.monotonic()
        self._progress = 0.0

    @property
    def elapsed_seconds(self) -> float:
        return self.previous_seconds + time.monotonic() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline, less the time reserved for the final evaluation, checkpoints and report."""
        reserved_seconds = self.evaluation_seconds + FINAL_SAVE_COUNT * self.save_seconds + self.report_seconds
        return self.deadline - time.monotonic() - SAFETY_FACTOR * reserved_seconds - SAFETY_MARGIN_SECONDS

    @property
    def progress(self) -> float:
        """The elapsed fraction of the training time. It never decreases."""
        total_seconds = self.elapsed_seconds + max(self.remaining_seconds, 0)
        self._progress = min(max(self._progress, self.elapsed_seconds / max(total_seconds, 1e-9)), 1)
        return self._progress
