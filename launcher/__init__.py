"""Start and look after distributed PyTorch and Horovod training."""

__version__ = "0.1.0"
