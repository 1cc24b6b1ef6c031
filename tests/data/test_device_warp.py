"""Batches that are rendered on a device equal those that are rendered on the host."""

import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import make_yolo_labels, write_file

from darktorch.data.augment import AugmentationConfig
from darktorch.data.batches import BatchLoader
from darktorch.data.device_cache import load_device_cache
from darktorch.data.image_cache import ImageCache
from darktorch.data.tiled import tile_annotations
from darktorch.datasets.dataset import load_split
from darktorch.errors import InputError
from darktorch.imaging.resize import Resizer

CPU = torch.device("cpu")
IMAGE_SIZES = [(120, 90), (60, 200), (300, 100), (90, 90), (64, 75)]


@pytest.fixture
def annotations():
    """Smooth images, on which antialiasing has little effect and a shift by one pixel has a large one."""
    for index, (width, height) in enumerate(IMAGE_SIZES):
        y, x = np.mgrid[:height, :width] / max(width, height) * 12
        pixels = 128 + 100 * np.sin(np.dstack([x + index, y, x - y]))
        label_path = write_file(f"set/{index}.txt", make_yolo_labels([(0, 10, 20, 30, 40)], (width, height)))
        Image.fromarray(pixels.astype(np.uint8)).save(label_path.with_suffix(".png"))
    return load_split("set", "all")[1]


def build_loader(annotations, config, channels=3, seed=0, tile_offsets=None):
    image_cache = ImageCache(annotations, Resizer((96, 96), "fit"), channels, 10**7, tile_offsets)
    return BatchLoader(image_cache, config, 5, seed, device_cache=load_device_cache(image_cache, CPU, math.inf, 0))


@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), channels=st.sampled_from([1, 3]), tiled=st.booleans(), shift=st.floats(0, 1))
def test_device_and_host_render_the_same_batch(annotations, seed, channels, tiled, shift):
    annotations, tile_offsets = tile_annotations(annotations, (70, 70)) if tiled else (annotations, None)
    loader = build_loader(annotations, AugmentationConfig(vertical_flip=0.5, shift=shift), channels, seed, tile_offsets)
    batch_spec = loader.create_batch_spec(0, np.arange(5), 0.7)._replace(size=(96, 64))
    actual = loader.load_training_batch(batch_spec)
    expected = loader.load_batch(batch_spec)
    assert torch.equal(actual.targets, expected.targets)
    images = torch.cat([part.to_network_input() for part in actual.split(2)])
    errors = (images - expected.to_network_input()).abs() * 255
    assert errors.max() < 12 and errors.mean() < 1


def test_device_and_host_rotate_alike(annotations):
    loader = build_loader(annotations, AugmentationConfig(rotation=90))
    batch_spec = loader.create_batch_spec(0, np.arange(5), 0.7)._replace(size=(96, 64))
    actual = loader.load_training_batch(batch_spec)
    expected = loader.load_batch(batch_spec)
    assert torch.equal(actual.targets, expected.targets) and actual.rotation_degrees.abs().max() > 30
    errors = (actual.to_network_input() - expected.to_network_input()).abs() * 255
    assert errors.quantile(0.97) < 4  # The rest is the border, which only the device blends with the padding.


def test_device_cache_respects_its_budget_timeout_and_free_memory(annotations, monkeypatch):
    image_cache = ImageCache(annotations, Resizer((96, 96), "fit"), 3, 0)
    byte_count = load_device_cache(image_cache, CPU, math.inf, 2).pixels.nbytes
    assert load_device_cache(image_cache, CPU, byte_count, 0) is not None
    assert load_device_cache(image_cache, CPU, byte_count - 1, 0) is None
    monkeypatch.setattr("darktorch.data.device_cache._MIN_TIMED_IMAGES", 2)
    assert load_device_cache(image_cache, CPU, math.inf, 0, timeout=0) is None
    monkeypatch.setattr(torch, "full", Mock(side_effect=torch.OutOfMemoryError))
    assert load_device_cache(image_cache, CPU, math.inf, 0) is None


def test_static_sizes_are_few_and_end_at_full_size(annotations):
    sizes = np.random.default_rng(0).integers(200, 900, (301, 2))
    table = replace(annotations, paths=["a"] * 301, sizes=sizes)
    loader = BatchLoader(ImageCache(table, Resizer((640, 640), "fit"), 3, 0), AugmentationConfig(), 4, 0)

    def collect_sizes(progress_values):
        steps = loader.sample_epoch(0)
        return {loader.create_batch_spec(0, step, progress).size for step in steps for progress in progress_values}

    assert len(collect_sizes(np.linspace(0, 1, 9))) > 30
    loader.static_sizes = True
    assert len(collect_sizes(np.linspace(0, 1, 9))) == 5
    assert [max(size) for size in collect_sizes([0.8])] == [640] * 3


def test_one_undecodable_image_is_skipped_and_a_large_fraction_is_an_error(annotations):
    image_cache = ImageCache(annotations, Resizer((96, 96), "fit"), 3, 0)
    for path in annotations.paths[:2]:
        write_file(path, b"damaged")
    assert len(image_cache[0][0].boxes) == len(image_cache[0][0].boxes) == 0
    with pytest.raises(InputError, match="2 of the 2 training images"):
        image_cache[1]
