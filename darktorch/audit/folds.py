"""Grouped cross-validation folds, written as temporary data sets that refer to the original image files."""

import json
import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from darktorch.datasets.annotations import CROWD, OBJECT_DTYPE, AnnotationTable
from darktorch.files import write_text

logger = logging.getLogger(__name__)

NO_FOLD = -1
_MAX_VALIDATION_IMAGES = 8


def assign_folds(group_ids: np.ndarray, held_out_mask: np.ndarray, fold_count: int) -> np.ndarray:
    """Return the [image_count] fold index of each image, or NO_FOLD outside `held_out_mask`.

    Each group goes to the smallest fold, largest groups first. A group with more images than one fold's share, such
    as a single video, is divided into consecutive ranges.

    Args:
        group_ids: [image_count] ids that are equal for near-duplicates. The images must be sorted by path.
        held_out_mask: [image_count] mask of the images that need a fold.
        fold_count: The maximum number of folds. With fewer images, the indices that occur are consecutive from 0.
    """
    image_indices = np.flatnonzero(held_out_mask)
    fold_size = math.ceil(len(image_indices) / fold_count)
    indices_by_group: dict[int, list[int]] = {}
    for index in image_indices.tolist():
        indices_by_group.setdefault(int(group_ids[index]), []).append(index)
    parts: list[np.ndarray] = []
    for indices in indices_by_group.values():
        if len(indices) > fold_size:
            logger.warning(
                f"{len(indices):,} images are near-duplicates of each other, which is more than one fold holds. They "
                "are divided in file name order, so an error that repeats in all of them can go unreported."
            )
        parts += np.array_split(indices, math.ceil(len(indices) / fold_size))
    fold_indices = np.full(len(group_ids), NO_FOLD)
    fold_sizes = np.zeros(fold_count, np.int64)
    for part in sorted(parts, key=len, reverse=True):
        fold_indices[part] = fold_index = fold_sizes.argmin()
        fold_sizes[fold_index] += len(part)
    return fold_indices


def _write_coco_file(path: Path, annotations: AnnotationTable, names: list[str]) -> None:
    images = [
        {"id": index, "file_name": image_path, "width": width, "height": height}
        for index, (image_path, (width, height)) in enumerate(zip(annotations.paths, annotations.sizes.tolist()))
    ]
    columns = (annotations.objects[name].tolist() for name in ("image", "class_id", "box", "flag"))
    objects = [
        {"image_id": image_index, "category_id": class_id, "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": flag == CROWD}
        for image_index, class_id, (x1, y1, x2, y2), flag in zip(*columns)
    ]
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(names)]
    write_text(path, json.dumps({"images": images, "categories": categories, "annotations": objects}))


def write_fold_dataset(directory: Path, train: AnnotationTable, held_out: AnnotationTable, names: list[str]) -> Path:
    """Write a data set that trains on `train`, and return its path.

    Training requires a validation split with boxes, but its scores are not used. It has a few images of `held_out`,
    each with one placeholder box, so that the run reads no held-out label.
    """
    valid = held_out.select_images(np.arange(min(len(held_out), _MAX_VALIDATION_IMAGES)))
    objects = np.zeros(len(valid), OBJECT_DTYPE)
    objects["image"] = np.arange(len(valid))
    objects["box"][:, 2:] = valid.sizes
    _write_coco_file(directory / "train.json", train, names)
    _write_coco_file(directory / "valid.json", replace(valid, objects=objects), names)
    write_text(path := directory / "fold.data", "train=train.json\nvalid=valid.json\n")
    return path
