"""Rank suspected label errors, and write a page of crops to review. The data set is never changed."""

import argparse
import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from darktorch.cli.flags import add_data_argument, add_weights_flags, find_default_weights
from darktorch.files import OutputDirectory, check_file_signature, normalize_path, write_text
from darktorch.formatting import format_count

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser, "data_config")
    add_weights_flags(parser, suffixes=".pth or .weights")
    parser.add_argument("--json", metavar="FILE", type=normalize_path, dest="json_file", help="write all findings")
    parser.add_argument("--output", metavar="DIR", type=normalize_path, help="for the page (default: output/audit)")
    parser.add_argument("--max_crops", type=int, help="findings on the page (default: 300)")
    parser.add_argument("--unlabelled", choices=("skip", "background"), help="what images with no label file are")
    parser.add_argument("--folds", type=int, help="cross-validation folds for the model's training images (default: 2)")
    parser.add_argument("--fold_model_def", help="the network of the fold models (default: that of --weights_path)")
    parser.add_argument(
        "--time_limit", type=float, help="seconds for the training of all folds (default: 600, or none with --epochs)"
    )
    parser.add_argument("--epochs", type=int, help="the maximum for each fold (default: 100)")
    parser.add_argument("--device", help="cpu, mps, cuda or cuda:N (default: the fastest)")


def run(json_file: Path | None = None, **options: Any) -> None:
    check_file_signature(json_file, rb'\[\s*(\]\s*$|\{"kind": )')
    options["weights_path"] = options.get("weights_path") or find_default_weights()
    from darktorch.audit.api import audit

    if json_file:
        json_file.parent.mkdir(parents=True, exist_ok=True)  # An invalid path fails before the training.
    result = audit(**options)
    for source in result.sources:
        if source.label_count:
            logger.info(
                f"AP50 of {source.model_name} on {format_count(source.image_count, 'image')}: {source.ap50:.3f}"
            )
    if json_file:
        lines = (json.dumps(finding.to_dict(), ensure_ascii=False) for finding in result.findings)
        write_text(OutputDirectory(json_file.parent).reserve_path(json_file.name), "[\n" + ",\n".join(lines) + "\n]\n")
    counts = Counter(finding.kind for finding in result.findings)
    details = "".join(f"; {count:,} {kind}" for kind, count in counts.most_common())
    logger.info(f"{format_count(len(result.findings), 'finding')}{details}. The page is {result.page_path}.")
