"""Find objects in images and videos. Writes them with their boxes drawn, and detections.jsonl."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from darktorch.cli.flags import add_boolean_flag, add_detection_flags, add_weights_flags, find_default_weights
from darktorch.files import normalize_path


def parse_threshold(text: str) -> float | str:
    return "best" if text.lower() == "best" else float(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image_folder",
        help="a directory, image, video, quoted glob, camera index, or RTSP or HTTP URL (default: data/samples)",
    )
    add_weights_flags(parser, "--checkpoint_model")
    parser.add_argument("--conf_thres", type=parse_threshold, help="the minimum score, or `best` (default: 0.25)")
    parser.add_argument("--nms_thres", type=float, help="the IoU above which a box is suppressed (default: 0.45)")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="keep only these, by name or class id")
    add_detection_flags(parser)
    parser.add_argument("--output", type=normalize_path, help="the directory for the results (default: output)")
    add_boolean_flag(parser, "--draw", "write the images with their boxes drawn (default: True)")
    add_boolean_flag(parser, "--save_csv", "also write detections.csv")
    add_boolean_flag(parser, "--save_labels", "also write a data set of the images with YOLO label files, in dataset/")
    parser.add_argument(
        "--label_format",
        choices=("yolo", "cvat", "label_studio"),
        help="implies --save_labels, with labels for this tool to import (default: yolo)",
    )
    add_boolean_flag(parser, "--track", "give each object of a video a track_id")
    parser.add_argument(
        "--count_line", metavar="X1,Y1,X2,Y2", help="track, and count the objects that cross this line (in pixels)"
    )
    parser.add_argument(
        "--max_unreadable", type=float, help="stop if more than this fraction of the images is corrupt (default: 0.1)"
    )
    parser.add_argument(
        "--reconnect_timeout", type=float, help="seconds for which a lost stream or camera is retried (default: 60)"
    )


def run(image_folder: str = "data/samples", output: Path = Path("output"), **options: Any) -> int:
    weights = options.pop("weights_path", None) or find_default_weights()
    from darktorch.inference.counting import parse_count_line
    from darktorch.inference.detector import Detector
    from darktorch.inference.runner import DetectionRunner, RunOptions
    from darktorch.inference.sources import list_inputs

    if "count_line" in options:
        options["count_line"] = parse_count_line(options["count_line"])
    option_names = [field.name for field in fields(RunOptions) if field.name in options]
    run_options = RunOptions(**{name: options.pop(name) for name in option_names})
    inputs = list_inputs(image_folder, output)
    detector = Detector(weights, **options)
    if "n_cpu" not in options:  # Decoding, drawing and encoding would otherwise leave all cores but one idle.
        detector.worker_count = max(detector.worker_count, 2)
    return DetectionRunner(detector, inputs, output, run_options).run()
