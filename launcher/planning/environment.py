"""The variables that tell each worker who it is, and those that travel to remote hosts."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher import wording
from launcher.planning.model import Plan, Worker

FORWARDED_PREFIXES = (
    # Python, torch and its compilers
    "PYTHON", "PYTORCH_", "TORCH_", "TORCHAO_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "INDUCTOR_", "AOTINDUCTOR_",
    "AOT_INDUCTOR_", "TRITON_", "DCP_", "USE_LIBUV",
    # Communication
    "FI_", "GLOO_", "HOROVOD_", "NCCL_", "NVSHMEM_", "RCCL_", "UCC_", "UCX_",
    # Kernels and threads
    "CUBLAS_", "CUDNN_", "FLASH_ATTENTION_", "KMP_", "MKL_", "NVTE_", "OMP_", "OPENBLAS_NUM_THREADS", "XFORMERS_",
    # accelerate turns a feature on with ACCELERATE_USE_..., and reads its settings under another prefix.
    "ACCELERATE_", "FSDP_", "MEGATRON_LM_", "PARALLELISM_CONFIG_",
    # Other frameworks
    "DEEPSPEED_", "DS_", "HF_", "HUGGING_FACE_HUB_TOKEN", "TOKENIZERS_", "TRANSFORMERS_", "USE_HUB_KERNELS", "PL_",
    "LT_ACCELERATOR", "LT_DEVICES", "LT_NUM_NODES", "LT_PRECISION", "LT_STRATEGY",
    # Experiment trackers
    "CLEARML_", "COMET_", "MLFLOW_", "DISABLE_MLFLOW_INTEGRATION", "NEPTUNE_", "SWANLAB_", "TENSORBOARD_", "TRACKIO_",
    "WANDB_",
    # Most other CUDA_ and NVIDIA_ variables describe one machine's paths and devices.
    "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "NVIDIA_TF32_OVERRIDE",
)  # fmt: skip
# These describe the launcher's own interpreter or terminal session, and would break another's.
_NEVER_FORWARDED = ("PYTHONHOME", "PYTHONEXECUTABLE", "PYTHONSTARTUP", "PYTHONINSPECT", "WANDB_SERVICE")
DEVICE_ORDER = "PCI_BUS_ID"


class Rendezvous(NamedTuple):
    """Where one attempt's workers find each other."""

    address: str
    master_port: int
    horovod_address: str
    horovod_port: int


def forwarded(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(FORWARDED_PREFIXES) and name not in _NEVER_FORWARDED
    }


def job_variables(
    plan: Plan, rendezvous: Rendezvous, run_id: str, attempt: int, max_restarts: int
) -> dict[str, str]:
    variables = {
        "WORLD_SIZE": plan.world_size,
        "ROLE_WORLD_SIZE": plan.world_size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": rendezvous.address,
        "MASTER_PORT": rendezvous.master_port,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "HOROVOD_SIZE": plan.world_size,
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": rendezvous.horovod_address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": rendezvous.horovod_port,
    }
    return {name: str(value) for name, value in variables.items()}


def host_defaults(on_host: tuple[Worker, ...]) -> dict[str, str]:
    """Set only where the user has no value of their own."""
    defaults = {
        "PYTHONUNBUFFERED": "1",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "HOROVOD_GLOO_TIMEOUT_SECONDS": "1800",
    }
    if len(on_host) > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    device = on_host[0].device
    if not (device.is_gpu or device.other_accelerator):
        defaults["ACCELERATE_USE_CPU"] = "true"
    return defaults


def own_variables(plan: Plan, worker: Worker) -> dict[str, str]:
    """The worker's true position and its view of the GPUs."""
    variables = {"LAUNCH_RANK": str(worker.rank), "LAUNCH_LOCAL_RANK": str(worker.local_rank)}
    if worker.gpu is not None:
        variables["LAUNCH_GPU"] = str(worker.gpu)
    if not worker.device.is_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = variables["HIP_VISIBLE_DEVICES"] = ""
    elif worker.device.mask is not None:
        seen = plan.by_host[worker.host_index]
        if worker.alone:
            seen = (worker,)
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(str(other.device.mask) for other in seen)
        variables["CUDA_DEVICE_ORDER"] = DEVICE_ORDER
        if worker.device.uuid is None:  # perhaps an AMD card, where this variable would win
            variables["HIP_VISIBLE_DEVICES"] = variables["CUDA_VISIBLE_DEVICES"]
    return variables


def device_order_warnings(plan: Plan, orders: Sequence[str]) -> list[str]:
    """One warning if the plan replaces any of `orders`, the user's CUDA_DEVICE_ORDER for each host."""
    replaced = [
        (host.label, order)
        for host, workers, order in zip(plan.hosts, plan.by_host, orders, strict=True)
        if order not in ("", DEVICE_ORDER) and workers[0].device.mask is not None
    ]
    if not replaced:
        return []
    values = wording.some(sorted({wording.clip(order, 40) for _, order in replaced}))
    return [
        f"CUDA_DEVICE_ORDER={values} is replaced by {DEVICE_ORDER} on "
        f"{wording.some([label for label, _ in replaced])}\n"
        "  GPU ids, in the resource file and in CUDA_VISIBLE_DEVICES, are those of nvidia-smi. "
        "If yours follow the other order, check them with --dry-run, or use UUIDs."
    ]


def group_variables(plan: Plan) -> list[dict[str, str]]:
    """For each rank, its position as torchrun, DeepSpeed and Horovod spell it."""
    nodes = _nodes(plan)
    cross_sizes = Counter(local_rank for node in nodes.values() for local_rank in range(len(node)))
    cross_ranks: Counter[int] = Counter()
    result = []
    for node_rank, (hostname, node) in enumerate(nodes.items()):
        for local_rank, worker in enumerate(node):
            variables = {
                "RANK": worker.rank,
                "ROLE_RANK": worker.rank,
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": len(node),
                "GROUP_RANK": node_rank,
                "GROUP_WORLD_SIZE": len(nodes),
                "LOCAL_SIZE": len(node),
                "CROSS_RANK": node_rank,
                "CROSS_SIZE": len(nodes),
                "HOROVOD_HOSTNAME": hostname,
                "HOROVOD_RANK": worker.rank,
                "HOROVOD_LOCAL_RANK": local_rank,
                "HOROVOD_LOCAL_SIZE": len(node),
                "HOROVOD_CROSS_RANK": cross_ranks[local_rank],
                "HOROVOD_CROSS_SIZE": cross_sizes[local_rank],
            }
            cross_ranks[local_rank] += 1
            result.append({name: str(value) for name, value in variables.items()})
    return result


def horovod_scopes(plan: Plan) -> dict[str, int]:
    """How many ranks meet in each scope of Horovod's rendezvous."""
    scopes = Counter({"global": plan.world_size})
    for hostname, node in _nodes(plan).items():
        scopes[f"local_{hostname}"] = len(node)
        scopes.update(f"cross_{local_rank}" for local_rank in range(len(node)))
    return dict(scopes)


def _nodes(plan: Plan) -> dict[str, tuple[Worker, ...]]:
    """The nodes as frameworks see them, under distinct names that are safe in a URL."""
    nodes: dict[str, tuple[Worker, ...]] = {}
    for on_host in plan.by_host:
        groups = [on_host]
        if on_host[0].alone:
            groups = [(worker,) for worker in on_host]
        for node in groups:
            name = re.sub(r"[^\w.-]", "-", node[0].host)
            if node[0].alone:
                name += f"-rank{node[0].rank}"
            while name in nodes:
                name += f"-{len(nodes)}"
            nodes[name] = node
    return nodes
