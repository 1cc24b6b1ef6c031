"""The marks that identify labels as a model wrote them, until they are corrected.

A mark is a hash of all boxes and classes of one image, with coordinates in whole pixels. It is independent of the
label format and of the box order, and any correction changes it. Files store marks, so the hash must not change.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import PurePath

import numpy as np

from darktorch.imaging.resize import Size
from darktorch.names import get_name_key

MARK_KEY = "model_labels"  # the name of the CVAT attribute and the Label Studio field, and the start of a file name
RANK_PREFIX = "rank"  # with a number and an underscore, starts the name of an image that is sorted for review
_MARK_PREFIX = "model-labelled-"
MARK_PATTERN = _MARK_PREFIX.encode() + rb"[0-9a-f]{16}"


def compute_mark(image_name: str, classes: Iterable[str | int], boxes: np.ndarray) -> str:
    """Return the mark of an image's labels.

    Args:
        image_name: The image's path. Its stem is hashed only if there are no boxes, so other images can be renamed.
        classes: The class name or the class id of each box.
        boxes: [box_count, 4]: x1, y1, x2, y2 in pixels.
    """
    keys = (get_name_key(entry) if isinstance(entry, str) else entry for entry in classes)
    rows = sorted(set(zip(keys, map(tuple, boxes.round().astype(int).tolist()))))
    content = json.dumps(rows or get_name_key(PurePath(image_name).stem))
    return _MARK_PREFIX + hashlib.sha256(content.encode()).hexdigest()[:16]


def round_boxes(boxes: np.ndarray, image_size: Size) -> np.ndarray:
    """Round [n, 4] pixel boxes to two decimals, and away from half pixels, so that no conversion changes their mark."""
    boxes = boxes.astype(float)
    max_offset = 0.49 - 1e-6 * max(image_size)  # Normalized coordinates have six decimals.
    return (boxes.round() + (boxes - boxes.round()).clip(-max_offset, max_offset)).round(2)
