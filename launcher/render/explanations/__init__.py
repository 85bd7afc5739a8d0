"""What the cryptic errors mean. To add one, write a function and give it a row in `_TABLE`."""

import re
from collections.abc import Callable

from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.failure import mentions
from launcher.diagnosis.failure.causes import Failure
from launcher.render.explanations import cuda_setup, ddp, disks, files, gpus, ports, signals, startup
from launcher.render.explanations.case import Case


def explain(failure: Failure, state: AttemptState) -> list[str]:
    """The lines of the first row that matches and has something to say."""
    text = failure.details[-4000:]
    if failure.signum and not failure.error:
        text += f"\nkilled by {wording.signal_name(failure.signum)}"
    for pattern, explanation in _TABLE:
        match = re.search(pattern, text)
        if match is None:
            continue
        if lines := explanation(Case(failure, state, match)):
            return lines
    return []


_TABLE: list[tuple[str, Callable[[Case], list[str]]]] = [
    (r"uncorrectable (ECC|NVLink) error", gpus.hardware_fault),
    (cuda_setup.FAILED_START, cuda_setup.failed_start),
    (cuda_setup.NO_KERNEL, cuda_setup.no_kernel_image),
    (cuda_setup.NEWER_COMPILER, cuda_setup.newer_compiler),
    (r"Cuda failure (\d+ )?'out of memory'|Failed to CUDA calloc", gpus.nccl_out_of_memory),
    (r"(shared memory segment|failed to extend|[Ee]rror).*/dev/shm/nccl-", gpus.nccl_shared_memory),
    (r"busy or unavailable", gpus.busy_device),
    (r"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY", gpus.out_of_gpu_memory),
    (
        r"CUBLAS_STATUS_(NOT_INITIALIZED|ALLOC_FAILED)|CUDNN_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR|ALLOC_FAILED)",
        gpus.library_start,
    ),
    (r"invalid device ordinal|visible_device_list.*invalid", gpus.bad_device),
    (r"Duplicate GPU detected|Multiple Ranks are using the same GPU", gpus.duplicate_gpu),
    (r"killed by (SIGKILL|signal: Killed)", signals.killed),
    (
        r"killed by (SIGBUS|signal: Bus error)|insufficient shared memory"
        r"|unable to (write to file </torch_|allocate shared memory)",
        signals.shared_memory,
    ),
    (r"killed by SIG(SEGV|ABRT|FPE|ILL)", signals.crash_in_probe),
    (r"killed by SIGSEGV", signals.segfault),
    (r"arguments are required: .*--local[_-]rank", startup.wants_local_rank),
    (mentions.BUSY_PORT, ports.port_in_use),
    (f"{mentions.FAILED_WRITE}|iostream error", disks.failed_write),
    (r"Expected to have finished reduction in the prior iteration", ddp.unfinished_reduction),
    (r"marked as ready twice|Expected to mark a variable ready only once", ddp.ready_twice),
    (
        r"DDP expects same model across all ranks|appears not to match \w+ of the same param",
        ddp.different_models,
    ),
    (r"EOFError|\.Abort\b", startup.unanswered_question),
    (r"Aborted[!.]$", startup.aborted_command),
    (r"api_key not configured \(no-tty\)|No API key configured\. Use `wandb login`", startup.wandb_login),
    (r"\bBdbQuit$", startup.debugger_without_input),
    (mentions.MISSING_FILE, files.missing_file),
    (r"No module named", files.module_left_out),
    (r"ModuleNotFoundError: No module named '(\w+)'", startup.missing_module),
    (cuda_setup.ABOUT_GPUS, cuda_setup.after_failed_start),
]
