"""Evaluation during training, with the images sharded over the ranks, and selection of the best checkpoint."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from darktorch.datasets.annotations import AnnotationTable
from darktorch.evaluation.evaluate import create_scoring_detector, exclude_unreadable_images, predict_images
from darktorch.evaluation.result import EvaluationResult
from darktorch.imaging.images import UnreadableImageError
from darktorch.inference.detector import Detector, PredictionResult
from darktorch.model.checkpoint import TrainedModel
from darktorch.training.config import TrainConfig
from darktorch.training.distributed import DistributedContext
from darktorch.training.ema import get_float_tensors
from darktorch.training.state import TrainerState

TRAINED_IMAGES_PER_VALIDATED_IMAGE = 20  # at the default evaluation interval
CURVE_POINT_COUNT = 8
MIN_IMAGES_FOR_SELECTION = 10
NOISY_FITNESS_TOLERANCE = 0.15
SCORING_SECONDS_PER_DETECTION = 1.5e-6
MAX_TIMED_IMAGES = 8
MAX_TIMING_SECONDS = 0.3
MAX_TIMED_ACCELERATOR_IMAGES = 256


def get_evaluation_interval(
    config: TrainConfig, train_image_count: int, valid_image_count: int, epoch_count: int
) -> int:
    """Return the number of epochs between evaluations, in a run of about `epoch_count` epochs.

    By default, a short run has about CURVE_POINT_COUNT evaluations, and three or more fit in the --patience window.
    """
    if config.evaluation_interval is not None:
        return config.evaluation_interval
    interval = math.ceil(TRAINED_IMAGES_PER_VALIDATED_IMAGE * valid_image_count / train_image_count)
    interval = min(interval, max(1, round(epoch_count / CURVE_POINT_COUNT)))
    return min(interval, max(1, config.patience // 3)) if config.patience else interval


def _estimate_scoring_seconds(predictions: Sequence[PredictionResult], image_count: int) -> float:
    """Estimate the duration of computing the metrics of `image_count` images like those of `predictions`."""
    detection_count = sum(len(item.instances) for item in predictions if not isinstance(item, UnreadableImageError))
    return SCORING_SECONDS_PER_DETECTION * detection_count * image_count / max(len(predictions), 1)


def compute_fitness(result: EvaluationResult) -> float:
    """Compute the score that selects the best checkpoint: the mean of AP50 and AP50-95."""
    return (result.mean_ap + result.get_summary()["AP50-95"]) / 2


@dataclass
class Validator:
    model: TrainedModel  # with the EMA network
    annotations: AnnotationTable  # in scoring order
    class_names: list[str]
    distributed: DistributedContext
    worker_count: int  # threads that load images
    best_result: EvaluationResult | None = None  # None if the best epoch precedes the resume point
    _unreadable_paths: set[str] = field(default_factory=set)

    def evaluate(self, batch_size: int, check_interrupt: Callable[[], None] = lambda: None) -> EvaluationResult:
        """Evaluate the model. Every rank must call this, and gets the same result.

        Args:
            batch_size: A size that is known to fit in device memory. A CPU uses the detector's default instead.
            check_interrupt: Called for each image. It may raise to abort the evaluation.
        """
        distributed = self.distributed
        distributed.broadcast_tensors(get_float_tensors(self.model.network))  # Batch norm statistics differ by rank.
        detector = self._create_detector(batch_size)
        local_indices = range(distributed.rank, len(self.annotations), distributed.world_size)
        local_paths = [self.annotations.paths[index] for index in local_indices]
        local_detections = []
        for image_detections in predict_images(detector, local_paths, self._unreadable_paths):
            check_interrupt()
            local_detections.append(image_detections)
        detections_by_rank = distributed.all_gather_object(local_detections)
        detections = [
            detections_by_rank[index % distributed.world_size][index // distributed.world_size]
            for index in range(len(self.annotations))
        ]
        return EvaluationResult(
            *exclude_unreadable_images(detections, self.annotations),
            self.class_names,
            intensity_range=self.model.intensity_range,
        )

    def _create_detector(self, batch_size: int) -> Detector:
        device = self.distributed.device
        return create_scoring_detector(
            self.model, device=device, n_cpu=self.worker_count, batch_size=None if device.type == "cpu" else batch_size
        )

    def estimate_seconds(self, batch_size: int) -> float:
        """Estimate the duration of `evaluate(batch_size)` from a sample of the images, without a collective."""
        if self.distributed.device.type == "cpu":
            return self._estimate_cpu_seconds()
        local_paths = self.annotations.paths[self.distributed.rank :: self.distributed.world_size]
        paths = local_paths[:MAX_TIMED_ACCELERATOR_IMAGES]
        timestamps = [time.monotonic()]
        for _ in range(2):  # The first pass selects the kernels for each input shape, which can take far longer.
            predictions = list(self._create_detector(batch_size).predict_instances(paths))
            timestamps.append(time.monotonic())
        cold_seconds, warm_seconds = np.diff(timestamps).tolist()
        scoring_seconds = _estimate_scoring_seconds(predictions, len(self.annotations))
        if len(paths) == len(local_paths):
            return warm_seconds + scoring_seconds
        return cold_seconds + warm_seconds * len(local_paths) / len(paths) + scoring_seconds

    def _estimate_cpu_seconds(self) -> float:
        """Time a few images. The first includes building the detector and warm-up, which an evaluation does once."""
        timestamps = [time.monotonic()]
        detector = create_scoring_detector(self.model, device=self.distributed.device, n_cpu=0, batch_size=1)
        predictions = []
        for prediction in detector.predict_instances(self.annotations.paths[:MAX_TIMED_IMAGES]):
            predictions.append(prediction)
            timestamps.append(time.monotonic())
            if timestamps[-1] - timestamps[1] > MAX_TIMING_SECONDS:
                break
        durations = np.diff(timestamps)
        # A median would omit the time that other processes take from this one, which falls on few of the images.
        image_seconds = np.mean(durations[1:] if len(durations) > 1 else durations)
        local_image_count = math.ceil(len(self.annotations) / self.distributed.world_size)
        scoring_seconds = _estimate_scoring_seconds(predictions, len(self.annotations))
        return float(durations[0] + image_seconds * (local_image_count - 1)) + scoring_seconds

    def clear_model_scores(self) -> None:
        """Remove the scores and threshold of earlier weights from the model's metadata."""
        self.model.best_threshold = None
        self.model.run_metadata["scores"] = None

    def record_result(
        self, result: EvaluationResult, state: TrainerState, fractional_epoch: float, stops_early: bool
    ) -> bool:
        """Store `result` in the model's metadata and in `state`, and return whether it is the best so far.

        The highest score on a few images is mostly chance, so later weights are then preferred unless they are far
        worse, or the run `stops_early` (--patience).
        """
        summary = result.get_summary()
        self.model.best_threshold = result.threshold
        self.model.run_metadata["scores"] = summary
        for name in ("mAP", "AP50-95"):
            state.history[name].append([fractional_epoch, summary[name]])
        fitness = compute_fitness(result)
        is_noisy = len(result.annotations) < MIN_IMAGES_FOR_SELECTION and not stops_early
        is_best = fitness >= state.best_fitness - (NOISY_FITNESS_TOLERANCE if is_noisy else 0)
        # On a tie the later weights are saved, but only an improvement resets early stopping.
        if fitness > state.best_fitness or (is_best and not stops_early):
            state.best_epoch = state.epoch
        if is_best:
            state.best_fitness = max(fitness, state.best_fitness)
            state.best_mean_ap = result.mean_ap
            self.best_result = result
        return is_best
