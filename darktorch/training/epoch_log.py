"""The summary line and the row of results.csv for each epoch."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from darktorch.evaluation.result import EvaluationResult
from darktorch.formatting import format_duration
from darktorch.training.state import TrainerState

logger = logging.getLogger(__name__)

SCORE_COLUMNS = ("mAP", "AP50-95", "precision", "recall", "f1", "best_threshold")
CSV_HEADER = ",".join(["epoch", "steps", "seconds", "lr", "loss", *SCORE_COLUMNS])
MAX_PENDING_BATCHES = 1000


@dataclass(frozen=True)
class EpochSummary:
    epoch: int  # counted from 0
    loss: float  # the mean over this process's finite batches; NaN without any
    scores: EvaluationResult | None  # None if the epoch was not evaluated


@dataclass
class EpochLog:
    """Keeps the rows in `state`, so that a resumed run rewrites the file without the epochs that it repeats."""

    state: TrainerState
    path: Path | None  # None on all but the main process
    _pending_metrics: list[Tensor] = field(default_factory=list)
    _has_write_failed: bool = False

    def record_step(self, metrics: list[Tensor]) -> None:
        """Buffer the [heads, metrics] device tensor of each micro-batch of a step."""
        self._pending_metrics += metrics
        if len(self._pending_metrics) >= MAX_PENDING_BATCHES:
            self.flush_losses()

    def flush_losses(self) -> None:
        """Add the buffered losses to `state`. This synchronizes with the device."""
        if self._pending_metrics:
            losses = torch.stack(self._pending_metrics)[..., 0].sum(1).cpu().double()
            self._pending_metrics = []
            self.state.epoch_loss_sum += float(losses[losses.isfinite()].sum())
            self.state.epoch_loss_count += int(losses.isfinite().sum())

    def record_epoch(
        self, result: EvaluationResult | None, is_best: bool, lr: float, seconds: float, epoch_count: int
    ) -> EpochSummary:
        """Log the current epoch and write its row.

        Args:
            result: Its validation result, if it was evaluated.
            is_best: Whether it was saved as the best checkpoint.
            lr: The learning rate of its last step.
            seconds: The training time of the run so far.
            epoch_count: The expected number of epochs of the run.
        """
        state = self.state
        self.flush_losses()
        loss = state.epoch_loss_sum / state.epoch_loss_count if state.epoch_loss_count else math.nan
        scores = result.get_summary() if result else {}
        cells = [
            state.epoch,
            state.step_count,
            f"{seconds:.1f}",
            f"{lr:.6g}",
            "" if math.isnan(loss) else f"{loss:.6g}",
        ]
        cells += [f"{scores[name]:.5f}" if scores else "" for name in SCORE_COLUMNS]
        # A run that ended inside this epoch and was then extended has a row for it already.
        earlier_rows = state.result_rows.partition(f"\n{state.epoch},")[0]
        state.result_rows = f"{earlier_rows}\n{','.join(map(str, cells))}"
        self._write_file()
        line = f"Epoch {state.epoch}/{epoch_count}: {format_duration(seconds)}, lr {lr:.3g}, loss {loss:.4f}"
        if scores:
            line += f", mAP {scores['mAP']:.4f}, AP50-95 {scores['AP50-95']:.4f}{' (best)' if is_best else ''}"
        logger.info(line)
        return EpochSummary(state.epoch, loss, result)

    def _write_file(self) -> None:
        """Write all rows. A failure does not abort training: on Windows, a spreadsheet locks the file that it shows."""
        if self.path is None:
            return
        try:
            self.path.write_text(f"{CSV_HEADER}{self.state.result_rows}\n", encoding="utf-8", newline="\n")
        except OSError as error:
            if not self._has_write_failed:
                logger.warning(f"{self.path} cannot be written ({error.strerror}). Every later epoch tries again.")
            self._has_write_failed = True
