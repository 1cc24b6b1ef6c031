"""Transformer backbones: cached features on a CPU, fine-tuning, resuming and export. No test uses the network."""

import math
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import are_state_dicts_equal, load_checkpoint, run_cli, write_dataset, write_file, write_image
from training_support import train_one_epoch_and_interrupt

from darktorch import Detector, evaluate, train
from darktorch.darknet.cfg import format_cfg, read_cfg
from darktorch.data.augment import AugmentationConfig
from darktorch.data.feature_batches import CHANNEL_DROPOUT, FeatureSample, crop_samples
from darktorch.datasets.dataset import load_dataset
from darktorch.imaging.resize import Resizer
from darktorch.model.checkpoint import TrainedModel, save_checkpoint
from darktorch.model.network import Darknet
from darktorch.model.spec import load_spec
from darktorch.model.transformer import OutputCache, TransformerFeatures
from darktorch.ops.bicubic import PortableBicubicMode
from darktorch.training.cached_features import order_by_class_rarity
from darktorch.training.feature_budget import FeatureCost, select_input_size

QKV_KEY = "module_list.0.model.transformer.blocks.0.attn.qkv.weight"


@pytest.fixture(autouse=True)
def forbid_connections(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was attempted"))


@pytest.fixture
def computed_shapes(monkeypatch):
    """A list that receives the shape of each image on which a transformer runs."""
    shapes = []
    compute_features = TransformerFeatures._compute_features

    def record_and_compute(self, images):
        if not images.is_meta:
            shapes.extend(tuple(image.shape[1:]) for image in images)
        return compute_features(self, images)

    monkeypatch.setattr(TransformerFeatures, "_compute_features", record_and_compute)
    return shapes


def write_transformer_cfg(size=64, pretrained=0):
    """Write dinov2.cfg with narrow heads on timm's smallest transformer, whose patch size is 16."""
    text = format_cfg(read_cfg("dinov2"))
    for old, new in (
        ("vit_small_patch14_dinov2.lvd142m", f"test_vit\npretrained={pretrained}"),
        ("stride=14", "stride=16"),
        ("=448", f"={size}"),
        ("filters=128", "filters=32"),
        ("filters=64", "filters=16"),
    ):
        assert old in text
        text = text.replace(old, new)
    return write_file("vit.cfg", text)


def test_bundled_cfg_has_heads_at_half_one_and_two_patches():
    spec = load_spec("dinov2")
    assert spec.stride == 28 and spec.layers[0].shape == (3 * 384, 32, 32)
    assert sorted(head.output_stride[0] for head in spec.heads) == [7, 14, 28]


@pytest.mark.parametrize("model_name", ["swin_tiny_patch4_window7_224", "pvt_v2_b0"])
def test_hierarchical_transformers_are_rejected(model_name, capsys):
    cfg = write_file("other.cfg", write_transformer_cfg(224).read_text().replace("test_vit", model_name))
    assert run_cli("info", cfg) == 2
    assert "plain vision transformers" in capsys.readouterr().err


def test_features_equal_timm_intermediates_and_give_the_loss_of_their_images():
    network = Darknet(write_transformer_cfg()).eval()
    images = torch.rand(2, 3, 64, 96)
    targets = torch.tensor([[0, 1, 0.3, 0.4, 0.2, 0.3], [1, 2, 0.7, 0.5, 0.4, 0.6]])
    (features,) = network.backbone(images)
    normalized_images = (images - network.backbone.mean) / network.backbone.deviation
    _, block_outputs = network.transformer.transformer.forward_intermediates(normalized_images, [1, 3, 5], norm=True)
    assert torch.equal(features, torch.cat(block_outputs, 1))
    assert network.compute_loss(features, targets).loss_sum == network.compute_loss(images, targets).loss_sum


@given(st.tuples(st.integers(2, 40), st.integers(2, 40)))
def test_portable_bicubic_resampling_matches_torch(size):
    features = torch.randn(1, 2, 11, 13)
    expected = torch.nn.functional.interpolate(features, size, mode="bicubic", antialias=True)
    with PortableBicubicMode():
        actual = torch.nn.functional.interpolate(features, size, mode="bicubic", antialias=True)
    assert torch.allclose(actual, expected, atol=1e-4)


def test_output_cache_distinguishes_shapes_and_respects_its_budget():
    cache = OutputCache(budget_bytes=2 * 24 * 4)
    inputs = [torch.ones(1, 3, 2, 4), torch.ones(1, 3, 4, 2), torch.zeros(1, 3, 2, 4)]
    computed = []
    for images in inputs * 2:
        output = cache.get_or_compute(images, lambda image: computed.append(image) or image + 1)
        assert torch.equal(output, images + 1)
    assert len(computed) == 4 and cache.used_bytes == cache.budget_bytes


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 8), st.integers(0, 1000))
def test_cropped_boxes_cover_the_cells_of_their_objects(columns, rows, crop_side, seed):
    rng = np.random.default_rng(seed)
    left, top = rng.integers([columns, rows])
    features = torch.zeros(64, rows, columns)
    features[:, top, left] = 3
    sample = FeatureSample.from_features(features, np.array([[left, top, left + 1.0, top + 1.0]]), np.array([2]))
    batch = crop_samples([sample], (crop_side, crop_side), AugmentationConfig(vertical_flip=0.5), [rng])
    cell_values = batch.images[0].amax(0)
    expected = [[0, 2, (x + 0.5) / crop_side, (y + 0.5) / crop_side] for y, x in cell_values.nonzero().tolist()]
    assert batch.targets[:, :4].flatten().tolist() == pytest.approx(np.ravel(expected))
    assert float(cell_values.sum()) == pytest.approx(len(expected) * 3 / (1 - CHANNEL_DROPOUT))


