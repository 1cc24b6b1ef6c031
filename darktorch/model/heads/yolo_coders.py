"""The meaning of the channels of each YOLO variant. Inference and the loss share these classes.

`raw` is always [..., channels per anchor], and `box_logits` is [..., 4]: tx, ty, tw, th.
"""

import torch.nn.functional as F
from torch import Tensor

from darktorch.darknet.heads import HeadSpec
from darktorch.ops.boxes import MAX_LOG_SCALE

UNCERTAINTY_WEIGHT = 0.15
MIN_DEVIATION = 0.02


class YoloCoder:
    """[yolo]: four box logits, objectness, and an independent sigmoid per class."""

    has_exclusive_classes = False  # whether the class probabilities sum to 1

    def __init__(self, spec: HeadSpec) -> None:
        self.spec = spec

    def get_box_logits(self, raw: Tensor) -> Tensor:
        return raw[..., :4]

    def decode_offsets(self, box_logits: Tensor, scale_x_y: Tensor | float) -> Tensor:
        """Return [..., 2] box centers relative to the cell's top left corner, in cells."""
        return (box_logits[..., :2].sigmoid() - 0.5) * scale_x_y + 0.5

    def decode_scales(self, box_logits: Tensor) -> Tensor:
        """Return [..., 2] box sizes as multiples of the anchor size."""
        if self.spec.new_coords:
            return 4 * box_logits[..., 2:].sigmoid().square()
        return box_logits[..., 2:].clamp(max=MAX_LOG_SCALE).exp()

    def decode_sizes(self, box_logits: Tensor, anchors: Tensor, cell_size: tuple[float, float]) -> Tensor:
        """Return [..., anchors, 2] box sizes in input pixels. `cell_size` is (width, height) in input pixels."""
        return self.decode_scales(box_logits) * anchors

    def decode_class_probabilities(self, raw: Tensor) -> Tensor:
        return raw[..., self.spec.class_offset :].sigmoid()

    def compute_log_partition(self, class_logits: Tensor) -> Tensor:
        """Return the [...] term from which subtracting the target class's logit gives the cross-entropy."""
        return F.softplus(class_logits).sum(-1)

    def add_uncertainty_loss(self, box_losses: Tensor, raw: Tensor, box_errors: Tensor) -> Tensor:
        """Return `box_losses` plus the loss of the predicted uncertainty of [..., 4] `box_errors`, if there is one."""
        return box_losses


class GaussianYoloCoder(YoloCoder):
    """[Gaussian_yolo]: each box logit is followed by the logit of its uncertainty."""

    def get_box_logits(self, raw: Tensor) -> Tensor:
        return raw[..., 0:8:2]

    def decode_uncertainties(self, raw: Tensor) -> Tensor:
        return raw[..., 1:8:2].sigmoid()

    def decode_class_probabilities(self, raw: Tensor) -> Tensor:
        return super().decode_class_probabilities(raw) * (1 - self.decode_uncertainties(raw).mean(-1, keepdim=True))

    def add_uncertainty_loss(self, box_losses: Tensor, raw: Tensor, box_errors: Tensor) -> Tensor:
        deviations = self.decode_uncertainties(raw) + MIN_DEVIATION
        gaussian_nll = ((box_errors / deviations).square() / 2).clamp(max=50) + (deviations / MIN_DEVIATION).log()
        return box_losses + UNCERTAINTY_WEIGHT * gaussian_nll.sum(-1)


class RegionCoder(YoloCoder):
    """[region]: a softmax over the classes, and anchors that are defined in grid cells."""

    has_exclusive_classes = True

    def decode_sizes(self, box_logits: Tensor, anchors: Tensor, cell_size: tuple[float, float]) -> Tensor:
        # A cell differs from the output stride if the input size is not a multiple of that stride.
        sizes = super().decode_sizes(box_logits, anchors, cell_size)
        sizes[..., 0] *= cell_size[0] / self.spec.output_stride[1]
        sizes[..., 1] *= cell_size[1] / self.spec.output_stride[0]
        return sizes

    def decode_class_probabilities(self, raw: Tensor) -> Tensor:
        return raw[..., self.spec.class_offset :].softmax(-1)

    def compute_log_partition(self, class_logits: Tensor) -> Tensor:
        return class_logits.logsumexp(-1)
