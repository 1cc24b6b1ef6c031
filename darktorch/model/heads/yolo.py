"""The heads of [yolo], [Gaussian_yolo] and [region] sections."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from darktorch.darknet.heads import HeadSpec
from darktorch.model.heads.base import EXCLUDED_LOGIT, DetectionHead
from darktorch.model.heads.training_metrics import LossOutput
from darktorch.model.heads.yolo_coders import GaussianYoloCoder, RegionCoder, YoloCoder
from darktorch.model.heads.yolo_loss import compute_yolo_loss


class YoloHead(DetectionHead):
    coder_type = YoloCoder

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__(spec)
        self.coder = self.coder_type(spec)

    def decode_fields(self, raw_output: Tensor, input_size: tuple[int, int]) -> Sequence[Tensor]:
        row_count, column_count = raw_output.shape[1:3]
        cell_size = (input_size[0] / column_count, input_size[1] / row_count)
        columns = torch.arange(column_count, device=raw_output.device).view(-1, 1, 1)
        rows = torch.arange(row_count, device=raw_output.device).view(-1, 1, 1, 1)
        box_logits = self.coder.get_box_logits(raw_output)
        offsets = self.coder.decode_offsets(box_logits, self.spec.scale_x_y)
        center_x = (offsets[..., :1] + columns) * cell_size[0]
        center_y = (offsets[..., 1:] + rows) * cell_size[1]
        sizes = self.coder.decode_sizes(box_logits, self.anchors, cell_size)
        objectness = raw_output[..., self.spec.box_channels, None].sigmoid()
        return center_x, center_y, sizes, objectness, self.coder.decode_class_probabilities(raw_output)

    def compute_loss(
        self, raw_outputs: Sequence[Tensor], specs: tuple[HeadSpec, ...], input_size: tuple[int, int], targets: Tensor
    ) -> LossOutput:
        return compute_yolo_loss(self.coder, raw_outputs, specs, input_size, targets)

    def exclude_classes(self, raw_output: Tensor, is_excluded: Tensor) -> Tensor:
        spec = self.spec
        box_logits, objectness_logits, class_logits = raw_output.split([spec.box_channels, 1, spec.class_count], -1)
        included_logits = class_logits.masked_fill(is_excluded, EXCLUDED_LOGIT)
        subset_logits = included_logits.logsumexp(-1, keepdim=True)
        if self.coder.has_exclusive_classes:
            subset_logits = subset_logits - class_logits.masked_fill(~is_excluded, EXCLUDED_LOGIT).logsumexp(-1, True)
        # The logit of the product of the objectness and the probability of any included class.
        terms = torch.cat([objectness_logits, subset_logits, objectness_logits + subset_logits], -1)
        return torch.cat([box_logits, -(-terms).logsumexp(-1, keepdim=True), included_logits], -1)

    def initialize_predictor(self, convolution: nn.Conv2d) -> None:
        """Set the biases to the prior: low objectness, and a probability of 1 / class_count for each class."""
        spec = self.spec
        bias = torch.zeros(len(spec.mask), spec.channels_per_anchor)
        # Below stride 16, the objectness prior is proportional to the cell area.
        bias[:, spec.box_channels] = -4.5 + math.log(min(1, math.prod(spec.output_stride) / 16**2))
        bias[:, spec.class_offset :] = -math.log(max(spec.class_count - 1, 0.05))
        if convolution.bias is not None:
            convolution.bias.copy_(bias.flatten())


class GaussianYoloHead(YoloHead):
    coder_type = GaussianYoloCoder


class RegionHead(YoloHead):
    coder_type = RegionCoder
