"""Builders for small cfgs and data sets, and helpers that run the commands and read their output."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from darktorch.cli.main import main
from darktorch.datasets.annotations import OBJECT_DTYPE, AnnotationTable

ROOT = Path(__file__).parents[1]
NAMES = ["red", "green", "blue"]


def make_conv_section(filters, size=3, stride=1, activation="leaky"):
    norm = "batch_normalize=1\n" if activation != "linear" else ""
    return f"[convolutional]\n{norm}filters={filters}\nsize={size}\nstride={stride}\npad=1\nactivation={activation}\n\n"


def make_small_cfg(classes=3, width=64, height=64, net="", channels=3, extra=""):
    """Return a cfg with two heads, at strides 16 and 8. Their last convolutions are layers 4 and 8."""

    def make_yolo_head(mask):
        yolo = f"[yolo]\nmask={mask}\nanchors=8,8, 14,14, 22,22, 36,36\nnum=4\nclasses={classes}\n\n"
        return make_conv_section(2 * (5 + classes), 1, activation="linear") + yolo

    return (
        f"[net]\nwidth={width}\nheight={height}\nchannels={channels}\n{net}\n"
        + "".join(make_conv_section(filters, stride=2) for filters in (8, 16, 24, 32))
        + make_yolo_head("2,3")
        + "[route]\nlayers=2\n\n"
        + extra
        + make_conv_section(24)
        + make_yolo_head("0,1")
    )


def make_multibox_head(scales):
    return make_conv_section(24, activation="linear") + f"[multibox]\nclasses=3\nscales={scales}\nratios=1,2,0.5\n"


SSD_CFG = (
    "[net]\nwidth=64\nheight=64\nletter_box=0\nbatch=4\nepochs=2\nssd_crops=1\n"
    + "".join(make_conv_section(filters, stride=2) for filters in (8, 16, 24, 32))
    + make_multibox_head(0.5)
    + "[route]\nlayers=2\n"
    + make_conv_section(24)
    + make_multibox_head(0.3)
)


def write_file(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_image(path, size=(80, 60), seed=0, boxes=(), **save_options):
    """Write a noise image with a rectangle in the class's color for each (class_id, x1, y1, x2, y2)."""
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 60, (size[1], size[0], 3), np.uint8))
    for class_id, x1, y1, x2, y2 in boxes:
        ImageDraw.Draw(image).rectangle(
            (x1, y1, x2 - 1, y2 - 1), tuple(255 * (channel == class_id) for channel in range(3))
        )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **save_options)
    return Path(path)


def make_boxes(image_index):
    """Return two boxes, one in each half of an 80 × 60 image."""
    rng = np.random.default_rng(image_index)
    boxes = []
    for half in range(2):
        width, height = rng.integers(14, 34, 2).tolist()
        left = int(40 * half + rng.integers(40 - width))
        top = int(rng.integers(60 - height))
        boxes.append(((image_index + half) % 3, left, top, left + width, top + height))
    return boxes


def make_yolo_labels(boxes, size=(80, 60)):
    width, height = size
    return "".join(
        f"{class_id} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
        f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
        for class_id, x1, y1, x2, y2 in boxes
    )


def make_voc_xml(boxes, size=(80, 60), extra=""):
    objects = "".join(
        f"<object><name>{NAMES[class_id]}</name>{extra}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for class_id, x1, y1, x2, y2 in boxes
    )
    return f"<annotation>\n<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>\n"


def make_coco_json(image_indices):
    boxes = [(image_index, *box) for image_index in image_indices for box in make_boxes(image_index)]
    return {
        "images": [
            {"id": 100 - image_index, "file_name": f"{image_index:03}.png", "width": 80, "height": 60}
            for image_index in image_indices
        ],
        "categories": [{"id": 7 * class_id + 1, "name": name} for class_id, name in enumerate(NAMES)],
        "annotations": [
            {
                "id": index + 1,
                "image_id": 100 - image_index,
                "category_id": 7 * class_id + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for index, (image_index, class_id, x1, y1, x2, y2) in enumerate(boxes)
        ],
    }


def write_dataset(directory="set", dataset_format="darknet", train_count=8, valid_count=3):
    """Write the same images and boxes in any format, and return the path for --data_config."""
    directory = Path(directory)
    splits = {"train": range(train_count), "val": range(train_count, train_count + valid_count)}
    for split, image_indices in splits.items():
        images = {"darknet": "images", "yaml": f"{split}/images", "voc": "JPEGImages", "coco": f"{split}2017"}[
            dataset_format
        ]
        for image_index in image_indices:
            write_image(directory / images / f"{image_index:03}.png", seed=image_index, boxes=make_boxes(image_index))
            if dataset_format == "voc":
                write_file(directory / f"Annotations/{image_index:03}.xml", make_voc_xml(make_boxes(image_index)))
            elif dataset_format != "coco":
                write_file(
                    directory / images.replace("images", "labels") / f"{image_index:03}.txt",
                    make_yolo_labels(make_boxes(image_index)),
                )
        if dataset_format == "darknet":
            write_file(
                directory / f"{split}.txt", "".join(f"images/{image_index:03}.png\n" for image_index in image_indices)
            )
        elif dataset_format == "voc":
            write_file(
                directory / f"ImageSets/Main/{split}.txt",
                "".join(f"{image_index:03}\n" for image_index in image_indices),
            )
        elif dataset_format == "coco":
            write_file(directory / f"annotations/instances_{split}2017.json", json.dumps(make_coco_json(image_indices)))
    if dataset_format in ("darknet", "voc"):
        write_file(directory / "set.names", "\n".join(NAMES) + "\n")
    if dataset_format == "darknet":
        return write_file(directory / "set.data", "classes=3\ntrain=train.txt\nvalid=val.txt\nnames=set.names\n")
    if dataset_format == "yaml":
        return write_file(
            directory / "data.yaml", f"train: ../train/images\nval: ../val/images\nnc: 3\nnames: {NAMES}\n"
        )
    return directory


def make_uniform_annotations(image_side=64, object_side=32, image_count=1000):
    objects = np.zeros(image_count, OBJECT_DTYPE)
    objects["image"] = np.arange(image_count)
    objects["box"] = 0, 0, object_side, object_side
    return AnnotationTable([""] * image_count, np.full((image_count, 2), image_side), objects, [], [])


def run_cli(*arguments):
    """Run a command in this process and return its exit status."""
    return main([str(argument) for argument in arguments])


def make_script_command(name, *arguments):
    return [sys.executable, str(ROOT / name), *map(str, arguments)]


def run_script(name, *arguments, **options):
    return subprocess.run(make_script_command(name, *arguments), capture_output=True, text=True, timeout=200, **options)


def load_checkpoint(path):
    return torch.load(path, weights_only=True)


def are_state_dicts_equal(first, second):
    keys = [key for key, tensor in first.items() if tensor.is_floating_point()]
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in keys)


def read_events(directory):
    return EventAccumulator(str(directory), size_guidance={"scalars": 0}).Reload()


def read_scalars(directory, tag):
    return [(event.step, event.value) for event in read_events(directory).Scalars(tag)]


def read_detections(directory="output"):
    lines = map(json.loads, (Path(directory) / "detections.jsonl").read_text().splitlines())
    return {line["image"]: line for line in lines}
