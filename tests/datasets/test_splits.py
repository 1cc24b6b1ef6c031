"""The automatic validation split, and leaks between given splits."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from support import make_yolo_labels, write_file

from darktorch.connected_components import find_connected_components
from darktorch.datasets.dataset import load_dataset
from darktorch.datasets.groups import find_name_pairs

SIZE = (160, 120)
CENTER_BOX = (0, 60, 45, 100, 75)
AUGMENTATIONS = {
    "identical": lambda image: image,
    "horizontal_flip": ImageOps.mirror,
    "vertical_flip": ImageOps.flip,
    "right_angle": lambda image: image.rotate(90, expand=True),
    "rotation": lambda image: image.rotate(-14),
    "crop": lambda image: image.crop((30, 5, 150, 100)),
    "flipped_crop": lambda image: ImageOps.mirror(image.crop((5, 20, 130, 115)).resize(SIZE)),
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(0.5),
    "channel_order": lambda image: Image.merge("RGB", image.split()[::-1]),
    "grayscale": lambda image: image.convert("L"),
    "half_size": lambda image: image.reduce(2),
}


def create_scene(seed, size=SIZE):
    """Return smooth random colors, which differ between seeds at every scale."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 12, size[0] // 12, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_sample(stem, image, boxes=(CENTER_BOX,)):
    write_file(f"{stem}.txt", make_yolo_labels(boxes, SIZE))
    image.save(f"{stem}.jpg")


def write_frame(stem, background, left, top, side=14):
    image = background.copy()
    ImageDraw.Draw(image).rectangle((left, top, left + side - 1, top + side - 1), "white")
    write_sample(stem, image, [(0, left, top, left + side, top + side)])


def write_scenes(seeds, directory="set"):
    for seed in seeds:
        write_sample(f"{directory}/{seed}", create_scene(seed))


def load_splits(path="set"):
    """Return the split of each image by stem."""
    splits = load_dataset(path).splits
    return {Path(path).stem: split for split in ("train", "valid") for path in splits[split].paths}


def get_stems(splits, split):
    return {stem for stem, actual_split in splits.items() if actual_split == split}


def clear_cache():
    shutil.rmtree(".cache", ignore_errors=True)


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_augmented_copies_with_unrelated_names_share_a_split(augmentation):
    for seed in range(20):
        write_sample(f"set/a{seed}", create_scene(seed))
        write_sample(f"set/b{19 - seed}", AUGMENTATIONS[augmentation](create_scene(seed)))
    splits = load_splits()
    assert [splits[f"a{seed}"] for seed in range(20)] == [splits[f"b{19 - seed}"] for seed in range(20)]
    assert 2 <= len(get_stems(splits, "valid")) <= 16


@pytest.mark.parametrize(
    ("names", "is_related"),
    [
        (["a_jpg.rf.01ab.jpg", "a_jpg.rf.9fc2.jpg"], True),
        (["a.jpg", "other/a_JPG.rf.9fc2.jpg"], True),
        (["IMG_12.jpg", "IMG_12_aug_3.png"], True),
        (["flipped_7.jpg", "7_rot90_bright.jpg"], True),
        (["photo3.jpg", "photo3 - Copy (2).jpg"], True),
        (["kitchen.jpg", "kitchen_flip.jpg"], True),
        (["a_jpg.rf.01ab.jpg", "b_jpg.rf.01ab.jpg"], False),
        (["tomato_crop_1.jpg", "tomato_crop_2.jpg"], False),
        (["trip (1).jpg", "trip (2).jpg"], False),
        (["day/1.jpg", "night/1.jpg"], False),
        (["1.jpg", "crop_2.jpg"], False),
    ],
)
def test_names_of_derived_images(names, is_related):
    assert len(find_name_pairs(names)) == is_related


