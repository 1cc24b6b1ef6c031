"""The progress of a run and its constants, with the keys under which version-1 checkpoints store them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Protocol, Self

from darktorch.errors import InputError


class Stateful(Protocol):
    """A component whose state is part of the resume state. No two components may use the same key."""

    def state_dict(self) -> dict[str, Any]: ...


def check_stored_keys(stored_keys: Iterable[str], known_keys: Iterable[str], description: str) -> None:
    """Raise InputError if any stored key is unknown, since ignoring it would resume a different run."""
    if unknown_keys := sorted(set(stored_keys) - set(known_keys)):
        raise InputError(f"unknown {description}: {', '.join(unknown_keys)}")


class _StoredFields:
    """Converts a dataclass of plain values to and from a dict. A field's key is its "stored_key" or its name."""

    @classmethod
    def get_field_names_by_key(cls) -> dict[str, str]:
        definitions = fields(cls)  # type: ignore[arg-type]
        return {definition.metadata.get("stored_key", definition.name): definition.name for definition in definitions}

    def _to_stored_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in self.get_field_names_by_key().items()}

    @classmethod
    def _from_stored_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: stored[key] for key, name in cls.get_field_names_by_key().items()})


@dataclass
class TrainerState(_StoredFields):
    """The counters of a run, and its best validation result. Epochs count from 0."""

    epoch: int = 0
    epoch_step_count: int = field(default=0, metadata={"stored_key": "epoch_steps"})  # completed in this epoch
    step_count: int = field(default=0, metadata={"stored_key": "steps"})
    micro_batch_count: int = field(default=0, metadata={"stored_key": "batches"})  # of one rank
    elapsed_seconds: float = field(default=0, metadata={"stored_key": "seconds"})
    remaining_seconds: float = field(default=math.inf, metadata={"stored_key": "seconds_left"})  # of the time limit
    is_finished: bool = field(default=False, metadata={"stored_key": "finished"})
    best_fitness: float = -1  # negative before the first evaluation
    best_epoch: int = 0
    best_mean_ap: float = 0
    # The [epoch, value] points of each curve in the report.
    history: dict[str, list[list[float]]] = field(default_factory=lambda: {"loss": [], "mAP": [], "AP50-95": []})
    # Absent from the files of earlier versions:
    epoch_loss_sum: float = 0  # over this epoch's finite micro-batches
    epoch_loss_count: int = 0
    result_rows: str = ""  # the text of results.csv after its header, with a newline before each row
    validation_subset_size: int | None = None  # None if the run validates on the whole split

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._to_stored_dict()}

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> Self:
        check_stored_keys(state_dict["position"], cls.get_field_names_by_key(), "trainer state")
        defaults = {"epoch_loss_sum": 0, "epoch_loss_count": 0, "result_rows": "", "validation_subset_size": None}
        return cls._from_stored_dict({**defaults, **state_dict["position"]})


@dataclass(frozen=True)
class RunConstants(_StoredFields):
    """Values that are derived at the start of a run, and that resuming must reuse instead of deriving again."""

    name: str
    logdir: str  # absolute
    dataset_fingerprint: str = field(metadata={"stored_key": "fingerprint"})
    lr_multipliers: list[float] = field(metadata={"stored_key": "rate_shares"})  # for each layer
    global_batch_size: int = field(metadata={"stored_key": "step_images"})
    # Absent from the files of earlier versions:
    feature_sample_count: int | None = None  # training samples whose backbone features are cached
    teacher_labels: dict[str, Any] | None = None  # see distillation.TeacherLabels
    preservation: dict[str, Any] | None = None  # the fields of preservation.Preservation

    def state_dict(self) -> dict[str, Any]:
        return self._to_stored_dict()

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Any]) -> Self:
        defaults = dict.fromkeys(("feature_sample_count", "teacher_labels", "preservation"))
        return cls._from_stored_dict({**defaults, **state_dict})
