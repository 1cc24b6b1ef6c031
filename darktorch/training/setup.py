"""The inputs of a run: a validated data set, and a network that is adapted to it or loaded from a checkpoint."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from darktorch.darknet.spec import NetworkSpec, parse_size
from darktorch.data.tiled import tile_annotations
from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import DatasetIndex, load_dataset
from darktorch.datasets.image_record import ImageRecord
from darktorch.datasets.summary import summarize_dataset
from darktorch.errors import InputError
from darktorch.imaging.images import measure_intensity_range
from darktorch.imaging.resize import Size
from darktorch.model.checkpoint import TrainedModel
from darktorch.model.transfer import PretrainedWeights
from darktorch.names import find_mirrored_names
from darktorch.training.class_list import join_class_names, renumber_classes
from darktorch.training.config import TrainConfig
from darktorch.training.distillation import TeacherLabels, add_teacher_labels, compute_teacher_labels
from darktorch.training.distributed import DistributedContext
from darktorch.training.fine_tuning import fit_input_size, freeze_stem, uses_bundled_recipe
from darktorch.training.initialization import initialize_model, load_training_spec, read_initial_weights
from darktorch.training.preservation import (
    Preservation,
    freeze_shared_layers,
    initialize_new_classes,
    plan_preservation,
)
from darktorch.training.resume import ResumeState
from darktorch.training.state import TrainerState

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class TrainingSetup:
    default_name: str  # of the run, used without --name
    dataset: DatasetIndex
    annotations: AnnotationTable  # of the training images or tiles
    tile_offsets: np.ndarray | None  # the location of each tile in its image, if `annotations` describes tiles
    model: TrainedModel
    lr_multipliers: list[float]  # for each layer
    state: TrainerState
    resume_state: ResumeState | None = None
    teacher_labels: TeacherLabels | None = None
    preservation: Preservation | None = None


def _prepare_annotations(
    dataset: DatasetIndex, spec: NetworkSpec, config: TrainConfig, tile_size: Size | None
) -> tuple[AnnotationTable, np.ndarray | None]:
    """Log the data set's summary, and return the filtered training annotations with their tile offsets, if any."""
    summary = summarize_dataset(dataset, spec.input_size, config.keep_difficult, tile_size)
    logger.info("\n".join(filter(None, [summary.format_table(max_classes=25), summary.format_notes(max_examples=3)])))
    image_annotations = summary.filtered_splits["train"]
    if not len(image_annotations.objects):
        raise InputError(f"{dataset.path} has no boxes to train on: all are crowds, or difficult and not kept.")
    if tile_size is None:
        return image_annotations, None
    annotations, tile_offsets = tile_annotations(image_annotations, tile_size)
    if not len(annotations.objects):
        raise InputError(f"{dataset.path} has no boxes to train on: all are far larger than a tile.")
    logger.info(f"Training on {len(annotations):,} tiles of {tile_size[0]}x{tile_size[1]} pixels.")
    return annotations, tile_offsets


def _load_valid_dataset(config: TrainConfig, image_record: ImageRecord | None, is_resumed: bool) -> DatasetIndex:
    unlabelled = config.unlabelled or ("skip" if config.teacher else None)
    dataset = load_dataset(config.data_config or "", unlabelled, image_record=image_record, is_resumed=is_resumed)
    dataset.raise_on_fatal_issues()
    return dataset


def _resolve_tile_size(config: TrainConfig, pretrained: PretrainedWeights | None, input_size: Size) -> Size | None:
    requested = pretrained.tile if pretrained and config.tile is None else config.tile
    if not requested:
        return None
    return input_size if requested is True else parse_size(requested, "--tile")


def _disable_flip_of_mirrored_classes(config: TrainConfig, spec: NetworkSpec, names: list[str]) -> TrainConfig:
    """Without a flip setting, disable flips if they would give an object of one class the appearance of another."""
    if config.flip is not None or "flip" in spec.net.options or not (mirrored_names := find_mirrored_names(names)):
        return config
    logger.info(f"Images are not flipped, because of the classes {' and '.join(mirrored_names)}. --flip overrides it.")
    return replace(config, flip=0)


