"""The summaries that are logged at the start and at the end of a run."""

import logging
import math
import os
import textwrap
import time
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np

from darktorch.evaluation.advice import ReportContext
from darktorch.formatting import format_command, format_count, format_duration, format_path
from darktorch.training.config import TrainConfig
from darktorch.training.timing import SAFETY_MARGIN_SECONDS
from darktorch.training.trainer import Trainer

logger = logging.getLogger(__name__)


def _format_network(trainer: Trainer) -> str:
    spec = trainer.train_step.network.spec
    class_count_text = format_count(spec.class_count, "class")
    text = f"{format_path(spec.net.source)}, {spec.parameter_count:,} parameters, {class_count_text}"
    frozen_layer_count = trainer.get_frozen_layer_count()
    return f"{text}, {frozen_layer_count} layers frozen" if frozen_layer_count else text


def _format_input(trainer: Trainer) -> str:
    width, height = trainer.train_step.network.spec.input_size
    text = f"{width}x{height}, {'shaped like the images' if trainer.hyperparameters.rectangular_batches else 'fixed'}"
    return f"{text}, smaller early in the run" if trainer.hyperparameters.progressive_resize else text


def _format_device(trainer: Trainer) -> str:
    distributed = trainer.distributed
    dtype_name = str(trainer.train_step.precision.dtype).removeprefix("torch.")
    text = f"{distributed.device}, {dtype_name}, n_cpu {trainer.validator.worker_count}"
    text += ", CUDA graphs" if trainer.graphed_step else ""
    return f"{text}, {distributed.world_size} processes" if distributed.world_size > 1 else text


def _format_length(trainer: Trainer) -> str:
    limits = []
    epoch_count = trainer.hyperparameters.total_steps / trainer.loader.steps_per_epoch
    if math.isfinite(epoch_count):
        limits.append(format_count(round(epoch_count, 2), "epoch"))
    if math.isfinite(trainer.time_budget.deadline):
        limits.append(f"{trainer.time_budget.deadline - time.monotonic():.0f} s from now")
    return ", or ".join(limits)


def _describe_settings(trainer: Trainer) -> dict[str, str]:
    config = trainer.config
    hyperparameters = trainer.hyperparameters
    files = trainer.checkpointer.files
    accumulation_count = trainer.train_step.count_micro_batches(hyperparameters.global_batch_size)
    augmentation = asdict(hyperparameters.augmentation)
    if not augmentation["ssd_crops"]:
        del augmentation["ssd_crops"]
    return {
        "network": _format_network(trainer),
        "input": _format_input(trainer),
        "device": _format_device(trainer),
        "length": _format_length(trainer),
        "batches": f"batch_size {trainer.train_step.batch_size}, gradient_accumulations {accumulation_count}, "
        f"{hyperparameters.global_batch_size} images a step",
        "recipe": f"{config.recipe}: {hyperparameters.optimizer_name}, lr {hyperparameters.lr:g}, "
        f"momentum {hyperparameters.betas[0]:g}, decay {hyperparameters.weight_decay:g}, "
        f"{'with' if hyperparameters.ema_decay else 'no'} weight averaging, seed {config.seed}",
        "augmentation": ", ".join(f"{name} {value:.3g}" for name, value in augmentation.items()),
        "files": f"{format_path(files.get_checkpoint_path('*'))} and {format_path(files.log_directory)}",
    }


def log_run_settings(trainer: Trainer) -> None:
    hyperparameters = trainer.hyperparameters
    logger.info(f"\nRun {trainer.checkpointer.files.name}")
    for label, text in _describe_settings(trainer).items():
        logger.info(f"  {label:<13}{text}")
    if hyperparameters.unused_keys:
        message = f"Keys of [net] that this run does not use: {', '.join(hyperparameters.unused_keys)}."
        if trainer.config.recipe == "auto":
            message += " `--recipe cfg` uses the optimizer and schedule keys."
        logger.info(textwrap.fill(message, 118))


def _format_changed_flags(config: TrainConfig) -> str:
    flags = []
    for option in fields(config):
        value = getattr(config, option.name)
        if value != option.default and option.name != "resume":
            flags.append(f"--{option.name} {format_option_value(value)}")
    return "\n".join(flags)


def format_option_value(value: object) -> str:
    """Format a value of TrainConfig as it is typed after its flag."""
    if isinstance(value, list):
        return " ".join(map(str, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def format_validation_images(trainer: Trainer) -> str:
    subset_size = trainer.state.validation_subset_size
    return "its validation images" if subset_size is None else f"a subset of {subset_size:,} validation images"


def build_report_context(trainer: Trainer) -> ReportContext:
    """Return what the report of a finished run shows about it."""
    state = trainer.state
    model = trainer.validator.model
    image_cache = trainer.loader.image_cache
    class_ids = image_cache.annotations.objects["class_id"]
    epoch_count = state.step_count / trainer.loader.steps_per_epoch
    settings = {
        "flags": _format_changed_flags(trainer.config),
        "data": f"{format_count(len(image_cache.annotations), 'training image')} with {len(class_ids):,} boxes",
        **_describe_settings(trainer),
        "length": f"{format_count(round(epoch_count, 1), 'epoch')}, {format_count(state.step_count, 'step')}, "
        f"{format_duration(state.elapsed_seconds)} of training; the best is epoch {state.best_epoch}",
    }
    time_limit = trainer.config.time_limit
    if time_limit and state.step_count < trainer.hyperparameters.total_steps:
        longer_run_flag = f"--time_limit {2 * max(time_limit, state.elapsed_seconds):.0f}"
    else:
        longer_run_flag = f"--epochs {math.ceil(2 * epoch_count)}"
    return ReportContext(
        # A report is made to be shared, and the home directory's path has the user's name.
        settings={label: text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}") for label, text in settings.items()},
        resizer=None if model.tile else image_cache.resizer,
        history=state.history,
        train_box_counts=np.bincount(class_ids, minlength=len(trainer.validator.class_names)),
        longer_run_flag=longer_run_flag,
        deadline=trainer.time_budget.deadline - SAFETY_MARGIN_SECONDS,
    )


def log_run_result(trainer: Trainer, report_path: Path) -> None:
    best_path = trainer.checkpointer.files.best_path
    image_directory = Path(trainer.validator.annotations.paths[0]).parent
    detect_arguments = ["--weights_path", best_path, "--conf_thres", "best", "--image_folder", image_directory]
    subset_text = f" on {format_validation_images(trainer)}" if trainer.state.validation_subset_size else ""
    score_text = f"mAP {trainer.state.best_mean_ap:.5f}{subset_text}"
    logger.info(f"\nThe best checkpoint is {format_path(best_path)}, with {score_text}.")
    logger.info(f"Its report is {format_path(report_path)}. To evaluate it, and to detect with it:")
    logger.info(f"  {format_command('test', '--weights_path', best_path)}")
    logger.info(f"  {format_command('detect', *detect_arguments)}")
