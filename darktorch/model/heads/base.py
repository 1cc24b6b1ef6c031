"""The interface of a detection head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from darktorch.darknet.heads import HeadSpec
from darktorch.model.heads.training_metrics import METRIC_NAMES, LossOutput

EXCLUDED_LOGIT = -1e4  # a probability of 0; finite, so that gradients are finite


class DetectionHead(nn.Module, ABC):
    """Decoding, loss and initialization for the output of one predictor layer. A head has no parameters.

    A *raw output* is the result of `forward`: float32 [batch, rows, columns, anchors, channels per anchor].
    `input_size` is always the (width, height) of the network input in pixels.
    """

    anchors: Tensor  # [anchors, 2]: width and height in input pixels
    predictor_gain = 1.0  # the default recipe multiplies a new predictor's parameters by this

    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        self.spec = spec
        self.register_buffer("anchors", torch.tensor(spec.anchors, dtype=torch.float32), persistent=False)
        self.grid_size = 0
        self._metric_values: Tensor | None = None

    @property
    def metrics(self) -> dict[str, float]:
        """The training metrics of the last loss, by name. Reading them synchronizes with the device."""
        if self._metric_values is None:
            return {}
        return {"grid_size": self.grid_size, **dict(zip(METRIC_NAMES, self._metric_values.tolist()))}

    def record_metrics(self, raw_output: Tensor, metric_values: Tensor) -> None:
        """Store this head's row of `LossOutput.metrics`, without copying it to the host."""
        self.grid_size = max(raw_output.shape[1:3])
        self._metric_values = metric_values

    def forward(self, features: Tensor) -> Tensor:
        """Reshape the predictor's output to a raw output. For channels-last float32 input, this is a view."""
        return features.permute(0, 2, 3, 1).unflatten(3, (len(self.anchors), self.spec.channels_per_anchor)).float()

    def decode(self, raw_output: Tensor, input_size: tuple[int, int]) -> Tensor:
        """Return [batch, anchors × rows × columns, 5 + classes]: cx, cy, w, h, objectness and class probabilities."""
        fields = self.decode_fields(raw_output, input_size)
        return torch.cat([field.permute(0, 3, 1, 2, 4) for field in fields], -1).flatten(1, 3)

    @abstractmethod
    def decode_fields(self, raw_output: Tensor, input_size: tuple[int, int]) -> Sequence[Tensor]:
        """Return the columns of `decode`, boxes in input pixels, as [batch, rows, columns, anchors, k] tensors."""

    @abstractmethod
    def compute_loss(
        self, raw_outputs: Sequence[Tensor], specs: tuple[HeadSpec, ...], input_size: tuple[int, int], targets: Tensor
    ) -> LossOutput:
        """Return the joint loss of all heads of the network, which have one type, without a device synchronization.

        Args:
            raw_outputs: The raw output of each head.
            specs: The spec of each head.
            input_size: (width, height) in pixels.
            targets: [n, 6]: image index, class ID, and cx, cy, w, h as fractions of `input_size`.
        """

    @abstractmethod
    def exclude_classes(self, raw_output: Tensor, is_excluded: Tensor) -> Tensor:
        """Return a raw output that counts the classes of the boolean [classes] mask `is_excluded` as background.

        `compute_loss` of the result does not penalize a detection of an excluded class that has no target.
        """

    @abstractmethod
    def initialize_predictor(self, convolution: nn.Conv2d) -> None:
        """Initialize the predictor's parameters in place. Called with gradients disabled."""
