import math

import pytest
import torch
from support import ROOT, load_checkpoint, make_uniform_annotations, run_cli, write_dataset, write_file

from darktorch.model.spec import load_spec
from darktorch.names import find_mirrored_names
from darktorch.training.config import TrainConfig
from darktorch.training.fine_tuning import TARGET_EPOCH_COUNT, compute_input_side
from darktorch.training.recipe import build_hyperparameters

STEM_KEY = "module_list.1.conv_1.weight"


@pytest.mark.parametrize(
    ("image_side", "object_side", "budget_factor", "expected_side"),
    [
        (832, 64, None, 416),  # The objects have 32 pixels at 416.
        (832, 64, 1, 416),
        (832, 64, 4, 576),  # sqrt(416 * 832) = 588
        (832, 64, 1 / 4, 288),  # sqrt(416 * 208) = 294
        (832, 32, 1, 576),
        (832, 8, 1, 640),
        (832, 64, math.inf, 640),
        (832, 600, 1, 256),
        (320, 4, 1, 320),  # Enlarging an image adds no detail.
    ],
)
def test_input_side_follows_object_size_and_time(image_side, object_side, budget_factor, expected_side):
    spec = load_spec("small")
    mac_budget = budget_factor and budget_factor * TARGET_EPOCH_COUNT * 1000 * spec.mac_count
    assert compute_input_side(spec, make_uniform_annotations(image_side, object_side), mac_budget) == expected_side


@pytest.mark.parametrize(
    ("cfg_edit", "flags", "expected_width", "is_stem_frozen"),
    [
        (None, (), 256, True),
        (None, ("--img_size", 64, "--freeze", 0), 64, False),
        (("=416", "=96"), (), 96, True),
        (("channels=3", "channels=1"), ("--img_size", 64), 64, False),
    ],
    ids=["defaults", "flags", "cfg_size", "cfg_layers"],
)
def test_defaults_of_a_bundled_start(disable_plots, cfg_edit, flags, expected_width, is_stem_frozen):
    if cfg_edit:
        cfg_path = write_file("edited.cfg", (ROOT / "config/small.cfg").read_text("utf-8").replace(*cfg_edit))
        flags = *flags, "--model_def", cfg_path, "--pretrained_weights", "small"
    data_flags = "--data_config", write_dataset(train_count=2, valid_count=1)
    assert run_cli("train", *data_flags, "--epochs", 1, "--device", "cpu", "--name", "run", *flags) == 0
    checkpoint = load_checkpoint("checkpoints/run_last.pth")
    bundled_kernel = load_checkpoint(ROOT / "darktorch/pretrained/small.pth")["weights"][STEM_KEY].float()
    assert f"width={expected_width}\n" in checkpoint["cfg"]
    assert torch.equal(checkpoint["weights"][STEM_KEY], bundled_kernel) == is_stem_frozen


@pytest.mark.parametrize(
    ("names", "is_mirrored"),
    [
        (["Left hand", "right hand"], True),
        (["turnLeft", "turnRight"], True),
        (["EYE-L", "EYE-R"], True),
        (["left", "right"], True),
        (["left luggage", "copyright", "right whale"], False),
        (["lock", "rock"], False),
        (["猫", "犬"], False),
    ],
)
def test_mirrored_class_names(names, is_mirrored):
    assert find_mirrored_names(["car", *names]) == (tuple(names) if is_mirrored else None)


@pytest.mark.parametrize(("flags", "expected_flip"), [((), 0), (("--flip", 0.3), 0.3)])
def test_mirrored_classes_disable_the_default_flip(train_arguments, capsys, flags, expected_flip):
    write_file("set/set.names", "stop\nturn_left\nturn_right\n")
    assert run_cli(*train_arguments, "--epochs", 1, *flags) == 0
    assert f"augmentation flip {expected_flip}," in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "object_side", "on_cpu", "expected_scales"),
    [
        ("small", 20, True, (0.3, 0.5)),
        ("small", 160, True, (0.375, 0.75)),
        ("small", 400, True, (0.5, 1)),
        ("small", 20, False, (0.5, 1)),
        ("nano", 20, True, (0.5, 1)),
    ],
)
def test_images_of_small_objects_are_trained_on_as_crops(name, object_side, on_cpu, expected_scales):
    spec = load_spec(name).with_size(640)
    hyperparameters = build_hyperparameters(TrainConfig(), spec, make_uniform_annotations(640, object_side), 1, on_cpu)
    assert hyperparameters.resolution_scales == pytest.approx(expected_scales)


@pytest.mark.parametrize(("time_limit", "expected_size"), [(300, 8), (3600, 16), (30_000, 32), (None, 32)])
def test_short_time_limit_on_a_cpu_reduces_the_batch_size(time_limit, expected_size):
    annotations = make_uniform_annotations(640, 20, image_count=20_000)
    hyperparameters = build_hyperparameters(TrainConfig(time_limit=time_limit), load_spec("nano"), annotations, 1, True)
    assert hyperparameters.global_batch_size == expected_size
