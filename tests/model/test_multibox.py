"""The multibox head and timm backbones, compared with scalar reference implementations."""

import itertools
import math
import socket

import pytest
import torch
from support import SSD_CFG, load_checkpoint, make_uniform_annotations, run_cli, write_dataset, write_file

from darktorch import Detector, InputError, train
from darktorch.model.heads import multibox_loss as multibox
from darktorch.model.spec import load_spec
from darktorch.training.config import TrainConfig
from darktorch.training.recipe import build_hyperparameters
from models import Darknet

CPU = torch.device("cpu")
PRIORS = [
    [(column + 0.5) / 7, (row + 0.5) / 7, scale * ratio**0.5, scale / ratio**0.5]
    for row, column, scale, ratio in itertools.product(range(7), range(7), (0.2, 0.4, 0.6), (1, 2, 0.5))
]


@pytest.fixture(scope="module")
def tiny_detector():
    return load_spec("tiny_detector")


def test_tiny_detector_matches_tutorial_parameters_and_priors(tiny_detector):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Darknet(tiny_detector).parameters()) == 15_751_713
    assert tiny_detector.parameter_count == 15_751_713
    actual = (
        multibox.build_priors(
            multibox.get_prior_sizes(tiny_detector.heads[0], CPU), torch.zeros(1, 7, 7), (224, 224)
        ).flatten(0, 2)
        / 224
    )
    torch.testing.assert_close(actual, torch.tensor(PRIORS))


def test_cfg_recipe_matches_tutorial(tiny_detector):
    annotations = make_uniform_annotations(image_count=3200)
    recipe = build_hyperparameters(TrainConfig(recipe="cfg"), tiny_detector, annotations, 1, on_cpu=True)
    assert (recipe.optimizer_name, recipe.lr, recipe.betas[0], recipe.weight_decay) == ("SGD", 1e-3, 0.9, 5e-4)
    assert (recipe.batch_size, recipe.total_steps, recipe.ema_decay) == (32, 23_000, 0)
    assert recipe.decay_all_parameters and recipe.augmentation.ssd_crops and not recipe.progressive_resize
    lr_multipliers = [recipe.schedule(step, step / 23_000) for step in (0, 14_999, 15_000, 18_999, 19_000)]
    assert lr_multipliers == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_box_coding_uses_ssd_variances():
    box = torch.tensor([0.6, 0.45, 0.4, 0.1])
    prior = torch.tensor([0.5, 0.5, 0.2, 0.4])
    offsets = multibox.encode_boxes(box, prior)
    assert offsets.tolist() == pytest.approx([5, -1.25, 5 * math.log(2), 5 * math.log(0.25)], abs=1e-5)
    torch.testing.assert_close(multibox.decode_boxes(offsets, prior), box)


def compute_reference_iou(box1, box2):
    sides = [
        min(box1[i] + box1[i + 2] / 2, box2[i] + box2[i + 2] / 2)
        - max(box1[i] - box1[i + 2] / 2, box2[i] - box2[i + 2] / 2)
        for i in (0, 1)
    ]
    intersection = max(sides[0], 0) * max(sides[1], 0)
    return intersection / (box1[2] * box1[3] + box2[2] * box2[3] - intersection)


def compute_reference_loss(raw, targets):
    box_loss = 0
    class_loss = 0
    positive_count = 0
    for image, rows in enumerate(raw.flatten(1, 3).tolist()):
        objects = [target[1:] for target in targets if target[0] == image]
        target_by_prior = {}
        for prior_index, prior in enumerate(PRIORS if objects else []):
            best = max(objects, key=lambda target: compute_reference_iou(target[1:], prior))
            if compute_reference_iou(best[1:], prior) >= 0.5:
                target_by_prior[prior_index] = best
        for target in objects:
            target_by_prior[
                max(range(441), key=lambda prior_index: compute_reference_iou(target[1:], PRIORS[prior_index]))
            ] = target
        log_partitions = [math.log(sum(map(math.exp, row[4:]))) for row in rows]
        for prior_index, (class_id, x, y, w, h) in target_by_prior.items():
            px, py, pw, ph = PRIORS[prior_index]
            expected_offsets = 10 * (x - px) / pw, 10 * (y - py) / ph, 5 * math.log(w / pw), 5 * math.log(h / ph)
            box_loss += sum(abs(actual - expected) for actual, expected in zip(rows[prior_index], expected_offsets))
            class_loss += log_partitions[prior_index] - rows[prior_index][5 + class_id]
        negatives = sorted(
            log_partitions[prior_index] - rows[prior_index][4]
            for prior_index in range(441)
            if prior_index not in target_by_prior
        )
        class_loss += sum(negatives[::-1][: 3 * len(target_by_prior)])
        positive_count += len(target_by_prior)
    return class_loss / positive_count + box_loss / (4 * positive_count)


