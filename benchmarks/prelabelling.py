"""Trains on a few labelled images, pre-labels others with `--conf_thres best`, and compares with their true labels.

    python benchmarks/prelabelling.py ../shared/data/bccd/bccd.data ../shared/data/raccoon --seeds 0 1 2

Other arguments, such as `--model_def nano --epochs 100`, go to train.py. The exit status is 1 if the number of
pre-labels differs from the number of objects by more than 30% in any run.
"""

import argparse
import csv
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import print_table, start_script

from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import load_split
from darktorch.datasets.formats.yolo_text import format_yolo_labels
from darktorch.evaluation.result import EvaluationResult

MAX_COUNT_ERROR = 0.3


def copy_images(annotations: AnnotationTable, directory: Path, has_labels: bool) -> None:
    """Write the images, with their indices as stems."""
    directory.mkdir()
    for index in range(len(annotations)):
        path, size, boxes, class_ids = annotations[index]
        shutil.copyfile(path, directory / f"{index}{Path(path).suffix}")
        if has_labels:
            (directory / f"{index}.txt").write_text(format_yolo_labels(class_ids, boxes, size))


def count_labels(output_directory: Path, truth: AnnotationTable, names: list[str]) -> np.ndarray:
    """Return [image_count, 3] counts of pre-labels, objects and true positives, in review order."""
    _, labels = load_split(output_directory / "dataset", "all")
    index_by_name = {Path(path).name: index for index, path in enumerate(labels.paths)}
    (order_path,) = (output_directory / "dataset/labels").glob("model_labels_*.csv")
    counts = []
    for row in csv.DictReader(order_path.read_text("utf-8-sig").splitlines()):
        _, _, boxes, class_ids = labels[index_by_name[row["image"]]]
        detections = np.column_stack([boxes, np.ones((len(boxes), 2)), class_ids])
        result = EvaluationResult([detections], truth.select_images([int(Path(row["image"]).stem)]), names)
        counts.append([len(boxes), len(result.gt_class_ids), result.statistics[0].sum()])
    return np.array(counts, int)


def run_prelabelling(data: Path, seed: int, arguments: argparse.Namespace, train_flags: list[str]) -> np.ndarray:
    """Run train.py and detect.py on disjoint random samples of `data`, and return the result of `count_labels`."""
    dataset, annotations = load_split(data, "all")
    order = np.random.default_rng(seed).permutation(len(annotations))
    truth = annotations.select_images(order[arguments.labelled_count :][: arguments.unlabelled_count])
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        copy_images(annotations.select_images(order[: arguments.labelled_count]), directory / "data", has_labels=True)
        (directory / "data/classes.txt").write_text("\n".join(dataset.names), encoding="utf-8")
        copy_images(truth, directory / "photos", has_labels=False)
        for command in (
            ("train.py", "--data_config", "data", "--seed", seed, *train_flags),
            ("detect.py", "--image_folder", "photos", "--conf_thres", "best", "--save_labels", "--draw", False),
        ):
            with start_script(*command, cwd=directory) as process:
                process.read_until()
        return count_labels(directory / "output", truth, dataset.names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--labelled_count", type=int, default=15)
    parser.add_argument("--unlabelled_count", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments, train_flags = parser.parse_known_args()
    rows = [["Data", "Seed", "Pre-labels", "Objects", "Ratio", "F1", "Errors in the first quarter"]]
    is_within_limit = True
    for data in arguments.data:
        for seed in arguments.seeds:
            counts = run_prelabelling(data, seed, arguments, train_flags)
            label_count, object_count, true_positive_count = counts.sum(0)
            errors = counts @ [1, 1, -2]
            ratio = label_count / object_count
            is_within_limit &= abs(ratio - 1) <= MAX_COUNT_ERROR
            f1 = 2 * true_positive_count / (label_count + object_count)
            error_fraction = errors[: len(errors) // 4].sum() / max(errors.sum(), 1)
            cells = data.name, seed, label_count, object_count, f"{ratio:.2f}", f"{f1:.2f}", f"{error_fraction:.0%}"
            rows.append(list(map(str, cells)))
    print_table(*rows)
    sys.exit(0 if is_within_limit else 1)


if __name__ == "__main__":
    main()
