"""Construction of a Trainer and its components."""

import logging
import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from darktorch.data.batches import BatchLoader
from darktorch.data.feature_batches import FeatureLoader, FeatureSample
from darktorch.data.image_cache import ImageCache, get_default_cache_budget
from darktorch.datasets.image_record import record_images
from darktorch.devices import select_amp_dtype
from darktorch.errors import InputError
from darktorch.evaluation.result import sort_for_scoring
from darktorch.files import MEGABYTE
from darktorch.imaging.resize import Resizer
from darktorch.model.relocation import get_absolute_dataset_paths
from darktorch.system import get_worker_count
from darktorch.training.checkpointer import Checkpointer
from darktorch.training.config import TrainConfig
from darktorch.training.distributed import DistributedContext
from darktorch.training.ema import ModelEma
from darktorch.training.gpu_setup import cache_images_on_device, measure_gpu_memory
from darktorch.training.graphed_step import GraphedStep
from darktorch.training.hooks import DatasetPlotHook, EpochCallback, EpochCallbackHook, EtaHook
from darktorch.training.metric_logger import MetricLogger
from darktorch.training.optimizer import build_optimizer
from darktorch.training.precision import MixedPrecision
from darktorch.training.preservation_loss import PreservationLoss
from darktorch.training.recipe import Hyperparameters, build_hyperparameters
from darktorch.training.retention import MAX_RETENTION_IMAGES
from darktorch.training.run_files import RunFiles
from darktorch.training.setup import TrainingSetup
from darktorch.training.state import RunConstants
from darktorch.training.step import TrainStep
from darktorch.training.timing import MIN_REPORT_SECONDS, TimeBudget
from darktorch.training.trainer import Hook, Trainer, get_frozen_layer_count
from darktorch.training.validation import Validator
from darktorch.training.validation_subset import fit_validation_to_time_limit

logger = logging.getLogger(__name__)

# For the initial estimate of a save's duration: float32 weights, their EMA and up to two optimizer buffers.
CHECKPOINT_BYTES_PER_PARAMETER = 16
DISK_BYTES_PER_SECOND = 2e8


