"""Which free GPUs `--gpus N` chooses."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from launcher.planning.hosts import Host
from launcher.planning.model import Device
from launcher.planning.picking import Offer, pick


@given(st.lists(st.lists(st.sampled_from("AAB-"), max_size=5), min_size=1, max_size=5), st.integers(1, 9))
def test_the_choice_is_free_on_the_fewest_hosts_and_of_one_model_if_it_can_be(hosts, count):
    offers = [
        Offer(
            Host(f"h{n}"),
            [Device(True, i, f"{n}/{i}", name=model) for i, model in enumerate(models)],
            {f"{n}/{i}": "is in use" for i, model in enumerate(models) if model == "-"},
        )
        for n, models in enumerate(hosts)
    ]

    def fewest(models):
        subsets = (each for size in range(1, 6) for each in itertools.combinations(hosts, size))
        return next(
            (len(each) for each in subsets if sum(m in models for own in each for m in own) >= count), 0
        )

    chosen = pick(offers, count)
    devices = [device for own in chosen.values() for device in own]
    assert len(chosen) == fewest("AB") and len(set(devices)) == count * bool(chosen)
    assert "-" not in (models := {device.name for device in devices})
    assert len(models) <= 1 or fewest("AB") not in (fewest("A"), fewest("B"))
