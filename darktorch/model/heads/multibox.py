"""The head of [multibox] sections."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from darktorch.darknet.heads import HeadSpec
from darktorch.model.heads.base import EXCLUDED_LOGIT, DetectionHead
from darktorch.model.heads.multibox_loss import build_priors, compute_multibox_loss, compute_objectness, decode_boxes
from darktorch.model.heads.training_metrics import LossOutput


class MultiboxHead(DetectionHead):
    # On features without batch norm, Xavier initialization gives large random outputs that slow down short runs.
    predictor_gain = 0.05

    def decode_fields(self, raw_output: Tensor, input_size: tuple[int, int]) -> Sequence[Tensor]:
        boxes = decode_boxes(raw_output, build_priors(self.anchors, raw_output, input_size))
        return boxes, compute_objectness(raw_output)[..., None], raw_output[..., 5:].softmax(-1)

    def compute_loss(
        self, raw_outputs: Sequence[Tensor], specs: tuple[HeadSpec, ...], input_size: tuple[int, int], targets: Tensor
    ) -> LossOutput:
        return compute_multibox_loss(raw_outputs, specs, input_size, targets)

    def exclude_classes(self, raw_output: Tensor, is_excluded: Tensor) -> Tensor:
        offsets, background_logits, class_logits = raw_output.split([4, 1, self.spec.class_count], -1)
        excluded_logits = class_logits.masked_fill(~is_excluded, EXCLUDED_LOGIT)
        background_logits = torch.cat([background_logits, excluded_logits], -1).logsumexp(-1, keepdim=True)
        return torch.cat([offsets, background_logits, class_logits.masked_fill(is_excluded, EXCLUDED_LOGIT)], -1)

    def initialize_predictor(self, convolution: nn.Conv2d) -> None:
        """Apply Xavier-uniform initialization to the box and class channels, as if they were two convolutions."""
        weight = convolution.weight.unflatten(0, (len(self.anchors), -1))
        for branch in (weight[:, :4], weight[:, 4:]):
            branch.copy_(nn.init.xavier_uniform_(torch.empty_like(branch.flatten(0, 1))).view_as(branch))
        if convolution.bias is not None:
            convolution.bias.zero_()
