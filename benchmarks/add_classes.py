"""Add the classes of a data set to a pretrained model, and measure what the old classes keep and the new ones reach.

Arguments that this script does not know, such as --img_size, are passed to train.py.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import SHARED_DIRECTORY, print_table, start_script

RUN_FLAGS = {
    "plain": (),
    "added": ("--add_classes",),
    "unpreserved": ("--add_classes", "--preserve_classes", "False"),
}


def run_script(script: str, *arguments: object, directory: str) -> str:
    with start_script(script, *arguments, cwd=directory) as process:
        return process.read_until()


def measure_map(weights_path: Path, *arguments: object, directory: str) -> float:
    """Return the mAP50 that test.py gives `weights_path` with `arguments`."""
    with tempfile.TemporaryDirectory() as output_directory:
        scores_path = Path(output_directory, "scores.json")
        output_flags = "--json", scores_path, "--output", Path(output_directory, "report")
        run_script("test.py", "--weights_path", weights_path, *arguments, *output_flags, directory=directory)
        return json.loads(scores_path.read_text())["mAP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("dataset", type=Path, nargs="?", default=SHARED_DIRECTORY / "data/raccoon", help="new classes")
    parser.add_argument("--old_dataset", type=Path, default=SHARED_DIRECTORY / "data/coco80", help="only for scoring")
    default_weights = SHARED_DIRECTORY / "weights/yolo-fastest-1.1-coco/yolo-fastest-1.1.weights"
    parser.add_argument("--pretrained_weights", type=Path, default=default_weights)
    parser.add_argument("--time_limit", type=int, default=300, help="seconds for each run")
    parser.add_argument("--runs", nargs="+", choices=RUN_FLAGS, default=["plain", "added"])
    arguments, train_flags = parser.parse_known_args()
    pretrained_path = arguments.pretrained_weights.resolve()
    old_data_flags = "--data_config", arguments.old_dataset.resolve(), "--split", "all"
    train_flags += ["--pretrained_weights", pretrained_path, "--data_config", arguments.dataset.resolve()]
    train_flags += ["--time_limit", arguments.time_limit]
    with tempfile.TemporaryDirectory() as directory:
        starting_map = measure_map(pretrained_path, *old_data_flags, directory=directory)
        rows = [["pretrained", "", f"{starting_map:.3f}", "100%"]]
        for name in arguments.runs:
            output = run_script("train.py", *train_flags, *RUN_FLAGS[name], "--name", name, directory=directory)
            print(*(f"{name}: {line}\n" for line in output.splitlines() if "without labels" in line), sep="", end="")
            best_path = Path(directory, f"checkpoints/{name}_best.pth")
            row = [name, f"{measure_map(best_path, directory=directory):.3f}", "", ""]
            if name != "plain":
                old_map = measure_map(best_path, *old_data_flags, directory=directory)
                row[2:] = f"{old_map:.3f}", f"{old_map / starting_map:.0%}"
            rows.append(row)
    print_table(["Model", "mAP50 on the new data", "mAP50 on the old data", "Retained"], *rows)


if __name__ == "__main__":
    main()
