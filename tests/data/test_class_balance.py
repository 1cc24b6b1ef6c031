import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from darktorch.data.class_balance import ClassBalancedSampler
from darktorch.datasets.annotations import OBJECT_DTYPE, AnnotationTable

UNIFORM_DRAWS = (np.arange(1000) + 0.5) / 1000


def make_annotations(class_ids_by_image):
    image_count = len(class_ids_by_image)
    objects = np.zeros(sum(map(len, class_ids_by_image)), OBJECT_DTYPE)
    objects["image"] = np.arange(image_count).repeat(list(map(len, class_ids_by_image)))
    objects["class_id"] = [class_id for class_ids in class_ids_by_image for class_id in class_ids]
    return AnnotationTable([""] * image_count, np.ones((image_count, 2)), objects, [], [])


def test_image_weight_is_the_square_root_of_its_rarest_class_inverse_frequency():
    sampler = ClassBalancedSampler(make_annotations([[0, 1, 1, 1], []] + [[0]] * 15))
    assert np.bincount(sampler.sample_images(UNIFORM_DRAWS)).tolist() == [200] + [50] * 16


def test_rare_class_is_the_focus_box_more_often():
    sampler = ClassBalancedSampler(make_annotations([[0, 1]] + [[0]] * 15))
    indices = sampler.sample_boxes(np.tile([0, 1], 1000), np.full(1000, 2), UNIFORM_DRAWS)
    assert (indices % 2).mean() == pytest.approx(0.8)


@settings(derandomize=True, max_examples=50)
@given(
    st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), min_size=1, max_size=6),
    st.floats(0, 1, exclude_max=True),
)
def test_sampled_box_belongs_to_its_image(class_ids_by_image, draw):
    annotations = make_annotations(class_ids_by_image)
    sampler = ClassBalancedSampler(annotations)
    box_counts = np.bincount(annotations.objects["image"])
    indices = sampler.sample_boxes(annotations.objects["class_id"], box_counts, np.full(len(box_counts), draw))
    assert annotations.objects["image"][indices].tolist() == list(range(len(annotations)))
    assert 0 <= sampler.sample_images([draw])[0] < len(annotations)
