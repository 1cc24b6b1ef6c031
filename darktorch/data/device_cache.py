"""All training images in the memory of a device."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from darktorch.data.image_cache import ImageCache
from darktorch.datasets.annotations import ImageAnnotation
from darktorch.imaging.resize import PAD_VALUE
from darktorch.prefetch import prefetch
from darktorch.progress import create_progress_bar

_MIN_TIMED_IMAGES = 500  # before the loading time is extrapolated


@dataclass(frozen=True, eq=False)
class DeviceImageCache:
    pixels: Tensor  # one element per pixel: uint8 gray, or int32 with R, G, B and an unused byte; element 0 is padding
    offsets: np.ndarray  # [images]: the index of each image's first pixel
    sizes: np.ndarray  # [images, 2]: the stored width and height
    annotations: list[ImageAnnotation]  # without boxes for an unreadable image


def load_device_cache(
    image_cache: ImageCache, device: torch.device, budget_bytes: float, worker_count: int, timeout: float = math.inf
) -> DeviceImageCache | None:
    """Decode all images of `image_cache` and copy them to `device`.

    Returns:
        None if they exceed `budget_bytes` or the free memory, or are expected to take over `timeout` seconds to load.
    """
    channels = image_cache.channels
    dtype = torch.uint8 if channels == 1 else torch.int32
    offsets = np.cumsum(np.r_[1, image_cache.compute_max_sizes().prod(1)])
    if offsets[-1] * dtype.itemsize > budget_bytes:
        return None
    try:
        pixel_bytes = torch.full((int(offsets[-1]), dtype.itemsize), PAD_VALUE, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:  # Another process may have taken memory since the budget was measured.
        return None

    def load_image(index: int) -> tuple[ImageAnnotation, tuple[int, ...]]:
        annotation, image = image_cache[index]
        rows = torch.from_numpy(np.require(image, requirements=["C", "W"])).flatten(0, 1)
        pixel_bytes[offsets[index] : offsets[index + 1]][: len(rows), :channels] = rows.to(device)
        return annotation, image.shape[1::-1]

    start_time = time.monotonic()
    results = []
    loaded_images = prefetch(load_image, range(len(image_cache)), worker_count)
    for result in create_progress_bar(loaded_images, "Loading images", total=len(image_cache), unit="image", delay=1):
        results.append(result)
        remaining_seconds = (time.monotonic() - start_time) * (len(image_cache) / len(results) - 1)
        if len(results) >= _MIN_TIMED_IMAGES and remaining_seconds > timeout:
            return None
    image_cache.clear()
    annotations, sizes = zip(*results)
    return DeviceImageCache(pixel_bytes.view(dtype)[:, 0], offsets[:-1], np.array(sizes), list(annotations))
