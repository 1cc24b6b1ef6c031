"""Sampling that favors rare classes, after repeat factor sampling (Gupta et al., 2019).

mAP weights all classes equally, and a short run sees too few objects of the rare ones.
"""

import numpy as np

from darktorch.datasets.annotations import AnnotationTable


class ClassBalancedSampler:
    """Maps uniform numbers in [0, 1) to images and boxes. An image has the weight of its rarest class.

    Args:
        annotations: The images to sample from.
        exponent: Of a class's inverse frequency. 0 samples uniformly; 1 gives all classes about equally many images.
    """

    def __init__(self, annotations: AnnotationTable, exponent: float = 0.5) -> None:
        image_indices = annotations.objects["image"].astype(np.int64)
        class_ids = annotations.objects["class_id"]
        class_count = int(class_ids.max(initial=0)) + 1
        present_class_ids = np.unique(image_indices * class_count + class_ids) % class_count
        image_counts = np.bincount(present_class_ids, minlength=class_count).clip(min=1)
        self._class_weights = (image_counts.max() / image_counts) ** exponent
        self.image_weights = np.ones(len(annotations))
        np.maximum.at(self.image_weights, image_indices, self._class_weights[class_ids])
        self._cumulative_weights = self.image_weights.cumsum()

    def sample_images(self, draws: list[float]) -> list[int]:
        """Return one image index per draw."""
        cumulative_weights = self._cumulative_weights
        return np.searchsorted(cumulative_weights, np.multiply(draws, cumulative_weights[-1])).tolist()

    def sample_boxes(self, class_ids: np.ndarray, box_counts: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return the index of one box of each image.

        Args:
            class_ids: [boxes], concatenated over the images.
            box_counts: [images], all positive.
            draws: [images].
        """
        boundaries = np.r_[0, self._class_weights[class_ids].cumsum()]
        ends = box_counts.cumsum()
        starts = ends - box_counts
        positions = boundaries[starts] + draws * (boundaries[ends] - boundaries[starts])
        return np.minimum(np.searchsorted(boundaries, positions, side="right"), ends) - 1
