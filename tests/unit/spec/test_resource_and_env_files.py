"""The resource file's grammar, and env files."""

import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from launcher.errors import Refused
from launcher.hosts.dialing import load_hosts, parse_hosts
from launcher.planning.assign import make_plan
from launcher.planning.model import PlanOptions
from launcher.spec.envfile import parse_env_file
from launcher.spec.text import decode


def meaning(text):
    hosts = parse_hosts(text if isinstance(text, str) else decode(text), "f")
    return [(h.label, [gpu for gpu, _ in h.gpus], h.slots, h.spare, h.settings) for h in hosts]


def refusal(text):
    with pytest.raises(Refused) as caught:
        parse_hosts(text, "f")
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "label", "gpus", "slots"),
    [
        ("localhost", "localhost", [], None),
        ("me@gpu2: 0-3, 6 # four and one", "me@gpu2", [0, 1, 2, 3, 6], None),
        ("me@corp.example@gpu2 : 1 - 2", "me@corp.example@gpu2", [1, 2], None),
        ("a:gpu-12ab-ff,MIG-GPU-9/1/0", "a", ["GPU-12ab-ff", "MIG-GPU-9/1/0"], None),
        ("[fd00::1]:0", "fd00::1", [0], None),
        ("10.0.0.4:1#x", "10.0.0.4", [1], None),
        ("a SLOTS = 4 max_slots=8 max-slots=9#x", "a", [], 4),
        ("a slots=1\nA slots=2", "a", [], 3),
        ("Gpu1:1 port=22\ngPU1:0 port=22", "Gpu1 port=22", [1, 0], None),
    ],
)
def test_forms(text, label, gpus, slots):
    assert meaning(text) == [(label, gpus, slots, False, {})]


def test_settings_keep_their_text():
    line = (
        r"""a spare python=/x#y/python workdir='/my data' setup="echo \"$HOME\" '#' \n" interface=ib0 # c"""
    )
    settings = {
        "python": "/x#y/python",
        "workdir": "/my data",
        "setup": r"""echo "$HOME" '#' \n""",
        "interface": "ib0",
    }
    assert meaning(f"b\n{line}")[1] == ("a", [], None, True, settings)


def test_host_ranges_keep_padding_and_multiply():
    assert [m[0] for m in meaning("n[08-10,3]\nr[0-1]b[1,2].lab")] == [
        *("n08", "n09", "n10", "n3"),
        *("r0b1.lab", "r0b2.lab", "r1b1.lab", "r1b2.lab"),
    ]


def test_a_user_or_port_makes_another_host():
    assert [m[0] for m in meaning("a\nme@a\na port=22\nb\na")] == ["a", "me@a", "a port=22", "b"]


CLEAN = "gpu1:0,1\nme@gpu2 slots=2\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.strip().encode(),
        b"\n \n\tgpu1:\t0,\t1,\n\n\nme@gpu2\tslots=2 \n\n",
        "gpu1:\u00a00,1\u200b\n\ufeffme@gpu2\u00a0slots=2".encode(),
        "gpu1:\u00a00,1\nme@gpu2\u00a0slots=2 # größer".encode("latin-1"),
        ("# 計算機の表\n" + CLEAN).encode("shift-jis"),
        ("# машины\x0c\n" + CLEAN).encode("cp1251"),
        ("# a\u2028b\x85c\n" + CLEAN).encode(),
    ],
)
def test_files_as_people_save_them(saved):
    assert meaning(saved) == meaning(CLEAN)


@pytest.mark.parametrize(
    ("line", "column", "words"),
    [
        ("host:2222", 6, "port=2222"),
        ("host:2222:0", 10, "port=2222"),
        ("host:", 5, "no GPU ids"),
        ("host:0 1", 8, "commas"),
        ("host:0;1", 7, "commas"),
        ("host:0,,1", 8, "commas"),
        ("host:-1", 6, "not a GPU id"),
        ("host:3-1", 6, "Write 1-3"),
        ("host:0,0", 8, "GPU 0 is assigned twice"),
        ("host 4", 6, "slots=2"),
        ("host：0", 5, "ASCII"),
        ("host:0 slots=1", 5, "both"),
        ("host slot=2", 6, "Did you mean slots="),
        ("host slots=0", 6, "whole number"),
        ("host port=70000", 6, "65,535"),
        ("host python= workdir=/x", 6, "no value"),
        ('host setup="a b', 6, "never closed"),
        ("host setup=module load cuda", 19, "Quote"),
        ("-oProxyCommand=x", 1, "option"),
        ("-l@host", 1, "option"),
        ("me@-host", 4, "option"),
        ("a;reboot", 2, "one host on each line"),
        ("n[3-1]", 3, "backwards"),
        ("n[1-", 2, "never closed"),
        ("n[a]", 3, "range"),
        ("fd00::1", 1, "[fd00::1]"),
        ("n[1-999999999999]", 1, "65,536"),
        ("n[1-300]m[1-300]", 1, "65,536"),
        ("n[1-9999]:0-7", 1, "65,536"),
        ("a:0-99999999999999999999999", 3, "65,536"),
    ],
)
def test_a_mistake_gets_a_place_a_caret_and_a_remedy(line, column, words):
    head, shown, caret, remedy = refusal(f"# first\n{line}").splitlines()[:4]
    assert head.startswith(f"f:2:{column}: ")
    assert shown.strip() == line
    assert caret.index("^") == 4 + column - 1
    assert words in head + remedy


