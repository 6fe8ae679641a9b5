import threading

import numpy as np
import pytest

from jaxdet.prefetch import map_with_prefetch


@pytest.mark.parametrize("worker_count", [1, 2, 5])
def test_map_with_prefetch_preserves_order(worker_count):
    assert list(map_with_prefetch(str, range(50), worker_count=worker_count)) == [str(index) for index in range(50)]


def test_map_with_prefetch_reads_two_items_ahead():
    items = iter(range(500))
    results = map_with_prefetch(np.array, items)
    assert [next(results) for _ in range(4)] == [0, 1, 2, 3]
    assert next(items) == 4 + 2
    results.close()


def test_map_with_prefetch_raises_at_the_failing_item():
    results = map_with_prefetch(lambda divisor: 6 // divisor, [1, 2, 0, 3], worker_count=2)
    assert [next(results), next(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(("max_bytes", "expected_depth"), [(80, 10), (2**20, 128)])
def test_map_with_prefetch_deepens_the_queue_after_a_stall(max_bytes, expected_depth):
    release = threading.Event()
    timer = threading.Timer(0.5, release.set)

    def load_item(index):
        if index == 2:
            assert release.wait(30)
        return np.int64(index)

    items = iter(range(500))
    results = map_with_prefetch(load_item, items, max_bytes=max_bytes)
    assert [next(results), next(results)] == [0, 1]
    timer.start()
    assert [next(results), next(results)] == [2, 3]
    assert next(items) == 4 + expected_depth
    results.close()
