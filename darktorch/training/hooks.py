"""Hooks that plot the training data, estimate the run's duration, and call the user's epoch callback."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from darktorch.data.anchors import get_anchors
from darktorch.formatting import format_command, format_duration
from darktorch.training.epoch_log import EpochSummary
from darktorch.training.metric_logger import MetricLogger
from darktorch.training.plots import plot_box_sizes, plot_class_counts, render_sample_grid
from darktorch.training.timing import MIN_REPORT_SECONDS
from darktorch.training.trainer import Hook, Trainer

logger = logging.getLogger(__name__)

LONG_RUN_SECONDS = 3 * 3600
# The step duration is considered stable after either of these.
ETA_MIN_STEPS = 8
ETA_MIN_SECONDS = 10
REPORT_TO_PLOT_RATIO = 5  # the duration of the report's plots and statistics, relative to the two data set plots


type EpochCallback = Callable[[EpochSummary], object]


@dataclass
class EpochCallbackHook(Hook):
    callback: EpochCallback

    def after_epoch(self, summary: EpochSummary) -> None:
        self.callback(summary)


@dataclass
class DatasetPlotHook(Hook):
    """Writes the plots after the first step, so that they do not delay it, unless a resumed run already has them."""

    log_directory: Path
    class_names: list[str]
    metric_logger: MetricLogger

    def __post_init__(self) -> None:
        self._is_done = (self.log_directory / "anchors.png").exists()

    def after_step(self, trainer: Trainer, metrics: list[Tensor]) -> None:
        if self._is_done:
            return
        self._is_done = True
        image_cache = trainer.loader.image_cache
        annotations = image_cache.annotations
        box_sizes = annotations.get_resized_box_sizes(image_cache.resizer)
        start_time = time.monotonic()
        encoded_images = {"samples.jpg": render_sample_grid(trainer.loader, self.class_names)}
        plot_start_time = time.monotonic()
        encoded_images["classes.png"] = plot_class_counts(annotations.objects["class_id"], self.class_names)
        encoded_images["anchors.png"] = plot_box_sizes(box_sizes, get_anchors(trainer.train_step.network.spec))
        # The final report decodes about as many images, and has more plots.
        report_seconds = plot_start_time - start_time + REPORT_TO_PLOT_RATIO * (time.monotonic() - plot_start_time)
        trainer.time_budget.report_seconds += max(report_seconds - MIN_REPORT_SECONDS, 0)
        for file_name, encoded_image in encoded_images.items():
            (self.log_directory / file_name).write_bytes(encoded_image)
            self.metric_logger.log_image(f"data/{Path(file_name).stem}", encoded_image)


@dataclass
class EtaHook(Hook):
    """Logs the expected duration as soon as the step duration is stable, and a faster command if it is very long."""

    dataset_path: Path
    _is_done: bool = False

    def after_step(self, trainer: Trainer, metrics: list[Tensor]) -> None:
        timer = trainer.step_timer
        is_stable = timer.step_count >= ETA_MIN_STEPS or timer.step_count * timer.step_seconds > ETA_MIN_SECONDS
        is_half_done = trainer.state.step_count >= trainer.hyperparameters.total_steps / 2
        if self._is_done or not (is_stable or is_half_done):
            return
        self._is_done = True
        _, remaining_seconds = trainer.estimate_remaining()
        duration = format_duration(remaining_seconds + trainer.time_budget.evaluation_seconds)
        logger.info(f"This run is expected to take about {duration} more.")
        if remaining_seconds > LONG_RUN_SECONDS and not trainer.config.time_limit:
            arguments = ["--model_def", "config/nano.cfg", "--data_config", self.dataset_path, "--time_limit", 1800]
            command = format_command("train", *arguments)
            logger.info(f"For a result in half an hour, train a small network:\n  {command}")
