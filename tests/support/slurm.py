"""A real Slurm on a test cluster's hosts."""

import os

from support import need_programs, until
from support.gpus import gpu, set_gpus
from support.sandbox import LAUNCH


def start_slurm(cluster, gpus=0, managed=True, more=()):
    """Each node has 4 CPUs. Slurm takes any device file for a GPU, and the stand-in NVML shows as many.

    A requeued job waits until its credentials have expired, hence their short life. Job ids are as long as
    a real cluster's, since a run's random id may well begin with a short one.
    """
    need_programs("munged", "slurmctld", "slurmd", "srun", "sbatch")
    box, folder = cluster.sandbox, cluster.folder
    # A job's environment is its submitter's, so the one path must lead to each node's own GPUs.
    box.env["STANDIN_GPUS"] = "/run/gpus"
    for node in cluster.nodes:
        set_gpus(node.folder, *(gpu(f"GPU-{node.name}-{n}") for n in range(gpus)))
        node.sh(f"ln -s {node.folder}/gpus /run/gpus")
    gpus *= managed
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "gres.conf").write_text(f"Name=gpu Type=a100 File=/run/gpu[0-{gpus - 1}]\n" if gpus else "")
    settings = f"""
        ClusterName=test
        SlurmctldHost=head({cluster["head"].address})
        SlurmUser=root
        FirstJobId=4200000
        AuthInfo=socket={folder}/munge.socket,cred_expire=5
        StateSaveLocation=/run/slurm
        SlurmdSpoolDir=/run/slurm
        SlurmctldLogFile={folder}/slurmctld.log
        SlurmdLogFile={folder}/%n/slurmd.log
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        MpiDefault=none
        GresTypes=gpu
        PartitionName=all Nodes=ALL Default=YES State=UP
    """
    gres = f" Gres=gpu:a100:{gpus}" if gpus else ""
    nodes = [f"NodeName={node.name} NodeAddr={node.address} CPUs=4{gres}" for node in cluster.nodes]
    replaced = tuple(line.partition("=")[0] + "=" for line in more if not line.startswith("PartitionName"))
    lines = [line for line in map(str.strip, settings.splitlines()) if not line.startswith(replaced)]
    (folder / "slurm.conf").write_text("\n".join([*lines, *nodes, *more, ""]))
    box.env["SLURM_CONF"] = str(folder / "slurm.conf")

    files = " ".join(f"--{name}-file={folder}/munge.{name}" for name in ("key", "log", "pid", "seed"))
    cluster["head"].sh(f"munged --force --socket={folder}/munge.socket {files} >/dev/null 2>&1")
    for machine in cluster.machines.values():
        devices = "".join(f"mknod /run/gpu{n} c 1 3; " for n in range(gpus))
        daemon = "slurmctld" if machine.name == "head" else "slurmd"
        machine.sh(f"{devices}mkdir /run/slurm; SLURM_CONF={folder}/slurm.conf {daemon} >/dev/null 2>&1")
    until(
        lambda: (
            box.spawn(["sinfo", "-hN", "-pall", "-o%t"]).wait().out.split() == ["idle"] * len(cluster.nodes)
        )
    )


def salloc(box, options, *args):
    return box.spawn(["salloc", "--quiet", *options.split(), *LAUNCH, *args])


def sbatch(box, *args):
    """Returns the job's id, and a function that reads its output."""
    job = box.spawn(["sbatch", "--parsable", "--output=batch.out", *args]).wait(0).out.strip()
    output = box.work / "batch.out"
    return job, lambda: output.read_text() if output.exists() else ""
