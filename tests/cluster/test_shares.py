import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyvote.app.parsing import parse_replicas
from polyvote.common.cluster import resources_on_nodes
from polyvote.common.errors import ClusterError, InvalidInputError

GB = 1 << 30
HEAD, PLAIN, CARDS = {"memory": 8 * GB}, {"CPU": 16, "memory": 64 * GB}, {"CPU": 8, "GPU": 2}


@pytest.mark.parametrize(
    ("nodes", "device", "wanted", "share"),
    [
        ([HEAD, PLAIN, PLAIN], "auto", 1, ("cpu", 16, 2)),
        ([HEAD, PLAIN, PLAIN], "auto", 6, ("cpu", 5, 6)),
        ([HEAD, PLAIN, PLAIN], "auto", 108, ("cpu", 1, 32)),
        ([PLAIN | {"memory": 16 * GB}], "auto", 108, ("cpu", 4, 4)),
        ([PLAIN, CARDS, CARDS], "auto", 18, ("cuda", 4, 4)),
        ([PLAIN, CARDS], "cpu", 3, ("cpu", 8, 3)),
    ],
)
def test_cores_and_cards_are_spread_over_the_members(nodes, device, wanted, share):
    found = resources_on_nodes(nodes, device, wanted, min_memory_bytes=4 * GB)
    assert (found.device, found.cores, found.capacity) == share
    assert found.request == {"num_cpus": found.cores, "num_gpus": found.device == "cuda"}


@given(st.lists(st.integers(1, 96), min_size=1, max_size=6), st.integers(1, 200))
def test_as_many_run_at_once_as_can_and_each_fits_a_machine(cores, wanted):
    found = resources_on_nodes([{"CPU": each} for each in cores], "auto", wanted)
    assert found.capacity == sum(each // found.cores for each in cores) >= min(wanted, sum(cores))


@pytest.mark.parametrize(("nodes", "cores"), [([PLAIN], None), ([HEAD], None), ([CARDS], 9)])
def test_what_no_machine_offers_is_refused_and_not_waited_for(nodes, cores):
    with pytest.raises(ClusterError):
        resources_on_nodes(nodes, "cuda", 1, cores)


@pytest.mark.parametrize(("text", "ends"), [(None, (1, 1)), ("3", (3, 3)), ("2 - 8", (2, 8))])
def test_replicas_are_a_number_or_a_range(text, ends):
    assert (parse_replicas(text)[0], parse_replicas(text)[-1]) == ends


@pytest.mark.parametrize("text", ["0", "0-2", "8-2", "two", "-1", "1.5"])
def test_other_replicas_are_refused(text):
    with pytest.raises(InvalidInputError):
        parse_replicas(text)
