"""Finds validation and test images that are related to training images."""

import os
from collections.abc import Mapping

import numpy as np

from darktorch.connected_components import find_connected_components
from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.candidates import CANDIDATE_COUNT, find_candidate_pairs
from darktorch.datasets.fingerprints import ImageFingerprints
from darktorch.datasets.groups import find_name_pairs, find_sequence_pairs
from darktorch.datasets.image_record import ImageRecord
from darktorch.datasets.issues import Issue
from darktorch.datasets.similarity import COPY_CRITERIA, FRAME_CRITERIA, find_pairs_with_cache, match_image_pairs

# Larger data sets with given splits are not decoded, which keeps the delay before training to a few seconds.
MAX_COMPARED_IMAGES = 3000
MAX_COMPARED_PIXELS = 2 * 10**9
MAX_COMPARED_NAMES = 30_000
_BOXLESS_CRITERIA = COPY_CRITERIA._replace(min_correlation=0.85)  # where no boxes can confirm a match


def is_comparison_affordable(*tables: AnnotationTable) -> bool:
    """Return whether the images of `tables` are few enough to compare their pixels without being asked to."""
    pixel_count = sum(int(table.sizes.prod(1, dtype=np.int64).sum()) for table in tables)
    return sum(map(len, tables)) <= MAX_COMPARED_IMAGES and pixel_count <= MAX_COMPARED_PIXELS


def _compare_thumbnails(annotations: AnnotationTable, thumbnails: np.ndarray, reference_count: int) -> np.ndarray:
    """Return [n, 2] index pairs that match one of the first `reference_count` images with one of the others."""
    reference_thumbnails, query_thumbnails = np.split(thumbnails, [reference_count])
    # Either image of a pair can be the crop, so the search runs in both directions. There are usually far more
    # references, so fewer of their candidates are aligned.
    query_offset = np.array([reference_count, 0])
    forward_pairs = find_candidate_pairs(query_thumbnails, reference_thumbnails) + query_offset
    backward_pairs = find_candidate_pairs(reference_thumbnails, query_thumbnails, 1, 0.88) + query_offset[::-1]
    # The frames of one video are in different directories once they are split.
    frame_pairs = find_sequence_pairs([path.rpartition(os.sep)[2] for path in annotations.paths])
    frame_pairs = frame_pairs[(frame_pairs < reference_count).sum(1) == 1]
    copy_pairs = np.concatenate([forward_pairs, backward_pairs])
    has_boxes = 0 < np.count_nonzero(annotations.objects["image"] < reference_count) < len(annotations.objects)
    copy_criteria, frame_criteria = (COPY_CRITERIA, FRAME_CRITERIA) if has_boxes else (_BOXLESS_CRITERIA,) * 2
    copy_matches = match_image_pairs(annotations, thumbnails, copy_pairs, copy_criteria)
    frame_matches = match_image_pairs(annotations, thumbnails, frame_pairs, frame_criteria)
    pairs = np.sort(np.concatenate([copy_pairs, frame_pairs]))
    has_same_scene, has_same_objects = map(np.concatenate, zip(copy_matches, frame_matches))
    if has_boxes:
        return pairs[has_same_objects]
    # Without boxes, a query that matches all its candidates may only share a fixed camera's background with them.
    match_counts = np.bincount(copy_pairs[copy_matches.has_same_scene, 0], minlength=len(annotations))
    return pairs[has_same_scene & (match_counts[pairs[:, 1]] < CANDIDATE_COUNT)]


def _find_visual_matches(
    references: AnnotationTable, queries: AnnotationTable, fingerprints: ImageFingerprints
) -> np.ndarray:
    """Return the [n, 2] reference and query indices of copies and frames, in the concatenation of both tables."""
    annotations = AnnotationTable.concatenate([references, queries])
    thumbnails = np.concatenate([fingerprints.load_thumbnails(table.paths) for table in (references, queries)])
    return find_pairs_with_cache(
        f"leaks {len(references)}",
        annotations,
        thumbnails,
        lambda: _compare_thumbnails(annotations, thumbnails, len(references)),
    )


def find_related_images(
    references: AnnotationTable, queries: AnnotationTable, fingerprints: ImageFingerprints, compare_pixels: bool
) -> dict[int, tuple[str, int]]:
    """Return, by query index, a phrase for the relation and the index of a related reference image."""
    relations: dict[int, tuple[str, int]] = {}
    reference_count = len(references)
    if not reference_count or not len(queries):
        return relations
    if compare_pixels:
        for reference_index, index in _find_visual_matches(references, queries, fingerprints).tolist():
            relations.setdefault(index - reference_count, ("a copy or a neighboring frame of", reference_index))
    paths = references.paths + queries.paths
    if len(paths) <= MAX_COMPARED_NAMES:
        first_indices = find_connected_components(len(paths), find_name_pairs(paths))[reference_count:]
        for index in np.flatnonzero(first_indices < reference_count).tolist():
            relations.setdefault(index, ("named after the same source image as", int(first_indices[index])))
    reference_digests = fingerprints.get_digests(references.paths)
    query_digests = fingerprints.get_digests(queries.paths)
    shared_indices = np.flatnonzero(np.isin(reference_digests, query_digests))
    index_by_digest = dict(zip(reference_digests[shared_indices].tolist(), shared_indices.tolist()))
    for index, digest in enumerate(query_digests.tolist()):
        if digest in index_by_digest:
            relations[index] = ("identical to", index_by_digest[digest])
    return dict(sorted(relations.items()))


def find_leaks(
    splits: Mapping[str, AnnotationTable], fingerprints: ImageFingerprints, record: ImageRecord | None = None
) -> list[Issue]:
    """Report the images of `valid` and `test` that are related to one of `train`, or that `record` lists as trained.

    Files that are in both `train` and `valid` are left to `remove_validation_duplicates`.
    """
    train = splits["train"]
    scored_splits = {split: splits[split] for split in ("valid", "test") if split in splits}
    compare_pixels = is_comparison_affordable(train, *scored_splits.values())
    issues = []
    for split, annotations in scored_splits.items():
        for index, (relation, train_index) in find_related_images(
            train, annotations, fingerprints, compare_pixels
        ).items():
            if split == "test" or relation != "identical to":
                detail = f"{relation} {train.paths[train_index]}"
                issues.append(Issue(f"{split}_leak", annotations.paths[index], detail=detail))
        if record is not None:
            trained_indices = np.flatnonzero(record.find_identical_images(annotations, fingerprints))
            issues += [Issue("pretrained_leak", annotations.paths[index]) for index in trained_indices]
    return issues


def remove_related_images(
    annotations: AnnotationTable, valid: AnnotationTable, fingerprints: ImageFingerprints
) -> AnnotationTable:
    """Return the images of `annotations`, which have no labels, that are not related to an image of `valid`."""
    compare_pixels = is_comparison_affordable(valid, annotations)
    relations = find_related_images(valid, annotations, fingerprints, compare_pixels)
    return annotations.select_images([index for index in range(len(annotations)) if index not in relations])
