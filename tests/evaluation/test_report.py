"""The report's advice and gallery, and the page in a browser."""

import math
from pathlib import Path

import numpy as np
import pytest
from browser_support import open_page
from support import write_image

from darktorch.datasets.annotations import OBJECT_DTYPE, AnnotationTable
from darktorch.evaluation.advice import ReportContext, generate_advice
from darktorch.evaluation.gallery import render_gallery
from darktorch.evaluation.plots import plot_confusion_matrix
from darktorch.evaluation.report import write_report
from darktorch.evaluation.result import EvaluationResult
from darktorch.imaging.resize import Resizer
from darktorch.metrics.error_analysis import analyze_errors

NAMES = ["cat", "dog", "</script><img src=x>"]
LARGE_BOX = (100, 100, 300, 300)
SMALL_BOX = (400, 400, 420, 420)


def make_result(images, names=NAMES, image_size=(640, 640)):
    """Build a result from one (objects, detections) pair for each image. Both are lists of (class_id, box)."""
    rows = [(index, *item, 0, np.nan, 0) for index, (objects, _) in enumerate(images) for item in objects]
    image_count = len(images)
    annotations = AnnotationTable(
        [f"{index}.png" for index in range(image_count)],
        np.tile(image_size, (image_count, 1)),
        np.array(rows, OBJECT_DTYPE),
        [""] * image_count,
        [None] * image_count,
    )
    outputs = [np.array([[*box, 1, 1, class_id] for class_id, box in items]).reshape(-1, 7) for _, items in images]
    return EvaluationResult(outputs, annotations, names)


def analyze_result(result):
    return analyze_errors(result.predictions, result.ground_truth, 0.5, "voc")


def get_advice(result, interval=(0.5, 0.55), **context):
    return "\n".join(generate_advice(result, analyze_result(result), interval, ReportContext(**context)))


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([[20, 0.3], [60, 0.5], [100, 0.6]], "Train longer, with --epochs 200: mAP went from 0.500 after 60 epochs"),
        ([[20, 0.3], [60, 0.6], [100, 0.605]], "Try more images"),
        ([[20, 0.7], [60, 0.6], [100, 0.55]], "not epochs: mAP fell from 0.700 after 20 epochs to 0.550"),
        ([[1.6, 0.4]], "the run had only 1.6 epochs"),
        ([[20, 0.3], [100, 0.99]], None),
        ([[100, 0.5]], None),
    ],
)
def test_length_advice_follows_the_curve(curve, expected):
    result = make_result([([(0, LARGE_BOX)], [(0, LARGE_BOX)])])
    advice = get_advice(result, history={"mAP": curve}, longer_run_flag="--epochs 200")
    assert expected in advice if expected else advice == ""


@pytest.mark.parametrize(
    ("detected_boxes", "input_side", "expected"),
    [
        ([LARGE_BOX], 320, "--img_size 480: it finds 0% of the 12 objects under 24 pixels"),
        ([LARGE_BOX], 128, "--img_size 192, or --tile"),
        ([LARGE_BOX], 1280, None),
        ([SMALL_BOX], 320, None),
        ([], 320, None),
    ],
)
def test_larger_input_is_advised_only_if_small_objects_are_missed_more(detected_boxes, input_side, expected):
    result = make_result([([(0, LARGE_BOX), (0, SMALL_BOX)], [(0, box) for box in detected_boxes])] * 12)
    advice = get_advice(result, resizer=Resizer((input_side, input_side), "fit"))
    assert expected in advice if expected else advice == ""


def test_more_labels_are_advised_only_for_a_class_that_is_weak_and_rare():
    result = make_result([([(0, LARGE_BOX), (1, SMALL_BOX)], [(0, LARGE_BOX)])] * 6)
    advice = get_advice(result, train_box_counts=np.array([500, 20, 0]))
    assert advice.startswith("Label more of dog: its AP is 0.00 from 20 training boxes") and "\n" not in advice
    assert get_advice(result, train_box_counts=np.array([20, 500, 0])) == ""


def test_confusions_and_a_wide_interval_give_advice():
    advice = get_advice(make_result([([(0, LARGE_BOX)], [(1, LARGE_BOX)])] * 12), interval=(0.2, 0.5))
    assert "darktorch audit: 12 of the 12 mistakes" in advice and "interval is 0.30 wide" in advice


def test_gallery_includes_a_rare_error_and_shrinks_after_the_deadline():
    images = [([(0, LARGE_BOX), (0, SMALL_BOX)], [])] * 40 + [([], [(1, LARGE_BOX)])]
    result = make_result(images)
    for path in result.annotations.paths:
        write_image(path, (16, 16))
    gallery = render_gallery(result, analyze_result(result), math.inf)
    assert len(gallery) == 36 and gallery[-1].error_groups[0].caption == "false: dog"
    assert len(render_gallery(result, analyze_result(result), -math.inf)) == 6


def test_matrix_shows_confusions_among_merged_classes(monkeypatch):
    monkeypatch.setattr("darktorch.evaluation.plots._MAX_MATRIX_CLASSES", 1)
    texts = []
    monkeypatch.setattr("matplotlib.axes.Axes.text", lambda _, x, y, text, **options: texts.append(text))
    images = [([(0, LARGE_BOX)], [])] * 5 + [([(1, LARGE_BOX)], [(1, LARGE_BOX)])] * 3
    result = make_result([*images, ([(1, LARGE_BOX)], [(2, LARGE_BOX)])])
    plot_confusion_matrix(analyze_result(result), NAMES)
    assert texts == ["5", "3\n+1"]


def test_page_filters_its_gallery_in_a_browser():
    result = make_result(
        [
            ([(0, LARGE_BOX), (1, SMALL_BOX)], [(0, LARGE_BOX), (1, LARGE_BOX)]),
            ([(0, LARGE_BOX)], [(2, LARGE_BOX)]),
            ([(0, LARGE_BOX), (2, SMALL_BOX)], [(2, SMALL_BOX)]),
        ]
    )
    for path in result.annotations.paths:
        write_image(path, (640, 640))
    context = ReportContext(settings={"flags": "--name <b>"}, notes=["A note."])
    with open_page(write_report(result, Path("report"), "Title", context)) as page:

        def get_visible_captions(class_name, error_label):
            page.select_option("#class-filter", label=class_name)
            page.select_option("#type-filter", label=error_label)
            captions = page.locator("figcaption .legend:visible").all_inner_texts()
            assert page.locator("path[data-type]:visible").count() == len(captions)
            return captions

        assert page.inner_text("dl.settings dd") == "--name <b>" and "A note." in page.inner_text(".findings")
        assert "add up to 1, the wrong class count" in page.inner_text("#confusion-note")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert get_visible_captions("all", "missed") == ["missed: dog", "missed: cat"]
        assert get_visible_captions("dog", "all") == ["missed: dog", "extra class: cat as dog"]
        assert page.inner_text("#gallery-status") == "Mistakes shown: 2 of 2, in 1 image."
        assert get_visible_captions("dog", "wrong class") == [] and not page.locator("figure:visible").count()
        assert get_visible_captions(NAMES[2], "all") == [f"wrong class: cat as {NAMES[2]}"]

        page.locator("figcaption .legend:visible").hover()
        outline = page.locator("path.highlighted").evaluate("path => ['x', 'width'].map(key => path.getBBox()[key])")
        assert outline == [100, 200]

        assert len(get_visible_captions("all", "all")) == 4
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        for figure in page.locator("figure").all():
            image_box = figure.locator("image").bounding_box()
            assert figure.locator("figcaption").bounding_box()["y"] >= image_box["y"] + image_box["height"]
