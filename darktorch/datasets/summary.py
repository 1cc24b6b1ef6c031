"""The data set statistics and issues that `darktorch check` and training report."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from terminaltables import AsciiTable

from darktorch.datasets.annotations import CROWD, DIFFICULT, AnnotationTable
from darktorch.datasets.dataset import DatasetIndex
from darktorch.datasets.issues import ISSUE_TYPES, Issue, format_issues
from darktorch.datasets.validation import filter_training_annotations, find_absent_classes, find_tiny_boxes
from darktorch.formatting import format_count
from darktorch.imaging.resize import Size

_MAX_SOURCE_ROWS = 100


@dataclass
class DatasetSummary:
    dataset: DatasetIndex
    filtered_splits: dict[str, AnnotationTable]  # each split after `filter_training_annotations`
    issues: list[Issue]

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `darktorch check --json`."""
        splits = {}
        for split, annotations in self.filtered_splits.items():
            flags = self.dataset.splits[split].objects["flag"]
            class_rows = zip(self.dataset.names, *self._count_per_class(annotations))
            splits[split] = {
                "images": len(annotations),
                "boxes": len(annotations.objects),
                "difficult": int((flags == DIFFICULT).sum()),
                "crowds": int((flags == CROWD).sum()),
                "classes": {
                    name: {"images": image_count, "boxes": box_count} for name, image_count, box_count in class_rows
                },
            }
        issues = [
            {**issue._asdict(), "stops": issue.is_fatal, "remedy": ISSUE_TYPES[issue.kind].remedy}
            for issue in self.issues
        ]
        return {
            "classes": self.dataset.names,
            "splits": splits,
            "problems": issues,
            "sources": [source._asdict() for source in self.dataset.sources],
            "excluded": [exclusion._asdict() for exclusion in self.dataset.exclusions],
        }

    def generate_manifest(self) -> Iterator[dict[str, Any]]:
        """Yield the record of each image for `darktorch check --manifest`, with boxes in pixels."""
        for split, annotations in self.filtered_splits.items():
            for index, (path, label_file) in enumerate(zip(annotations.paths, annotations.label_files)):
                rows = annotations.get_objects(index)
                objects = [
                    {"name": self.dataset.names[class_id], "box": box}
                    for class_id, box in zip(rows["class_id"].tolist(), rows["box"].tolist())
                ]
                mark = {"model_labelled": True} if path in self.dataset.model_labelled else {}
                yield {"split": split, "image": path, "label_file": label_file or None, "objects": objects, **mark}

    def _format_path(self, path: str) -> str:
        """Return `path` relative to the common directory of the data sets, if it is inside that."""
        root = self.dataset.root
        return Path(path).relative_to(root).as_posix() if Path(path).is_relative_to(root) else path

    def format_sources(self, max_rows: int | None = None) -> str:
        """Format the label source of each image directory and the exclusions, at most `max_rows` of each."""
        source_lines = [
            f"{self._format_path(source.image_directory)} ({source.split}): {format_count(source.images, 'image')}, "
            + (
                f"{source.format} in {self._format_path(source.label_source)}"
                if source.label_source
                else "no label file, so background"
            )
            for source in self.dataset.sources
        ]
        exclusion_lines = []
        for directory, kind, reason, names in sorted(self.dataset.exclusions, key=lambda item: -len(item.files)):
            count = format_count(len(names), "image" if kind == "images" else "label file")
            subject = (
                self._format_path(str(Path(directory, names[0])))
                if len(names) == 1
                else f"{count} in {self._format_path(directory)}"
            )
            exclusion_lines.append(f"{subject}: {reason}")
        lines = []
        for title, rows in (
            (f"Images and labels in {self.dataset.root}:", source_lines),
            ("Not used:", exclusion_lines),
        ):
            lines += [title, *(f"    {row}" for row in rows[:max_rows])] if rows else []
            if max_rows is not None and len(rows) > max_rows:
                lines.append(
                    f"    ... and {len(rows) - max_rows:,} more; `darktorch check DATA --json FILE` lists them all"
                )
        return "\n".join(lines)

    def _count_per_class(self, annotations: AnnotationTable) -> tuple[list[int], list[int]]:
        """Return the image counts and the box counts, both indexed by class id."""
        class_count = len(self.dataset.names)
        class_ids = annotations.objects["class_id"]
        image_class_keys = np.sort(annotations.objects["image"].astype(np.int64) * class_count + class_ids)
        unique_keys = image_class_keys[np.diff(image_class_keys, prepend=-1) > 0]
        image_counts = np.bincount(unique_keys % max(class_count, 1), minlength=class_count)
        return image_counts.tolist(), np.bincount(class_ids, minlength=class_count).tolist()

    def format_table(self, max_classes: int | None = None) -> str:
        """Format the label sources, then the counts of each split, with rows for the first `max_classes` classes."""
        tables = self.filtered_splits.values()
        header = ["Class", *(f"{split} {unit}" for split in self.filtered_splits for unit in ("images", "boxes"))]
        columns = [column for annotations in tables for column in self._count_per_class(annotations)]
        rows: list[Any] = list(zip(self.dataset.names, *columns))
        if max_classes is not None and len(rows) > max_classes:
            rows[max_classes:] = [[f"... {len(rows) - max_classes} more"]]
        totals = ["all", *(count for annotations in tables for count in (len(annotations), len(annotations.objects)))]
        ascii_table = AsciiTable([header, *rows, totals])
        ascii_table.inner_footing_row_border = True
        return "\n".join(filter(None, [self.format_sources(max_classes or _MAX_SOURCE_ROWS), ascii_table.table]))

    def format_notes(self, max_examples: int) -> str:
        """Format the non-fatal issues, listing at most `max_examples` of each type."""
        return format_issues((issue for issue in self.issues if not issue.is_fatal), max_examples)


def summarize_dataset(
    dataset: DatasetIndex, input_size: Size, keep_difficult: bool = True, tile: Size | None = None
) -> DatasetSummary:
    """Filter the splits as training does, and add the issues that depend on the training configuration.

    Args:
        dataset: A result of `load_dataset`.
        input_size: The network input width and height in pixels.
        keep_difficult: Whether objects flagged DIFFICULT are kept.
        tile: The tile width and height in image pixels, if training uses tiles.
    """
    splits = {split: filter_training_annotations(table, keep_difficult) for split, table in dataset.splits.items()}
    issues = list(dataset.issues)
    if not any(issue.is_fatal for issue in issues):
        issues += find_absent_classes(splits, dataset.names) + find_tiny_boxes(splits["train"], input_size, tile)
    return DatasetSummary(dataset, splits, issues)