@pytest.mark.parametrize("camera_speed", [0, 9])
def test_frames_of_a_clip_share_a_split(camera_speed):
    for clip in range(8):
        panorama = create_scene(clip, (280, 120))
        for frame in range(12):
            background = panorama.crop((camera_speed * frame, 0, camera_speed * frame + 160, 120))
            write_frame(f"set/{12 * clip + frame}", background, 130 - (camera_speed + 1) * frame, 20 + 4 * frame)
    splits = load_splits()
    clip_splits = [{splits[str(12 * clip + frame)] for frame in range(12)} for clip in range(8)]
    assert all(len(splits) == 1 for splits in clip_splits) and {"valid"} in clip_splits


def test_single_video_holds_out_its_end(caplog):
    for frame in range(30):
        write_frame(f"set/frame{frame}", create_scene(0), 4 * frame, 50)
    assert get_stems(load_splits(), "valid") == {f"frame{frame}" for frame in range(24, 30)}
    assert "30 images are one sequence" in caplog.text


@pytest.mark.parametrize("object_side", [3, 14])
def test_fixed_camera_is_not_one_group_but_its_copies_are_grouped(object_side, caplog):
    positions = np.random.default_rng(0).integers(0, (140, 100), (60, 2)).tolist()
    for index, (left, top) in enumerate(positions):
        write_frame(f"set/{index}", create_scene(0), left, top, object_side)
        if index < 20:
            shutil.copy(f"set/{index}.txt", f"set/x{index}.txt")
            Image.open(f"set/{index}.jpg").save(f"set/x{index}.jpg", quality=50)
    splits = load_splits()
    assert "one sequence" not in caplog.text and 6 <= len(get_stems(splits, "valid")) <= 28
    assert [splits[str(index)] for index in range(20)] == [splits[f"x{index}"] for index in range(20)]


def test_bccd_is_not_collapsed(shared_directory):
    for directory in ("JPEGImages", "Annotations"):
        shutil.copytree(shared_directory / "data/bccd" / directory, Path("set", directory))
    assert 44 <= len(get_stems(load_splits(), "valid")) <= 73


def test_adding_unrelated_images_moves_none_to_validation_without_a_cache():
    write_scenes(range(4))
    previous_splits = load_splits()
    for seed in range(4, 28, 2):
        write_scenes([seed, seed + 1])
        clear_cache()
        splits = load_splits()
        assert get_stems(splits, "valid") and not get_stems(splits, "valid") & get_stems(previous_splits, "train")
        previous_splits = splits


def test_adding_copies_with_earlier_names_moves_none_to_validation():
    write_scenes(range(100, 130))
    training_stems = get_stems(load_splits(), "train")
    for seed in range(30):
        write_sample(f"set/{seed}", ImageOps.mirror(create_scene(100 + seed)))
    splits = load_splits()
    assert get_stems(splits, "valid") and not get_stems(splits, "valid") & training_stems
    assert load_splits() == splits


def test_split_does_not_depend_on_directory_or_cache():
    write_scenes(range(20))
    expected = load_splits()
    shutil.copytree("set", "elsewhere/copy", copy_function=shutil.copy)
    clear_cache()
    assert load_splits("elsewhere/copy") == expected


@pytest.mark.parametrize("first_seed", range(0, 40, 10))
def test_both_splits_get_a_box_if_two_images_have_one(first_seed):
    write_scenes([first_seed, first_seed + 1])
    for seed in range(first_seed + 2, first_seed + 10):
        write_sample(f"set/{seed}", create_scene(seed), [])
    assert [len(annotations.objects) for annotations in load_dataset("set").splits.values()] == [1, 1]


def test_leaks_into_a_given_split_are_reported_and_no_image_is_moved():
    write_scenes(range(10), "set/train")
    write_scenes(range(10, 14), "set/val")
    write_sample("set/val/mirror", ImageOps.mirror(create_scene(3)))
    write_sample("set/val/4_jpg.rf.1f", create_scene(99))
    dataset = load_dataset("set")
    leaks = {Path(issue.file).name: Path(issue.detail).name for issue in dataset.issues if issue.kind == "valid_leak"}
    assert leaks == {"mirror.jpg": "3.jpg", "4_jpg.rf.1f.jpg": "4.jpg"}
    assert [len(dataset.splits[split]) for split in ("train", "valid")] == [10, 6]


