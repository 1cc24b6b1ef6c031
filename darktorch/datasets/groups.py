"""Groups of related images: identical files, augmented copies and neighboring video frames."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from darktorch.connected_components import find_connected_components
from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.candidates import find_candidate_pairs
from darktorch.datasets.fingerprints import ImageFingerprints
from darktorch.datasets.image_record import BOX_TOLERANCE, summarize_boxes
from darktorch.datasets.label_marks import RANK_PREFIX
from darktorch.datasets.similarity import COPY_CRITERIA, FRAME_CRITERIA, find_pairs_with_cache, match_image_pairs

_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]+$", re.IGNORECASE)
_REVIEW_RANK = re.compile(rf"^({RANK_PREFIX}\d+_)+")
_AUGMENTATION_WORD = (
    r"(aug(ment(ed|ation)?)?|[hv]?flip(ped|lr|ud|[hv])?|mirror(ed)?|rot(ated?|ation)?|crop(ped)?|zoom(ed)?|shear(ed)?"
    r"|bright(er|ness)?|dark(er)?|contrast|gamma|hue|hsv|jitter|gr[ae]y(scale)?|blur(red)?|nois[ey]|resized|copy"
    r"|orig(inal)?)"
)
_AUGMENTATION_AFFIX = re.compile(
    rf"^{_AUGMENTATION_WORD}\d*[ _-]+|[ _-]+{_AUGMENTATION_WORD}[ _-]?(\d{{1,3}}|\(\d+\))?$", re.IGNORECASE
)
_MAX_COPIES_PER_NAME = 64  # more images than this with one source name have a generic name, such as image.jpg
_MAX_UNCONFIRMED_GROUP_SIZE = 8  # a scene with more images may be a fixed camera's, so the objects must match too
_FRAME_WINDOW = 2  # each frame is compared with this many successors, which bridges one blurred frame


def get_stem(path: str) -> str:
    """Return the file name without its extension, a review rank and the suffix that Roboflow appends."""
    return _REVIEW_RANK.sub("", _ROBOFLOW_SUFFIX.sub("", path.rpartition(os.sep)[2].rpartition(".")[0]))


def split_at_numbers(text: str) -> list[str | int]:
    """Return alternating texts and numbers: the key that sorts frame9 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


def _get_source_name(path: str, known_stems: set[str]) -> str | None:
    """Return the stem of the image from which `path` is derived according to its name, or None."""
    stem = source_name = get_stem(path)
    while (shorter_name := _AUGMENTATION_AFFIX.sub("", source_name)) != source_name:
        source_name = shorter_name
    # Without a digit or an image of that name, the remainder is likely to be a category, as in tomato_crop_12.jpg.
    if source_name != stem and (source_name in known_stems or re.search(r"\d", source_name)):
        return source_name
    return stem if ".rf." in path.rpartition(os.sep)[2] else None


def _pair_equal_keys(keys: Iterable[Hashable], max_count: float = np.inf) -> np.ndarray:
    """Return [n, 2] index pairs that connect equal keys, except None and keys that occur over `max_count` times."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        if key is not None:
            indices_by_key[key].append(index)
    pairs = [
        (first, other) for first, *others in indices_by_key.values() if len(others) < max_count for other in others
    ]
    return np.array(pairs, np.int64).reshape(-1, 2)


def find_name_pairs(paths: Sequence[str]) -> np.ndarray:
    """Return [n, 2] index pairs that connect the images whose names say that they have one source."""
    known_stems = set(map(get_stem, paths))
    source_names = [_get_source_name(path, known_stems) for path in paths]
    known_names = set(source_names) - {None}
    keys = (
        name or (stem if (stem := get_stem(path)) in known_names else None) for path, name in zip(paths, source_names)
    )
    return _pair_equal_keys(keys, _MAX_COPIES_PER_NAME)


def find_sequence_pairs(paths: Sequence[str]) -> np.ndarray:
    """Return the [n, 2] index pairs of neighbors among file names that differ only in their numbers."""
    entries_by_pattern = defaultdict(list)
    for index, path in enumerate(paths):
        parts = split_at_numbers(get_stem(path))
        if len(parts) > 1:
            entries_by_pattern[path.rpartition(os.sep)[0], *parts[::2]].append((parts[1::2], index))
    pairs = []
    for entries in entries_by_pattern.values():
        indices = [index for _, index in sorted(entries)]
        for position, index in enumerate(indices, 1):
            pairs += [(index, successor) for successor in indices[position : position + _FRAME_WINDOW]]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _find_equal_box_pairs(annotations: AnnotationTable) -> np.ndarray:
    """Return [n, 2] index pairs with nearly equal boxes. They find the copies among a fixed camera's equal scenes."""
    summaries = summarize_boxes(annotations)
    order = np.argsort(summaries @ [1, 3.1, 9.7, 29.3], kind="stable")
    pairs = np.column_stack([order[:-1], order[1:]])
    return pairs[np.abs(np.diff(summaries[order], axis=0)).max(1) <= BOX_TOLERANCE]


def _find_visual_pairs(annotations: AnnotationTable, thumbnails: np.ndarray) -> np.ndarray:
    """Return the [n, 2] index pairs of copies and of neighboring frames."""
    copy_pairs = np.concatenate([find_candidate_pairs(thumbnails), _find_equal_box_pairs(annotations)])
    frame_pairs = find_sequence_pairs(annotations.paths)
    copy_matches = match_image_pairs(annotations, thumbnails, copy_pairs, COPY_CRITERIA)
    frame_matches = match_image_pairs(annotations, thumbnails, frame_pairs, FRAME_CRITERIA)
    pairs = np.concatenate([copy_pairs, frame_pairs])
    has_same_scene, has_same_objects = map(np.concatenate, zip(copy_matches, frame_matches))
    scene_ids = find_connected_components(len(annotations), pairs[has_same_scene])
    is_rare_scene = np.bincount(scene_ids)[scene_ids[pairs[:, 0]]] <= _MAX_UNCONFIRMED_GROUP_SIZE
    return pairs[has_same_objects | (has_same_scene & is_rare_scene)]


def group_related_images(annotations: AnnotationTable, fingerprints: ImageFingerprints) -> np.ndarray:
    """Return the [len(annotations)] group id of each image, which is the index of the group's first image."""
    if not len(annotations):
        return np.zeros(0, np.int64)
    paths = annotations.paths
    thumbnails = fingerprints.load_thumbnails(paths)
    visual_pairs = find_pairs_with_cache(
        "groups", annotations, thumbnails, lambda: _find_visual_pairs(annotations, thumbnails)
    )
    identical_pairs = _pair_equal_keys(fingerprints.get_digests(paths).tolist())
    return find_connected_components(
        len(paths), np.concatenate([identical_pairs, find_name_pairs(paths), visual_pairs])
    )
