import pytest
from support import ROOT, load_checkpoint

from darktorch import Detector, evaluate
from darktorch.darknet.weights import PRETRAINED_DIRECTORY
from darktorch.model.spec import load_spec

BUNDLED_PATHS = sorted(PRETRAINED_DIRECTORY.glob("*.pth"))
MIN_COCO80_AP50 = {"small": 0.32}


def test_bundled_weights_fit_in_25_megabytes():
    assert 0 < sum(path.stat().st_size for path in BUNDLED_PATHS) <= 25e6


@pytest.mark.parametrize("path", BUNDLED_PATHS, ids=lambda path: path.stem)
def test_bundled_weights_have_the_bundled_cfg_and_nothing_of_their_run(path):
    checkpoint = load_checkpoint(path)
    assert checkpoint["cfg"] == load_spec(path.stem).to_cfg_text()
    assert checkpoint["names"] == (ROOT / "data/coco.names").read_text("utf-8").splitlines()
    assert not any(checkpoint[key] for key in ("data", "images", "facts", "training"))


@pytest.mark.parametrize("name", MIN_COCO80_AP50)
def test_bundled_weights_detect_coco_objects(shared_directory, name):
    assert evaluate(Detector(name), shared_directory / "data/coco80").mean_ap > MIN_COCO80_AP50[name]
