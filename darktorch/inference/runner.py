"""The loop of detect.py: runs the detector on every input, draws the boxes and calls the writers."""

import json
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Any

from PIL import Image

from darktorch.errors import InputError, check_range
from darktorch.files import write_text
from darktorch.formatting import format_count
from darktorch.imaging.drawing import draw_detections
from darktorch.imaging.images import UnreadableImageError
from darktorch.imaging.video import Frame
from darktorch.imaging.video_source import RECONNECT_TIMEOUT, open_video
from darktorch.imaging.video_writer import VideoWriter, get_output_video_name
from darktorch.inference.annotated_images import AnnotatedImage, PageWriter, annotate_image, save_annotated_image
from darktorch.inference.counting import LineSegment
from darktorch.inference.detections import Detections
from darktorch.inference.detector import Detector
from darktorch.inference.review_order import CANDIDATE_FACTOR
from darktorch.inference.run_directory import RunDirectory
from darktorch.inference.sources import Inputs, SourceFrame, is_live_source, is_video, list_image_frames
from darktorch.inference.tracking import Tracker
from darktorch.inference.writers import DATASET_DIRECTORY, CsvWriter, JsonlWriter, Writer
from darktorch.interrupts import InterruptHandler
from darktorch.optional_imports import import_optional
from darktorch.prefetch import prefetch
from darktorch.progress import create_progress_bar
from darktorch.system import is_out_of_memory

logger = logging.getLogger(__name__)

type FrameResult = tuple[SourceFrame, Detections] | UnreadableImageError

_ALWAYS_TOLERATED_COUNT = 2  # of unreadable images, whatever `max_unreadable` is


@dataclass(frozen=True)
class RunOptions:
    """The flags of detect.py that are not the detector's."""

    draw: bool = True
    save_csv: bool = False
    save_labels: bool = False
    label_format: str | None = None  # of `DatasetWriter`; implies `save_labels`
    track: bool = False
    count_line: LineSegment | None = None
    max_unreadable: float = 0.1  # fraction of the images
    reconnect_timeout: float = RECONNECT_TIMEOUT  # seconds

    def __post_init__(self) -> None:
        check_range(0, 1, max_unreadable=self.max_unreadable)
        check_range(0, reconnect_timeout=self.reconnect_timeout)

    @property
    def writes_dataset(self) -> bool:
        return self.save_labels or self.label_format is not None

    @property
    def uses_tracker(self) -> bool:
        return self.track or self.count_line is not None


@dataclass
class _RunSummary:
    processed_counts: Counter[str] = field(default_factory=Counter)  # by unit: image or frame
    object_count: int = 0
    failure_count: int = 0
    start_time: float = field(default_factory=time.monotonic)

    def log(self, output_directory: Path) -> None:
        inputs_text = " and ".join(format_count(total, unit) for unit, total in self.processed_counts.items())
        rate = self.processed_counts.total() / (time.monotonic() - self.start_time)
        objects_text = format_count(self.object_count, "object")
        logger.info(f"Found {objects_text} in {inputs_text or '0 images'}, at {rate:.1f} a second.")
        failure_text = f" {format_count(self.failure_count, 'input')} could not be read completely."
        logger.info(f"The results are in {output_directory}." + (failure_text if self.failure_count else ""))


def _iterate_on_thread(frames: Iterator[Frame], exit_stack: ExitStack) -> Iterator[Frame]:
    """Advance `frames` on a background thread, which is joined when `exit_stack` closes."""
    results: Any = prefetch(lambda _: next(frames, None), count(), worker_count=1)
    exit_stack.callback(results.close)
    return takewhile(lambda frame: frame is not None, results)


