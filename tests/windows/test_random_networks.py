import pytest

from tests.support.random_networks import check_random_network


@pytest.mark.parametrize("seed", range(30))
def test_sweep_matches_slicing_on_random_network(seed):
    check_random_network(seed)