def prepare_new_run(
    config: TrainConfig, distributed: DistributedContext, deadline: float
) -> tuple[TrainingSetup, TrainConfig]:
    """Load the data set and the initial weights. `deadline` is the end of the time limit on the monotonic clock.

    Returns:
        The setup, and `config` with the defaults of `freeze` and `flip`, which thereby also apply on resuming.
    """
    pretrained = read_initial_weights(config)
    image_record = pretrained.image_record if pretrained else None
    dataset = _load_valid_dataset(config, image_record, is_resumed=False)
    class_names = join_class_names(pretrained, dataset) if config.add_classes else dataset.names
    teacher_labels = compute_teacher_labels(config.teacher, dataset, distributed, deadline) if config.teacher else None
    dataset = add_teacher_labels(dataset, teacher_labels)
    spec = load_training_spec(config, pretrained, len(class_names))
    tile_size = _resolve_tile_size(config, pretrained, spec.input_size)
    is_bundled_start = uses_bundled_recipe(config, spec, pretrained)
    is_default_size = pretrained is not None and spec.input_size == pretrained.spec.input_size
    if is_bundled_start and is_default_size and tile_size is None and not config.add_classes:
        spec = fit_input_size(config, spec, dataset.splits["train"], distributed)
    annotations, tile_offsets = _prepare_annotations(dataset, spec, config, tile_size)
    if config.add_classes:
        dataset, annotations = renumber_classes(dataset, annotations, class_names)
    preservation = plan_preservation(config, spec, pretrained, dataset, annotations)
    is_constrained = preservation is not None and preservation.is_constrained
    model, lr_multipliers = initialize_model(config, spec, pretrained, dataset, annotations, is_constrained)
    model = replace(model, tile=tile_size, intensity_range=measure_intensity_range(annotations.paths))
    if preservation and is_constrained and preservation.new_class_ids:
        initialize_new_classes(preservation, model, dataset.splits["train"], distributed, deadline)
    config = _disable_flip_of_mirrored_classes(config, spec, dataset.names)
    config = freeze_shared_layers(config, spec, preservation)
    if is_bundled_start:
        config = freeze_stem(config, spec, distributed.device)
    setup = TrainingSetup(
        default_name=Path(spec.net.source).stem.removesuffix("_best").removesuffix("_last"),
        dataset=dataset,
        annotations=annotations,
        tile_offsets=tile_offsets,
        model=replace(model, image_record=image_record),
        lr_multipliers=lr_multipliers,
        state=TrainerState(),
        teacher_labels=teacher_labels,
        preservation=preservation,
    )
    return setup, config


def prepare_resumed_run(resume_state: ResumeState) -> TrainingSetup:
    path = resume_state.path
    model = resume_state.model
    state = resume_state.trainer_state
    dataset = _load_valid_dataset(resume_state.config, model.image_record, is_resumed=True)
    if dataset.fingerprint != resume_state.constants.dataset_fingerprint:
        raise InputError(
            f"The data set {dataset.path} has changed since {path} was saved, which invalidates the stored scores and "
            f"image order. Restore it, or start a new run with --pretrained_weights {path}."
        )
    teacher_labels = resume_state.constants.teacher_labels
    dataset = add_teacher_labels(dataset, teacher_labels)
    annotations, tile_offsets = _prepare_annotations(dataset, model.network.spec, resume_state.config, model.tile)
    if resume_state.config.add_classes:
        dataset, annotations = renumber_classes(dataset, annotations, model.metadata.class_names)
    logger.info(f"Resuming {path} in epoch {state.epoch}, after {state.step_count:,} steps.")
    return TrainingSetup(
        default_name=resume_state.constants.name,
        dataset=dataset,
        annotations=annotations,
        tile_offsets=tile_offsets,
        model=model,
        lr_multipliers=resume_state.constants.lr_multipliers,
        state=state,
        resume_state=resume_state,
        teacher_labels=teacher_labels,
        preservation=Preservation.from_dict(resume_state.constants.preservation),
    )
