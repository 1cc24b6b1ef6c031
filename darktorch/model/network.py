"""The torch module that a cfg describes."""

from __future__ import annotations

import copy
import zlib
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from darktorch.darknet.heads import HeadSpec
from darktorch.darknet.layers import INPUT_INDEX, ConvSpec, LayerSpec
from darktorch.darknet.spec import ImageSize, NetworkSpec
from darktorch.darknet.weights import (
    WeightsFile,
    WeightsHeader,
    get_tensor_shapes,
    read_weights,
    resolve_weights_path,
    write_weights,
)
from darktorch.errors import InputError
from darktorch.files import PathLike, normalize_path
from darktorch.model.backbone import Backbone
from darktorch.model.heads.base import DetectionHead
from darktorch.model.heads.registry import build_head
from darktorch.model.heads.training_metrics import LossOutput, clamp_loss_normalizer
from darktorch.model.layers import ConvBlock, build_module, find_pool_fusions
from darktorch.model.spec import load_spec
from darktorch.model.transformer import TransformerFeatures
from darktorch.ops.onednn import PackedConv2d, is_packing_supported


class _PartialLoad(NamedTuple):
    cutoff: int  # index of the first layer that the loaded file lacked
    checksum: int  # of the layers from `cutoff` on, at load time


class Darknet(nn.Module):
    """A detection network.

    Args:
        config_path: Path of a cfg file, the name of a bundled cfg, or a spec.
        img_size: Input size that overrides the cfg's.
    """

    def __init__(self, config_path: PathLike | NetworkSpec, img_size: ImageSize | None = None) -> None:
        super().__init__()
        spec = config_path if isinstance(config_path, NetworkSpec) else load_spec(config_path)
        self.spec = spec.with_size(img_size)
        self.seen = 0  # number of images trained on
        self.header = WeightsHeader()
        self._partial_load: _PartialLoad | None = None
        self._last_consumers = {source: layer.index for layer in spec.layers for source in layer.inputs}
        self._pool_fusions = find_pool_fusions(spec.layers)

        self.module_list = nn.ModuleList()
        # The loss needs logits, so a new_coords head applies the sigmoid that the cfg assigns to its predictor.
        logit_indices = {head.predictor_index for head in spec.heads if head.new_coords}
        for layer in self.spec.layers:
            self.module_list.append(self._build_layer(layer, output_logits=layer.index in logit_indices))
        self.heads = [module for module in self.module_list if isinstance(module, DetectionHead)]
        self._initialize_predictors()
        self.freeze(spec.count_frozen_layers())

    def _build_layer(self, layer: LayerSpec, output_logits: bool) -> nn.Module:
        if isinstance(layer, ConvSpec):
            shared_block = None if layer.share_index is None else self.get_conv_block(layer.share_index)
            return ConvBlock(layer, "linear" if output_logits else layer.activation, shared_block)
        return build_head(layer) if isinstance(layer, HeadSpec) else build_module(layer)

    @torch.no_grad()
    def _initialize_predictors(self) -> None:
        for head in self.heads:
            predictor = self.module_list[head.spec.predictor_index]
            if isinstance(predictor, ConvBlock):
                head.initialize_predictor(predictor.convolution)

    @torch.no_grad()
    def scale_predictors(self) -> None:
        """Multiply the parameters of each newly initialized predictor by its head's `predictor_gain`."""
        for head in self.heads:
            for parameter in self.module_list[head.spec.predictor_index].parameters():
                parameter.mul_(head.predictor_gain)

    @property
    def yolo_layers(self) -> list[DetectionHead]:
        """`heads`, under its name in PyTorch-YOLOv3's interface."""
        return self.heads

    @property
    def backbone(self) -> Backbone | None:
        first_module = self.module_list[0]
        return first_module if isinstance(first_module, Backbone) else None

    @property
    def transformer(self) -> TransformerFeatures | None:
        """The backbone's model, if it is a vision transformer."""
        backbone = self.backbone
        return backbone.model if backbone is not None and isinstance(backbone.model, TransformerFeatures) else None

    def get_conv_block(self, index: int) -> ConvBlock:
        block = self.module_list[index]
        assert isinstance(block, ConvBlock)
        return block

    def freeze(self, layer_count: int) -> None:
        """Freeze the parameters and batch norm statistics of the first `layer_count` layers, and unfreeze the rest."""
        self.frozen_layer_count = layer_count
        self.requires_grad_(True)
        self.module_list[:layer_count].requires_grad_(False)
        self.train(self.training)

    def train(self, mode: bool = True) -> Darknet:
        super().train(mode)
        self.module_list[: self.frozen_layer_count].eval()
        return self

    def forward(self, images: Tensor, targets: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Return the predictions, or `(loss, predictions)` if `targets` is given.

        Args:
            images: Float [batch, channels, height, width] in [0, 1].
            targets: [n, 6]: image index, class ID, and cx, cy, w, h as fractions of the input size.

        Returns:
            Predictions are [batch, N, 5 + classes]: cx, cy, w, h in input pixels, objectness and class probabilities,
            ordered by head, anchor, row and column. The loss is a normalized scalar.
        """
        outputs = self._run_layers(images, INPUT_INDEX)
        input_size = (images.shape[3], images.shape[2])
        with torch.set_grad_enabled(torch.is_grad_enabled() and targets is None):
            predictions = torch.cat([head.decode(output, input_size) for head, output in zip(self.heads, outputs)], 1)
        if targets is None:
            return predictions
        loss = self.compute_head_loss(outputs, input_size, targets)
        return loss.loss_sum / clamp_loss_normalizer(loss.normalizer, len(images)), predictions

    def compute_loss(self, images: Tensor, targets: Tensor) -> LossOutput:
        """Return the unnormalized loss, for gradient accumulation, without decoding.

        Args:
            images: As in `forward`, or the [batch, out_channels, rows, columns] output of `transformer` for them.
            targets: As in `forward`.
        """
        outputs, input_size = self.compute_raw_outputs(images)
        return self.compute_head_loss(outputs, input_size, targets)

    def compute_raw_outputs(self, images: Tensor) -> tuple[list[Tensor], tuple[int, int]]:
        """Return each head's raw output, and the input's (width, height), for the `images` of `compute_loss`."""
        _, channels, height, width = images.shape
        transformer = self.transformer
        if transformer is not None and channels == transformer.out_channels:
            return self._run_layers(images, 0), (width * transformer.stride, height * transformer.stride)
        return self._run_layers(images, INPUT_INDEX), (width, height)

    def compute_head_loss(self, outputs: list[Tensor], input_size: tuple[int, int], targets: Tensor) -> LossOutput:
        """Return the unnormalized loss of the heads' raw `outputs`, and record each head's metrics."""
        loss = self.heads[0].compute_loss(outputs, self.spec.heads, input_size, targets.to(outputs[0]))
        for head, output, metric_values in zip(self.heads, outputs, loss.metrics):
            head.record_metrics(output, metric_values)
        return loss

    def _run_layers(self, source_output: Tensor, source_index: int) -> list[Tensor]:
        """Return each head's raw output. A feature map is released after its last consumer has run.

        Args:
            source_output: The images, or the only stage of the backbone.
            source_index: INPUT_INDEX or 0, respectively. Only the layers after it run.
        """
        source_output = source_output.contiguous(memory_format=torch.channels_last)
        features: dict[int, Any] = {source_index: source_output if source_index == INPUT_INDEX else [source_output]}
        pool_fusions = self._pool_fusions if self.training else ()
        for layer, module in zip(self.spec.layers, self.module_list):
            if layer.index <= source_index:
                continue
            inputs = [features[source] for source in layer.inputs]
            for source in layer.inputs:
                if self._last_consumers[source] == layer.index:
                    features.pop(source, None)
            if layer.index in pool_fusions:
                features[layer.index] = self.get_conv_block(layer.index).forward_with_max_pool(*inputs)
            elif layer.inputs[0] in pool_fusions:  # This is the [maxpool] that its input has already applied.
                features[layer.index] = inputs[0]
            else:
                features[layer.index] = module(*inputs)
        return [features[head.spec.index] for head in self.heads]

    def copy_with_size(self, size: ImageSize) -> Darknet:
        """Return a copy for another input size. Anchors that are relative to the input size are recomputed."""
        resized = Darknet(self.spec, size)
        resized.load_state_dict(self.state_dict())
        resized.header = self.header
        resized.seen = self.seen
        return resized

    def fuse_for_inference(self, device: torch.device, portable: bool = False) -> Darknet:
        """Return a float32 copy on `device` with batch norm folded. If `portable`, it uses no oneDNN operators."""
        fused = copy.deepcopy(self).float().eval().requires_grad_(False)
        for module in fused.module_list:
            if isinstance(module, ConvBlock):
                module.fold_batch_norm()
        fused.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if is_packing_supported(device) and not portable:
            for layer in self.spec.convolutions:
                block = fused.get_conv_block(layer.index)
                default_size = (layer.shape.height, layer.shape.width)
                fused.module_list[layer.index] = PackedConv2d(block.convolution, block[-1], default_size)
        return fused

    def load_darknet_weights(self, path: PathLike) -> None:
        """Load a .weights file that matches exactly, or a partial one such as darknet53.conv.74."""
        self.load_weights_file(read_weights(resolve_weights_path(path), self.spec, allow_partial=True))

    def load_weights_file(self, file: WeightsFile) -> None:
        self.load_state_dict({key: torch.from_numpy(array) for key, array in file.tensors.items()}, strict=False)
        self.header = file.header
        self.seen = file.header.seen
        cutoff = file.cutoff
        self._partial_load = None if cutoff is None else _PartialLoad(cutoff, self._compute_checksum(cutoff))

    def save_darknet_weights(self, path: PathLike, cutoff: int | None = None) -> None:
        """Write a .weights file of the layers before `cutoff` (default: all).

        Loading and saving a file reproduces its bytes: a partial file stays partial until the other layers change.
        """
        if cutoff is not None and cutoff < 1:
            raise InputError(f"cutoff={cutoff} selects no layers. Omit it to save all layers.")
        partial_load = self._partial_load
        if cutoff is None and partial_load and self._compute_checksum(partial_load.cutoff) == partial_load.checksum:
            cutoff = partial_load.cutoff
        header = replace(self.header, seen=int(self.seen))
        write_weights(normalize_path(path), self.spec, self._get_weight_arrays(), header, cutoff)

    def _get_weight_arrays(self) -> dict[str, np.ndarray]:
        state_dict = self.state_dict()
        return {key: state_dict[key].float().cpu().numpy() for key in get_tensor_shapes(self.spec)}

    def _compute_checksum(self, first_layer: int) -> int:
        """Return the CRC-32 of the weights of the layers from index `first_layer` on."""
        excluded_keys = get_tensor_shapes(self.spec, cutoff=first_layer)
        checksum = 0
        for key, array in self._get_weight_arrays().items():
            if key not in excluded_keys:
                checksum = zlib.crc32(array.tobytes(), checksum)
        return checksum
