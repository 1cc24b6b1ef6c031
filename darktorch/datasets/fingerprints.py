"""Identifies images by content: a digest of each file, and a thumbnail for visual comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from darktorch.datasets.cache import ParseResult, parse_with_cache
from darktorch.imaging.images import UnreadableImageError, apply_exif_orientation, open_image
from darktorch.prefetch import prefetch
from darktorch.progress import create_progress_bar
from darktorch.system import get_cpu_thread_count

THUMBNAIL_SIDE = 40  # pixels; the aspect ratio is not kept
_MAX_WORKER_COUNT = 8


def _decode_thumbnail(path: str) -> np.ndarray:
    """Return the uint8 [THUMBNAIL_SIDE, THUMBNAIL_SIDE] mean of the color channels; zeros if decoding fails."""
    try:
        with open_image(path) as file:
            image = apply_exif_orientation(file, scale=1.5 * THUMBNAIL_SIDE / min(file.size))
            thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
    except UnreadableImageError:
        return np.zeros((THUMBNAIL_SIDE, THUMBNAIL_SIDE), np.uint8)
    # Unlike luma, the mean does not depend on the channel order, and depends little on the hue.
    return np.asarray(thumbnail.convert("L", (1 / 3, 1 / 3, 1 / 3, 0)))


def _decode_thumbnails(paths: list[str]) -> ParseResult:
    thumbnails = prefetch(_decode_thumbnail, paths, min(get_cpu_thread_count(), _MAX_WORKER_COUNT))
    return np.stack(
        list(create_progress_bar(thumbnails, "Comparing images", total=len(paths), unit="image", delay=2))
    ), None


def _load_thumbnails(paths: list[str]) -> np.ndarray:
    def are_failures_persistent(cached_result: ParseResult) -> bool:
        blank_indices = np.flatnonzero(~cached_result[0].any((1, 2)))
        return not any(_decode_thumbnail(paths[index]).any() for index in blank_indices)

    thumbnails, _ = parse_with_cache(
        "thumbnails", paths, lambda: _decode_thumbnails(paths), are_failures_persistent, uses_pixels=True
    )
    return thumbnails


@dataclass
class ImageFingerprints:
    """The fingerprints of a data set's images. A thumbnail is decoded on first use."""

    digests: dict[str, int] = field(default_factory=dict, repr=False)  # 64 bits, by path; equal for identical files
    _thumbnails: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)

    def get_digests(self, paths: Sequence[str]) -> np.ndarray:
        """Return the uint64 [len(paths)] digests."""
        return np.fromiter(map(self.digests.__getitem__, paths), np.uint64, len(paths))

    def get_decoded_mask(self, paths: Sequence[str]) -> np.ndarray:
        """Return the mask of the `paths` whose thumbnails are loaded."""
        return np.fromiter(map(self._thumbnails.__contains__, paths), bool, len(paths))

    def load_thumbnails(self, paths: Sequence[str]) -> np.ndarray:
        """Return uint8 [len(paths), THUMBNAIL_SIDE, THUMBNAIL_SIDE] grayscale thumbnails."""
        if new_paths := [path for path in dict.fromkeys(paths) if path not in self._thumbnails]:
            self._thumbnails.update(zip(new_paths, _load_thumbnails(new_paths)))
        thumbnails = np.array([self._thumbnails[path] for path in paths], np.uint8)
        return thumbnails.reshape(len(paths), THUMBNAIL_SIDE, THUMBNAIL_SIDE)
