"""Loads one or several data sets as the splits that training and testing use."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from darktorch.datasets.accounting import Exclusion, FileAccountant, LabelSource, list_label_sources
from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.descriptors import DatasetLayout
from darktorch.datasets.discovery import find_layout
from darktorch.datasets.fingerprints import ImageFingerprints
from darktorch.datasets.image_record import ImageRecord
from darktorch.datasets.inventory import get_common_parts
from darktorch.datasets.issues import Issue, format_issues
from darktorch.datasets.leaks import MAX_COMPARED_IMAGES, find_leaks, remove_related_images
from darktorch.datasets.merging import merge_classes
from darktorch.datasets.model_labels import find_model_labelled_images, select_trainable_images, separate_model_labels
from darktorch.datasets.probe import probe_images
from darktorch.datasets.reading import (
    DatasetPart,
    concatenate_sorted,
    create_unlabelled_table,
    list_split_images,
    read_part,
)
from darktorch.datasets.splits import create_holdout_split, remove_validation_duplicates
from darktorch.errors import InputError
from darktorch.files import PathLike

logger = logging.getLogger(__name__)

type DatasetInput = PathLike | DatasetLayout | Sequence[PathLike | DatasetLayout]

# The fingerprint shows that a resumed run has the labels it started with, so these issues do not stop it.
_ISSUES_ACCEPTED_ON_RESUME = (
    "mostly_unlabelled",
    "conflicting_labels",
    "ambiguous_image",
    "many_unreadable",
    "mostly_empty_boxes",
)


@dataclass
class DatasetIndex:
    """The class names, annotations and issues of a data set. It contains no pixel data."""

    path: Path  # of the first data set, if several are merged
    names: list[str]
    splits: dict[str, AnnotationTable]
    issues: list[Issue]
    has_class_names: bool = True  # false if `names` are placeholders: "0", "1", ...
    category_ids: dict[int, int | str] = field(default_factory=dict)  # COCO category id by class id
    fingerprint: str = ""  # hash of the names, image contents and objects; independent of the root directory
    has_splits: bool = True  # false if a validation split is held out for training
    image_fingerprints: ImageFingerprints = field(default_factory=ImageFingerprints)
    # The training images that `unlabelled="skip"` leaves out, without those related to validation images.
    unlabelled: AnnotationTable = field(default_factory=lambda: concatenate_sorted([]))
    model_labelled: set[str] = field(default_factory=set)  # the paths of the images with uncorrected model labels
    root: Path = Path()  # the directory that reports give paths relative to
    sources: list[LabelSource] = field(default_factory=list)  # filled by `load_dataset`, like `exclusions`
    exclusions: list[Exclusion] = field(default_factory=list)

    def raise_on_fatal_issues(self) -> None:
        """Raise one InputError that lists all fatal issues, if there are any."""
        if fatal_issues := [issue for issue in self.issues if issue.is_fatal]:
            raise InputError(f"{self.path} has errors that must be fixed before use.\n{format_issues(fatal_issues)}")


def _find_layouts(paths: DatasetInput) -> list[DatasetLayout]:
    layouts = list(map(find_layout, [paths] if isinstance(paths, str | os.PathLike | DatasetLayout) else paths))
    if not layouts:
        raise InputError("data_config is empty. Pass the path of at least one data set.")
    for layout in layouts:
        for split, references in layout.absent_splits.items():
            if split == "valid":
                logger.warning(f"{references[0].location}: {references[0].text} does not exist, so it is ignored.")
    return list({layout.path: layout for layout in layouts}.values())


def _create_index(parts: list[DatasetPart]) -> DatasetIndex:
    """Return an index without splits, after giving `parts` common class ids."""
    model_labelled = {path for part in parts for path in find_model_labelled_images(part)}
    names, issues = merge_classes(parts)
    issues += [Issue("model_labels", path) for path in sorted(model_labelled)]
    roots = [part.layout.inventory.root for part in parts]
    return DatasetIndex(
        parts[0].layout.path,
        names,
        {},
        list(dict.fromkeys([*(issue for part in parts for issue in part.issues), *issues])),
        has_class_names=parts[0].has_class_names,
        category_ids=parts[0].category_ids,
        image_fingerprints=ImageFingerprints({path: digest for part in parts for path, digest in part.digests.items()}),
        model_labelled=model_labelled,
        root=Path(*get_common_parts(*roots)),
    )


def _join_tables(tables: list[AnnotationTable]) -> AnnotationTable:
    return tables[0] if len(tables) == 1 else concatenate_sorted(tables)


def _deduplicate_images(annotations: AnnotationTable) -> AnnotationTable:
    """Keep the first entry of each image. A list may repeat an image to oversample it, but it is scored once."""
    first_indices: dict[tuple[str, int | str | None], int] = {}
    for index, key in enumerate(zip(annotations.paths, annotations.image_ids)):
        first_indices.setdefault(key, index)
    return annotations.select_images(list(first_indices.values()))


def _exclude_model_labels(dataset: DatasetIndex, annotations: AnnotationTable) -> AnnotationTable:
    """Return the images of `annotations` that may be scored. It is a fatal issue if model labels leave no object."""
    annotations, _ = separate_model_labels(annotations, dataset.model_labelled)
    if dataset.model_labelled and not len(annotations.objects):
        dataset.issues.append(Issue("only_model_labels", str(dataset.path)))
    return annotations


def _compute_fingerprint(dataset: DatasetIndex) -> str:
    """Hash the names, images and objects. Resume state stores the result, so the algorithm must not change."""
    hasher = hashlib.sha256(repr(dataset.names).encode())
    for annotations in dataset.splits.values():
        hasher.update(dataset.image_fingerprints.get_digests(annotations.paths).tobytes())
        for column in ("image", "class_id", "box", "flag"):
            hasher.update(annotations.objects[column].tobytes())
    return hasher.hexdigest()


def _probe_additional_images(dataset: DatasetIndex, paths: list[str]) -> AnnotationTable:
    """Return a table of readable images that are outside the splits, and add their digests to `dataset`."""
    probes, _ = probe_images(paths)
    for path, digest in zip(paths, probes["digest"].tolist()):
        dataset.image_fingerprints.digests.setdefault(path, digest)
    return concatenate_sorted([create_unlabelled_table(paths, probes["size"])])


def _read_training_splits(layout: DatasetLayout, unlabelled: str | None) -> DatasetPart:
    part = read_part(layout, [split for split in ("train", "valid", "test") if split in layout.splits][:2], unlabelled)
    if len(part.splits) > 1 and list(part.splits) != ["train", "valid"]:
        logger.warning("The {} split is used for training and the {} split for validation.".format(*part.splits))
    return part


def _account_for_files(dataset: DatasetIndex, parts: list[DatasetPart], reasons: dict[str, str]) -> None:
    """Fill `dataset.sources` and `dataset.exclusions`. `reasons` explains excluded images, by path."""
    used_paths = {path for table in dataset.splits.values() for path in (*table.paths, *table.label_files) if path}
    for part in parts:
        for split, contents in part.contents.items():
            dataset.sources += list_label_sources(split if len(part.contents) > 1 else "all", contents)
        accountant = FileAccountant(part.layout, list(part.contents.values()), used_paths, reasons | part.reasons)
        accountant.account_for_files()
        dataset.issues += accountant.issues
        reported_files = {(item.directory, name) for item in dataset.exclusions for name in item.files}
        for exclusion in accountant.exclusions:  # The roots of merged data sets may overlap.
            if names := [name for name in exclusion.files if (exclusion.directory, name) not in reported_files]:
                dataset.exclusions.append(exclusion._replace(files=names))


def load_dataset(
    paths: DatasetInput,
    unlabelled: str | None = None,
    *,
    image_record: ImageRecord | None = None,
    is_resumed: bool = False,
    checks_test_split: bool = False,
) -> DatasetIndex:
    """Load the `train` and `valid` splits that training uses, holding out validation images where there are none.

    Args:
        paths: Anything that `find_layout` accepts, or several such data sets, which are merged by class name.
        unlabelled: `skip` or `background`, for images without a label file. With None they are background, and it is
            a fatal issue if they are more than half of a split.
        image_record: The images of the checkpoint that the run starts from.
        is_resumed: Restore the split of the run that `image_record` describes.
        checks_test_split: Search the test split for training images even if it is large.

    Returns:
        The data set with all its issues. Call `raise_on_fatal_issues` before using the annotations.
    """
    if is_resumed and (image_record is None or image_record.version1_dataset_path is not None):
        unlabelled = None  # Version 1 had no such option, and `background` would add images outside the splits.
    parts = [_read_training_splits(layout, unlabelled) for layout in _find_layouts(paths)]
    dataset = _create_index(parts)
    fingerprints = dataset.image_fingerprints
    pairs = [list(part.splits.values()) for part in parts if len(part.splits) > 1]
    unsplit_parts = [part for part in parts if len(part.splits) == 1]
    dataset.has_splits = not unsplit_parts
    model_labelled = concatenate_sorted([])
    if unsplit_parts:
        pool = _join_tables([table for part in unsplit_parts for table in part.splits.values()])
        pool, model_labelled = separate_model_labels(pool, dataset.model_labelled)
        part_paths = [str(part.layout.path) for part in parts]
        dataset_path = part_paths if len(parts) > 1 else part_paths[0]
        pairs.append(list(create_holdout_split(pool, fingerprints, dataset_path, image_record, is_resumed).values()))
    train, valid = (_join_tables(list(tables)) for tables in zip(*pairs))
    valid = _exclude_model_labels(dataset, valid)
    train, overlap_issues = remove_validation_duplicates(train, valid, fingerprints.digests)
    if len(model_labelled):
        train = concatenate_sorted([train, select_trainable_images(model_labelled, train, valid, fingerprints)])
    dataset.issues += overlap_issues
    dataset.splits = {"train": train, "valid": _deduplicate_images(valid)}
    dataset.fingerprint = _compute_fingerprint(dataset)

    valid_paths = set(valid.paths)
    unread_layouts = [part.layout for part in parts if "test" in part.layout.splits and "test" not in part.splits]
    test_paths = [
        path for layout in unread_layouts for path in list_split_images(layout, "test") if path not in valid_paths
    ]
    if is_resumed:
        dataset.issues = [issue for issue in dataset.issues if issue.kind not in _ISSUES_ACCEPTED_ON_RESUME]
    elif len(unsplit_parts) < len(parts):
        compared_splits = dict(dataset.splits)
        if test_paths and (checks_test_split or len(test_paths) <= MAX_COMPARED_IMAGES):
            compared_splits["test"] = _probe_additional_images(dataset, test_paths)
        dataset.issues += find_leaks(compared_splits, fingerprints, image_record)
    if unlabelled == "skip":
        skipped_paths = [path for part in parts for path in next(iter(part.contents.values())).optional_paths]
        excluded_paths = {*train.paths, *test_paths}
        skipped_images = _probe_additional_images(
            dataset, [path for path in dict.fromkeys(skipped_paths) if path not in excluded_paths]
        )
        dataset.unlabelled = remove_related_images(skipped_images, valid, fingerprints)
    reasons = dict.fromkeys(dataset.model_labelled, "model-labelled, and in the validation split")
    reasons |= dict.fromkeys(model_labelled.paths, "model-labelled, and related to an image with ordinary labels")
    reasons |= dict.fromkeys(test_paths, "in the test split")
    reasons |= {issue.file: "identical to a validation image" for issue in overlap_issues}
    _account_for_files(dataset, parts, reasons)
    return dataset


def _read_requested_split(layout: DatasetLayout, split: str, unlabelled: str | None) -> tuple[DatasetPart, bool]:
    """Return the images of one data set for `split`, and whether they are a given split rather than all images."""
    has_splits = len(layout.splits) > 1
    if split == "all" or (not has_splits and split in ("train", "valid")):
        return read_part(layout, list(layout.splits), unlabelled), has_splits
    if split == "valid":
        file_splits = [name for name, references in layout.splits.items() if references[0].path == layout.path]
        if file_splits:
            return read_part(layout, file_splits, unlabelled), True
        if "valid" not in layout.splits:
            part = read_part(layout, ["test"], unlabelled)
            if not any(issue.kind == "no_labels" for issue in part.issues):
                return part, True
            return read_part(layout, ["train"], unlabelled), False
    if split == "train":
        return read_part(layout, list(layout.splits)[:1] if "train" not in layout.splits else [split], unlabelled), True
    if split not in layout.splits:
        raise InputError(f"{layout.path} has no {split} split. Available splits: {', '.join(layout.splits)}.")
    return read_part(layout, [split], unlabelled), has_splits


def load_split(
    paths: DatasetInput, split: str, *, unlabelled: str | None = None, needs_images: bool = True
) -> tuple[DatasetIndex, AnnotationTable]:
    """Load one split, without reading the others.

    Args:
        paths: As for `load_dataset`.
        split: `train`, `valid`, `test` or `all`. Of data with only one split, `train` and `valid` are all images.
            `valid` is the annotation file that `paths` names, if any, and `test` for data without a validation split.
            `valid` and `test` exclude the images with uncorrected model labels.
        unlabelled: As for `load_dataset`.
        needs_images: If false, COCO image files need not exist, and their declared sizes are used.

    Returns:
        The data set and the annotations of `split`.

    Raises:
        InputError: If `split` does not exist or the data set has a fatal issue.
    """
    layouts = [replace(layout, needs_images=needs_images) for layout in _find_layouts(paths)]
    if split == "test":
        layouts = [layout for layout in layouts if split in layout.splits] or layouts
    parts, has_splits = zip(*(_read_requested_split(layout, split, unlabelled) for layout in layouts))
    dataset = _create_index(list(parts))
    dataset.has_splits = all(has_splits)
    dataset.raise_on_fatal_issues()
    unreadable_issues = [issue for issue in dataset.issues if issue.kind == "unreadable_image"]
    if needs_images and unreadable_issues:
        logger.warning(format_issues(unreadable_issues))
    annotations = _deduplicate_images(_join_tables([table for part in parts for table in part.splits.values()]))
    if dataset.model_labelled and split in ("valid", "test"):
        annotations = _exclude_model_labels(dataset, annotations)
        dataset.raise_on_fatal_issues()
        logger.warning(format_issues((issue for issue in dataset.issues if issue.kind == "model_labels"), 2))
    dataset.splits = {split: annotations}
    return dataset, annotations
