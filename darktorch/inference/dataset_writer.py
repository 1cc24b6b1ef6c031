"""Writes a model's detections as a data set to correct: clean images, labels, their marks and the review order."""

import csv
import hashlib
import logging
import shutil
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from darktorch.datasets.formats import tool_imports
from darktorch.datasets.formats.tool_imports import ModelLabels, sanitize_for_xml
from darktorch.datasets.formats.yolo_text import format_yolo_labels
from darktorch.datasets.label_marks import MARK_KEY, RANK_PREFIX, compute_mark, round_boxes
from darktorch.files import OutputDirectory, write_text
from darktorch.imaging.images import load_image
from darktorch.imaging.intensity import IntensityRule
from darktorch.inference.detections import Detections
from darktorch.inference.review_order import compute_priorities, estimate_error_probabilities
from darktorch.inference.sources import SourceFrame
from darktorch.inference.writers import DATASET_DIRECTORY, escape_formula, open_output_file

logger = logging.getLogger(__name__)

_BROWSER_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_GROUP_SECONDS = 2  # the frames of a video within such an interval are redundant


class DatasetWriter:
    """Writes `dataset/`. It is reserved as a unit, because an earlier run's labels may have been corrected.

    Args:
        directory: The run's output directory.
        label_format: `yolo`, `cvat` or `label_studio`. The import files of the two tools are written outside
            `dataset/`, where they would compete with the corrected labels that are exported into it.
        class_names: The model's.
        conf_thres: The minimum score of a label.
        intensity_range: The model's, for images that are converted.
    """

    def __init__(
        self,
        directory: OutputDirectory,
        label_format: str,
        class_names: list[str],
        conf_thres: float,
        intensity_range: IntensityRule,
    ) -> None:
        self._directory = directory
        self._root = directory.reserve_path(DATASET_DIRECTORY)
        self._label_format = label_format
        self._class_names = class_names if label_format == "yolo" else list(map(sanitize_for_xml, class_names))
        self._conf_thres = conf_thres
        self._intensity_range = intensity_range
        self._used_stems = set[str]()
        self._images: list[ModelLabels] = []
        self._errors: list[dict[int, float]] = []
        self._group_keys: list[Hashable] = []
        (self._root / "images").mkdir(parents=True)
        write_text(self._root / "labels/classes.txt", "".join(f"{name}\n" for name in self._class_names))

    def _select_image_name(self, frame: SourceFrame) -> PurePosixPath:
        name = PurePosixPath(frame.name if self._label_format == "yolo" else sanitize_for_xml(frame.name))
        if frame.frame_index is not None:
            name = PurePosixPath(f"{name}_{frame.frame_index:06}.jpg")
        elif frame.page_index is not None:
            name = PurePosixPath(f"{name}_{frame.page_index:06}.png")
        elif self._label_format != "yolo" and name.suffix.lower() not in _BROWSER_SUFFIXES:
            name = PurePosixPath(f"{name}.png")
        if self._label_format == "cvat":  # CVAT's upload dialog takes files, not directories.
            name = PurePosixPath("_".join(name.parts))
        # a.jpg and a.png would share a label file, and classes.jpg would overwrite classes.txt.
        while (stem := str(name.with_suffix("")).lower()) in self._used_stems or name.stem.lower() == "classes":
            name = name.with_stem(f"{name.stem}_")
        self._used_stems.add(stem)
        return name

    def write(self, frame: SourceFrame, candidates: Detections) -> None:
        """Copy an image, and label it with the `candidates` that reach `conf_thres`. All of them affect its rank."""
        name = self._select_image_name(frame)
        image_path = self._root / "images" / name
        image_path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(frame.image, str) and frame.name.endswith(name.suffix):
            shutil.copyfile(frame.image, image_path)
        else:
            pixels = load_image(frame.image, 3, intensity_range=self._intensity_range)
            Image.fromarray(pixels).save(image_path, quality=95)
        boxes = round_boxes(candidates.boxes, candidates.size)
        mask = (candidates.scores >= self._conf_thres) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        labels = ModelLabels(
            str(name), candidates.size, boxes[mask], candidates.class_ids[mask], candidates.scores[mask]
        )
        errors = np.bincount(candidates.class_ids, estimate_error_probabilities(candidates.scores, self._conf_thres))
        self._images.append(labels)
        self._errors.append({class_id: error for class_id, error in enumerate(errors.tolist()) if error})
        if frame.seconds is None:  # Copies of an image have equal detections.
            self._group_keys.append(hashlib.sha256(candidates.boxes.tobytes()).digest())
        else:
            self._group_keys.append((frame.name, frame.seconds // _GROUP_SECONDS))

    def write_labels(self) -> None:
        """Write the marks and the labels of all images. The marks come first, so that no label is left unmarked."""
        box_counts = Counter(class_id for image in self._images for class_id in image.class_ids.tolist())
        priorities = compute_priorities(self._errors, box_counts, self._group_keys)
        order = np.argsort(-priorities, kind="stable")
        images = [self._images[index] for index in order]
        if self._label_format == "cvat":
            images = self._prefix_ranks(images)
        self._write_marks(images, priorities[order].tolist())
        with ExitStack() as exit_stack:
            if self._label_format == "cvat":
                file = open_output_file(self._directory, "cvat_annotations.xml", "utf-8", exit_stack)
                tool_imports.write_cvat_xml(file, images, self._class_names)
                text = tool_imports.format_cvat_labels(self._class_names)
                write_text(self._directory.reserve_path("cvat_labels.json"), text)
            elif self._label_format == "label_studio":
                file = open_output_file(self._directory, "label_studio_tasks.json", "utf-8", exit_stack)
                tool_imports.write_label_studio_tasks(file, images, self._class_names)
                text = tool_imports.format_label_studio_config(self._class_names)
                write_text(self._directory.reserve_path("label_studio_config.xml"), text)
            else:
                for image in images:
                    path = (self._root / "labels" / image.image_name).with_suffix(".txt")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(format_yolo_labels(image.class_ids, image.boxes, image.size))

    def _prefix_ranks(self, images: list[ModelLabels]) -> list[ModelLabels]:
        """Rename the image files so that the order of their names, which CVAT follows, is that of `images`."""
        staging_directory = (self._root / "images").rename(self._root / ".images")
        (self._root / "images").mkdir()
        renamed_images = []
        for rank, image in enumerate(images, 1):
            name = f"{RANK_PREFIX}{rank:0{len(str(len(images)))}}_{image.image_name}"
            (staging_directory / image.image_name).rename(self._root / "images" / name)
            renamed_images.append(image._replace(image_name=name))
        shutil.rmtree(staging_directory)
        return renamed_images

    def _write_marks(self, images: list[ModelLabels], priorities: list[float]) -> None:
        rows = []
        for rank, (image, priority) in enumerate(zip(images, priorities), 1):
            id_mark = compute_mark(image.image_name, image.class_ids.tolist(), image.boxes)
            marks = f"{image.compute_mark(self._class_names)} {id_mark}"
            rows.append([rank, escape_formula(image.image_name), round(priority, 3), len(image.boxes), marks])
        # With a name of its own, the file of each run is kept when several `labels` directories are copied into one.
        run_digest = hashlib.sha256(ascii(rows).encode()).hexdigest()[:6]
        name = f"labels/{MARK_KEY}_{run_digest}.csv"
        with ExitStack() as exit_stack:
            file = open_output_file(OutputDirectory(self._root), name, "utf-8-sig", exit_stack)
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerows([["rank", "image", "priority", "boxes", "marks"], *rows])
        logger.info(
            f"{self._root / name} lists the images in the order in which to correct them. Until an image is "
            "corrected, it counts as model-labelled and is not used for validation."
        )
