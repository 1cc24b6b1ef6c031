"""Flags and argument types that several commands share."""

import argparse
import logging
from pathlib import Path
from typing import Any

from darktorch.errors import InputError

logger = logging.getLogger(__name__)

_TRUE_WORDS = ("true", "yes", "on")
_FALSE_WORDS = ("false", "no", "off")


def parse_boolean(text: str) -> bool:
    if text.lower() not in (*_TRUE_WORDS, *_FALSE_WORDS, "0", "1"):
        raise argparse.ArgumentTypeError(f"expected True or False, not {text!r}")
    return text.lower() in (*_TRUE_WORDS, "1")


def parse_float_or_boolean(text: str) -> float | bool:
    """Parse a number, or a boolean: True selects the default value and False disables the option."""
    return parse_boolean(text) if text.lower() in (*_TRUE_WORDS, *_FALSE_WORDS) else float(text)


def add_boolean_flag(parser: argparse.ArgumentParser, name: str, help_text: str, **options: Any) -> None:
    parser.add_argument(
        name, type=parse_boolean, nargs="?", const=True, metavar="True|False", help=help_text, **options
    )


def add_model_def_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model_def", help="the cfg of a .weights file (default: the one beside it, else yolov3.cfg)")


def add_data_argument(parser: argparse.ArgumentParser, name: str) -> None:
    """Add the positional data set paths, which are stored under `name`."""
    parser.add_argument(
        name,
        metavar="DATA",
        nargs="+",
        help="a .data file, a data.yaml, an annotation file or a directory; several are merged by class name",
    )


def add_weights_flags(
    parser: argparse.ArgumentParser, *aliases: str, suffixes: str = ".pth, .weights, .onnx, .xml or .param"
) -> None:
    default = "(default: weights/yolov3.weights, else the newest checkpoints/*_best.pth)"
    parser.add_argument("--weights_path", *aliases, help=f"a {suffixes} file {default}")
    add_model_def_flag(parser)
    parser.add_argument("--class_path", help="the class names of a .weights file, one on each line")


def parse_size_or_boolean(text: str) -> str | bool:
    """Parse a tile size, or a boolean: True selects the default size and False disables tiling."""
    return parse_boolean(text) if text.lower() in (*_TRUE_WORDS, *_FALSE_WORDS) else text


def add_resize_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--img_size", help="the input size: 416, or 640x352 with the width first (default: the cfg's)")
    add_boolean_flag(
        parser, "--letterbox", "keep the aspect ratio with the least padding, or stretch (default: as trained)"
    )


def add_detection_flags(parser: argparse.ArgumentParser) -> None:
    add_resize_flags(parser)
    help_text = "work on overlapping tiles of this many pixels (default size: as trained, else the input size)"
    parser.add_argument("--tile", type=parse_size_or_boolean, nargs="?", const=True, metavar="SIZE", help=help_text)
    parser.add_argument("--max_detections", type=int, help="the maximum number of detections per image (default: 3000)")
    parser.add_argument("--batch_size", type=int, help="images in one forward pass")
    parser.add_argument("--n_cpu", type=int, help="threads that load images")
    parser.add_argument("--device", help="cpu, mps, cuda or cuda:N (default: the fastest)")
    add_boolean_flag(parser, "--half", "compute in float16 on a GPU")


def find_default_weights() -> Path:
    """Return weights/yolov3.weights if it exists, else the newest checkpoints/*_best.pth."""
    published_path = Path("weights/yolov3.weights")
    checkpoint_paths = list(Path("checkpoints").glob("*_best.pth"))
    if not published_path.is_file() and not checkpoint_paths:
        raise InputError(
            "There are no weights to use. Give --weights_path, train a network, or run `darktorch download yolov3`."
        )
    path = published_path if published_path.is_file() else max(checkpoint_paths, key=lambda file: file.stat().st_mtime)
    logger.info(f"Using {path}. --weights_path gives other weights.")
    return path
