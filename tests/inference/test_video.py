"""Videos, cameras, and the other files that detect.py writes."""

import csv
import itertools
import signal
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support import NAMES, make_boxes, read_detections, run_cli, write_file, write_image
from video_support import read_jsonl

from darktorch import Detector, InputError
from darktorch.datasets.dataset import load_split
from darktorch.inference.writers import JsonlWriter

NTSC = Fraction(30000, 1001)


def write_video(path, frames=12, rotation=0, codec="libx264", size=(80, 60), timestamps=None):
    """Write a video with a red rectangle near the top left corner of the unrotated frames."""
    image = Image.open(write_image("frame.png", size, boxes=[(0, 4, 4, 30, 28)]))
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, NTSC)
        stream.codec_context.width, stream.codec_context.height = size
        stream.set_display_rotation(rotation)
        for index in timestamps or range(frames):
            frame = av.VideoFrame.from_image(image)
            frame.pts = index
            frame.time_base = 1 / NTSC
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_video(path):
    with av.open(path) as container:
        return container.streams.video[0].average_rate, list(container.decode(video=0))


def test_a_portrait_video_keeps_its_orientation_rate_and_frames(trained_run):
    assert (
        run_cli("detect", "--weights_path", trained_run.best, "--image_folder", write_video("phone.mp4", rotation=-90))
        == 0
    )
    rate, frames = decode_video("output/phone.mp4")
    assert (rate, len(frames), frames[0].width, frames[0].height, frames[0].rotation) == (NTSC, 12, 60, 80, 0)
    assert [(line["frame"], line["width"], line["height"]) for line in read_jsonl()] == [(n, 60, 80) for n in range(12)]
    # A quarter turn clockwise takes the top left corner to the top right.
    np.testing.assert_allclose(read_jsonl()[5]["detections"][0]["box"], [32, 4, 56, 30], atol=5)


@pytest.mark.parametrize(
    ("name", "result", "options"),
    [
        ("a.avi", "a.avi.mp4", {"codec": "mpeg4"}),
        ("a.webm", "a.webm.mp4", {"codec": "libvpx-vp9", "size": (81, 61)}),
        ("a.mkv", "a.mkv", {"timestamps": [0, 1, 2, 10, 11, 40]}),
    ],
)
def test_other_containers_odd_sizes_and_uneven_times_survive(trained_run, name, result, options):
    assert run_cli("detect", "--weights_path", trained_run.best, "--image_folder", write_video(name, **options)) == 0
    before, after = (decode_video(path)[1] for path in (name, f"output/{result}"))
    assert [frame.time for frame in after] == pytest.approx([frame.time for frame in before], abs=1e-3)
    assert (after[0].width, after[0].height) == (before[0].width, before[0].height)


def test_corrupt_video_is_reported_and_skipped(trained_run, capsys):
    write_image("in/c.png")
    write_file("in/a.mp4", Path(write_video("in/b.mp4")).read_bytes()[:300])
    assert run_cli("detect", "--weights_path", trained_run.best, "--image_folder", "in") == 1
    output = capsys.readouterr().out
    assert "a.mp4" in output and "in 1 image and 12 frames" in output and len(read_jsonl()) == 13
    assert sorted(path.name for path in Path("output").glob("[!.]*")) == ["b.mp4", "c.png", "detections.jsonl"]


@pytest.mark.parametrize(("source", "result", "status"), [("0", "camera0.mp4", 0), ("a.mp4", "a.mp4", 130)])
def test_sigint_stops_a_camera_or_video_and_keeps_partial_results(trained_run, monkeypatch, source, result, status):
    write_video("a.mp4", 40)
    monkeypatch.setattr("darktorch.imaging.video_source._open_camera", lambda *_: av.open("a.mp4"))
    monkeypatch.setattr(
        "darktorch.imaging.video_source._MAX_FRAME_AGE_SECONDS", 1000
    )  # A file's frames arrive at once.
    write_counts = itertools.count(1)
    original_write = JsonlWriter.write

    def write_and_interrupt(self, frame, detections):
        original_write(self, frame, detections)
        if next(write_counts) == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(JsonlWriter, "write", write_and_interrupt)
    assert run_cli("detect", "--weights_path", trained_run.best, "--image_folder", source) == status
    assert len(read_jsonl()) == len(decode_video(f"output/{result}")[1]) == 5


def test_saved_labels_are_a_data_set_of_the_clean_images(trained_run):
    names = ["a.jpg", "a.png", "classes.png", "day 2/a.png"]
    for index, name in enumerate(names):
        write_image(f"in/{name}", seed=index, boxes=make_boxes(index))
    assert run_cli("detect", "--weights_path", trained_run.best, "--image_folder", "in", "--save_labels") == 0
    dataset, annotations = load_split("output/dataset", "all")
    assert dataset.names == NAMES and [issue.kind for issue in dataset.issues] == ["model_labels"] * len(names)
    copies = {Path(annotations.paths[index]).read_bytes(): annotations[index] for index in range(len(annotations))}
    for name, line in read_detections().items():
        annotation = copies[Path("in", name).read_bytes()]
        assert annotation.class_ids.tolist() == [detection["class_id"] for detection in line["detections"]] != []
        np.testing.assert_allclose(annotation.boxes, [detection["box"] for detection in line["detections"]], atol=0.02)


def test_csv_escapes_spreadsheet_formulas(trained_run):
    write_image("in/=1+1.png", boxes=make_boxes(0))
    flags = "--image_folder", "in", "--class_path", write_file("a.names", '@SUM(1)\n-grün, "x"\nblue'), "--save_csv"
    assert run_cli("detect", "--weights_path", trained_run.best, *flags) == 0
    rows = list(csv.DictReader(Path("output/detections.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert {(row["image"], row["name"]) for row in rows} == {("'=1+1.png", "'@SUM(1)"), ("'=1+1.png", '\'-grün, "x"')}


def test_class_filter_precedes_max_detections(trained_run):
    image = write_image("a.png", boxes=make_boxes(0))
    for requested, name in (("Green", "green"), (0, "red")):
        assert Detector(trained_run.best, classes=[requested], max_detections=1)(image).names == [name]
    with pytest.raises(InputError, match="no such class"):
        Detector(trained_run.best, classes=["pink"])
