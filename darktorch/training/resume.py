"""Reading the resume state of a `_last` checkpoint, and reconciling it with the options of the new command."""

import hashlib
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from darktorch.darknet.weights import resolve_weights_path
from darktorch.errors import InputError
from darktorch.files import normalize_path
from darktorch.model.checkpoint import TrainedModel, load_checkpoint
from darktorch.model.relocation import find_relocated_path
from darktorch.training.config import TrainConfig
from darktorch.training.distributed import get_launch_id
from darktorch.training.recipe import BatchSizes
from darktorch.training.state import RunConstants, TrainerState, check_stored_keys
from darktorch.training.step import TrainStep

# Options that define a run, and so cannot change on resuming.
IMMUTABLE_OPTIONS = (
    "model_def",
    "pretrained_weights",
    "img_size",
    "tile",
    "recipe",
    "seed",
    "fit_anchors",
    "gradient_accumulations",
    "teacher",
    "add_classes",
    "preserve_classes",
)
# Options that describe the machine. Their stored values are not reused.
MACHINE_OPTIONS = ("device", "n_cpu")


@dataclass
class ResumeState:
    path: Path
    model: TrainedModel  # with the EMA weights
    config: TrainConfig
    trainer_state: TrainerState
    constants: RunConstants
    step_state_dict: dict[str, Any]  # for TrainStep.load_state_dict

    @property
    def batch_sizes(self) -> BatchSizes:
        return BatchSizes(self.step_state_dict["batch_size"], self.constants.global_batch_size)


def _parse_resume_state(path: Path, model: TrainedModel, state_dict: dict[str, Any]) -> ResumeState:
    """Parse the stored state. Unknown and missing keys are errors, since either would resume a different run."""
    try:
        stored_options = model.run_metadata["settings"]
        check_stored_keys(stored_options, (option.name for option in fields(TrainConfig)), "settings")
        trainer_state = TrainerState.from_state_dict(state_dict)
        constants = RunConstants.from_state_dict(state_dict)
        step_state_dict = {key: state_dict[key] for key in TrainStep.STATE_KEYS}
        known_keys = [*trainer_state.state_dict(), *constants.state_dict(), *step_state_dict]
        check_stored_keys(state_dict, known_keys, "resume state")
        # Version 1 lacks these options. It took every image without a label file as background, and never stretched.
        config = TrainConfig(**{"unlabelled": "background", "stretch": 0, **stored_options})
    except (InputError, KeyError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else str(error).removesuffix(".")
        raise InputError(
            f"{path} cannot be resumed ({cause}). Use the darktorch version that wrote it, or start a new run with "
            f"--pretrained_weights {path}."
        ) from None
    return ResumeState(path, model, config, trainer_state, constants, step_state_dict)


def _extend_run(state: TrainerState, options: dict[str, Any], requested: TrainConfig) -> None:
    """Reopen `state` and update the stored `options`, in place, if `requested` has a new epochs or a time_limit."""
    # A job script may repeat the original command with --resume added, which must not extend the run.
    if requested.epochs is not None and requested.epochs != options["epochs"]:
        if requested.epochs <= state.epoch:
            raise InputError(
                f"--epochs {requested.epochs}: the run has completed {state.epoch} epochs. Specify the new total."
            )
        options["time_limit"] = None
    elif requested.time_limit and not (state.is_finished and requested.epochs):
        if state.is_finished:
            options["epochs"] = None
    else:
        return
    state.is_finished = False
    state.remaining_seconds = math.inf


def _find_log_root(resume_state: ResumeState) -> str:
    """Return the run's --logdir. A moved or copied project uses its own, and never recreates the original's."""
    stored_root = Path(resume_state.constants.logdir)
    relocated_directory = find_relocated_path(str(stored_root / resume_state.constants.name), resume_state.path, 2)
    if relocated_directory is not None:
        return str(relocated_directory.parent)
    if stored_root.is_dir() or not stored_root.is_absolute():
        return str(stored_root)
    return str(resume_state.path.resolve().parent.parent / stored_root.name)


def _apply_options(resume_state: ResumeState, options: dict[str, Any]) -> None:
    """Override the stored config of `resume_state` with the user's `options`, in place."""
    requested = TrainConfig(**options)
    for name in IMMUTABLE_OPTIONS:
        stored_value = getattr(resume_state.config, name)
        if name in options and getattr(requested, name) != stored_value:
            raise InputError(
                f"--{name} cannot change on resuming: the stored value is {stored_value}. Omit it, or start a new run "
                f"with --pretrained_weights {resume_state.path}."
            )
    stored_options = {
        **asdict(resume_state.config),
        **dict.fromkeys(MACHINE_OPTIONS),
        "data_config": resume_state.model.dataset_path,
        "checkpoint_dir": str(resume_state.path.parent),
        "logdir": _find_log_root(resume_state),
        "name": resume_state.constants.name,
    }
    _extend_run(resume_state.trainer_state, stored_options, requested)
    if requested.batch_size:
        resume_state.step_state_dict["batch_size"] = requested.batch_size
    resume_state.config = TrainConfig(**{**stored_options, **options})


def load_resume_state(checkpoint_path: str | Path, options: dict[str, Any]) -> ResumeState:
    """Load a `_last` checkpoint. `options` holds only the values that the user set, which override the stored ones."""
    path = resolve_weights_path(checkpoint_path)
    checkpoint = load_checkpoint(path)
    if checkpoint is None or not checkpoint.training_state:
        raise InputError(
            f"{path} contains weights but no resume state. Resume from the run's _last.pth, or start a new run with "
            f"--pretrained_weights {path}."
        )
    resume_state = _parse_resume_state(path, checkpoint.model, checkpoint.training_state)
    _apply_options(resume_state, options)
    return resume_state


def get_restart_marker_path(config: TrainConfig) -> Path | None:
    """Return the file that names this torchrun launch's checkpoint until the run finishes; None without torchrun."""
    launch_id = get_launch_id()
    if launch_id is None:
        return None
    directory = normalize_path(config.resume).parent if config.resume else normalize_path(config.checkpoint_dir)
    digest = hashlib.sha256(repr((launch_id, config)).encode()).hexdigest()
    return directory / f".launch-{digest[:16]}"