@dataclass(frozen=True, kw_only=True)
class TrainerFactory:
    config: TrainConfig
    setup: TrainingSetup
    distributed: DistributedContext
    files: RunFiles
    deadline: float  # on the monotonic clock
    restart_marker_path: Path | None
    epoch_callback: EpochCallback | None = None
    feature_samples: list[FeatureSample] | None = None  # the output of a frozen backbone, to train on instead of images

    def build_hyperparameters(self) -> Hyperparameters:
        setup = self.setup
        hyperparameters = build_hyperparameters(
            self.config,
            setup.model.network.spec,
            setup.annotations,
            self.distributed.world_size,
            self.distributed.device.type == "cpu",
            setup.resume_state.batch_sizes if setup.resume_state else None,
        )
        if setup.preservation and setup.preservation.is_constrained:
            # Decay would erase the weights that only the preserved classes need, since no gradient restores them.
            hyperparameters = replace(hyperparameters, weight_decay=0)
        return replace(hyperparameters, progressive_resize=False) if self.feature_samples else hyperparameters

    def build_trainer(self, exit_stack: ExitStack) -> Trainer:
        """Build the trainer. `exit_stack` closes its hooks."""
        setup = self.setup
        hyperparameters = self.build_hyperparameters()
        train_step = self._build_train_step(hyperparameters)
        loader = self.build_loader(hyperparameters)
        if self.feature_samples:
            network = setup.model.network
            cell_multiple = network.spec.stride // round(network.spec.layers[0].output_stride[0])
            loader = FeatureLoader.from_image_loader(loader, self.feature_samples, cell_multiple)
        validator = self._build_validator(train_step.ema)
        graphed_step = self._fit_to_device(train_step, loader, validator.worker_count)
        time_budget = self._build_time_budget(validator, train_step.batch_size)
        constants = RunConstants(
            name=self.files.name,
            logdir=str(self.files.log_root.absolute()),
            dataset_fingerprint=setup.dataset.fingerprint,
            lr_multipliers=setup.lr_multipliers,
            global_batch_size=hyperparameters.global_batch_size,
            feature_sample_count=len(self.feature_samples) if self.feature_samples else None,
            teacher_labels=setup.teacher_labels,
            preservation=setup.preservation.to_dict() if setup.preservation else None,
        )
        checkpointer = Checkpointer(
            files=self.files,
            model=validator.model,
            state=setup.state,
            components=[constants, train_step],
            time_budget=time_budget,
            is_main_process=self.distributed.is_main_process,
            restart_marker_path=self.restart_marker_path,
            writes_in_background=self.distributed.device.type != "cpu",
        )
        exit_stack.enter_context(closing(checkpointer))
        return Trainer(
            config=self.config,
            hyperparameters=hyperparameters,
            state=setup.state,
            loader=loader,
            train_step=train_step,
            validator=validator,
            checkpointer=checkpointer,
            time_budget=time_budget,
            hooks=self._build_hooks(exit_stack) if self.distributed.is_main_process else [],
            graphed_step=graphed_step,
        )

    def _fit_to_device(self, train_step: TrainStep, loader: BatchLoader, worker_count: int) -> GraphedStep | None:
        """Reduce the batch size to what fits. On CUDA, also cache the images and use graphs if memory allows."""
        device = self.distributed.device
        local_image_count = math.ceil(loader.global_batch_size / self.distributed.world_size)
        largest_batch = loader.load_largest_batch(min(train_step.batch_size, local_image_count))
        if device.type != "cuda":
            train_step.find_max_batch_size(largest_batch)
            return None
        memory = measure_gpu_memory(train_step, largest_batch)
        cache_bytes = memory.cache_bytes
        if self.config.cache_mb is not None:
            cache_bytes = min(cache_bytes, self.config.cache_mb * MEGABYTE)
        cache_images_on_device(loader, device, cache_bytes, worker_count, self.deadline)
        can_use_graphs = self.distributed.world_size == 1 and memory.free_bytes_with_graphs > 0
        return GraphedStep(train_step) if self.config.cuda_graph and can_use_graphs else None

    def _build_train_step(self, hyperparameters: Hyperparameters) -> TrainStep:
        config = self.config
        device = self.distributed.device
        network = self.setup.model.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        max_frozen_layers = max(network.spec.predictor_indices)
        if (config.freeze or 0) > max_frozen_layers:
            raise InputError(
                f"--freeze {config.freeze} leaves no trainable layer. The maximum for this network is "
                f"{max_frozen_layers}."
            )
        network.freeze(get_frozen_layer_count(config, network.spec, self.setup.state))
        # On resuming, `network` holds the EMA weights until load_state_dict replaces them below.
        ema = ModelEma(network, hyperparameters.ema_decay)
        if config.sync_batch_norm and self.distributed.world_size > 1:
            if device.type != "cuda":
                raise InputError("--sync_batch_norm requires GPUs: torch does not synchronize batch norm on CPUs.")
            from timm.layers import convert_sync_batchnorm

            convert_sync_batchnorm(network)  # torch's converter would drop the activations inside timm's norm layers.
        optimizer = build_optimizer(network, hyperparameters, self.setup.lr_multipliers)
        dtype = select_amp_dtype(device) if config.precision == "auto" else getattr(torch, config.precision)
        precision = MixedPrecision(dtype, device)
        preservation = self.setup.preservation
        preservation_loss = (
            PreservationLoss(network, preservation) if preservation and config.preserve_classes else None
        )
        train_step = TrainStep(
            network, optimizer, ema, precision, self.distributed, hyperparameters.batch_size, preservation_loss
        )
        if self.setup.resume_state is not None:
            train_step.load_state_dict(self.setup.resume_state.step_state_dict)
        return train_step

    def build_loader(self, hyperparameters: Hyperparameters) -> BatchLoader:
        setup = self.setup
        spec = setup.model.network.spec
        if self.config.cache_mb is None:
            cache_bytes = get_default_cache_budget() // self.distributed.local_world_size
        else:
            cache_bytes = self.config.cache_mb * MEGABYTE
        resizer = Resizer(spec.input_size, setup.model.resize, spec.stride)
        channels = spec.input_shape.channels
        return BatchLoader(
            ImageCache(
                setup.annotations, resizer, channels, cache_bytes, setup.tile_offsets, setup.model.intensity_range
            ),
            hyperparameters.augmentation,
            hyperparameters.global_batch_size,
            self.config.seed,
            hyperparameters.rectangular_batches,
            hyperparameters.progressive_resize,
            pin_memory=self.distributed.device.type == "cuda",
            resolution_scales=hyperparameters.resolution_scales,
            static_sizes=self.distributed.device.type == "cuda",
        )

    def _build_validator(self, ema: ModelEma) -> Validator:
        dataset = self.setup.dataset
        train, valid = dataset.splits["train"], dataset.splits["valid"]
        unlabelled = self.config.unlabelled or ("skip" if self.config.teacher else None)
        model = replace(
            self.setup.model,
            network=ema.network,
            dataset_path=get_absolute_dataset_paths(self.config.data_config, dataset.path),
            image_record=record_images(
                train, valid, dataset.image_fingerprints, self.setup.model.image_record, unlabelled
            ),
            run_metadata={"settings": asdict(replace(self.config, resume=None))},
        )
        worker_count = self.config.n_cpu
        if worker_count is None:
            worker_count = get_worker_count(self.distributed.device.type, torch.get_num_threads())
        annotations = sort_for_scoring(valid)
        return Validator(model, annotations, dataset.names, self.distributed, worker_count)

    def _build_time_budget(self, validator: Validator, batch_size: int) -> TimeBudget:
        """Build the budget from estimated durations, which the run replaces with measured ones."""
        state = self.setup.state
        evaluation_seconds = validator.estimate_seconds(batch_size) if math.isfinite(self.deadline) else 0
        available_seconds = self.deadline - time.monotonic()
        evaluation_seconds = fit_validation_to_time_limit(validator, state, evaluation_seconds, available_seconds)
        checkpoint_bytes = validator.model.network.spec.parameter_count * CHECKPOINT_BYTES_PER_PARAMETER
        report_seconds = MIN_REPORT_SECONDS
        if state.best_fitness >= 0:  # The report may have to evaluate an earlier best checkpoint, on one rank.
            report_seconds += evaluation_seconds * self.distributed.world_size
        if self.setup.preservation:  # Two models run on one rank, to measure retention.
            image_fraction = min(MAX_RETENTION_IMAGES / len(validator.annotations), 1)
            report_seconds += 2 * image_fraction * evaluation_seconds * self.distributed.world_size
        time_budget = TimeBudget(
            deadline=self.deadline,
            previous_seconds=state.elapsed_seconds,
            evaluation_seconds=evaluation_seconds,
            save_seconds=checkpoint_bytes / DISK_BYTES_PER_SECOND,
            report_seconds=report_seconds,
        )
        if time_budget.remaining_seconds <= 0:
            logger.warning(
                "--time_limit leaves no time to train: startup, one evaluation and saving need "
                f"{-time_budget.remaining_seconds:.0f} s more."
            )
        return time_budget

    def _build_hooks(self, exit_stack: ExitStack) -> list[Hook]:
        dataset = self.setup.dataset
        log_directory = self.files.log_directory
        metric_logger = MetricLogger(log_directory, self.config.log_interval, self.setup.state.history["loss"])
        exit_stack.enter_context(closing(metric_logger))
        hooks = [metric_logger, DatasetPlotHook(log_directory, dataset.names, metric_logger), EtaHook(dataset.path)]
        return hooks if self.epoch_callback is None else [*hooks, EpochCallbackHook(self.epoch_callback)]
