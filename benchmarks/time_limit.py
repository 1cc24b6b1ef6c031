"""Measure how train.py spends short time limits, then compare the runs with `darktorch compare`.

Arguments that this script does not know, such as --model_def, are passed to train.py.
"""

import argparse
import csv
import subprocess
import sys
import time
from pathlib import Path

from common import print_table

ROOT = Path(__file__).resolve().parents[1]


def measure_run(dataset: Path, time_limit: int, train_flags: list[str], output_directory: Path) -> list[str]:
    """Train, and return the limit, the command's wall time, the training time, epochs, evaluations and final mAP."""
    name = f"limit{time_limit}"
    flags = "--data_config", str(dataset), "--time_limit", str(time_limit), "--name", name, *train_flags
    start_time = time.monotonic()
    with (output_directory / f"{name}.log").open("w") as log:
        command = sys.executable, str(ROOT / "train.py"), *flags
        subprocess.run(command, cwd=output_directory, stdout=log, stderr=log, check=True)
    seconds = time.monotonic() - start_time
    rows = list(csv.DictReader((output_directory / "logs" / name / "results.csv").read_text().splitlines()))
    evaluation_count = sum(bool(row["mAP"]) for row in rows)
    return [
        str(time_limit),
        f"{seconds:.1f}",
        rows[-1]["seconds"],
        str(len(rows)),
        str(evaluation_count),
        rows[-1]["mAP"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--output_directory", type=Path, required=True, help="for the runs; must be new")
    parser.add_argument("--time_limits", type=int, nargs="+", default=[30, 120], help="seconds")
    arguments, train_flags = parser.parse_known_args()
    output_directory = arguments.output_directory.resolve()
    output_directory.mkdir(parents=True)
    dataset = arguments.dataset.resolve()
    rows = [measure_run(dataset, time_limit, train_flags, output_directory) for time_limit in arguments.time_limits]
    print_table(["Limit, s", "Command, s", "Until the last row, s", "Epochs", "Evaluations", "mAP"], *rows)
    run_directories = [str(output_directory / f"logs/limit{time_limit}") for time_limit in arguments.time_limits]
    subprocess.run([sys.executable, "-m", "darktorch", "compare", *run_directories], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
