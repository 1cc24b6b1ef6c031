"""The wheel, used with no checkout. Installing it fetches packages, so this is not among the quick tests."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
from support import ROOT, read_detections, run_cli

pytestmark = pytest.mark.slow


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("darktorch", "config", "utils", "tests"):
        shutil.copytree(ROOT / name, source / name)
    (source / "data").mkdir()
    for path in (*ROOT.glob("*"), *ROOT.glob("data/*.names")):
        if path.is_file():
            shutil.copy(path, source / path.relative_to(ROOT))
    run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", source, source)
    (wheel_path,) = source.glob("*.whl")
    return wheel_path


def test_wheel_contains_only_the_package_and_works_in_an_empty_directory(wheel):
    with ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name.partition("/")[0] for name in names} == {"darktorch"}
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("darktorch/**/*.py")} <= names

    run_python("-m", "pip", "install", "--no-deps", "--target", "installed", wheel)
    Path("empty").mkdir()
    process_options = {"cwd": "empty", "env": {**os.environ, "PYTHONPATH": str(Path("installed").absolute())}}
    assert "installed" in run_python("-c", "import darktorch; print(darktorch.__file__)", **process_options)
    assert "darktorch test --weights_path" in run_python("-m", "darktorch", "train", "--epochs", "1", **process_options)
    assert "---- mAP" in run_python("-m", "darktorch", "test", **process_options)
    run_python("-m", "darktorch", "detect", **process_options)
    assert len(read_detections("empty/output")) == 8
    run_python("-m", "darktorch", "detect", "--weights_path", "small", "--output", "coco", **process_options)
    assert len(read_detections("empty/coco")) == 8


@pytest.mark.parametrize(("runtime", "suffix"), [("onnxruntime", ".onnx"), ("openvino", ".xml")])
def test_inference_only_install_gives_the_detections_of_the_full_one(wheel, trained_run, runtime, suffix):
    """Follows the install commands of docs/python.md in a new virtual environment."""
    venv.create("environment")
    python = Path("environment", "Scripts" if os.name == "nt" else "bin", "python").absolute()
    run_python("-m", "pip", "--python", python, "install", "numpy", "pillow", runtime)
    run_python("-m", "pip", "--python", python, "install", "--no-deps", wheel)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_installed(*arguments):
        return subprocess.run([python, *arguments], capture_output=True, text=True, env=environment)

    assert "ModuleNotFoundError" in run_installed("-c", "import torch").stderr
    model_path = f"model{suffix}"
    assert run_cli("export", "--weights_path", trained_run.best, "--output", model_path) == 0
    for name, flags in (("whole", []), ("tiled", ["--tile", "48"])):
        arguments = ["detect", "--weights_path", model_path, "--image_folder", trained_run.images, *flags]
        assert run_cli(*arguments, "--output", f"{name}_expected") == 0
        process = run_installed("-m", "darktorch", *arguments, "--output", name, "--save_csv", "--save_labels")
        assert process.returncode == 0, process.stderr
        actual, expected = (
            [item for record in read_detections(directory).values() for item in record["detections"]]
            for directory in (name, f"{name}_expected")
        )
        assert expected and [item["name"] for item in actual] == [item["name"] for item in expected]
        np.testing.assert_allclose([item["box"] for item in actual], [item["box"] for item in expected], atol=0.1)
        assert Path(name, "000.png").is_file()

    code = "import sys, darktorch; darktorch.Detector(sys.argv[1])(sys.argv[2]).save('plot.jpg')"
    process = run_installed("-c", code, model_path, trained_run.images / "000.png")
    assert Path("plot.jpg").is_file(), process.stderr
    process = run_installed(
        "-m", "darktorch", "detect", "--weights_path", trained_run.best, "--image_folder", "plot.jpg"
    )
    assert process.returncode == 2 and "This needs torch" in process.stderr
