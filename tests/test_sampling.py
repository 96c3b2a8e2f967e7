import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from redomain.batching.sampling import Sampler


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.integers(1, 80), min_size=1, max_size=30), st.integers(2, 70), st.integers(0, 500)
)
def test_batches_are_full_balanced_and_depend_only_on_step(sizes, class_count, step):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    classes = np.arange(len(groups)) % class_count
    new_sampler, used_sampler = (Sampler(groups, classes, 96, 0, len(sizes)) for _ in range(2))
    for earlier_step in range(5):
        used_sampler.draw_indices(earlier_step)
    batch = new_sampler.draw_indices(step)
    counts = np.unique(groups[batch], return_counts=True)[1]
    assert len(batch) == 96
    assert len(counts) == min(len(sizes), 12)
    assert np.ptp(counts) <= 1
    assert batch.tolist() == used_sampler.draw_indices(step).tolist()


def test_epoch_samples_each_image_once_and_reshuffles():
    sampler = Sampler(np.zeros(40), np.zeros(40), 8, seed=0)
    first, second = (
        np.concatenate([sampler.draw_indices(5 * epoch + step) for step in range(5)])
        for epoch in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(40))
    assert first.tolist() != second.tolist()


def test_many_classes_still_give_pairs_and_full_class_coverage():
    groups, classes = np.repeat(np.arange(3), 2000), np.arange(6000) % 100
    sampler = Sampler(groups, classes, 96, 0, paired_domain_count=3)
    batches = [sampler.draw_indices(step) for step in range(100)]
    for batch in batches:
        cells = np.bincount(classes[batch] * 3 + groups[batch], minlength=300).reshape(100, 3)
        assert (cells >= 2).all(1).sum() >= 3
    assert len(set(classes[np.concatenate(batches)])) == 100


def test_small_paired_batch_contains_most_classes():
    groups, classes = np.repeat(np.arange(4), 400), np.arange(1600) % 10
    sampler = Sampler(groups, classes, 32, 0, paired_domain_count=4)
    assert min(len(set(classes[sampler.draw_indices(step)])) for step in range(100)) >= 7
