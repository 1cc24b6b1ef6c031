"""The entry points of training: from options to a finished run and its report."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.demo import SAMPLES_DIRECTORY, create_demo_dataset, create_sample_images
from darktorch.errors import InputError, check_keywords
from darktorch.evaluation.report import write_report
from darktorch.files import normalize_path, read_text
from darktorch.model.checkpoint import TrainedModel
from darktorch.model.loading import load_model
from darktorch.training.cached_features import cache_backbone_features, reuse_validation_features
from darktorch.training.config import TrainConfig
from darktorch.training.distributed import DistributedContext, init_distributed
from darktorch.training.factory import TrainerFactory
from darktorch.training.hooks import EpochCallback
from darktorch.training.preservation import Preservation
from darktorch.training.resume import MACHINE_OPTIONS, ResumeState, get_restart_marker_path, load_resume_state
from darktorch.training.retention import Retention, drop_unscored_detections, measure_retention
from darktorch.training.run_files import RunFiles, lock_run_name
from darktorch.training.setup import TrainingSetup, prepare_new_run, prepare_resumed_run
from darktorch.training.summaries import (
    build_report_context,
    format_validation_images,
    log_run_result,
    log_run_settings,
)
from darktorch.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    best: Path
    last: Path
    logs: Path  # the directory of TensorBoard events, plots and report.html
    mean_ap: float  # of the best checkpoint
    history: dict[str, list[list[float]]] = field(repr=False)  # [epoch, value] points of "loss", "mAP" and "AP50-95"
    retention: Retention | None = None  # of the pretrained classes without training boxes, if there are any


def _apply_demo_defaults(config: TrainConfig, distributed: DistributedContext) -> TrainConfig:
    """Without --data_config, select the demo data set; without a network too, also the demo's network and length."""
    if config.data_config is not None:
        return config
    if distributed.local_world_size == 1 or distributed.local_rank == 0:
        logger.info("No --data_config is given, so this run trains on the demo's synthetic shapes.")
        create_demo_dataset()
        create_sample_images(SAMPLES_DIRECTORY)
    distributed.barrier()
    config = replace(config, data_config=str(create_demo_dataset()))
    if config.model_def or config.pretrained_weights:
        return config
    config = replace(config, model_def="config/nano.cfg", img_size=config.img_size or "320")
    return config if config.epochs or config.time_limit else replace(config, epochs=25, time_limit=110)


def _find_resume_state(
    options: dict[str, Any], restart_marker_path: Path | None, distributed: DistributedContext
) -> ResumeState | None:
    """Load the checkpoint of a launch that torchrun has restarted, or else that of --resume, if either applies."""
    restart_path = read_text(restart_marker_path) if restart_marker_path and restart_marker_path.exists() else ""
    restart_path = distributed.broadcast_object(restart_path)
    if restart_path:
        return load_resume_state(restart_path, {name: options[name] for name in MACHINE_OPTIONS if name in options})
    return load_resume_state(options["resume"], options) if options.get("resume") else None


def _lock_run_files(
    config: TrainConfig, setup: TrainingSetup, distributed: DistributedContext, exit_stack: ExitStack
) -> RunFiles:
    name = config.name or setup.default_name
    files = RunFiles(name, normalize_path(config.checkpoint_dir), normalize_path(config.logdir))
    # Resuming a copied checkpoint, or with another name or directory, must not modify the original run's files.
    is_same_run = setup.resume_state is not None and files.last_path.resolve() == setup.resume_state.path.resolve()
    if not is_same_run:
        setup.state.best_fitness = -1  # A new run name has no best checkpoint yet.
    if not distributed.is_main_process:
        return files
    return exit_stack.enter_context(lock_run_name(name, files.checkpoint_directory, files.log_root, is_same_run))


def _load_best_model(trainer: Trainer) -> TrainedModel:
    best_path = trainer.checkpointer.files.best_path
    model = load_model(best_path) if best_path.exists() else trainer.validator.model
    reuse_validation_features(trainer.validator.model, model)
    return model


def _measure_best_retention(trainer: Trainer, preservation: Preservation, annotations: AnnotationTable) -> Retention:
    model = _load_best_model(trainer)
    starting_model = preservation.build_starting_model(model)
    reuse_validation_features(model, starting_model)
    class_id_map = dict(zip(preservation.starting_class_ids, preservation.class_ids))
    return measure_retention(starting_model, model, class_id_map, annotations, trainer.distributed.device)


