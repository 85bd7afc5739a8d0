"""Which paths a pattern covers."""

import pytest

from launcher.transfer.host.patterns import covers


@pytest.mark.parametrize(
    ("pattern", "covered", "other"),
    [
        ("out/", "out/a/b", "output"),
        ("out/*", "out/run/launch-share", "out/.hidden"),
        ("ckpt-*.pt", "ckpt-1.pt", "old/ckpt-1.pt"),
        ("**/*.pt", "a/b/c.pt", "a/b/c.txt"),
        (".", "a", "../a"),
        ("/data/[ab]", "/data/a/x", "data/a"),
    ],
)
def test_patterns_cover_what_a_shell_would_match_and_all_below(pattern, covered, other):
    assert covers([pattern], covered) and not covers([pattern], other)
