"""Comparison of runs. Stored scores are not used: the images, labels or metric code may have changed since."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from terminaltables import AsciiTable

from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import DatasetIndex
from darktorch.errors import InputError, format_truncated_list
from darktorch.evaluation.evaluate import create_scoring_detector, predict_dataset
from darktorch.evaluation.result import EvaluationResult, sort_for_scoring
from darktorch.evaluation.selection import DataConfig, load_scored_images, to_path_list
from darktorch.files import PathLike
from darktorch.formatting import format_count, format_duration, format_path
from darktorch.inference.detector import Detector
from darktorch.metrics.bootstrap import compute_percentile_interval, group_matches_by_class, sample_mean_aps
from darktorch.names import match_names
from darktorch.training.stored_runs import StoredRun, find_differing_settings, load_stored_run

BOOTSTRAP_SAMPLE_COUNT = 1000
MIN_IMAGES_FOR_VERDICT = 10  # With fewer, a percentile interval is far too narrow.


@dataclass(frozen=True)
class RunScores:
    """The scores of one run on the shared images. The means are over the classes that all runs have."""

    name: str
    run: StoredRun
    result: EvaluationResult
    class_aps: dict[str, float]  # of all labelled classes that this run has
    difference: float  # in mAP, from the first run
    interval: tuple[float, float]  # 95%, of `difference`


@dataclass(frozen=True)
class Comparison:
    scores: list[RunScores]  # the baseline's first
    settings: dict[str, list[str]]  # the values of each run, where they differ
    notes: list[str]

    @property
    def image_count(self) -> int:
        return len(self.scores[0].result.annotations)

    def to_dict(self) -> dict[str, Any]:
        runs = [
            {
                "name": scores.name,
                "checkpoint": str(scores.run.path),
                **scores.result.get_summary(),
                "classes": scores.class_aps,
                "mAP_difference": scores.difference,
                "mAP_difference_interval": scores.interval,
            }
            for scores in self.scores
        ]
        return {"runs": runs, "settings": self.settings, "image_count": self.image_count, "notes": self.notes}

    def _format_verdict(self, scores: RunScores) -> str:
        lower, upper = scores.interval
        if self.image_count < MIN_IMAGES_FOR_VERDICT:
            verdict = f"undecided, with only {format_count(self.image_count, 'image')}"
        else:
            verdict = "better" if lower > 0 else "worse" if upper < 0 else "no clear difference"
        return (
            f"{scores.name} against {self.scores[0].name}: mAP {scores.difference:+.4f}, "
            f"95% interval {lower:+.4f} to {upper:+.4f}: {verdict}."
        )

    def format_text(self) -> str:
        runs = [scores.run for scores in self.scores]
        summaries = [scores.result.get_summary() for scores in self.scores]
        rows = [["", *(scores.name for scores in self.scores)]]
        rows += [[label, *texts] for label, texts in self.settings.items()]
        rows.append(["checkpoint's epoch", *(str(run.model.run_metadata.get("epoch", "-")) for run in runs)])
        rows.append(["steps", *(f"{run.state.step_count:,}" if run.state else "-" for run in runs)])
        rows.append(
            ["training time", *(format_duration(run.state.elapsed_seconds) if run.state else "-" for run in runs)]
        )
        for name in dict.fromkeys(name for scores in self.scores for name in scores.class_aps):
            aps = [scores.class_aps.get(name) for scores in self.scores]
            rows.append([f"AP {name}", *("-" if ap is None else f"{ap:.4f}" for ap in aps)])
        rows += [[name, *(f"{summary[name]:.4f}" for summary in summaries)] for name in ("AP50-95", "mAP")]
        lines = [AsciiTable(rows).table, *self.notes, *map(self._format_verdict, self.scores[1:])]
        if len(runs) > 1:
            lines.append(
                "The interval is from a paired bootstrap of the images. It does not cover the variation between "
                "seeds: to see that, repeat a run with another --seed."
            )
        return "\n".join(lines)


def _get_shared_dataset_paths(runs: list[StoredRun]) -> list[str]:
    """Return the data set that all `runs` were trained on, or raise InputError."""
    paths_by_run = [to_path_list(run.model.dataset_path) for run in runs]
    if all(paths_by_run) and len({tuple(Path(path).resolve() for path in paths) for paths in paths_by_run}) == 1:
        return paths_by_run[0]
    lines = [f"  {format_path(run.path)}: {', '.join(paths) or 'unknown'}" for run, paths in zip(runs, paths_by_run)]
    raise InputError(
        "The runs were validated on different data sets, so their scores are not comparable:\n"
        + "\n".join(lines)
        + "\nChoose one to score them all on, with --data_config."
    )


def _select_shared_images(tables: list[AnnotationTable], notes: list[str]) -> AnnotationTable:
    """Return the images that are in all `tables`, each of which excludes the training images of one run."""
    path_sets = [set(table.paths) for table in tables]
    shared_paths = set.intersection(*path_sets)
    if excluded_count := len(set.union(*path_sets) - shared_paths):
        notes.append(
            f"Excluded for all runs, because some were trained on them: {format_count(excluded_count, 'image')}."
        )
    indices = [index for index, path in enumerate(tables[0].paths) if path in shared_paths]
    return sort_for_scoring(tables[0].select_images(indices))


def _describe_image_history(name: str, run: StoredRun, digests: np.ndarray) -> str | None:
    """Return a note if `run` was not validated on the images with `digests`, or may have been trained on them."""
    record = run.model.image_record
    if record is None or record.version1_dataset_path:
        origin = "" if record is None else " It is from an earlier version, whose defaults may differ."
        return f"{name} does not list its training images, so its score is too high if any are scored here.{origin}"
    if not np.array_equal(record.validation_digests, np.unique(digests)):
        return f"{name} was validated on other images, so its score here differs from the one that it printed."
    return None


def _get_known_class_mask(detector: Detector, dataset: DatasetIndex) -> np.ndarray:
    """Return the mask of the data set's classes that the model has."""
    model_names = detector.backend.metadata.names
    if model_names is None or not dataset.has_class_names:
        return np.ones(len(dataset.names), bool)
    return np.array([class_id is not None for class_id in match_names(dataset.names, model_names)])