def _write_final_report(trainer: Trainer, preservation: Preservation | None) -> Retention | None:
    """Write the report and log the result. Return the retention of the preserved classes, if there are any."""
    files = trainer.checkpointer.files
    result = trainer.validator.best_result
    if result is None:
        distributed = DistributedContext(trainer.distributed.device)
        validator = replace(trainer.validator, model=_load_best_model(trainer), distributed=distributed)
        result = validator.evaluate(trainer.train_step.batch_size)
    context = build_report_context(trainer)
    retention = None
    if preservation is not None:
        retention = _measure_best_retention(trainer, preservation, result.annotations)
        context = replace(context, notes=retention.format_lines())
        logger.info("\n".join(["", *context.notes]))
        result = drop_unscored_detections(result, preservation.class_ids)
    title = f"{files.best_path.name} on {format_validation_images(trainer)}"
    log_run_result(trainer, write_report(result, files.log_directory, title, context))
    return retention


def _run_training(
    options: dict[str, Any], start_time: float, epoch_callback: EpochCallback | None, exit_stack: ExitStack
) -> TrainingResult:
    config = TrainConfig(**options)
    distributed = exit_stack.enter_context(init_distributed(config.device))
    if not distributed.is_main_process:  # All ranks would log the same messages.
        package_logger = logging.getLogger("darktorch")
        exit_stack.callback(package_logger.setLevel, package_logger.level)
        package_logger.setLevel(logging.ERROR)
    restart_marker_path = get_restart_marker_path(config)
    resume_state = _find_resume_state(options, restart_marker_path, distributed)
    config = resume_state.config if resume_state else _apply_demo_defaults(config, distributed)
    if resume_state:
        setup = prepare_resumed_run(resume_state)
    else:
        setup, config = prepare_new_run(config, distributed, start_time + (config.time_limit or math.inf))
    files = _lock_run_files(config, setup, distributed, exit_stack)
    state = setup.state
    if len(set(distributed.all_gather_object(state.step_count))) > 1:
        raise InputError("The processes have loaded different checkpoints. Use a directory that all machines share.")
    if len(set(distributed.all_gather_object(setup.dataset.fingerprint))) > 1:
        raise InputError("The processes have loaded different data sets. Give every machine the same files.")
    retention = None
    if state.is_finished:
        logger.info(f"The run {files.name} has finished. To extend it, add a larger --epochs or a --time_limit.")
    else:
        factory = TrainerFactory(
            config=config,
            setup=setup,
            distributed=distributed,
            files=files,
            deadline=start_time + min(state.remaining_seconds, config.time_limit or math.inf),
            restart_marker_path=restart_marker_path,
            epoch_callback=epoch_callback,
        )
        trainer = cache_backbone_features(factory, start_time).build_trainer(exit_stack)
        log_run_settings(trainer)
        trainer.run()
        if distributed.is_main_process:
            retention = _write_final_report(trainer, setup.preservation)
    if restart_marker_path and distributed.is_main_process:
        restart_marker_path.unlink(missing_ok=True)
    return TrainingResult(
        files.best_path, files.last_path, files.log_directory, state.best_mean_ap, state.history, retention
    )


def run_training(
    options: dict[str, Any], start_time: float, epoch_callback: EpochCallback | None = None
) -> TrainingResult:
    """Train a network.

    Args:
        options: Fields of TrainConfig. None is equivalent to omitting the option.
        start_time: The time on the monotonic clock from which `time_limit` counts.
        epoch_callback: Called on the main process with an `EpochSummary` after each epoch.
    """
    with ExitStack() as exit_stack:
        explicit_options = {name: value for name, value in options.items() if value is not None}
        return _run_training(explicit_options, start_time, epoch_callback, exit_stack)


def train(
    model_def: Any = None, data_config: Any = None, *, epoch_callback: EpochCallback | None = None, **options: Any
) -> TrainingResult:
    """Train the network `model_def` on the data set `data_config`. `options` are the other flags of train.py.

    `epoch_callback` is called after each epoch with a summary that has `epoch`, `loss` and `scores`.
    """
    check_keywords("train", options, TrainConfig)
    all_options = {"model_def": model_def, "data_config": data_config, **options}
    return run_training(all_options, time.monotonic(), epoch_callback)
