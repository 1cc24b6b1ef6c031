"""ONNX, OpenVINO, ncnn and INT8 files, and the backends that run them."""

import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    NAMES,
    ROOT,
    SSD_CFG,
    make_conv_section,
    make_small_cfg,
    read_detections,
    run_cli,
    write_dataset,
    write_file,
)

from darktorch import Detector, InputError, evaluate
from darktorch.exporters.formats import export_model
from darktorch.model.checkpoint import TrainedModel
from darktorch.optional_imports import import_optional
from models import Darknet


@pytest.fixture(scope="module")
def export_directory(trained_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    for name in ("x.onnx", "x.xml", "ncnn.param"):
        assert run_cli("export", "--weights_path", trained_run.best, "--output", directory / name) == 0
    return directory


@pytest.mark.parametrize("name", ["x.onnx", "x.xml", "ncnn.param"])
def test_an_exported_file_alone_detects_and_scores_as_its_checkpoint(trained_run, export_directory, name):
    paths = sorted(trained_run.images.iterdir())[:5]
    for options in ({}, {"img_size": (160, 96), "batch_size": 3}):
        expected, actual = (
            Detector(file, conf_thres="best", **options)(paths) for file in (trained_run.best, export_directory / name)
        )
        assert sum(map(len, actual)) and [detections.names for detections in actual] == [
            detections.names for detections in expected
        ]
        np.testing.assert_allclose(
            *(np.vstack([detections.boxes for detections in results]) for results in (expected, actual)), atol=0.01
        )
    assert evaluate(export_directory / name, trained_run.data).mean_ap == pytest.approx(trained_run.mean_ap, abs=1e-4)
    assert run_cli("detect", "--weights_path", export_directory / name, "--image_folder", paths[0]) == 0
    assert read_detections()["000.png"]["detections"][0]["name"] in NAMES


@pytest.mark.parametrize("name", [None, "x.onnx", "x.xml", "ncnn.param"])
def test_threads_may_share_a_detector(trained_run, export_directory, name, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: pytest.fail("The global thread count was changed."))
    detector = Detector(export_directory / name if name else trained_run.best)
    paths = sorted(trained_run.images.iterdir())
    with ThreadPoolExecutor(4) as pool:
        threaded_boxes = np.vstack([detections.boxes for detections in pool.map(detector, paths)])
    np.testing.assert_allclose(
        threaded_boxes, np.vstack([detections.boxes for detections in detector(paths)]), atol=0.01
    )


@pytest.mark.parametrize("name", ["x.onnx", "x.xml", "ncnn.param"])
def test_exported_file_runs_without_importing_torch(trained_run, export_directory, name):
    script = "import sys, darktorch; print(len(darktorch.Detector(sys.argv[1])(sys.argv[2])), 'torch' in sys.modules)"
    image = trained_run.images / "000.png"
    command = [sys.executable, "-c", script, export_directory / name, image]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.split() == [str(len(Detector(trained_run.best)(image))), "False"], result.stderr


def test_openvino_takes_more_shapes_than_it_compiles_for(trained_run, export_directory):
    images = [np.array(Image.open(trained_run.images / "000.png").resize((160, 16 * rows))) for rows in range(2, 9)]
    expected, actual = (
        Detector(file, img_size=160, conf_thres=0.01)(images) for file in (trained_run.best, export_directory / "x.xml")
    )
    np.testing.assert_allclose(
        *([detections.scores[0] for detections in results] for results in (expected, actual)), atol=1e-4
    )


def test_an_export_may_change_the_size_and_the_resizing(trained_run):
    assert run_cli("export", "--weights_path", trained_run.best, "--output", "x.weights", "--letterbox", "False") == 0
    assert Detector("x.weights").resizer.mode == "squash" and "letter_box=0" in Path("x.cfg").read_text()
    export_model(TrainedModel(Darknet(write_file("ssd.cfg", SSD_CFG)), None, "squash"), Path("ssd.pth"))
    assert run_cli("export", "--weights_path", "ssd.pth", "--output", "large.pth", "--img_size", 128) == 0
    assert Detector("large.pth").resizer.size == (128, 128)


def test_the_graph_has_plain_operators_free_sizes_and_no_paths(export_directory):
    graph = import_optional("onnx").load(export_directory / "x.onnx")
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    assert [side.dim_param for side in graph.graph.input[0].type.tensor_type.shape.dim] == [
        "batch",
        "",
        "height",
        "width",
    ]
    for name in ("x.onnx", "x.xml"):
        assert not re.search(rb"\.py\b|pytest", (export_directory / name).read_bytes())


def test_backbone_export_passes_verification_without_paths_or_logging_changes(request):
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    logging.disable(logging.INFO)
    cfg = write_file(
        "a.cfg",
        "[net]\nwidth=64\nheight=64\n[backbone]\nmodel=test_efficientnet\npretrained=0\n[route]\nlayers=0\nstride=16\n"
        + make_conv_section(6, 1, activation="linear")
        + "[yolo]\nclasses=1\nanchors=8,8\n",
    )
    export_model(TrainedModel(Darknet(cfg), None, "fit"), Path("x.onnx"))
    assert logging.root.manager.disable == logging.INFO
    assert not re.search(rb"\.py\b|site-packages", Path("x.onnx").read_bytes())


def test_a_failed_check_leaves_no_file(trained_run, export_directory, monkeypatch, capsys):
    model = TrainedModel(Darknet(write_file("a.cfg", make_small_cfg())), NAMES, "fit")
    monkeypatch.setattr(
        "darktorch.exporters.deployment.build_onnx_graph",
        lambda *_, **__: import_optional("onnx").load(export_directory / "x.onnx"),
    )
    with pytest.raises(InputError, match="no file was written"):
        export_model(model, Path("out/x.xml"))
    monkeypatch.setattr("darktorch.exporters.deployment.MAX_INT8_MAP_LOSS", -1)
    assert run_cli("export", "--weights_path", trained_run.best, "--output", "out/x.xml", "--int8") == 2
    assert "INT8 loses" in capsys.readouterr().err and not list(Path("out").iterdir())


OFFLINE = """
import os, sys
attempts = []

def reject_connections(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib.Request", "os.fork"):
        attempts.append(event)
        raise RuntimeError(event)

sys.addaudithook(reject_connections)
from darktorch.cli.main import main

for name in ("x.xml", "x.onnx"):
    assert main(["export", "--weights_path", sys.argv[1], "--output", name, "--int8"]) == 0
assert not attempts, attempts
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and not any(m.startswith("openvino_telemetry.") for m in sys.modules)
"""


def test_int8_keeps_the_map_and_nothing_tries_to_connect(trained_run, export_directory):
    # Uses a subprocess, because the libraries disable telemetry under pytest and when CI is set.
    home = Path("home").absolute()
    opt_out_variables = ("CI", "NNCF_CI", "ORT_DISABLE_TELEMETRY")
    home.mkdir()
    variables = {
        name: value for name, value in os.environ.items() if name not in opt_out_variables and "XDG" not in name
    }
    variables |= {"HOME": str(home), "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", OFFLINE, trained_run.best], env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert not list(filter(Path.is_file, home.rglob("*")))  # Telemetry stores an identifier there.
    mean_aps = re.findall(r"mAP is (\S+) before INT8 and (\S+) after", result.stdout)
    assert len(mean_aps) == 2 and all(float(after) > float(before) - 0.02 for before, after in mean_aps)
    assert Path("x.bin").stat().st_size < (export_directory / "x.bin").stat().st_size / 2


@pytest.mark.parametrize("name", ["x.onnx", "x.xml"])
def test_corrupt_export_raises_input_error(export_directory, name):
    with pytest.raises(InputError, match="cannot be loaded"):
        Detector(write_file(name, (export_directory / name).read_bytes()[:900]))


@pytest.mark.parametrize("name", ["x.onnx", "x.xml"])
@pytest.mark.parametrize(
    "arguments",
    ["export --output y.xml --weights_path", "train --data_config set --pretrained_weights", "train --resume", "info"],
)
def test_exported_file_is_rejected_where_weights_are_required(export_directory, capsys, arguments, name):
    write_dataset()
    assert run_cli(*arguments.split(), export_directory / name) == 2
    assert "exported from" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".param", ".bin", ".json"])
def test_truncated_ncnn_file_raises_input_error(export_directory, suffix):
    for path in export_directory.glob("ncnn.*"):
        write_file(path.name, path.read_bytes()[: 100 if path.suffix == suffix else None])
    with pytest.raises(InputError, match=r"cannot be loaded|no darktorch metadata"):
        Detector("ncnn.param")


def test_info_takes_the_cfg_of_a_weights_file(capsys):
    Darknet(write_file("a.cfg", make_small_cfg())).save_darknet_weights("b.weights")
    assert run_cli("info", "b.weights", "--model_def", "a.cfg") == 0
    assert "Classes: 0, 1, 2" in capsys.readouterr().out


def test_a_missing_extra_gives_the_install_command(trained_run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert run_cli("export", "--weights_path", trained_run.best, "--output", "x.xml") == 2
    assert re.search(r"pip install .*openvino", capsys.readouterr().err)


@pytest.mark.parametrize("version", [(3, 14), (3, 15)])
def test_missing_onnx_runtime_names_the_python_that_it_needs(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(sys, "version_info", version)
    with pytest.raises(InputError) as error:
        import_optional("onnxruntime")
    assert ("under Python 3.14" in str(error.value)) == (version == (3, 15))
