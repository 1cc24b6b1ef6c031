"""Conversion of a timm classifier into the leading layers of a Darknet network."""

import torch
from torch import nn

from darktorch.model.network import Darknet

KERNEL_RMS = 0.1  # of every converted kernel, so that all layers get the same learning rate


@torch.no_grad()
def copy_backbone(classifier: nn.Module, network: Darknet, layer_count: int) -> None:
    """Copy the first convolutions and batch norms of `classifier` into the first `layer_count` layers of `network`.

    The first convolution absorbs the classifier's input normalization. That is exact except at the image's border,
    where the zero padding then stands for black instead of the mean color.
    """
    convolutions = [module for module in classifier.modules() if isinstance(module, nn.Conv2d)]
    norms = [module for module in classifier.modules() if isinstance(module, nn.BatchNorm2d)]
    layers = [layer for layer in network.spec.convolutions if layer.index < layer_count]
    input_statistics = getattr(classifier, "pretrained_cfg")  # noqa: B009 (nn.Module does not declare it)
    input_mean, input_std = (torch.tensor(input_statistics[key]).view(1, -1, 1, 1) for key in ("mean", "std"))
    for layer, convolution, norm in zip(layers, convolutions, norms):
        assert norm.running_mean is not None and norm.running_var is not None
        kernel = convolution.weight
        mean = norm.running_mean
        if layer.index == 0:
            kernel = kernel / input_std
            mean = mean + (kernel * input_mean).sum((1, 2, 3))
        scale = KERNEL_RMS / kernel.square().mean().sqrt()
        block = network.get_conv_block(layer.index)
        variance = (norm.running_var + norm.eps) * scale**2 - norm.eps  # Both networks use torch's default eps.
        block.convolution.load_state_dict({"weight": kernel * scale})
        block[1].load_state_dict(norm.state_dict() | {"running_mean": mean * scale, "running_var": variance.relu()})
