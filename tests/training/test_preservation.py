"""--add_classes, and the preservation of pretrained classes that have no training boxes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import (
    NAMES,
    SSD_CFG,
    are_state_dicts_equal,
    load_checkpoint,
    make_boxes,
    make_small_cfg,
    make_yolo_labels,
    run_cli,
    write_dataset,
    write_file,
    write_image,
)
from training_support import train_one_epoch_and_interrupt

from darktorch import InputError, evaluate, train
from darktorch.datasets.annotations import OBJECT_DTYPE, AnnotationTable
from darktorch.model.checkpoint import TrainedModel, save_checkpoint
from darktorch.model.network import Darknet
from darktorch.model.spec import load_spec
from darktorch.training.preservation import count_shared_layers
from darktorch.training.retention import compare_detections

pytestmark = pytest.mark.usefixtures("disable_plots")

PREDICTOR_KEYS = [f"module_list.{index}.conv_{index}.{name}" for index in (4, 8) for name in ("weight", "bias")]
REGION_CFG = make_small_cfg().split("[yolo]")[0] + "[region]\nanchors=1,1, 2,2\nnum=2\nclasses=3\nsoftmax=1\n"
GAUSSIAN_CFG = make_small_cfg().replace("filters=16\nsize=1", "filters=24\nsize=1").replace("[yolo]", "[Gaussian_yolo]")
CFGS = {"yolo": make_small_cfg(), "gaussian": GAUSSIAN_CFG, "region": REGION_CFG, "multibox": SSD_CFG}


def write_yellow_dataset(names=("yellow",), train_count=16):
    """Write a data set whose only labelled objects are yellow rectangles, of the last class in `names`."""
    for image_index in range(train_count + 6):
        split = "train" if image_index < train_count else "val"
        boxes = [(len(names) - 1, *box[1:]) for box in make_boxes(100 + image_index)]
        path = write_image(f"yellow/{split}/images/{image_index}.png", seed=100 + image_index)
        image = Image.open(path).copy()
        for box in boxes:
            ImageDraw.Draw(image).rectangle(box[1:], "yellow")
        image.save(path)
        write_file(f"yellow/{split}/labels/{image_index}.txt", make_yolo_labels(boxes))
    return write_file("yellow/data.yaml", f"train: train/images\nval: val/images\nnames: {list(names)}\n")


def write_untrained_checkpoint(cfg, names=NAMES):
    path = Path("start.pth")
    save_checkpoint(path, TrainedModel(Darknet(write_file("start.cfg", cfg)), names, "fit"))
    return path


def get_class_channels(checkpoint_path, class_ids):
    weights = load_checkpoint(checkpoint_path)["weights"]
    channels = [5 + class_id for class_id in class_ids]
    return torch.cat([weights[key].unflatten(0, (2, -1))[:, channels].flatten() for key in PREDICTOR_KEYS])


def test_added_class_is_learned_and_old_classes_are_retained(trained_run, caplog):
    caplog.set_level("INFO", "darktorch")
    options = {"pretrained_weights": trained_run.best, "add_classes": True, "epochs": 20, "evaluation_interval": 20}
    data = write_yellow_dataset()
    preserved = train(data_config=data, **options)
    assert preserved.retention.format_lines()[0] in caplog.text
    unpreserved = train(data_config=data, preserve_classes=False, **options)

    assert load_checkpoint(preserved.best)["names"] == [*NAMES, "yellow"]
    assert preserved.mean_ap > 0.8
    assert evaluate(preserved.best).mean_ap == pytest.approx(preserved.mean_ap)
    assert evaluate(preserved.best, trained_run.data).mean_ap > 0.95 * trained_run.mean_ap
    assert evaluate(unpreserved.best, trained_run.data).mean_ap < 0.8 * trained_run.mean_ap
    assert preserved.retention.agreement > 0.8 > unpreserved.retention.agreement

    assert torch.equal(get_class_channels(preserved.last, range(3)), get_class_channels(trained_run.best, range(3)))
    actual, expected = (load_checkpoint(path)["weights"] for path in (preserved.last, trained_run.best))
    assert all(torch.equal(actual[key], expected[key]) for key in expected if "running" in key)
    # Yellow is red plus green, so its initial channels have little of blue's.
    red, green, blue = load_checkpoint(preserved.last)["training"]["preservation"]["class_matrix"][3].tolist()
    assert red + green + blue == pytest.approx(1) and blue < 0.2


def test_listed_classes_without_boxes_are_preserved_without_the_flag(trained_run):
    data = write_yellow_dataset(("blue", "green", "yellow"), train_count=8)
    result = train(data_config=data, pretrained_weights=trained_run.best, epochs=2)
    assert result.retention.preserved_class_count == 2
    assert torch.equal(get_class_channels(result.last, [0, 1]), get_class_channels(trained_run.best, [2, 1]))
    assert load_checkpoint(result.last)["facts"]["settings"]["freeze"] == 3


def test_a_minority_of_preserved_classes_freezes_no_layer(trained_run):
    data = write_yellow_dataset(("blue", "yellow"), train_count=8)
    result = train(data_config=data, pretrained_weights=trained_run.best, epochs=2)
    assert torch.equal(get_class_channels(result.last, [0]), get_class_channels(trained_run.best, [2]))
    actual, expected = (load_checkpoint(path)["weights"] for path in (result.last, trained_run.best))
    assert not any(torch.equal(actual[key], expected[key]) for key in expected if key.endswith("running_mean"))


def test_fine_tuning_on_another_class_list_preserves_nothing(trained_run):
    result = train(data_config=write_yellow_dataset(train_count=8), pretrained_weights=trained_run.best, epochs=1)
    checkpoint = load_checkpoint(result.last)
    assert result.retention is None and checkpoint["training"]["preservation"] is None
    assert checkpoint["names"] == ["yellow"] and checkpoint["facts"]["settings"]["freeze"] is None


def test_class_of_both_lists_keeps_its_pretrained_id_and_is_trained(trained_run):
    data = write_yellow_dataset(("orange", "Green"), train_count=8)
    result = train(data_config=data, pretrained_weights=trained_run.best, add_classes=True, epochs=2)
    checkpoint = load_checkpoint(result.last)
    assert checkpoint["names"] == [*NAMES, "orange"] and checkpoint["training"]["preservation"]["class_ids"] == [0, 2]
    assert not torch.equal(get_class_channels(result.last, [1]), get_class_channels(trained_run.best, [1]))


@pytest.mark.parametrize("head_type", CFGS)
def test_resumed_run_equals_uninterrupted_run_without_the_pretrained_file(head_type):
    start = write_untrained_checkpoint(CFGS[head_type])
    options = {"data_config": write_yellow_dataset(train_count=8), "pretrained_weights": start, "add_classes": True}
    expected = train(**options, epochs=3, name="whole", evaluation_interval=3)
    train_one_epoch_and_interrupt(**options, epochs=3, name="parts", evaluation_interval=3)
    start.unlink()
    actual = train(resume="checkpoints/parts_last.pth")
    assert are_state_dicts_equal(*(load_checkpoint(result.last)["weights"] for result in (actual, expected)))
    assert actual.retention == expected.retention


def test_darknet_weights_keep_their_resize_mode():
    Darknet(write_file("start.cfg", make_small_cfg())).save_darknet_weights("start.weights")
    write_file("start.names", "\n".join(NAMES))
    arguments = "--pretrained_weights", "start.weights", "--data_config", write_yellow_dataset(train_count=8)
    assert run_cli("train", *arguments, "--add_classes", "--epochs", 1, "--precision", "bfloat16") == 0
    assert load_checkpoint("checkpoints/start_best.pth")["resize"] == "squash"


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (NAMES, {"pretrained_weights": "none"}, "needs a complete trained detector"),
        (None, {}, "needs the class names of"),
        (NAMES, {"fit_anchors": True}, "--fit_anchors changes the network"),
        (NAMES, {"model_def": "other.cfg"}, "--model_def other.cfg changes the network"),
    ],
)
def test_add_classes_rejects_runs_that_cannot_preserve(names, options, message):
    write_file("other.cfg", make_small_cfg().replace("filters=8", "filters=12"))
    options = {"pretrained_weights": write_untrained_checkpoint(make_small_cfg(), names), **options}
    with pytest.raises(InputError, match=message):
        train(data_config=write_yellow_dataset(train_count=2), add_classes=True, **options)


def test_add_classes_rejects_data_without_class_names():
    write_dataset(dataset_format="yaml").unlink()
    with pytest.raises(InputError, match="has only class IDs"):
        train(data_config="set", pretrained_weights=write_untrained_checkpoint(make_small_cfg()), add_classes=True)


@pytest.mark.parametrize("head_type", CFGS)
def test_excluded_classes_count_as_background(head_type):
    head = Darknet(write_file("start.cfg", CFGS[head_type])).heads[0]
    raw_output = 3 * torch.randn(2, 4, 4, len(head.anchors), head.spec.channels_per_anchor)
    raw_output[..., 1:8:2] -= 30 * (head_type == "gaussian")  # no uncertainty
    original = head.decode(raw_output, (64, 64))
    actual = head.decode(head.exclude_classes(raw_output, torch.tensor([True, False, True])), (64, 64))
    torch.testing.assert_close(actual[..., :4], original[..., :4])
    torch.testing.assert_close(actual[..., 4], original[..., 4] * original[..., 6])
    assert not actual[..., [5, 7]].any()


def test_shared_layers_end_at_the_last_common_input():
    assert count_shared_layers(load_spec(write_file("two_heads.cfg", make_small_cfg()))) == 3
    assert count_shared_layers(load_spec(write_file("one_head.cfg", REGION_CFG))) == 4


def test_retention_compares_detections_of_each_class(monkeypatch):
    monkeypatch.setattr("darktorch.training.retention.MIN_REFERENCE_COUNT", 2)
    objects = np.zeros(1, OBJECT_DTYPE)
    objects["class_id"] = 2
    objects["box"] = (0, 0, 10, 10)
    annotations = AnnotationTable(["a.png"], np.array([[80, 60]]), objects, [""], [None])
    starting_rows = np.array([[0, 0, 10, 10, 1, 0.8, 0], [20, 20, 40, 40, 1, 0.8, 1]], np.float32)
    rows = np.array([[0, 0, 10, 10, 0.5, 0.8, 0], [50, 20, 70, 40, 1, 0.8, 1]], np.float32)

    retention = compare_detections([starting_rows], [rows], annotations, NAMES, 2)
    assert (retention.agreement, retention.score_ratio) == pytest.approx((0.5, 0.25))
    assert (retention.confused_object_count, retention.confused_names) == (1, ["red"])
    assert "large change" in retention.format_lines()[1]
    unmeasured = compare_detections([rows[:1]], [rows[:1]], annotations, NAMES, 2)
    assert unmeasured.agreement is None and "unknown" in unmeasured.format_lines()[0]
