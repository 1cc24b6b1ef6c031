import timm
import torch

from darktorch.model.network import Darknet
from pretraining.__main__ import BACKBONE_LAYER_COUNT, CLASSIFIER_NAME
from pretraining.imagenet import copy_backbone


@torch.no_grad()
def test_converted_backbone_computes_the_features_of_the_classifier():
    torch.manual_seed(0)
    classifier = timm.create_model(CLASSIFIER_NAME)
    mean, std = (torch.tensor(classifier.pretrained_cfg[key]).view(1, 3, 1, 1) for key in ("mean", "std"))
    images = torch.rand(2, 3, 64, 64)
    classifier.forward_features((images - mean) / std)  # changes the batch norm statistics from their defaults
    network = Darknet("small").eval()
    copy_backbone(classifier, network, BACKBONE_LAYER_COUNT)
    outputs = []
    network.module_list[BACKBONE_LAYER_COUNT - 1].register_forward_hook(lambda *call: outputs.append(call[2]))
    network(images)

    classifier.conv_stem.padding = (0, 0)  # The converted network pads with black.
    expected = classifier.eval().forward_features((torch.nn.functional.pad(images, (1, 1, 1, 1)) - mean) / std)
    torch.testing.assert_close(outputs[0], expected, rtol=1e-3, atol=1e-4 * float(expected.max()))
