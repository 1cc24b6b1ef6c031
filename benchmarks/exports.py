"""Measure AP50 of the published COCO models with each backend, with INT8 quantization and with letterboxing."""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import SHARED_DIRECTORY, print_table, require_shared_directory
from PIL import Image

from darktorch import Detector, evaluate, export
from darktorch.darknet.weights import resolve_weights_path
from darktorch.exporters.formats import export_model
from darktorch.imaging.images import load_for_network
from darktorch.imaging.resize import Resizer
from darktorch.inference.backends import load_backend
from darktorch.model.loading import load_model
from darktorch.optional_imports import import_optional

IMAGE_DIRECTORY = SHARED_DIRECTORY / "data/coco80/val2017"
ANNOTATIONS_PATH = SHARED_DIRECTORY / "data/coco80/annotations/instances_val2017.json"
# Arguments: the ONNX file, and a .npy file that holds the input image and is overwritten with the output.
OPENCV_SCRIPT = """
import sys, cv2, numpy
network = cv2.dnn.readNetFromONNX(sys.argv[1])
network.setInput(cv2.dnn.blobFromImage(numpy.load(sys.argv[2]), 1 / 255))
numpy.save(sys.argv[2], network.forward())
print(cv2.__version__)
"""


def compare_with_opencv(interpreter: str, weights_path: Path, onnx_path: Path) -> None:
    """Print the maximum difference between PyTorch's output and that of the ONNX file in `interpreter`'s OpenCV."""
    array_path = onnx_path.with_suffix(".npy")
    for size in ((320, 320), (416, 288)):
        image = load_for_network(min(IMAGE_DIRECTORY.iterdir()), Resizer(size, "stretch"), 3)[0]
        np.save(array_path, image)
        version = subprocess.check_output([interpreter, "-c", OPENCV_SCRIPT, onnx_path, array_path], text=True).strip()
        expected = load_backend(weights_path, device="cpu").predict(image[None])
        actual = np.load(array_path)
        errors = np.abs(expected - actual)[expected[..., 4] > 0.01]
        box_error = errors[:, :4].max()
        score_error = errors[:, 4:].max()
        print(
            f"OpenCV {version} at {size}: {len(errors)} boxes differ by {box_error:.1e} px, scores by {score_error:.1e}"
        )


def count_end_to_end_matches(weights_path: Path, onnx_path: Path) -> str:
    """Return how many of `Detector`'s detections from a score of 0.3 bare ONNX Runtime gives within one pixel."""
    session = import_optional("onnxruntime").InferenceSession(onnx_path)
    detector = Detector(weights_path, conf_thres=0.3, device="cpu")
    matches = []
    for image_path in sorted(IMAGE_DIRECTORY.iterdir()):
        boxes, _, class_ids = session.run(None, {"image": np.asarray(Image.open(image_path).convert("RGB"))})
        expected = detector(image_path)
        has_equal_box = (np.abs(expected.boxes[:, None] - boxes) <= 1).all(-1)
        matches.extend((has_equal_box & (expected.class_ids[:, None] == class_ids)).any(1))
    return f"{sum(matches)} of {len(matches)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opencv_python", help="also run the ONNX file with the OpenCV of this Python executable")
    parser.add_argument("models", nargs="*", default=["small", "yolo-fastest-1.1", "yolo-fastest-1.1-xl"])
    arguments = parser.parse_args()
    opencv_python = arguments.opencv_python
    require_shared_directory()
    rows = [
        [
            "Model",
            "PyTorch",
            "ONNX Runtime",
            "OpenVINO",
            "ncnn",
            "OpenVINO INT8",
            "ONNX INT8",
            "416x416",
            "INT8 letterboxed",
            "End-to-end matches",
        ]
    ]
    for name in arguments.models:
        published_path = SHARED_DIRECTORY / f"weights/{name}-coco/{name}.weights"
        weights_path = published_path if published_path.exists() else resolve_weights_path(name)
        with TemporaryDirectory() as directory:
            exported = {
                file: Path(directory, file)
                for file in ("float.onnx", "float.xml", "ncnn.param", "int8.xml", "int8.onnx")
            }
            for path in exported.values():
                export_model(load_model(weights_path), path, ANNOTATIONS_PATH if path.stem == "int8" else None)
            results = [evaluate(path, ANNOTATIONS_PATH) for path in (weights_path, *exported.values())]
            results.append(evaluate(weights_path, ANNOTATIONS_PATH, img_size=416))
            results.append(evaluate(exported["int8.xml"], ANNOTATIONS_PATH, img_size=416, letterbox=True))
            end_to_end_path = export(weights_path, Path(directory, "end_to_end.onnx"), end_to_end=True)[0]
            match_count = count_end_to_end_matches(weights_path, end_to_end_path)
            rows.append([name, *(f"{result.coco['AP50']:.4f}" for result in results), match_count])
            if opencv_python:
                compare_with_opencv(opencv_python, weights_path, exported["float.onnx"])
    print_table(*rows)


if __name__ == "__main__":
    main()
