"""The paths of one run's files, and the lock that makes its name exclusive."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from darktorch.errors import InputError
from darktorch.files import generate_numbered_names


@dataclass(frozen=True)
class RunFiles:
    name: str
    checkpoint_directory: Path
    log_root: Path  # the value of --logdir

    @property
    def log_directory(self) -> Path:
        return self.log_root / self.name

    @property
    def results_path(self) -> Path:
        return self.log_directory / "results.csv"

    @property
    def best_path(self) -> Path:
        return self.get_checkpoint_path("best")

    @property
    def last_path(self) -> Path:
        return self.get_checkpoint_path("last")

    def get_checkpoint_path(self, suffix: str) -> Path:
        """Return the path for `suffix`, which is "best", "last" or "ckpt_<epoch>"."""
        return self.checkpoint_directory / f"{self.name}_{suffix}.pth"

    def _find_checkpoint_files(self, prefix_pattern: str = "", suffix_pattern: str = "") -> list[Path]:
        pattern = rf"{prefix_pattern}{re.escape(self.name)}_(best|last|ckpt_\d+)\.pth{suffix_pattern}"
        return [path for path in self.checkpoint_directory.iterdir() if re.fullmatch(pattern, path.name, re.IGNORECASE)]

    def reserve_name(self) -> bool:
        """Create the log directory if the name has no files. mkdir is atomic, so only one of two runs gets True."""
        if self._find_checkpoint_files():
            return False
        try:
            self.log_directory.mkdir(parents=True)
        except FileExistsError:
            if not self.log_root.is_dir():
                raise
            return False
        return True

    def remove_partial_checkpoints(self) -> None:
        for path in self._find_checkpoint_files(r"\.", r"\.\d+\.part"):
            path.unlink()


@contextmanager
def lock_run_name(name: str, checkpoint_directory: Path, log_root: Path, resuming: bool) -> Iterator[RunFiles]:
    """Lock `name` if `resuming`, otherwise the first unused one of `name`, `name-2`, and so on.

    The operating system releases the lock if the process is killed.
    """
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    for candidate_name in generate_numbered_names(name):
        files = RunFiles(candidate_name, checkpoint_directory, log_root)
        lock = FileLock(checkpoint_directory / f".{candidate_name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            if resuming:
                raise InputError(
                    f"The run {name} in {checkpoint_directory} is still running. Stop it before resuming it."
                ) from None
            continue
        try:
            if resuming or files.reserve_name():
                files.remove_partial_checkpoints()
                yield files
                return
        finally:
            lock.release()
