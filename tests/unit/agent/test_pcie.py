"""When a narrow PCIe link is reported."""

import pytest

from launcher.agent.devices import pcie


@pytest.mark.parametrize(
    ("widths", "slot", "narrow"),
    [
        ([8], 16, []),  # a virtual machine's slot claims what it likes
        ([8, 8, 8, 8], 0, []),
        ([16, 8], 0, []),
        ([16, 16, 16, 8], 0, [3]),
        ([16, 16, 16, 8], 8, []),
        ([4], 0, []),
        ([4], 16, [0]),
        ([16, 4], 0, [1]),
    ],
)
def test_a_narrow_link_counts_only_if_it_is_not_by_design(widths, slot, narrow):
    links = [pcie.Link(width, 16, slot) for width in widths]
    assert [n for n, link in enumerate(links) if pcie.troubles_of(link, links[:n] + links[n + 1 :])] == narrow
