from collections import Counter

import numpy as np
import pytest

from prefetch import order


def permutation(length, seed=0, epoch=0):
    return order.permutation(length, seed, epoch)


@pytest.mark.parametrize("length", [1, 2, 3, 255, 256, 257, 1000, 65537])
def test_every_record_comes_once(length):
    assert np.array_equal(np.sort(permutation(length)), np.arange(length))


def test_one_seeds_second_epoch_is_not_the_next_seeds_first():
    orders = {permutation(100, seed, epoch).tobytes() for seed in range(5) for epoch in range(5)}
    assert len(orders) == 25


def test_all_orders_of_a_tiny_set_are_equally_likely():
    counts = Counter(permutation(4, epoch=epoch).tobytes() for epoch in range(12000))
    assert len(counts) == 24
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 60  # chi-square, 23 d.f.


def test_a_sorted_dataset_is_thoroughly_mixed():
    order = permutation(100_000)
    assert abs(np.corrcoef(order, np.arange(100_000))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    classes_in_a_batch = [len(set(batch)) for batch in (order // 1000).reshape(-1, 100).tolist()]
    assert np.mean(classes_in_a_batch) == pytest.approx(100 * (1 - 0.99**100), abs=0.5)
