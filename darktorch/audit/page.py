"""A self-contained HTML page with a crop of each finding."""

from collections import Counter
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from darktorch.audit.ranking import KINDS, Finding
from darktorch.datasets.annotations import AnnotationTable
from darktorch.evaluation.templates import render_template
from darktorch.imaging.drawing import draw_boxes
from darktorch.imaging.images import apply_exif_orientation, open_image
from darktorch.imaging.intensity import IntensityRule

BOX_COLORS = {"label in question": (250, 204, 21), "detection": (236, 72, 153), "other labels": (34, 211, 238)}
_CROP_SIDE = 320  # pixels of the longer side
_MARGIN = 0.35  # on each side, as a fraction of the longer side of the finding's boxes
_MIN_REGION_SIDE = 64  # pixels of the image


def get_crop_region(boxes: np.ndarray, image_size: np.ndarray) -> np.ndarray:
    """Return the xyxy region around [n, 4] `boxes`. It is inside the image, and square unless the image is smaller."""
    top_left = boxes[:, :2].min(0)
    bottom_right = boxes[:, 2:].max(0)
    size = np.minimum(max((bottom_right - top_left).max() * (1 + 2 * _MARGIN), _MIN_REGION_SIDE), image_size)
    origin = ((top_left + bottom_right - size) / 2).clip(0, image_size - size)
    return np.concatenate([origin, np.minimum(origin + size, image_size)])


def _render_crop(finding: Finding, annotations: AnnotationTable, index: int, intensity_range: IntensityRule) -> bytes:
    """Return the JPEG crop of `finding`, which is in image `index`. It has no text, which would cover the objects."""
    label_color, prediction_color, other_color = BOX_COLORS.values()
    items = [
        (item.box, color)
        for item, color in ((finding.prediction, prediction_color), (finding.label, label_color))
        if item
    ]
    boxes = np.array([box for box, _ in items])
    image_size = annotations.sizes[index]
    region = get_crop_region(boxes, image_size)
    region_size = region[2:] - region[:2]
    scale = _CROP_SIDE / region_size.max()
    width, height = (region_size * scale).round().clip(min=1).astype(int).tolist()
    with open_image(finding.image) as file:
        image = apply_exif_orientation(file, 3, scale, intensity_range)
        decoded_region = region / np.tile(image_size, 2) * (image.size * 2)
        crop = image.resize((width, height), box=tuple(decoded_region.tolist()))
    other_boxes = annotations[index].boxes
    other_boxes = other_boxes[(other_boxes[:, :2] < region[2:]).all(1) & (other_boxes[:, 2:] > region[:2]).all(1)]
    colors = [color for _, color in items] + [other_color] * len(other_boxes)
    draw_boxes(crop, (np.concatenate([boxes, other_boxes]) - np.tile(region[:2], 2)) * scale, colors)
    crop.info.clear()
    crop.save(jpeg := BytesIO(), "JPEG", quality=80)
    return jpeg.getvalue()


def _format_relative_path(path: str, root: Path) -> str:
    return str(Path(path).relative_to(root)) if Path(path).is_relative_to(root) else path


def render_page(
    findings: list[Finding],
    annotations: AnnotationTable,
    root: Path,
    intensity_range: IntensityRule,
    **context: Any,
) -> str:
    """Return the HTML page.

    Args:
        findings: The findings to show, in order.
        annotations: A table with their images.
        root: Paths are shown relative to this directory.
        intensity_range: The model's rule for images of more than 8 bits.
        **context: `title`, `finding_count`, `sources` and `warnings`, for the template.
    """
    index_by_path = {path: index for index, path in enumerate(annotations.paths)}
    crops = [_render_crop(finding, annotations, index_by_path[finding.image], intensity_range) for finding in findings]
    counts = Counter(finding.kind for finding in findings)
    return render_template(
        Path(__file__).parent,
        "page.html",
        cards=list(zip(findings, crops)),
        kind_counts={kind: counts[kind] for kind in KINDS},
        box_colors=BOX_COLORS,
        format_path=lambda path: _format_relative_path(path, root),
        **context,
    )
