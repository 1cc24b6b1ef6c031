"""The EMA and the learning-rate multipliers, against values calculated by hand."""

import pytest
import torch
from support import make_conv_section, make_small_cfg, make_uniform_annotations, write_file

from darktorch.training.config import TrainConfig
from darktorch.training.ema import ModelEma, get_float_tensors
from darktorch.training.optimizer import build_optimizer, compute_lr_multipliers, set_learning_rate
from darktorch.training.recipe import build_hyperparameters
from models import Darknet


@pytest.fixture
def network():
    """Layers 0-3 and 7 have batch norm, and layers 4 and 8 are the output convolutions."""
    return Darknet(write_file("small.cfg", make_small_cfg()))


def fill_tensors(module, value):
    for tensor in get_float_tensors(module):
        tensor.fill_(value)


def assert_all_values(module, expected):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, torch.full_like(tensor, expected), msg=name)


@pytest.mark.parametrize(
    ("max_decay", "step_index", "expected"),
    [
        (0.9998, 0, 10),  # source weight 1
        (0.9998, 20, 6),  # 1 / (1 + 20 / 20) = 1/2
        (0.9998, 140, 3),  # 1 / (1 + 140 / 20) = 1/8
        (0.9998, 10**6, 2.0016),  # 1 - max_decay
        (0.75, 140, 4),  # 1 - max_decay = 1/4 exceeds 1/8
        (0, 140, 10),  # no averaging
    ],
)
def test_ema_moves_parameters_and_statistics_toward_the_source(network, max_decay, step_index, expected):
    fill_tensors(network, 2)
    ema = ModelEma(network, max_decay)
    ema.bind_model(network)
    fill_tensors(network, 10)
    ema.update(ema.get_source_weight(step_index))
    assert_all_values(ema.network, expected)
    assert_all_values(network, 10)


def test_ema_accumulates_over_updates(network):
    ema = ModelEma(network, 0.9998)
    ema.bind_model(network)
    for step_index, value in enumerate([21, 42, 19]):
        fill_tensors(network, value)
        ema.update(ema.get_source_weight(step_index))
    # 21, then 21 + (42 - 21) / 1.05 = 41, then 41 + (19 - 41) / 1.1 = 21.
    assert_all_values(ema.network, 21)


def test_small_network_without_pretrained_layers_uses_the_full_rate(network):
    assert compute_lr_multipliers(network, []) == [1] * 10


@pytest.mark.parametrize(
    ("layer_index", "kernel_rms", "expected"),
    [
        (1, 0.1, 1 / 8),
        (1, 3, 1 / 8),  # the upper limit
        (1, 0.025, 1 / 32),  # 0.25 / 8
        (1, 0.04, 1 / 16),  # 0.4 rounds to 1/2
        (1, 0.03, 1 / 32),  # 0.3 rounds to 1/4
        (1, 0, 1 / 512),  # the lower limit, 1/64 / 8
        (1, torch.nan, 1 / 8),
        (4, 0.1, 1 / 32),  # a quarter without batch norm
    ],
)
def test_pretrained_multiplier_follows_the_kernel_rms(network, layer_index, kernel_rms, expected):
    kernel = network.state_dict()[f"module_list.{layer_index}.conv_{layer_index}.weight"]
    kernel.copy_(kernel.sign() * kernel_rms)
    assert compute_lr_multipliers(network, [layer_index]) == [expected if i == layer_index else 1 for i in range(10)]


@pytest.mark.parametrize(("channels", "size", "expected"), [(128, 1, 1), (512, 1, 1 / 4), (128, 3, 1 / 8)])
def test_multiplier_without_batch_norm_is_inverse_to_the_fan_in(channels, size, expected):
    extra_layers = make_conv_section(channels, 1) + make_conv_section(4, size, activation="linear")
    network = Darknet(write_file("wide.cfg", make_small_cfg(extra=extra_layers)))
    assert compute_lr_multipliers(network, [])[7:9] == [1, expected]


def test_optimizer_groups_apply_multipliers_decay_and_update_rule(network):
    hyperparameters = build_hyperparameters(
        TrainConfig(), network.spec, make_uniform_annotations(image_count=8), 1, on_cpu=True
    )
    optimizer = build_optimizer(network, hyperparameters, [0.25] + [1] * 9)
    set_learning_rate(optimizer, 2)
    options = {
        parameter: (group["lr"], group["weight_decay"], group["orthogonal"])
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    expected_options = {
        "0.conv_0.weight": (0.5, 0.1, True),
        "0.batch_norm_0.weight": (0.5, 0, False),
        "1.conv_1.weight": (2, 0.1, True),
        "4.conv_4.weight": (2, 0.1, False),
        "4.conv_4.bias": (2, 0, False),
    }
    assert {name: options[network.module_list.get_parameter(name)] for name in expected_options} == expected_options
