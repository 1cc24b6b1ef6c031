"""The loss of a run with preserved classes: labels supervise the other classes, and the starting model these."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from darktorch.model.heads.base import DetectionHead
from darktorch.model.heads.training_metrics import LossOutput
from darktorch.model.network import Darknet
from darktorch.training.preservation import Preservation

# Weights of the Huber losses on the differences between raw outputs. Each is divided among its channels.
BOX_WEIGHT = 60.0
OBJECTNESS_WEIGHT = 10.0
CLASS_WEIGHT = 10.0
NEW_CLASS_WEIGHT = 2.0  # per image; keeps a new class near its initialization, which rejects unrelated objects
# A prediction's weight is its highest score of a preserved class in the starting model, plus its part of this total
# per image. Background predictions are what constrains the classes that the images do not show.
BACKGROUND_WEIGHT = 3.0


class PreservationLoss:
    """A replacement for `network.compute_loss`. It has static shapes and never synchronizes with the device.

    Args:
        network: The network to train, on its device. The channels of its preserved classes must be the pretrained ones.
        preservation: Describes the starting model.
    """

    def __init__(self, network: Darknet, preservation: Preservation) -> None:
        spec = network.spec
        device = next(network.parameters()).device
        self.freezes_statistics = preservation.is_constrained
        self._network = network
        self._starting_network = preservation.build_starting_network(spec).fuse_for_inference(device, portable=True)
        self._class_matrix = preservation.class_matrix.to(device)
        self._is_preserved = torch.zeros(spec.class_count, dtype=torch.bool, device=device)
        self._is_preserved[preservation.class_ids] = True
        self._starting_class_ids = torch.tensor(preservation.starting_class_ids, device=device)
        self._background_weight = BACKGROUND_WEIGHT * len(preservation.class_ids) / spec.class_count

        head = spec.heads[0]
        class_weights = self._is_preserved * (CLASS_WEIGHT / len(preservation.class_ids))
        shared_weights = [BOX_WEIGHT / head.box_channels] * head.box_channels + [OBJECTNESS_WEIGHT]
        # [channels, 2]: the factors on each prediction's weight, and on the mean over the predictions of an image.
        self._channel_weights = torch.zeros(head.channels_per_anchor, 2, device=device)
        self._channel_weights[:, 0] = torch.cat([class_weights.new_tensor(shared_weights), class_weights])
        if preservation.is_constrained and (new_class_ids := preservation.new_class_ids):
            self._channel_weights[head.class_offset :][new_class_ids, 1] = NEW_CLASS_WEIGHT / len(new_class_ids)

        is_fixed = F.pad(self._is_preserved, (head.class_offset, 0))
        self._fixed_channels = []
        for head in spec.heads:
            for parameter in network.module_list[head.predictor_index].parameters():
                mask = is_fixed.repeat(len(head.mask)).view(-1, *[1] * (parameter.ndim - 1))
                self._fixed_channels.append((parameter, parameter.detach().clone(), mask))

    def __call__(self, images: Tensor, targets: Tensor) -> LossOutput:
        """The arguments are those of `Darknet.compute_loss`. The metrics describe only the supervised loss."""
        network = self._network
        with torch.no_grad():
            starting_outputs, _ = self._starting_network.compute_raw_outputs(images)
        outputs, input_size = network.compute_raw_outputs(images)
        labelled_outputs = [
            head.exclude_classes(output, self._is_preserved) for head, output in zip(network.heads, outputs)
        ]
        loss = network.compute_head_loss(labelled_outputs, input_size, targets)
        prediction_count = sum(math.prod(output.shape[1:4]) for output in outputs)
        loss_sum = loss.loss_sum
        with torch.autocast(images.device.type, enabled=False):
            for head, output, starting_output in zip(self._starting_network.heads, outputs, starting_outputs):
                loss_sum = loss_sum + self._distill_head(head, output, starting_output, input_size, prediction_count)
        return loss._replace(loss_sum=loss_sum)

    def _distill_head(
        self,
        starting_head: DetectionHead,
        output: Tensor,
        starting_output: Tensor,
        input_size: tuple[int, int],
        prediction_count: int,
    ) -> Tensor:
        """Return the scalar distillation loss of one head. `prediction_count` is that of all heads on one image."""
        *_, objectness, probabilities = starting_head.decode_fields(starting_output, input_size)
        scores = objectness[..., 0] * probabilities.index_select(-1, self._starting_class_ids).amax(-1)
        offset = starting_head.spec.class_offset
        class_logits = starting_output[..., offset:] @ self._class_matrix.T
        expected_output = torch.cat([starting_output[..., :offset], class_logits], -1)
        losses = F.huber_loss(output, expected_output, reduction="none") @ self._channel_weights
        prediction_weights = scores + self._background_weight / prediction_count
        return (losses[..., 0] * prediction_weights).sum() + losses[..., 1].sum() / prediction_count

    @torch.no_grad()
    def restore_class_channels(self) -> None:
        """Undo an optimizer step in the predictors' channels of the preserved classes.

        Adam's step size does not shrink with the gradient, so these channels would drift even at a negligible loss.
        """
        for parameter, initial_value, is_fixed in self._fixed_channels:
            parameter.copy_(torch.where(is_fixed, initial_value, parameter))
