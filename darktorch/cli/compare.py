"""Compare training runs. Their best checkpoints are scored on the same images, with the first as the baseline."""

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from darktorch.files import check_file_signature, normalize_path, write_text

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's name, its log directory or a checkpoint")
    parser.add_argument("--checkpoint_dir", help="the directory of the named runs' checkpoints (default: checkpoints)")
    help_text = "the data set; several are merged (default: the one that all runs were trained on)"
    parser.add_argument("--data_config", nargs="+", action="extend", help=help_text)
    parser.add_argument("--split", choices=("valid", "test"), help="which images (default: valid)")
    parser.add_argument("--unlabelled", choices=("skip", "background"), help="what images with no label file are")
    parser.add_argument("--device", help="cpu, mps, cuda or cuda:N (default: the fastest)")
    parser.add_argument("--json", metavar="FILE", type=normalize_path, dest="json_file", help="write the comparison")


def run(json_file: Path | None = None, **options: Any) -> None:
    check_file_signature(json_file, rb'\{\s*"runs"')
    from darktorch.training.comparison import compare_runs

    comparison = compare_runs(**options)
    logger.info(comparison.format_text())
    if json_file:
        write_text(json_file, json.dumps(comparison.to_dict(), indent=1, ensure_ascii=False) + "\n")
