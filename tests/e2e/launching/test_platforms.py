"""On a platform that starts one command on each node, no node trains alone unless that is asked for."""

import re
import socket

import pytest
from support import FAULTS, culprit_line
from support.tools import BIN

KUBEFLOW = {
    "PET_NNODES": "2",
    "PET_NODE_RANK": "0",
    "PET_NPROC_PER_NODE": "1",
    "PET_MASTER_ADDR": "127.0.0.1",
}
SCRIPT = "import os\nprint([name for name in os.environ if name.startswith('PET_')])"


def test_a_plain_launch_is_refused_and_starts_nothing(box):
    launch = box.run("--cpu", box.write("x.py", SCRIPT).name, "--lr", "a b", env=KUBEFLOW, expect=2)
    assert "write: launch watch torchrun x.py --lr 'a b'\n" in launch.err and launch.out == ""


@pytest.mark.parametrize("option", ["--standalone", "--hosts=localhost", "--independent"])
def test_chosen_hosts_override_the_platform_and_workers_do_not_inherit_its_options(box, option):
    launch = box.run("--cpu", option, "--env", "PET_OWN=1", box.write("x.py", SCRIPT), env=KUBEFLOW)
    assert launch.out.startswith("['PET_OWN']\n")


@pytest.mark.torch
@pytest.mark.exhaustive
def test_the_advised_command_joins_the_nodes_and_names_a_crash_on_its_own_node(box):
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = KUBEFLOW | {"PET_MASTER_PORT": str(free.getsockname()[1]), "PATH": f"{BIN}:{box.env['PATH']}"}
    script = FAULTS / "raises.py"
    advice = re.search("write: launch (.*)", box.run(script, env=env, expect=2).err)[1].split()
    first, second = (box.start(*advice, env=env | {"PET_NODE_RANK": node}) for node in "01")
    assert second.wait(1).report["culprits"] == [1] and culprit_line(script) in second.report["summary"]
    assert first.wait(1).report["culprits"] == [] and "not every rank can be seen" in first.err