def test_quantization_error_is_relative_to_each_channel():
    features = torch.randn(3, 5, 7) * torch.tensor([1e-3, 1, 1e3]).view(3, 1, 1)
    sample = FeatureSample.from_features(features, np.zeros((0, 4)), np.zeros(0))
    errors = (sample.values * sample.channel_scales).permute(2, 0, 1) - features
    assert (errors.abs().amax((1, 2)) < features.abs().amax((1, 2)) / 250).all()


@pytest.mark.parametrize(
    ("train_count", "seconds", "gigabytes", "expected_side"),
    [
        (1000, math.inf, 8, 448),
        (1000, 145, 8, 308),  # At 336, the 576 + 100 images take 164 s.
        (30, 145, 8, 448),
        (1000, math.inf, 1, 364),
        (1000, math.inf, 0, 224),
        (1000, 0, 8, 112),
    ],
)
def test_input_size_fits_the_time_and_memory_budgets(train_count, seconds, gigabytes, expected_side):
    cost = FeatureCost(
        resizer=Resizer((448, 448), "fit", 28),
        image_size=(640, 640),
        patch_size=14,
        embedding_size=384,
        channel_count=1152,
        full_size_seconds=0.5,
    )
    assert select_input_size(cost, train_count, 100, seconds, gigabytes * 10**9) == (expected_side, expected_side)


def test_images_of_a_rare_class_tend_to_be_cached_first():
    annotations = load_dataset(write_dataset(train_count=40)).splits["train"]
    annotations.objects["class_id"] = annotations.objects["image"] == 33
    orders = [order_by_class_rarity(annotations, seed).tolist() for seed in range(20)]
    assert sorted(orders[0]) == list(range(40))
    assert np.mean([order.index(33) for order in orders]) < 4


def test_cached_run_learns_and_its_checkpoint_reproduces_the_validation_score(disable_plots, computed_shapes):
    data = write_dataset(train_count=32, valid_count=6)
    result = train(write_transformer_cfg(96), data, epochs=16, freeze=1, img_size=96, evaluation_interval=4)
    sample_count = load_checkpoint(result.last)["training"]["feature_sample_count"]
    assert len(computed_shapes) == sample_count + 6 and sample_count > 32
    assert result.mean_ap > 0.3
    assert evaluate(result.best).mean_ap == result.mean_ap
    for size in ((300, 40), (31, 200)):
        boxes = Detector(result.best, conf_thres=0)(write_image("other.png", size)).boxes
        assert len(boxes) and (boxes[:, 2:] <= size).all()