def _keep_classes(annotations: AnnotationTable, class_mask: np.ndarray) -> AnnotationTable:
    return annotations.filter_objects(class_mask[annotations.objects["class_id"]])


def _name_runs(runs: list[StoredRun]) -> list[str]:
    names = [run.path.stem.removesuffix("_best") for run in runs]
    return names if len(set(names)) == len(names) else [format_path(run.path) for run in runs]


def compare_runs(
    runs: Sequence[PathLike],
    checkpoint_dir: PathLike | None = None,
    data_config: DataConfig | None = None,
    split: str = "valid",
    unlabelled: str | None = None,
    device: str | None = None,
) -> Comparison:
    """Score `runs` on the images that none was trained on. The arguments are the flags of `darktorch compare`."""
    stored_runs = [load_stored_run(run, checkpoint_dir) for run in runs]
    names = _name_runs(stored_runs)
    paths = to_path_list(data_config) or _get_shared_dataset_paths(stored_runs)
    detectors = [create_scoring_detector(run.model, device=device) for run in stored_runs]
    datasets, tables = zip(
        *(load_scored_images(detector.backend, paths, split, unlabelled, False) for detector in detectors)
    )
    dataset = datasets[0]
    notes: list[str] = []
    annotations = _select_shared_images(list(tables), notes)
    class_masks = [_get_known_class_mask(detector, dataset) for detector in detectors]
    shared_class_mask = np.logical_and.reduce(class_masks)
    if not len(_keep_classes(annotations, shared_class_mask).objects):
        raise InputError(
            f"{dataset.path} has no {split} image that is new to all runs and has a class that all of them detect. "
            "Give other images with --data_config."
        )
    if unshared_ids := np.setdiff1d(annotations.objects["class_id"], np.flatnonzero(shared_class_mask)).tolist():
        unshared_names = format_truncated_list(dataset.names[class_id] for class_id in unshared_ids)
        notes.append(f"mAP and AP50-95 exclude the classes that some runs lack: {unshared_names}.")
    digests = dataset.image_fingerprints.get_digests(annotations.paths)
    notes += filter(None, (_describe_image_history(name, run, digests) for name, run in zip(names, stored_runs)))

    all_scores: list[RunScores] = []
    all_samples = []
    for name, run, detector, class_mask in zip(names, stored_runs, detectors, class_masks):
        outputs, scored_images, class_names = predict_dataset(detector, dataset, _keep_classes(annotations, class_mask))
        result = EvaluationResult(outputs, _keep_classes(scored_images, shared_class_mask), class_names)
        matches = group_matches_by_class(result.predictions, result.ground_truth, result.iou_thres, result.protocol)
        all_samples.append(sample_mean_aps(matches, len(scored_images), result.metric, BOOTSTRAP_SAMPLE_COUNT))
        class_aps = (EvaluationResult(outputs, scored_images, class_names) if unshared_ids else result).classes
        difference = result.mean_ap - (all_scores[0].result if all_scores else result).mean_ap
        interval = compute_percentile_interval(all_samples[-1] - all_samples[0])
        all_scores.append(RunScores(name, run, result, class_aps, difference, interval))
    image_count = format_count(len(scored_images), f"{split} image")
    notes.insert(0, f"Scored now, on {image_count} of {', '.join(map(format_path, paths))}.")
    return Comparison(all_scores, find_differing_settings(stored_runs), notes)
