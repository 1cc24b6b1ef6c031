"""Finds the images whose labels are a model's uncorrected output, and keeps them out of validation."""

import os
import re
from mmap import ACCESS_READ, mmap
from pathlib import Path

import numpy as np

from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.cache import ParseResult, parse_with_cache
from darktorch.datasets.fingerprints import ImageFingerprints
from darktorch.datasets.label_marks import MARK_KEY, MARK_PATTERN, compute_mark
from darktorch.datasets.leaks import remove_related_images
from darktorch.datasets.reading import DatasetPart
from darktorch.files import read_text

_MAX_OUTER_LEVELS = 2  # above a directory that is outside the data set's root, as in labels/train
_MAX_MARK_FILE_BYTES = 2**30


def _list_mark_files(part: DatasetPart) -> list[str]:
    """Return the files of marks in or above the directories of `part`, and in their `labels` subdirectories."""
    inventory = part.layout.inventory
    paths = (path for table in part.splits.values() for path in (*table.paths, *table.label_files) if path)
    directories = {
        ancestor
        for directory in map(Path, {path.rpartition(os.sep)[0] for path in paths})
        for level, ancestor in enumerate((directory, *directory.parents))
        if ancestor.is_relative_to(inventory.root)
        or (level <= _MAX_OUTER_LEVELS and not directory.is_relative_to(inventory.root))
    }
    directories.update(
        [path for item in directories if (path := inventory.get_listing(item).find_subdirectory("labels"))]
    )
    return [
        listing.prefix + name
        for listing in map(inventory.get_listing, directories)
        for name in listing.get_file_names(".csv")
        if name.startswith(MARK_KEY)
    ]


def _read_embedded_marks(path: str) -> list[str]:
    """Return the marks in an annotation file, in whichever field the labelling tool has exported them."""

    def search_file() -> ParseResult:
        with Path(path).open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
            return np.zeros(0), sorted({mark.decode() for mark in re.findall(MARK_PATTERN, content)})

    return parse_with_cache("marks", [path], search_file)[1]


def find_model_labelled_images(part: DatasetPart) -> set[str]:
    """Return the paths of the images whose labels match a mark. The class ids of `part` must not be merged yet."""
    texts = (read_text(path, _MAX_MARK_FILE_BYTES) for path in _list_mark_files(part))
    marks = {mark for text in texts for mark in re.findall(MARK_PATTERN.decode(), text)}
    for contents in part.contents.values():
        for label_format, label_set in contents.label_sets:
            for path in () if label_format.is_per_image else set(label_set.annotations.label_files):
                marks.update(_read_embedded_marks(path))
    paths = set()
    for table in part.splits.values() if marks else ():
        for index in range(len(table)):
            path, _, boxes, class_ids = table[index]
            # The ids identify the labels of a data set whose classes are renamed or have no names.
            class_lists = [part.names[class_id] for class_id in class_ids], class_ids.tolist()
            if any(compute_mark(path, classes, boxes) in marks for classes in class_lists):
                paths.add(path)
    return paths


def separate_model_labels(
    annotations: AnnotationTable, model_labelled_paths: set[str]
) -> tuple[AnnotationTable, AnnotationTable]:
    """Return the images with ordinary labels, and the model-labelled ones."""
    if not model_labelled_paths:
        return annotations, annotations.select_images([])
    mask = np.array([path in model_labelled_paths for path in annotations.paths], bool)
    return annotations.select_images(np.flatnonzero(~mask)), annotations.select_images(np.flatnonzero(mask))


def select_trainable_images(
    model_labelled: AnnotationTable, train: AnnotationTable, valid: AnnotationTable, fingerprints: ImageFingerprints
) -> AnnotationTable:
    """Return the `model_labelled` images that are neither identical to one of `train` nor related to one of `valid`."""
    # A model's boxes may differ from the true ones, so they must not decide whether two images are related.
    boxless = model_labelled.filter_objects(np.zeros(len(model_labelled.objects), bool))
    unrelated_mask = np.isin(model_labelled.paths, remove_related_images(boxless, valid, fingerprints).paths)
    duplicate_mask = np.isin(fingerprints.get_digests(model_labelled.paths), fingerprints.get_digests(train.paths))
    return model_labelled.select_images(np.flatnonzero(unrelated_mask & ~duplicate_mask))
