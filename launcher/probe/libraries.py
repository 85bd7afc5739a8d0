"""The libraries that a standby may import in advance, and what it may assume of them."""

from __future__ import annotations

LIBRARIES = (
    "accelerate",
    "deepspeed",
    "lightning",
    "numpy",
    "pytorch_lightning",
    "torch",
    "torchmetrics",
    "transformers",
)
"""test_standby_libraries.py shows, for each of these, that importing it a second time disturbs no job."""

OF_ONE_ATTEMPT = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "HOROVOD_GLOO_RENDEZVOUS_ADDR",
    "HOROVOD_GLOO_RENDEZVOUS_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "COLUMNS",
    "LAUNCH_LOG_IMPORTS",
)
"""Variables that may differ between a standby and its worker, since none of those imports depends on them."""

READ_UNSEEN = (
    *("CUBLAS", "CUDA", "CUDNN", "CUFILE", "CUPTI", "NCCL_", "NVIDIA_", "NVTE_", "TRITON_"),
    *("AMD_", "GPU_", "HIP", "HSA_", "MIOPEN_", "RCCL_", "ROC"),
    *("BLIS_", "DNNL_", "GOMP_", "GOTO", "KMP_", "MKL", "NPY_", "NUMEXPR_", "OMP_", "ONEDNN_", "OPENBLAS_"),
    *("ATEN_", "C10_", "CAFFE2_", "FBGEMM_", "GLOG_", "GLOO_", "KINETO_", "PYTORCH_", "TORCH", "TP_"),
    *("ARROW_", "GRPC_", "HF_", "JAX_", "PJRT_", "RAYON_", "RUST_", "TF_", "TOKENIZERS_", "XLA_"),
    *("FI_", "I_MPI_", "OMPI_", "PMI", "UCX_", "OPENSSL_", "SSL_"),
    *("GLIBC_", "HOME", "LANG", "LC_", "LD_", "MALLOC_", "PATH", "PYTHON", "TMP", "TZ"),
)
"""How the names begin of the variables that an import may read unseen, in compiled code or in a child process."""

MUST_COME_FIRST = ("comet_ml", "eventlet", "gevent.monkey", "isaacgym", "mpi4py.MPI", "unsloth")
"""These change how later imports go, so nothing that the script imports after them is imported in advance."""


def library_of(module: str) -> str:
    return module.partition(".")[0]


def is_listed(module: str) -> bool:
    return library_of(module) in LIBRARIES