def test_loss_matches_scalar_reference(tiny_detector):
    raw = torch.randn(3, 7, 7, 9, 25)
    targets = [[0, 3, 0.41, 0.52, 0.5, 0.45], [0, 19, 0.6, 0.55, 0.3, 0.62], [2, 0, 0.11, 0.83, 0.17, 0.09]]
    loss = multibox.compute_multibox_loss([raw], tiny_detector.heads, (224, 224), torch.tensor(targets))
    assert (loss.loss_sum / loss.normalizer).item() == pytest.approx(compute_reference_loss(raw, targets), rel=1e-5)
    assert (
        multibox.compute_multibox_loss([raw], tiny_detector.heads, (224, 224), torch.zeros(0, 6))
        .metrics.isfinite()
        .all()
    )


def test_score_equals_softmax_including_background():
    layer = Darknet(write_file("ssd.cfg", SSD_CFG)).yolo_layers[0]
    raw = torch.randn(1, 1, 1, 3, 8)
    decoded = layer.decode(raw, (64, 64))[0]
    torch.testing.assert_close(decoded[:, 4:5] * decoded[:, 5:], raw[0, 0, 0, :, 4:].softmax(-1)[:, 1:])


def test_multibox_network_trains_and_evaluates(disable_plots, capsys):
    cfg = write_file("ssd.cfg", SSD_CFG)
    data = write_dataset(train_count=48, valid_count=9)
    result = train(cfg, data, epochs=40, lr=0.01)
    assert result.mean_ap > 0.7
    assert run_cli("test", "--weights_path", result.best, "--report", "False") == 0
    assert f"mAP {result.mean_ap:.5f}" in capsys.readouterr().out.rpartition("Scoring on")[2]
    assert load_checkpoint(train(cfg, data, recipe="cfg").last)["seen"] == 2 * 48


def write_backbone_cfg(*changes):
    text = load_spec("yolo-mobilenetv3").to_cfg_text()
    for old, new in changes:
        text = text.replace(old, new)
    return write_file("net.cfg", text)


def test_backbone_loads_pretrained_weights_and_checkpoint_loads_offline(disable_plots, monkeypatch, capsys):
    import timm

    create = timm.create_model
    pretrained_models = []

    def create_model_offline(name, pretrained, **options):
        model = create(name, **options)
        pretrained_models.extend([model] * pretrained)
        return model

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was tried"))
    result = train("yolo-mobilenetv3", write_dataset(), epochs=1, img_size=64, freeze=1)
    weights = load_checkpoint(result.best)["weights"]
    assert torch.equal(weights["module_list.0.model.conv_stem.weight"], pretrained_models[0].conv_stem.weight)
    assert weights["module_list.0.mean"].flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert len(Detector(result.best, conf_thres=0)("set/images/000.png")) and len(pretrained_models) == 1
    assert run_cli("export", "--weights_path", result.best, "--output", "x.weights") == 2
    assert "Use a .pth" in capsys.readouterr().err


def test_stage_routes_accept_other_convolutional_models():
    shapes = [head.shape[1:] for head in load_spec("yolo-resnet18").heads]
    network = Darknet(write_backbone_cfg(("mobilenetv3_small_100.lamb_in1k", "mobilenetv2_050")), 64).eval()
    assert shapes == [(13, 13), (26, 26), (52, 52)] and network(torch.rand(1, 3, 64, 64)).shape == (1, 252, 85)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (("small_100", "smal_100"), "Did you mean mobilenetv3_small_100"),
        (("model=", "model=hf-hub:timm/"), "no such model"),
        (("stride=16", "stride=12"), "strides 2, 4, 8, 16, 32"),
        (("layers=0\nstride=32", "layers=0"), "one stage at a time"),
    ],
)
def test_invalid_backbone_reports_the_cause(change, expected_message):
    with pytest.raises(InputError, match=rf"net.cfg, line \d+.*{expected_message}"):
        load_spec(write_backbone_cfg(change))