class DetectionRunner:
    """One run of detect.py. Writes detections.jsonl, and the other results that `options` select."""

    def __init__(self, detector: Detector, inputs: Inputs, output_directory: Path, options: RunOptions) -> None:
        self._detector = detector
        self._options = options
        self._videos = {name: source for name, source in inputs.items() if is_video(source)}
        self._images = {name: str(source) for name, source in inputs.items() if name not in self._videos}
        self._input_paths = {os.path.realpath(str(source)) for source in inputs.values() if not is_live_source(source)}
        self._directory = RunDirectory(output_directory)
        self._intensity_range = detector.backend.metadata.intensity_range
        self._interrupt_handler = InterruptHandler()
        self._tracker_by_video: dict[str, Tracker] = {}
        self._summary = _RunSummary()
        # With `writes_dataset`, the detections of each pending frame, including some below `conf_thres`.
        self._pending_candidates = deque[Detections]()

    def run(self) -> int:
        """Write the results and return the exit status: 1 if an input was damaged. Ctrl-C keeps partial results."""
        self._check_inputs()
        self._directory.archive_earlier_results(self._input_paths)
        fatal_error = None
        with self._interrupt_handler.defer_signals(), ExitStack() as exit_stack:
            try:
                self._write_results(exit_stack)
            except Exception as error:
                if not (isinstance(error, InputError) or is_out_of_memory(error)):
                    raise
                fatal_error = error  # The files are closed normally, which keeps the partial results.
            if self._options.count_line:
                self._write_counts()
        if fatal_error:
            raise fatal_error
        self._summary.log(self._directory.path)
        if not any(map(is_live_source, self._videos.values())):  # Ctrl-C is the normal end of a live source.
            self._interrupt_handler.raise_if_received()
        return 1 if self._summary.failure_count else 0

    def _check_inputs(self) -> None:
        output_directory = self._directory.path
        names = [*self._images, *map(get_output_video_name, self._videos)] if self._options.draw else []
        dataset_prefix = os.path.realpath(output_directory / DATASET_DIRECTORY) + os.sep
        if any(os.path.realpath(output_directory / name) in self._input_paths for name in names) or (
            self._options.writes_dataset and any(path.startswith(dataset_prefix) for path in self._input_paths)
        ):
            raise InputError(
                f"--output {output_directory}: the results would replace the inputs. Choose another directory."
            )
        if self._options.uses_tracker:
            if not self._videos:
                raise InputError("--track and --count_line need a video, a camera or a stream in --image_folder.")
            import_optional("trackforge")
        if not self._images:
            import_optional("av")

    def _write_results(self, exit_stack: ExitStack) -> None:
        writers: list[Writer] = [JsonlWriter(self._directory, exit_stack)]
        if self._options.save_csv:
            writers.append(CsvWriter(self._directory, exit_stack, self._options.uses_tracker))
        dataset_writer = None
        if self._options.writes_dataset:
            from darktorch.inference.dataset_writer import DatasetWriter  # Other runs do not need darktorch.datasets.

            label_format = self._options.label_format or "yolo"
            dataset_writer = DatasetWriter(
                self._directory,
                label_format,
                self._detector.class_names,
                self._detector.conf_thres,
                self._intensity_range,
            )
            exit_stack.callback(dataset_writer.write_labels)
        # Holds the annotated video or multi-page image in progress, so that an interrupted run finalizes it.
        file_stack = exit_stack.enter_context(ExitStack())
        video_results = (self._process_video(name, source, file_stack) for name, source in self._videos.items())
        for result in chain(self._process_images(file_stack), chain.from_iterable(video_results)):
            if isinstance(result, UnreadableImageError):
                logger.warning(f"Cannot read {result}.")
                self._summary.failure_count += 1
            else:
                frame, detections = result
                self._summary.processed_counts["image" if frame.frame_index is None else "frame"] += 1
                self._summary.object_count += len(detections)
                for writer in writers:
                    writer.write(frame, detections)
                if dataset_writer:
                    dataset_writer.write(frame, self._pending_candidates.popleft())
            if self._interrupt_handler.signal_number:
                break

    def _write_counts(self) -> None:
        counts = {name: tracker.counts for name, tracker in self._tracker_by_video.items()}
        write_text(self._directory.reserve_path("counts.json"), json.dumps(counts, indent=2) + "\n")
        for name, counts_by_class in counts.items():
            for class_name, directions in counts_by_class.items():
                logger.info(f"{name}: {class_name}: {directions['in']} in, {directions['out']} out")

    def _detect_frames[Item](
        self, items: Iterable[tuple[Item, Any]], read_ahead: bool = True
    ) -> Iterator[tuple[Item, Detections | UnreadableImageError]]:
        """Map each (item, image) to (item, result)."""
        pending_items = deque[Item]()  # itertools.tee would buffer 57 frames at a time

        def read_images() -> Iterator[Any]:
            for item, image in items:
                pending_items.append(item)
                yield image

        conf_thres = self._detector.conf_thres
        # NMS never lets a box suppress one with a higher score, but the merging of tiles lets it extend one.
        has_candidates = self._options.writes_dataset and self._detector.tile is None
        min_score = CANDIDATE_FACTOR * conf_thres if has_candidates else conf_thres
        for result in self._detector.stream(read_images(), read_ahead=read_ahead, conf_thres=min_score):
            if self._options.writes_dataset and isinstance(result, Detections):
                self._pending_candidates.append(result)
                result = result[result.scores >= conf_thres]
            yield pending_items.popleft(), result

    def _draw_image(
        self, item: tuple[SourceFrame, Detections | UnreadableImageError]
    ) -> tuple[FrameResult, AnnotatedImage | None]:
        """Save an image's annotated copy. That of a page is returned, because pages are written in order."""
        frame, result = item
        if isinstance(result, UnreadableImageError):
            return result, None
        if self._options.draw:
            annotated = annotate_image(frame.image, result, self._intensity_range)  # type: ignore[arg-type]
            if frame.page_index is not None:
                return (frame, result), annotated
            save_annotated_image(annotated, frame.name, self._directory)
        return (frame, result), None

    def _process_images(self, file_stack: ExitStack) -> Iterator[FrameResult]:
        frames = [frame for name, path in self._images.items() for frame in list_image_frames(name, path)]
        if not frames:
            return
        max_failure_count = max(_ALWAYS_TOLERATED_COUNT, self._options.max_unreadable * len(frames))
        detected = self._detect_frames((frame, frame.image) for frame in frames)
        results = prefetch(self._draw_image, detected, self._detector.worker_count if len(frames) > 1 else 0)
        page_counts = Counter(frame.name for frame in frames)
        page_writer_name = None
        for result, page in create_progress_bar(results, "Detecting", total=len(frames), unit="image"):
            if page:
                if result[0].name != page_writer_name:
                    file_stack.close()
                    page_writer_name = result[0].name
                    page_writer = PageWriter(
                        page_writer_name, page, page_counts[page_writer_name], self._directory, file_stack
                    )
                page_writer.write(page)
            yield result
            if self._summary.failure_count > max_failure_count:
                raise InputError(
                    f"Stopped: at least {self._summary.failure_count} of {len(frames)} images cannot be decoded, "
                    f"such as {result}. Repair or remove them, or pass --max_unreadable 1 to process the others."
                )
        file_stack.close()

    def _process_video(self, name: str, source: str | int, file_stack: ExitStack) -> Iterator[FrameResult]:
        options = self._options
        try:
            video = file_stack.enter_context(
                open_video(
                    source, options.draw, options.reconnect_timeout, lambda: self._interrupt_handler.signal_number > 0
                )
            )
        except UnreadableImageError as error:
            yield error
            return
        except InputError as error:  # PyAV is not installed, or the URL's scheme is unsupported.
            if not self._images:
                raise
            yield UnreadableImageError(name, str(error))
            return
        writer = None
        if options.draw:
            output_path = self._directory.reserve_path(get_output_video_name(name))
            writer = VideoWriter(output_path, video.info, video.audio_chunks, file_stack)
        tracker = None
        if options.uses_tracker:
            tracker = self._tracker_by_video.setdefault(name, Tracker(options.count_line))
        frames = video.read_frames()
        if self._detector.worker_count and not video.is_live:
            frames = _iterate_on_thread(frames, file_stack)
        results = self._detect_frames(((frame, frame.pixels) for frame in frames), not video.is_live)
        for frame, detections in create_progress_bar(results, name, total=video.info.frame_count, unit="frame"):
            if tracker:
                detections = tracker.update(detections)
            if writer and tracker:
                writer.write(tracker.draw(frame.pixels), frame)
            elif writer:
                image = Image.fromarray(frame.pixels)
                draw_detections(image, detections)
                writer.write(image, frame)
            yield SourceFrame(name, frame.pixels, frame.frame_index, round(float(frame.seconds), 4)), detections
        file_stack.close()
        if video.error:
            yield video.error
