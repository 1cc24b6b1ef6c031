"""Train `small` on COCO from an ImageNet backbone, and write the result in the form of the bundled weights.

Arguments that this script does not know are passed to train.py, and override the recipe. An interrupted run continues
when the command is repeated.
"""

import argparse
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import timm
import torch
import yaml

from darktorch.metadata import load_class_names
from darktorch.model.checkpoint import save_checkpoint
from darktorch.model.loading import load_model
from darktorch.model.network import Darknet
from pretraining.imagenet import copy_backbone

ROOT = Path(__file__).resolve().parents[1]
NETWORK_NAME = "small"
CLASSIFIER_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"
BACKBONE_LAYER_COUNT = 55
TRAIN_FLAGS = (
    # The images are stored stretched to squares. Stretching most of them back gives a typical aspect ratio.
    *("--img_size", "352x256", "--stretch", "0.75"),
    *("--freeze", "5", "--lr", "0.005", "--batch_size", "8", "--gradient_accumulations", "2", "--time_limit", "5400"),
)


def write_data_config(coco_directory: Path, path: Path) -> None:
    descriptor = {
        "path": str(coco_directory.resolve()),
        "train": "images/train2017",
        "val": "images/val2017",
        "names": load_class_names(ROOT / "data/coco.names", 80),
    }
    path.write_text(yaml.safe_dump(descriptor), encoding="utf-8")


def write_initial_weights(path: Path) -> None:
    network = Darknet(NETWORK_NAME)
    copy_backbone(timm.create_model(CLASSIFIER_NAME, pretrained=True), network, BACKBONE_LAYER_COUNT)
    network.save_darknet_weights(path, BACKBONE_LAYER_COUNT)


def write_bundled_weights(checkpoint_path: Path, output_path: Path) -> None:
    """Store the weights in float16 at the cfg's input size, without the run's paths, settings and image record."""
    model = load_model(checkpoint_path)
    network = Darknet(NETWORK_NAME)
    network.load_state_dict(model.network.state_dict())
    network.seen = model.network.seen
    model = replace(model, network=network, dataset_path=None, run_metadata={}, image_record=None)
    save_checkpoint(output_path, model, half=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pretraining", description=__doc__, allow_abbrev=False)
    parser.add_argument("coco_directory", type=Path, help="has images/ and labels/, each with train2017 and val2017")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--process_count", type=int, default=torch.cuda.device_count() or 2)
    arguments, extra_flags = parser.parse_known_args()
    output_directory = arguments.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    last_path = output_directory / f"checkpoints/{NETWORK_NAME}_last.pth"
    if last_path.exists():
        flags = ["--resume", str(last_path)]
    else:
        weights_name = f"{NETWORK_NAME}.conv.{BACKBONE_LAYER_COUNT}"
        write_data_config(arguments.coco_directory, output_directory / "coco.yaml")
        write_initial_weights(output_directory / weights_name)
        flags = ["--model_def", NETWORK_NAME, "--pretrained_weights", weights_name, "--data_config", "coco.yaml"]
        flags += TRAIN_FLAGS
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={arguments.process_count}"]
    thread_count = max(1, torch.get_num_threads() // arguments.process_count)
    subprocess.run(
        [*launcher, ROOT / "train.py", *flags, *extra_flags],
        cwd=output_directory,
        env=os.environ | {"OMP_NUM_THREADS": str(thread_count)},
        check=True,
    )
    write_bundled_weights(last_path, output_directory / f"{NETWORK_NAME}.pth")


if __name__ == "__main__":
    main()
