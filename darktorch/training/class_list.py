"""The joint class list of --add_classes: the pretrained classes under their IDs, then the data set's other classes."""

from dataclasses import replace

import numpy as np

from darktorch.datasets.annotations import AnnotationTable
from darktorch.datasets.dataset import DatasetIndex
from darktorch.errors import InputError
from darktorch.model.transfer import PretrainedWeights
from darktorch.names import match_names


def join_class_names(pretrained: PretrainedWeights | None, dataset: DatasetIndex) -> list[str]:
    """Return the joint class list. A class that both have keeps the pretrained spelling."""
    if pretrained is None or not pretrained.has_compatible_heads(pretrained.spec):
        raise InputError("--add_classes needs a complete trained detector. Pass one as --pretrained_weights.")
    if pretrained.names is None:
        raise InputError(f"--add_classes needs the class names of {pretrained.path}. Pass them as --class_path.")
    if not dataset.has_class_names:
        raise InputError(
            f"--add_classes matches classes by name, and {dataset.path} has only class IDs. Add a classes.txt with "
            "one name per line."
        )
    pretrained_ids = match_names(dataset.names, pretrained.names)
    return [*pretrained.names, *(name for name, class_id in zip(dataset.names, pretrained_ids) if class_id is None)]


def renumber_classes(
    dataset: DatasetIndex, annotations: AnnotationTable, joint_names: list[str]
) -> tuple[DatasetIndex, AnnotationTable]:
    """Return copies of `dataset` and of its training `annotations` whose class IDs are indices of `joint_names`."""
    joint_ids = np.array(match_names(dataset.names, joint_names), np.int32)

    def renumber_table(table: AnnotationTable) -> AnnotationTable:
        objects = table.objects.copy()
        objects["class_id"] = joint_ids[objects["class_id"]]
        return replace(table, objects=objects)

    splits = {split: renumber_table(table) for split, table in dataset.splits.items()}
    category_ids = {int(joint_ids[class_id]): category_id for class_id, category_id in dataset.category_ids.items()}
    return replace(dataset, names=joint_names, splits=splits, category_ids=category_ids), renumber_table(annotations)
