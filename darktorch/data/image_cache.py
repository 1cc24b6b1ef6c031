"""Decoded training images, cached in memory up to a budget."""

import logging
from threading import Lock

import numpy as np

from darktorch.data.class_balance import ClassBalancedSampler
from darktorch.data.resample import resample_image
from darktorch.datasets.annotations import AnnotationTable, ImageAnnotation
from darktorch.errors import InputError
from darktorch.imaging.images import UnreadableImageError, apply_exif_orientation, open_image, to_uint8_array
from darktorch.imaging.intensity import IntensityRule
from darktorch.imaging.resize import PAD_VALUE, Resizer, Size
from darktorch.system import get_available_memory

logger = logging.getLogger(__name__)

# Images are cached at this multiple of the input resolution, so that zooming in does not upsample them.
_OVERSAMPLING = 1.5
MAX_UNREADABLE_FRACTION = 0.1  # A single unreadable image is always tolerated, unless it is the only image.
_MIN_SAMPLE_SIZE = 1000  # images


def get_default_cache_budget() -> int:
    """Return a quarter of the available memory, at most 8 GiB, in bytes."""
    return min(get_available_memory() // 4, 8 * 2**30)


class ImageCache:
    """A thread-safe sequence of (annotation, image). It never evicts, because every epoch reads every image.

    Args:
        annotations: The images to load, or their tiles.
        resizer: Determines the resolution at which images are cached.
        channels: 1 or 3.
        budget_bytes: The maximum size of the cache. Images beyond it are decoded on every access.
        tile_offsets: For tiles, [tiles, 4]: each tile's left and top, and the width and height of its full image.
        intensity_range: How images of more than 8 bits are scaled.
    """

    _lock = Lock()  # A class attribute, because instances are pickled for DataLoader workers.

    def __init__(
        self,
        annotations: AnnotationTable,
        resizer: Resizer,
        channels: int,
        budget_bytes: int,
        tile_offsets: np.ndarray | None = None,
        intensity_range: IntensityRule = None,
    ) -> None:
        self._intensity_range = intensity_range
        self.annotations = annotations
        self.sampler = ClassBalancedSampler(annotations)
        self.resizer = resizer
        self.channels = channels
        self._tile_offsets = tile_offsets
        self._remaining_bytes = budget_bytes
        self._images_by_path: dict[str, np.ndarray] = {}
        self._unreadable_paths: set[str] = set()
        self._requested_paths: set[str] = set()
        self._path_count = len(set(annotations.paths))

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> tuple[ImageAnnotation, np.ndarray]:
        """Return an annotation and its uint8 [height, width, channels] image, which may be downscaled.

        An unreadable image is logged once, and returned as one gray pixel without boxes.

        Raises:
            InputError: If more than MAX_UNREADABLE_FRACTION of the images are unreadable.
        """
        annotation = self.annotations[index]
        self._requested_paths.add(annotation.path)
        try:
            if self._tile_offsets is None:
                return annotation, self._load_image(annotation, annotation.size)
            return annotation, self._load_tile(annotation, *self._tile_offsets[index].tolist())
        except UnreadableImageError as error:
            with self._lock:
                if annotation.path not in self._unreadable_paths:
                    self._unreadable_paths.add(annotation.path)
                    logger.warning(f"{error}. Training continues without this image.")
                self._check_unreadable_count(error)
            blank_image = np.full((1, 1, self.channels), PAD_VALUE, np.uint8)
            return annotation._replace(boxes=annotation.boxes[:0], class_ids=annotation.class_ids[:0]), blank_image

    def compute_max_sizes(self) -> np.ndarray:
        """Return [images, 2] upper bounds of the widths and heights of the returned images, without decoding."""
        sizes = self.annotations.sizes
        return np.ceil(sizes * self._get_scales(sizes)).astype(np.int64) + 2

    def clear(self) -> None:
        self._remaining_bytes += sum(pixels.nbytes for pixels in self._images_by_path.values())
        self._images_by_path = {}

    def _check_unreadable_count(self, last_error: UnreadableImageError) -> None:
        """Raise once the fraction is exceeded for certain, or in a sample that is large enough to estimate it."""
        unreadable_count = len(self._unreadable_paths)
        sample_size = min(max(len(self._requested_paths), _MIN_SAMPLE_SIZE), self._path_count)
        if unreadable_count > max(MAX_UNREADABLE_FRACTION * sample_size, 1) or unreadable_count == self._path_count:
            raise InputError(
                f"{unreadable_count} of the {len(self._requested_paths)} training images read so far cannot be "
                f"decoded, and the limit is {MAX_UNREADABLE_FRACTION:.0%}. For example, {last_error}. "
                "Copy the files again, or remove them from the data set."
            ) from None

    def _get_scales(self, sizes: Size | np.ndarray) -> np.ndarray:
        """Return the [..., 1] factors by which images of [..., 2] `sizes` are downscaled."""
        return np.minimum(1, self.resizer.get_scales(sizes).max(-1, keepdims=True) * _OVERSAMPLING)

    def _load_tile(self, annotation: ImageAnnotation, left: int, top: int, width: int, height: int) -> np.ndarray:
        pixels = self._load_image(annotation, (width, height))
        x_scale = pixels.shape[1] / width
        y_scale = pixels.shape[0] / height
        rows = slice(round(top * y_scale), round((top + annotation.size[1]) * y_scale))
        columns = slice(round(left * x_scale), round((left + annotation.size[0]) * x_scale))
        # A view would keep the full image alive for each tile of a batch.
        return pixels[rows, columns].copy()

    def _load_image(self, annotation: ImageAnnotation, full_size: Size) -> np.ndarray:
        if annotation.path in self._images_by_path:
            return self._images_by_path[annotation.path]
        scale = self._get_scales(annotation.size).item()
        with open_image(annotation.path) as image:
            pixels = to_uint8_array(apply_exif_orientation(image, self.channels, scale, self._intensity_range))
        pixels = resample_image(pixels, (max(1, round(full_size[0] * scale)), max(1, round(full_size[1] * scale))))
        with self._lock:
            if pixels.nbytes <= self._remaining_bytes and annotation.path not in self._images_by_path:
                self._remaining_bytes -= pixels.nbytes
                self._images_by_path[annotation.path] = pixels
        return pixels