@pytest.mark.parametrize(("options", "is_frozen"), [({}, True), ({"freeze": 0}, False)])
def test_pretrained_transformer_is_frozen_by_default_on_a_cpu(options, is_frozen, disable_plots, monkeypatch):
    create_model = timm.create_model
    pretrained_models = []

    def create_model_offline(name, pretrained, **model_options):
        model = create_model(name, **model_options)
        pretrained_models.extend([model] * pretrained)
        return model

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    result = train(write_transformer_cfg(pretrained=1), write_dataset(), epochs=2, device="cpu", **options)
    checkpoint = load_checkpoint(result.last)
    assert torch.equal(checkpoint["weights"][QKV_KEY], pretrained_models[0].blocks[0].attn.qkv.weight) == is_frozen
    assert (checkpoint["training"]["feature_sample_count"] is not None) == is_frozen


def test_memory_budget_limits_the_input_size_and_the_image_count(disable_plots, capsys):
    arguments = ["--data_config", write_dataset(train_count=60), "--freeze", 1, "--epochs", 1, "--cache_mb", 1]
    assert run_cli("train", "--model_def", write_transformer_cfg(320), *arguments) == 0
    checkpoint = load_checkpoint("checkpoints/vit_last.pth")
    assert "width=160" in checkpoint["cfg"]
    # An image of 80 × 60 pixels has 10 × 8 cells of 192 channels.
    training_bytes = checkpoint["training"]["feature_sample_count"] * 80 * 192
    assert 0.7e6 < training_bytes + 3 * 4 * 80 * 192 <= 2**20
    assert "of 60 training images" in capsys.readouterr().out


def test_time_limit_bounds_the_feature_computation(disable_plots, monkeypatch, computed_shapes):
    """On a simulated clock, where each image takes 10 s."""
    read_clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: read_clock() + 10 * len(computed_shapes))
    result = train(write_transformer_cfg(), write_dataset(train_count=60), freeze=1, epochs=1, time_limit=600)
    resume_state = load_checkpoint(result.last)["training"]
    assert 20 <= resume_state["feature_sample_count"] < 30
    assert resume_state["position"]["epoch"] == 1


def test_resumed_run_equals_an_uninterrupted_one(disable_plots, monkeypatch, computed_shapes):
    options = {"model_def": write_transformer_cfg(), "data_config": write_dataset(), "epochs": 3, "freeze": 1}
    result = train(**options, name="complete", img_size=64, evaluation_interval=1)
    expected = load_checkpoint(result.last)
    assert len(computed_shapes) == 3 * 8 + 3  # a sample per image and epoch, and each validation image once
    train_one_epoch_and_interrupt(**options, name="interrupted")
    actual = load_checkpoint(train(resume="checkpoints/interrupted_last.pth").last)
    assert are_state_dicts_equal(actual["weights"], expected["weights"])


@pytest.mark.slow
@pytest.mark.parametrize("exported_path", ["vit.onnx", "vit.xml"])
def test_export_matches_pytorch_on_images_of_any_shape(exported_path):
    result = train(write_transformer_cfg(96), write_dataset(train_count=16), epochs=4, freeze=1)
    assert (result.logs / "samples.jpg").exists()
    assert run_cli("export", "--weights_path", result.best, "--output", exported_path) == 0
    for size in ((80, 60), (300, 40), (31, 200)):
        image = write_image("other.png", size)
        expected, actual = (
            Detector(path, conf_thres=0, max_detections=3)(image) for path in (result.best, exported_path)
        )
        assert actual.scores == pytest.approx(expected.scores, rel=1e-3) and len(actual) > 0


def test_classes_are_added_on_cached_features(disable_plots):
    save_checkpoint(Path("start.pth"), TrainedModel(Darknet(write_transformer_cfg()), ["cat", "red", "dog"], "fit"))
    result = train(data_config=write_dataset(), pretrained_weights="start.pth", add_classes=True, epochs=2)
    checkpoint = load_checkpoint(result.last)
    assert checkpoint["names"] == ["cat", "red", "dog", "green", "blue"]
    assert checkpoint["training"]["feature_sample_count"] == 16 and result.retention.preserved_class_count == 2
