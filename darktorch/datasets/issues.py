"""The types of data set issue, with the severity, title and remedy of each."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class IssueType(NamedTuple):
    title: str
    remedy: str  # what the user must do or, for a non-fatal issue, how it is handled
    is_fatal: bool = False  # true if the data has no unambiguous interpretation


# In reporting order. The keys are written to the output of `darktorch check --json`.
ISSUE_TYPES = {
    "missing_image": IssueType("Images that cannot be found", "Fix the paths, or remove these entries.", is_fatal=True),
    "empty_split": IssueType("A split is empty", "Add labelled images to it.", is_fatal=True),
    "no_labels": IssueType(
        "No image has a label file",
        "Name each label file after its image, and pass a directory that contains both.",
        is_fatal=True,
    ),
    "only_model_labels": IssueType(
        "All images that could be scored have uncorrected model labels",
        "Correct some of them, or add labelled images as another --data_config. To accept an image's labels as they "
        "are, delete its marks (model-labelled-...) from the model_labels file and from the annotation file.",
        is_fatal=True,
    ),
    "unsupported_format": IssueType("Labels in an unsupported format", "Convert or remove them.", is_fatal=True),
    "mostly_unlabelled": IssueType(
        "More than half of a split has no label file",
        "Pass --unlabelled skip to leave those images out, or --unlabelled background if they contain no objects.",
        is_fatal=True,
    ),
    "ambiguous_labels": IssueType(
        "Label directories that fit two image directories",
        "Put the label files beside their images, or in the `labels` twin of a directory named `images`.",
        is_fatal=True,
    ),
    "ambiguous_image": IssueType(
        "Label files that fit two different images", "Rename or remove one image of each pair.", is_fatal=True
    ),
    "many_unreadable": IssueType(
        "More than a tenth of the images cannot be read", "Replace or remove them.", is_fatal=True
    ),
    "mostly_empty_boxes": IssueType(
        "More than half of the boxes have no area inside their image",
        "Check the order and the unit of the coordinates, and that the images were not resized after labelling.",
        is_fatal=True,
    ),
    "conflicting_labels": IssueType(
        "Images with different objects in two label sources",
        "Move the outdated source out of the data set, or select one: pass its annotation file, or a data.yaml for "
        "text labels.",
        is_fatal=True,
    ),
    "bad_label": IssueType("Labels that cannot be parsed", "Fix or remove them.", is_fatal=True),
    "pixel_label": IssueType(
        "Labels that appear to be in pixels",
        "Normalized coordinates are expected: divide cx and w by the image width, and cy and h by the image height.",
        is_fatal=True,
    ),
    "fraction_label": IssueType(
        "Boxes that appear to be in fractions of the image size",
        "This format has pixel coordinates: multiply x values by the image width, and y values by the image height.",
        is_fatal=True,
    ),
    "ambiguous_row": IssueType(
        "Label rows that can be a polygon or a box with keypoints",
        "For keypoints, add `kpt_shape: [count, 2]` to data.yaml. For polygons, convert the rows to boxes.",
        is_fatal=True,
    ),
    "mixed_rows": IssueType(
        "Keypoint rows among polygon rows or rows with another keypoint count",
        "Pass each kind as its own --data_config, or convert the rows to boxes.",
        is_fatal=True,
    ),
    "only_crowds": IssueType(
        "Annotation files in which every object is marked as a crowd",
        'Crowds are neither trained on nor scored. Set "iscrowd" to 0 for masks of single objects.',
        is_fatal=True,
    ),
    "bad_class": IssueType("Unknown classes", "Fix the labels, or add the class names.", is_fatal=True),
    "two_labels": IssueType("Images with two label files that differ", "Remove the outdated files.", is_fatal=True),
    "wrong_size": IssueType(
        "Labels that declare a different image size",
        "If the images were resized or rotated after labelling, transform the boxes too; then fix the declared size.",
        is_fatal=True,
    ),
    "too_many_boxes": IssueType("Images with too many boxes", "Split them into tiles.", is_fatal=True),
    "unreadable_image": IssueType("Images that cannot be read", "They are excluded. Replace them to use them."),
    "unreadable_directory": IssueType("Directories that cannot be listed", "Their files are excluded."),
    "partial_inventory": IssueType(
        "The descriptor's directory is too large to list", "Unused files may be missing from this report."
    ),
    "no_label_file": IssueType(
        "Images without a label file", "They are background. If they contain objects, pass --unlabelled skip."
    ),
    "model_labels": IssueType(
        "Model-labelled images", "Their labels are uncorrected, so they are never used for validation or testing."
    ),
    "unused_label": IssueType("Label files without an image", "They are ignored. Check the image file names."),
    "shared_label": IssueType("Copies of an image that share a label file", "Each gets the same boxes."),
    "mask_as_crowd": IssueType(
        "CVAT masks with iscrowd=1", "CVAT sets it on every mask, so they are read as ordinary objects."
    ),
    "crowd_class": IssueType(
        "Classes whose objects are mostly marked as crowds",
        'Crowds are neither trained on nor scored. Set "iscrowd" to 0 for masks of single objects.',
    ),
    "ignored_shape": IssueType("Annotations that enclose no area, such as points, lines and tags", "They are ignored."),
    "extra_columns": IssueType("Label rows with values after the box", "The box is used, and the rest is ignored."),
    "several_annotations": IssueType(
        "Images annotated more than once", "The ground truth annotation is used, or else the most recent one."
    ),
    "reversed_box": IssueType("Boxes with swapped corners", "The corners are reordered."),
    "clipped_box": IssueType("Boxes that extend outside the image", "They are clipped for training."),
    "empty_box": IssueType("Boxes of zero size or entirely outside the image", "They are dropped."),
    "duplicate_box": IssueType("Duplicate boxes", "The duplicates are dropped."),
    "no_names": IssueType(
        "The classes have no names", "Class ids are used as names. Add a classes.txt with one name per line."
    ),
    "partial_class": IssueType(
        "Classes that a merged data set does not have", "Such objects in its images are trained on as background."
    ),
    "similar_names": IssueType(
        "Nearly identical class names", "They remain separate classes. Merge them if they denote the same class."
    ),
    "leaked_image": IssueType("Images in both training and validation", "They are excluded from training."),
    "scored_as_trained": IssueType(
        "Validation images that make up most of the training split",
        "The score measures memorization. Omit the validation split to have a disjoint one held out.",
    ),
    "valid_leak": IssueType(
        "Validation images that are related to training images",
        "They raise the validation score. Move each to the split of its counterpart.",
    ),
    "test_leak": IssueType(
        "Test images that are related to training images",
        "They raise the test score. Move each to the split of its counterpart.",
    ),
    "pretrained_leak": IssueType(
        "Validation or test images that --pretrained_weights was trained on",
        "They raise the validation score, and test.py excludes them. Move them to the training split.",
    ),
    "absent_class": IssueType(
        "Classes absent from a split",
        "A class without training boxes is not learned, and one without validation boxes is not scored.",
    ),
    "tiny_box": IssueType(
        "Objects too small for the input size", "They are hard to detect. Increase --img_size, or use --tile."
    ),
}


class Issue(NamedTuple):
    """One defect in a data set. The field names are written to the output of `darktorch check --json`."""

    kind: str  # a key of ISSUE_TYPES
    file: str
    line: int = 0  # 0 if the issue has no line number
    detail: str = ""

    @property
    def is_fatal(self) -> bool:
        return ISSUE_TYPES[self.kind].is_fatal

    def __str__(self) -> str:
        location = f"{self.file}, line {self.line}" if self.line else self.file
        return ": ".join(filter(None, (location, self.detail)))


def _group_by_kind(issues: Iterable[Issue]) -> dict[str, list[Issue]]:
    groups = defaultdict(list)
    for issue in issues:
        groups[issue.kind].append(issue)
    return {kind: groups[kind] for kind in ISSUE_TYPES if kind in groups}


def format_issues(issues: Iterable[Issue], max_examples: int = 5) -> str:
    """Format `issues` grouped by type, fatal types first, each with its remedy.

    Args:
        issues: The issues to report.
        max_examples: The number of issues listed for a non-fatal type. A fatal type lists four times as many.
    """
    lines = []
    for kind, group in _group_by_kind(issues).items():
        issue_type = ISSUE_TYPES[kind]
        severity = "Error" if issue_type.is_fatal else "Note"
        limit = 4 * max_examples if issue_type.is_fatal else max_examples
        lines.append(f"{severity}: {issue_type.title} ({len(group):,}). {issue_type.remedy}")
        lines += [f"    {issue}" for issue in group[:limit]]
        if len(group) > limit:
            lines.append(f"    ... and {len(group) - limit:,} more; `darktorch check DATA --json FILE` lists them all")
    return "\n".join(lines)
