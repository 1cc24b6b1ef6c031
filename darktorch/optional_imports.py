"""Importing the optional libraries, with their telemetry disabled."""

import os
import sys
from importlib import import_module
from typing import Any

from darktorch.errors import InputError

# Module name -> (the pyproject.toml extra that provides it, if any; the equivalent pip packages).
_EXTRA_BY_MODULE = {
    "av": ("video", "av"),
    "pi_heif": ("heic", "pi-heif"),
    "supervision": (None, "supervision"),
    "cykooz_resizer": (None, "cykooz.resizer"),
    "tifffile": (None, "tifffile"),
    "trackforge": ("track", "av trackforge"),
    "onnxruntime": ("onnx", "onnxruntime"),
    "openvino": ("openvino", "openvino"),
    "ncnn": ("ncnn", "ncnn"),
    "pnnx": ("ncnn", "onnx pnnx ncnn"),
    **dict.fromkeys(["onnx", "onnxscript"], ("onnx", "onnx onnxruntime onnxscript")),
    "nncf": ("openvino", "onnx onnxscript openvino nncf"),
}
_MODULES_WITHOUT_PYTHON_315_BUILD = ("onnxruntime", "pi_heif")
_TELEMETRY_MODULES = ("onnx", "onnxruntime", "onnxscript", "openvino", "nncf")


def import_optional(name: str) -> Any:
    """Import an optional library, or raise InputError with its install command. No other code imports one."""
    if name in _TELEMETRY_MODULES:
        # ONNX Runtime, OpenVINO and NNCF send telemetry on import, and each may import the others.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        os.environ["NNCF_CI"] = "1"
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        library = import_module(name)
    except ImportError as error:
        extra, packages = _EXTRA_BY_MODULE[name]
        subject = f"{name}, of darktorch's `{extra}` extra" if extra else name
        remedy = "Install it"
        if name in _MODULES_WITHOUT_PYTHON_315_BUILD and sys.version_info >= (3, 15):
            remedy = "It has no build for Python 3.15. Install it under Python 3.14"
        raise InputError(f"This needs {subject} ({error}). {remedy} with:\n  pip install {packages}") from None
    if name == "onnxruntime":
        library.disable_telemetry_events()  # Its Windows builds ignore ORT_DISABLE_TELEMETRY.
    return library