def test_all_mistakes_come_in_one_go():
    text = refusal("a:0\nb:x\na:0\nc python=x\nc python=y\nd\nd:0\ne slots=x port=y\nf\nf spare")
    assert [line.split(":")[1] for line in text.splitlines() if line.startswith("f:")] == [
        "2",
        "3",
        "5",
        "7",
        "8",
        "8",
        "10",
    ]


@pytest.mark.parametrize("text", ["", "# nothing\n", "a spare"])
def test_a_file_needs_a_host(text):
    assert "names no host" in refusal(text)


def test_the_size_limit(tmp_path):
    (tmp_path / "big").write_text("a\n" + "#" * (1 << 20))
    for path in (tmp_path / "big", "/dev/zero"):
        with pytest.raises(Refused, match="1 MiB"):
            load_hosts(str(path))


def test_the_largest_plan():
    assert make_plan(parse_hosts("n[1-8192]:0-7", "f"), [None] * 8192, PlanOptions()).world_size == 65_536


def test_every_shipped_example_plans():
    sizes = {}
    for path in (ROOT / "resource_specs").iterdir():
        hosts = [host for host in load_hosts(str(path)) if not host.spare]
        sizes[path.name] = make_plan(hosts, [None] * len(hosts), PlanOptions(cpu=True)).world_size
    assert sizes == {
        "local": 1, "two_cpu_workers": 2, "gpu_ids": 8, "gpu_uuids": 3, "host_ranges": 11, "slots": 6,
        "settings": 2, "spare": 4,
    }  # fmt: skip


PIECES = [*"ab:,-@[]=#\"' \n\t0129", "::", "slots", "port=", "spare", "GPU-", "setup=", "\x00", "\u00a0", "²"]


@given(
    st.one_of(
        st.binary(), st.text().map(str.encode), st.lists(st.sampled_from(PIECES)).map("".join).map(str.encode)
    )
)
def test_any_text_gives_a_plan_or_a_clean_refusal(data):
    try:
        hosts = [host for host in parse_hosts(decode(data), "f") if not host.spare]
    except Refused as error:
        assert "\n  " in str(error)  # a remedy
        return
    assert make_plan(hosts, [None] * len(hosts), PlanOptions(cpu=True)).world_size >= len(hosts) > 0
    assert not any(host.name.startswith("-") or (host.user or "").startswith("-") for host in hosts)


def test_env_files():
    text = (
        '\ufeff# c\r\nA=1\r\nexport B = two words # c\nC=\nD="x\\n\\"y" # c\nE=\'$A\n#\'\nF=a#b=c\nG={"k": 1}'
    )
    expected = {
        "A": "1",
        "B": "two words",
        "C": "",
        "D": 'x\n"y',
        "E": "$A\n#",
        "F": "a#b=c",
        "G": '{"k": 1}',
    }
    assert parse_env_file(text, "f") == expected


@pytest.mark.parametrize(
    ("line", "value"),
    [
        (r'A="C:\runs\best\\new\tx"', "C:\\runs\\best\\new\tx"),
        (r"A='a\\b\n\"'", r"a\\b\n\""),
        (r"A='ends in \'", "ends in \\"),
        (r'A="ends in \\"', "ends in \\"),
        (r"A=\\server\files", r"\\server\files"),
        ('A="${HOME}\n  $B"', "${HOME}\n  $B"),
        ("A= # nothing", ""),
        ("A=#fff", "#fff"),
        ("\u200b# c\n \ufeffA=1", "1"),
    ],
)
def test_env_values_keep_their_text(line, value):
    assert parse_env_file(line, "f") == {"A": value}


def test_env_values_keep_their_bytes_whatever_the_comments_are_in():
    saved = "# größer\n".encode("latin-1") + "A=größer\n".encode() + b"B=\xe9"
    assert parse_env_file(decode(saved), "f") == {"A": "größer", "B": "\udce9"}


@pytest.mark.parametrize("line", ["NAME", "1A=x", "a.b=x", "A=“x”", 'A="x" y', "A=\x00", "=x"])
def test_a_bad_env_line_is_named_by_its_own_number(line):
    with pytest.raises(Refused, match=r"^f:5:1: "):
        parse_env_file(f'B="1\n2"\n\n \n{line}\n', "f")


def test_damaged_utf16_is_refused_by_name():
    with pytest.raises(Refused, match="hosts begins as UTF-16"):
        decode("a\n".encode("utf-16") + b"bb\n", "hosts")


def test_a_bad_env_file_does_not_show_its_secrets():
    with pytest.raises(Refused) as caught:
        parse_env_file('A=1\nTOKEN hunter2\nB="hunter2', "f")
    assert "f:2:1" in str(caught.value) and "f:3:1" in str(caught.value)
    assert "hunter2" not in str(caught.value)


@given(st.text(st.sampled_from("A=\"'\\ #\n\x00é")))
def test_any_env_file_gives_usable_variables_or_a_refusal(text):
    with contextlib.suppress(Refused):
        assert "\x00" not in "".join(parse_env_file(text, "f").values())


def test_lines_with_the_same_settings_each_point_to_their_own_column():
    with pytest.raises(Refused) as caught:
        parse_hosts("a slots=0\nme@longer slots=0", "f")
    assert re.findall(r"f:\d+:\d+", str(caught.value)) == ["f:1:3", "f:2:11"]


def test_a_file_of_nothing_but_mistakes_is_not_read_to_its_end():
    with pytest.raises(Refused, match="read only up to line 1,001"):
        parse_hosts("a:!\n" * 5000, "f")
