"""Writers of detections: JSON Lines and CSV."""

import csv
import json
from contextlib import ExitStack
from typing import Protocol, TextIO

from darktorch.files import OutputDirectory, write_atomically
from darktorch.inference.detections import Detections
from darktorch.inference.sources import SourceFrame

DATASET_DIRECTORY = "dataset"


class Writer(Protocol):
    """Receives the detections of every image and frame, in input order."""

    def write(self, frame: SourceFrame, detections: Detections) -> None: ...


def open_output_file(directory: OutputDirectory, name: str, encoding: str, exit_stack: ExitStack) -> TextIO:
    temporary_path = exit_stack.enter_context(write_atomically(directory.reserve_path(name)))
    return exit_stack.enter_context(temporary_path.open("w", encoding=encoding, errors="backslashreplace", newline=""))


class JsonlWriter:
    """Writes detections.jsonl, with one line per image or frame."""

    def __init__(self, directory: OutputDirectory, exit_stack: ExitStack) -> None:
        self._file = open_output_file(directory, "detections.jsonl", "utf-8", exit_stack)

    def write(self, frame: SourceFrame, detections: Detections) -> None:
        position = {"page": frame.page_index, "frame": frame.frame_index, "time": frame.seconds}
        record = {"image": frame.name, **{key: value for key, value in position.items() if value is not None}}
        self._file.write(json.dumps(record | detections.to_dict()) + "\n")


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula, such as "=1+1"."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


class CsvWriter:
    """Writes detections.csv, with one row per detection. The `frame` column also holds page indices."""

    def __init__(self, directory: OutputDirectory, exit_stack: ExitStack, has_track_ids: bool) -> None:
        # Excel needs the byte order mark to read UTF-8, and the quotes in locales that split at semicolons.
        self._writer = csv.writer(
            open_output_file(directory, "detections.csv", "utf-8-sig", exit_stack), quoting=csv.QUOTE_NONNUMERIC
        )
        self._optional_columns = ["track_id"] if has_track_ids else []
        columns = ["image", "frame", "class_id", "name", "score", "x1", "y1", "x2", "y2"]
        self._writer.writerow(columns + self._optional_columns)

    def write(self, frame: SourceFrame, detections: Detections) -> None:
        position = escape_formula(frame.name), frame.page_index if frame.frame_index is None else frame.frame_index
        for detection in detections.to_dict()["detections"]:
            class_and_score = detection["class_id"], escape_formula(detection["name"]), detection["score"]
            optional_cells = map(detection.get, self._optional_columns)
            self._writer.writerow([*position, *class_and_score, *detection["box"], *optional_cells])
