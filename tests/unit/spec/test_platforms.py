"""What platforms' variables say about a job of several nodes."""

import json

import pytest

from launcher.spec.platforms import job_of_several_nodes

POD = {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}
VOLCANO = POD | {"RANK": "1", "WORLD_SIZE": "3", "MASTER_ADDR": "job-master-0.job", "MASTER_PORT": "23456"}


def vertex(pool, workers):
    cluster = {"workerpool0": ["first:2222"], "workerpool1": ["other:2222"] * workers, "workerpool2": ["x:1"]}
    return {"CLUSTER_SPEC": json.dumps({"cluster": cluster, "task": {"type": pool, "index": 1}})}


@pytest.mark.parametrize(
    ("env", "nodes", "options"),
    [
        (VOLCANO | {"PET_NNODES": "2", "PET_NODE_RANK": "1"}, 2, ""),
        ({"PET_NNODES": "1:4", "PET_RDZV_BACKEND": "c10d"}, 4, ""),
        (VOLCANO, 3, "--nnodes $WORLD_SIZE --node-rank $RANK"),
        (
            {"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2"},
            2,
            "--node-rank 1 --master-addr algo-1",
        ),
        (vertex("workerpool1", 2), 3, "--nnodes 3 --node-rank 2 --master-addr first --master-port 2222"),
        ({"SKYPILOT_NUM_NODES": "2"}, 2, "--node-rank $SKYPILOT_NODE_RANK"),
        (
            {"NUM_NODES": "2", "NODE_RANK": "0", "PRIMARY_ADDR": "a", "WORLD_SIZE": "16"},
            2,
            "--nnodes $NUM_NODES",
        ),
    ],
)
def test_a_job_of_several_nodes_is_recognised(env, nodes, options):
    job = job_of_several_nodes(env)
    assert (
        job.nodes == nodes and options in job.torchrun_options and bool(options) == bool(job.torchrun_options)
    )


@pytest.mark.parametrize(
    "env",
    [
        {"PET_NNODES": "1"},
        {"PET_NNODES": "many"},
        {"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1"},
        {"SM_HOSTS": "7"},
        {"CLUSTER_SPEC": "[]"},
        vertex("workerpool0", 0),
        vertex("workerpool2", 2),
        {"NUM_NODES": "2"},
        {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "a"},
        VOLCANO | {"LOCAL_RANK": "0"},
    ],
)
def test_one_node_a_workers_variables_and_nonsense_show_none(env):
    assert job_of_several_nodes(env) is None
