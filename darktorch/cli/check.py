"""Check a data set, as training does before its first step."""

import argparse
import json
import logging
from pathlib import Path

from darktorch.cli.flags import add_boolean_flag, add_data_argument
from darktorch.errors import InputError
from darktorch.files import check_file_signature, normalize_path, write_text

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_data_argument(parser, "data")
    parser.add_argument(
        "--json", metavar="FILE", type=normalize_path, dest="json_file", help="write counts and problems"
    )
    parser.add_argument(
        "--manifest",
        metavar="FILE",
        type=normalize_path,
        help="write one JSON line for each image, as training reads it",
    )
    parser.add_argument("--unlabelled", choices=("skip", "background"), help="what images with no label file are")
    parser.add_argument("--img_size", help="the input size, for finding objects that are too small (default: 416)")
    add_boolean_flag(parser, "--keep_difficult", "count VOC's difficult objects (default: True)")


def run(
    data: list[str],
    json_file: Path | None = None,
    manifest: Path | None = None,
    unlabelled: str | None = None,
    img_size: str = "416",
    keep_difficult: bool = True,
) -> None:
    from darktorch.darknet.spec import parse_size
    from darktorch.datasets.dataset import load_dataset
    from darktorch.datasets.summary import summarize_dataset

    def write_report(report: object) -> None:
        if json_file:
            write_text(json_file, json.dumps(report, indent=1, ensure_ascii=False) + "\n")

    check_file_signature(json_file, rb'\{\s*"classes"')
    check_file_signature(manifest, rb'\{"split": ')
    input_size = parse_size(img_size)
    try:
        dataset = load_dataset(data, unlabelled, checks_test_split=True)
    except InputError as error:
        issue = {"kind": "unreadable_data", "file": data[0], "line": 0, "detail": str(error), "stops": True}
        write_report({"classes": [], "splits": {}, "problems": [issue]})
        raise
    summary = summarize_dataset(dataset, input_size, keep_difficult)
    write_report(summary.to_dict())
    logger.info("\n".join(filter(None, [summary.format_table(), summary.format_notes(max_examples=10)])))
    dataset.raise_on_fatal_issues()
    if manifest:
        write_text(manifest, "".join(json.dumps(record) + "\n" for record in summary.generate_manifest()))
    logger.info(f"{dataset.path} is ready for training.")
