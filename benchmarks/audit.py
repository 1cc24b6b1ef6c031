"""Plant label errors in a copy of a data set, train on it, and measure the precision of `darktorch audit`.

Arguments that this script does not know, such as --epochs, are passed to the audit. Findings that match no planted
error may be real errors of the data set: review them on the page, whose path is printed with their ranks.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy_common import prepare_dataset
from common import REPOSITORY_ROOT, print_table, start_script

from darktorch.imaging.boxes import compute_iou, xywh_to_xyxy
from darktorch.imaging.images import get_oriented_size, open_image

KINDS = ("missing", "wrong_class", "bad_box")
SHIFT_RANGE = (0.2, 0.6)  # of a box's width and of its height
MIN_IOU = 0.5  # between a finding and the original or the changed box


class PlantedError(NamedTuple):
    image_stem: str
    kind: str
    boxes: np.ndarray  # [2, 4] xyxy fractions of the image, before and after the change


def plant_errors(label_directory: Path, fraction: float, seed: int) -> list[PlantedError]:
    """Delete, relabel or shift a random `fraction` of the rows of the YOLO label files in `label_directory`."""
    generator = random.Random(seed)
    rows_by_path = {
        path: [[float(value) for value in line.split()] for line in path.read_text().splitlines()]
        for path in sorted(label_directory.glob("*.txt"))
    }
    entries = [(path, row) for path, rows in rows_by_path.items() for row in rows]
    class_ids = sorted({row[0] for _, row in entries})
    kinds = [kind for kind in KINDS if kind != "wrong_class" or len(class_ids) > 1]
    errors = []
    for path, row in generator.sample(entries, round(fraction * len(entries))):
        original_box = row[1:5]
        kind = generator.choice(kinds)
        if kind == "wrong_class":
            row[0] = generator.choice([class_id for class_id in class_ids if class_id != row[0]])
        elif kind == "bad_box":
            for axis in (1, 2):
                offset = generator.choice((-1, 1)) * generator.uniform(*SHIFT_RANGE) * row[axis + 2]
                row[axis] += offset if 0 < row[axis] + offset < 1 else -offset
        errors.append(PlantedError(path.stem, kind, xywh_to_xyxy(np.array([original_box, row[1:5]])).clip(0, 1)))
        if kind == "missing":
            row.clear()
    for path, rows in rows_by_path.items():
        path.write_text("".join(" ".join(f"{value:g}" for value in row) + "\n" for row in rows if row))
    return errors


def match_findings(findings: list[dict], errors: list[PlantedError]) -> list[PlantedError | None]:
    """Return the planted error of each finding, or None. An error is matched by its first finding only."""
    remaining_errors = dict(enumerate(errors))
    matches = []
    for finding in findings:
        path = Path(finding["image"])
        with open_image(path) as image:
            box = np.array(finding["box"]) / np.tile(get_oriented_size(image), 2)
        ious = {
            index: compute_iou(error.boxes, box).max()
            for index, error in remaining_errors.items()
            if error.image_stem == path.stem and path.parent.name == "train"
        }
        best_index = max(ious, key=ious.__getitem__, default=-1)
        matches.append(remaining_errors.pop(best_index) if ious.get(best_index, 0) >= MIN_IOU else None)
    return matches


def print_results(findings: list[dict], errors: list[PlantedError], top_count: int) -> None:
    matches = match_findings(findings, errors)
    top_matches = matches[:top_count]
    planted_counts = Counter(error.kind for error in errors)
    top_counts = Counter(error.kind for error in top_matches if error)
    found_counts = Counter(error.kind for error in matches if error)
    print_table(
        ["Kind", "Planted", f"In the first {top_count}", f"In all {len(findings)}"],
        *([kind, *(str(counts[kind]) for counts in (planted_counts, top_counts, found_counts))] for kind in KINDS),
    )
    same_kind_count = sum(error.kind == finding["kind"] for error, finding in zip(top_matches, findings) if error)
    print(f"{top_counts.total()} of the first {len(top_matches)} are planted; {same_kind_count} have the planted kind.")
    print("Ranks to review:", *(rank for rank, error in enumerate(top_matches, 1) if error is None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("dataset", type=Path, help="a data set with a validation split; it is copied")
    parser.add_argument("--output_directory", type=Path, required=True, help="for the copy and the runs; must be new")
    parser.add_argument("--model_def", default="small")
    parser.add_argument("--train_seconds", type=int, default=300, help="the time limit of the audited model")
    parser.add_argument("--error_fraction", type=float, default=0.05)
    parser.add_argument("--top_count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the planted errors")
    arguments, audit_flags = parser.parse_known_args()
    output_directory = arguments.output_directory.resolve()
    output_directory.mkdir(parents=True)
    data_config = prepare_dataset("data", output_directory, arguments.dataset)
    errors = plant_errors(data_config.parent / "labels/train", arguments.error_fraction, arguments.seed)
    train_flags = "--data_config", data_config, "--model_def", arguments.model_def, "--name", "noisy"
    with start_script("train.py", *train_flags, "--time_limit", arguments.train_seconds, cwd=output_directory) as run:
        run.read_until()
    command = "audit", data_config, "--weights_path", "checkpoints/noisy_best.pth", "--json", "findings.json"
    environment = {"PYTHONPATH": str(REPOSITORY_ROOT), "PYTHONSAFEPATH": "1"}
    with start_script(
        "darktorch/__main__.py", *command, *audit_flags, cwd=output_directory, environment=environment
    ) as run:
        print(run.read_until(), f"The audit took {run.elapsed_seconds:.0f} s in {output_directory}.", sep="")
    print_results(json.loads((output_directory / "findings.json").read_text()), errors, arguments.top_count)


if __name__ == "__main__":
    main()
