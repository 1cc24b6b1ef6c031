"""Writes the files from which CVAT and Label Studio import a model's labels and the class names."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from darktorch.datasets.label_marks import MARK_KEY, compute_mark
from darktorch.imaging.resize import Size

_CONTROL_NAME = "label"
_IMAGE_FIELD = "image"
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class ModelLabels(NamedTuple):
    """The labels of one image."""

    image_name: str  # relative to the data set's `images` directory
    size: Size
    boxes: np.ndarray  # [n, 4]: x1, y1, x2, y2 in pixels, from `round_boxes`
    class_ids: np.ndarray  # [n]
    scores: np.ndarray  # [n]

    def get_names(self, class_names: Sequence[str]) -> list[str]:
        return [class_names[class_id] for class_id in self.class_ids.tolist()]

    def compute_mark(self, class_names: Sequence[str]) -> str:
        return compute_mark(self.image_name, self.get_names(class_names), self.boxes)


def sanitize_for_xml(text: str) -> str:
    """Replace the characters that an XML attribute cannot contain."""
    return _INVALID_XML_CHARACTERS.sub("_", text)


def _format_element(element: Element, level: int = 0) -> str:
    indent(element, level=level)
    return "  " * level + tostring(element, encoding="unicode") + "\n"


def _add_text_elements(parent: Element, **texts: str) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = text


def format_cvat_labels(class_names: Sequence[str]) -> str:
    """Return the JSON for the Raw tab of CVAT's label editor. Each label has the attribute that stores marks."""
    attribute = {"name": MARK_KEY, "input_type": "text", "mutable": False, "default_value": "", "values": [""]}
    labels = [{"name": name, "type": "rectangle", "attributes": [attribute]} for name in dict.fromkeys(class_names)]
    return json.dumps(labels, indent=2) + "\n"


def write_cvat_xml(file: TextIO, images: Sequence[ModelLabels], class_names: Sequence[str]) -> None:
    """Write `CVAT for images 1.1`. The `images` must be sorted by name, as CVAT numbers its frames."""
    meta = Element("meta")
    task = SubElement(meta, "task")
    _add_text_elements(task, size=str(len(images)), mode="annotation")
    labels = SubElement(task, "labels")
    for name in dict.fromkeys(class_names):
        label = SubElement(labels, "label")
        _add_text_elements(label, name=name, type="rectangle")
        attribute = SubElement(SubElement(label, "attributes"), "attribute")
        _add_text_elements(attribute, name=MARK_KEY, mutable="False", input_type="text", default_value="", values="")
    file.write('<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n')
    file.write(_format_element(meta, level=1))
    for index, image in enumerate(images):
        width, height = map(str, image.size)
        element = Element("image", id=str(index), name=image.image_name, width=width, height=height)
        mark = image.compute_mark(class_names)
        for name, box in zip(image.get_names(class_names), image.boxes.tolist()):
            corners = {key: f"{value:.2f}" for key, value in zip(("xtl", "ytl", "xbr", "ybr"), box)}
            shape = SubElement(element, "box", {"label": name, "source": "auto", "occluded": "0", **corners})
            shape.set("z_order", "0")
            SubElement(shape, "attribute", name=MARK_KEY).text = mark
        file.write(_format_element(element, level=1))
    file.write("</annotations>\n")


def format_label_studio_config(class_names: Sequence[str]) -> str:
    """Return the labeling configuration that the tasks of `write_label_studio_tasks` refer to."""
    view = Element("View")
    SubElement(view, "Image", name=_IMAGE_FIELD, value=f"${_IMAGE_FIELD}", zoom="true")
    control = SubElement(view, "RectangleLabels", name=_CONTROL_NAME, toName=_IMAGE_FIELD)
    for name in dict.fromkeys(class_names):
        SubElement(control, "Label", value=name)
    return _format_element(view)


def _generate_regions(image: ModelLabels, class_names: Sequence[str]) -> Iterator[dict[str, object]]:
    percent_boxes = (100 * image.boxes / np.tile(image.size, 2)).tolist()
    rows = zip(image.get_names(class_names), percent_boxes, image.scores.tolist())
    for index, (name, (x1, y1, x2, y2), score) in enumerate(rows):
        yield {
            "id": f"box{index}",
            "type": "rectanglelabels",
            "from_name": _CONTROL_NAME,
            "to_name": _IMAGE_FIELD,
            "original_width": image.size[0],
            "original_height": image.size[1],
            "image_rotation": 0,
            "score": round(score, 4),
            "value": {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0, "rectanglelabels": [name]},
        }


def write_label_studio_tasks(file: TextIO, images: Sequence[ModelLabels], class_names: Sequence[str]) -> None:
    """Write one task with a prediction for each image. The document root is the data set's directory."""
    file.write("[")
    for index, image in enumerate(images):
        url = f"/data/local-files/?d=images/{quote(image.image_name)}"
        # Label Studio's uncertainty sampling starts at the lowest score, which gives the order of `images` too.
        score = (index + 1) / len(images)
        prediction = {
            "model_version": "darktorch",
            "score": score,
            "result": list(_generate_regions(image, class_names)),
        }
        task = {"data": {_IMAGE_FIELD: url, MARK_KEY: image.compute_mark(class_names)}, "predictions": [prediction]}
        file.write((",\n" if index else "\n") + json.dumps(task))
    file.write("\n]\n")
