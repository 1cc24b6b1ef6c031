"""Finding the checkpoint of an earlier run, and describing the settings that it stores."""

import hashlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from darktorch.errors import InputError, format_truncated_list
from darktorch.files import PathLike, normalize_path
from darktorch.model.checkpoint import TrainedModel, load_checkpoint
from darktorch.training.config import TrainConfig
from darktorch.training.state import TrainerState
from darktorch.training.summaries import format_option_value

_BEST_SUFFIX = "_best.pth"
# These do not affect the weights.
_IGNORED_OPTIONS = ("name", "checkpoint_dir", "logdir", "resume", "log_interval", "checkpoint_interval", "n_cpu")


@dataclass(frozen=True)
class StoredRun:
    path: Path
    model: TrainedModel
    state: TrainerState | None  # of the run's _last.pth, if `path` is its best checkpoint

    @property
    def options(self) -> dict[str, Any]:
        """The run's TrainConfig. Options that its version of darktorch did not have are absent."""
        return self.model.run_metadata.get("settings") or {}


def _find_checkpoint(run: PathLike, checkpoint_dir: PathLike | None) -> Path:
    path = normalize_path(run)
    if path.is_file():
        return path
    if checkpoint_dir is not None:
        directory = normalize_path(checkpoint_dir)
    elif path.is_dir() and path.parent != Path():  # <project>/logs/<name>
        directory = path.resolve().parent.parent / "checkpoints"
    else:
        directory = Path("checkpoints") if path.parent == Path() else path.parent
    best_path = directory / f"{path.name}{_BEST_SUFFIX}"
    if not best_path.is_file():
        names = sorted(other.name.removesuffix(_BEST_SUFFIX) for other in directory.glob(f"*{_BEST_SUFFIX}"))
        known_runs = f" The runs there are {format_truncated_list(names)}." if names else ""
        raise InputError(
            f"{run} is not a file, and {best_path} does not exist.{known_runs} Give a checkpoint's path, or its "
            "directory with --checkpoint_dir."
        )
    return best_path


def load_stored_run(run: PathLike, checkpoint_dir: PathLike | None) -> StoredRun:
    """Load `run`: a checkpoint, or the name or log directory of a run, which stand for its best checkpoint."""
    path = _find_checkpoint(run, checkpoint_dir)
    checkpoint = load_checkpoint(path)
    if checkpoint is None:
        raise InputError(f"{path} is not a checkpoint of a training run. Score it with darktorch test.")
    training_state = checkpoint.training_state
    last_path = path.with_name(f"{path.name.removesuffix(_BEST_SUFFIX)}_last.pth")
    if last_path.is_file() and (last_checkpoint := load_checkpoint(last_path)):
        training_state = last_checkpoint.training_state
    return StoredRun(path, checkpoint.model, TrainerState.from_state_dict(training_state) if training_state else None)


def _describe_network(model: TrainedModel) -> dict[str, str]:
    spec = model.network.spec
    return {
        "parameters": f"{spec.parameter_count:,}",
        "input size": "x".join(map(str, spec.input_size)),
        "classes": str(spec.class_count),
    }


def _digest_training_images(model: TrainedModel) -> str | None:
    """Return the count and a checksum of the run's training images, or None if the checkpoint does not list them."""
    record = model.image_record
    if record is None or not record.run_digest_count:
        return None
    checksum = hashlib.sha256(record.trained_digests[: record.run_digest_count].tobytes()).hexdigest()
    return f"{record.run_digest_count:,} (checksum {checksum[:6]})"


def find_differing_settings(runs: list[StoredRun]) -> dict[str, list[str]]:
    """Return, for each flag or property that differs between `runs`, the text of each run's value."""
    rows: dict[str, list[str | None]] = {}
    for option in fields(TrainConfig):
        values = [run.options.get(option.name, option.default) for run in runs]
        if option.name not in _IGNORED_OPTIONS and any(value != values[0] for value in values):
            rows[f"--{option.name}"] = [
                ("default" if value is None else format_option_value(value))
                if option.name in run.options
                else "not stored"
                for run, value in zip(runs, values)
            ]
    networks = [_describe_network(run.model) for run in runs]
    rows |= {label: [network[label] for network in networks] for label in networks[0]}
    if "--model_def" not in rows and all(network == networks[0] for network in networks):
        # The cfg file was edited between the runs, or their anchors were fitted to different labels.
        cfg_texts = [run.model.network.spec.to_cfg_text() for run in runs]
        rows["cfg checksum"] = [hashlib.sha256(text.encode()).hexdigest()[:6] for text in cfg_texts]
    rows["training images"] = [_digest_training_images(run.model) for run in runs]
    return {
        label: [text or "not stored" for text in texts] for label, texts in rows.items() if len(set(texts) - {None}) > 1
    }