@pytest.fixture
def cached_leak(monkeypatch):
    """A data set with one leaked image, whose comparison is in the cache."""
    monkeypatch.setattr("darktorch.datasets.cache.MIN_DECODED_IMAGES", 1)
    write_scenes(range(4), "set/train")
    write_scenes([10], "set/valid")
    write_sample("set/valid/mirrored", ImageOps.mirror(create_scene(0)))
    write_file("set/classes.txt", "first\nsecond\n")
    assert list_leaked_stems() == ["mirrored"]


def list_leaked_stems():
    return [Path(issue.file).stem for issue in load_dataset("set").issues if issue.kind == "valid_leak"]


def test_cached_leak_search_neither_decodes_nor_compares(cached_leak, monkeypatch):
    monkeypatch.delattr("darktorch.datasets.fingerprints._decode_thumbnail")
    monkeypatch.delattr("darktorch.datasets.leaks._compare_thumbnails")
    assert list_leaked_stems() == ["mirrored"]
    dataset = load_dataset("set")  # The checkpoint's perceptual hashes need the thumbnails.
    assert dataset.image_fingerprints.get_decoded_mask(dataset.splits["train"].paths).all()


@pytest.mark.parametrize("seed, box", [(11, CENTER_BOX), (None, (1, *CENTER_BOX[1:])), (None, (0, 5, 5, 30, 30))])
def test_changed_pixels_classes_or_boxes_invalidate_the_leak_cache(cached_leak, seed, box):
    if seed:
        create_scene(seed).save("set/valid/mirrored.jpg")
    write_file("set/valid/mirrored.txt", make_yolo_labels([box], SIZE))
    assert list_leaked_stems() == []


def test_transient_decoding_error_is_not_cached(cached_leak, monkeypatch):
    clear_cache()
    with monkeypatch.context() as patch:
        patch.setattr("darktorch.datasets.fingerprints._decode_thumbnail", lambda _: np.zeros((40, 40), np.uint8))
        assert list_leaked_stems() == []
    assert list_leaked_stems() == ["mirrored"]


def test_unlabelled_copies_of_validation_images_are_removed_but_not_a_fixed_camera():
    for index in range(8):
        write_frame(f"set/val/{index}", create_scene(0), 18 * index, 10)
        write_frame(f"set/train/unlabelled{index}", create_scene(0), 18 * index, 90)
        Path(f"set/train/unlabelled{index}.txt").unlink()
    write_scenes([10], "set/val")
    write_scenes([11], "set/train")
    ImageOps.mirror(create_scene(10)).save("set/train/mirror.jpg")
    stems = [Path(path).stem for path in load_dataset("set", "skip").unlabelled.paths]
    assert stems == [f"unlabelled{index}" for index in range(8)]


def test_large_given_splits_are_not_decoded(monkeypatch):
    monkeypatch.setattr("darktorch.datasets.leaks.MAX_COMPARED_IMAGES", 5)
    write_scenes(range(4), "set/train")
    write_scenes(range(4, 6), "set/val")
    dataset = load_dataset("set")
    assert not dataset.image_fingerprints.get_decoded_mask(dataset.splits["train"].paths).any()


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=15))
def test_connected_components_equal_the_transitive_closure(pairs):
    adjacency = np.eye(12)
    for first, second in pairs:
        adjacency[first, second] = adjacency[second, first] = 1
    expected = (np.linalg.matrix_power(adjacency, 12) > 0).argmax(1)
    assert find_connected_components(12, np.array(pairs, int).reshape(-1, 2)).tolist() == expected.tolist()
