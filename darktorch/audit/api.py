"""The entry point of the label audit: from a data set and a model to ranked findings and their page."""

import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from darktorch.audit.cross_validation import FoldBudget, predict_held_out, predict_out_of_fold
from darktorch.audit.folds import assign_folds
from darktorch.audit.page import render_page
from darktorch.audit.provenance import AuditedImages, build_fold_options, has_image_digests
from darktorch.audit.ranking import Finding, rank_findings
from darktorch.datasets.dataset import load_split
from darktorch.errors import check_range
from darktorch.evaluation.result import EvaluationResult
from darktorch.evaluation.selection import DataConfig, to_path_list
from darktorch.files import OutputDirectory, PathLike, normalize_path, write_text
from darktorch.formatting import format_count
from darktorch.model.checkpoint import TrainedModel
from darktorch.model.loading import load_model

logger = logging.getLogger(__name__)

DEFAULT_TIME_LIMIT = 600
MAX_FOLDS = 20
_MIN_RELIABLE_AP50 = 0.4


class PredictionSource(NamedTuple):
    model_name: str
    image_count: int
    label_count: int
    ap50: float  # against the audited labels; 0 if there are none


@dataclass(frozen=True)
class AuditResult:
    findings: list[Finding]  # by descending score
    sources: list[PredictionSource]
    page_path: Path


def _select_fold_images(model: TrainedModel, model_name: str, images: AuditedImages) -> np.ndarray:
    """Return the mask of the images that `model` cannot audit, and log why."""
    image_count = len(images.annotations)
    if not images.are_classes_known(model.names, model.network.spec.class_count):
        logger.info(f"{model_name} lacks classes of the data, so cross-validation predicts all {image_count:,} images.")
        return np.ones(image_count, bool)
    if not has_image_digests(model.image_record):
        assumed_images = "the training split only" if images.dataset.has_splits else "all images"
        logger.warning(f"{model_name} does not record its training images. They are assumed to be {assumed_images}.")
    seen_mask = images.find_seen_images(model.image_record, are_classes_known=True)
    # `model` may have written the uncorrected model labels, and it would agree with its own errors.
    model_labelled_mask = np.isin(images.annotations.paths, list(images.dataset.model_labelled))
    if model_labelled_mask.any():
        seen_mask = seen_mask | np.isin(images.group_ids, images.group_ids[model_labelled_mask])
    logger.info(
        f"Of {format_count(image_count, 'image')}, {model_name} predicts the {np.count_nonzero(~seen_mask):,} that it "
        f"has not seen, and cross-validation predicts {np.count_nonzero(seen_mask):,}."
    )
    return seen_mask


def _list_warnings(sources: list[PredictionSource], model_name: str) -> list[str]:
    """Return a warning for the audited model, which is named `model_name`, and one for the folds, if they are weak."""
    weak_names = [source.model_name for source in sources if source.label_count and source.ap50 < _MIN_RELIABLE_AP50]
    names_by_remedy = {
        "Train it longer, or give other weights.": [name for name in weak_names if name == model_name],
        "Raise --time_limit or --epochs, or use a faster network with --fold_model_def.": [
            name for name in weak_names if name != model_name
        ],
    }
    return [
        f"AP50 is below {_MIN_RELIABLE_AP50} for {', '.join(names)}, so many label errors go unreported. {remedy}"
        for remedy, names in names_by_remedy.items()
        if names
    ]


def audit(
    data_config: DataConfig,
    weights_path: PathLike,
    *,
    model_def: PathLike | None = None,
    class_path: PathLike | None = None,
    unlabelled: str | None = None,
    folds: int = 2,
    fold_model_def: PathLike | None = None,
    time_limit: float | None = None,
    epochs: int | None = None,
    device: str | None = None,
    max_crops: int = 300,
    output: PathLike = "output/audit",
) -> AuditResult:
    """Rank the suspected label errors of all splits, and write audit.html. The data set is only read.

    Args:
        data_config: A data set, or a list to merge.
        weights_path: A checkpoint or a .weights file. It predicts the images that it was not trained on.
        model_def: The cfg of a .weights file.
        class_path: The class names of a .weights file.
        unlabelled: "skip" or "background": what images without a label file are. Defaults to the checkpoint's.
        folds: The number of cross-validation folds for the other images.
        fold_model_def: The network of the fold models. Defaults to that of `weights_path`.
        time_limit: Seconds for the training of all folds. Defaults to DEFAULT_TIME_LIMIT, unless `epochs` is given.
        epochs: The maximum number of epochs of each fold.
        device: Defaults to the fastest available.
        max_crops: The number of findings on the page.
        output: The directory of the page. An existing page is backed up.
    """
    check_range(2, MAX_FOLDS, folds=folds)
    check_range(1, time_limit=time_limit, epochs=epochs, max_crops=max_crops)
    model = load_model(weights_path, model_def, class_path)
    model_name = Path(weights_path).name
    unlabelled = unlabelled or (model.image_record.unlabelled if model.image_record else None)
    data_paths = to_path_list(data_config)
    dataset, annotations = load_split(data_paths, "all", unlabelled=unlabelled)
    images = AuditedImages(data_paths, unlabelled, dataset, annotations)
    output_directory = normalize_path(output)
    output_directory.mkdir(parents=True, exist_ok=True)  # An invalid path fails before the training.

    fold_mask = _select_fold_images(model, model_name, images)
    predictions = []
    if not fold_mask.all():
        unseen_images = annotations.select_images(np.flatnonzero(~fold_mask))
        predictions.append(predict_held_out(model, model_name, dataset, unseen_images, device))
    if fold_mask.any():
        budget = FoldBudget(time_limit or (None if epochs else DEFAULT_TIME_LIMIT), epochs)
        fold_indices = assign_folds(images.group_ids, fold_mask, folds)
        with TemporaryDirectory(prefix="darktorch-audit-") as directory:
            options = build_fold_options(model, weights_path, class_path, fold_model_def, images, Path(directory))
            predictions += predict_out_of_fold(dataset, annotations, fold_indices, budget, options | {"device": device})

    findings = []
    sources = []
    for name, table, outputs in predictions:
        result = EvaluationResult(outputs, table, dataset.names)
        findings += rank_findings(result)
        label_count = int(result.ground_truth.is_scored.sum())
        sources.append(PredictionSource(name, len(table), label_count, result.mean_ap if label_count else 0))
    findings.sort(key=lambda finding: -finding.score)
    for warning in (warnings := _list_warnings(sources, model_name)):
        logger.warning(warning)
    html = render_page(
        findings[:max_crops],
        annotations,
        dataset.root,
        model.intensity_range,
        title=f"Label audit of {', '.join(Path(path).name for path in data_paths)}",
        finding_count=len(findings),
        sources=sources,
        warnings=warnings,
    )
    write_text(page_path := OutputDirectory(output_directory).reserve_path("audit.html"), html)
    return AuditResult(findings, sources, page_path)
