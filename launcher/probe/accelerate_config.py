"""Noticing that a worker uses accelerate without what its default config selects."""

from __future__ import annotations

import os

from .hooks import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_STRATEGIES = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
_PRECISIONS = ("fp16", "bf16", "fp8")
_MOST_BYTES = 1 << 16


def watch(state_module: Any, tell: Callable[[str, list[str]], None]) -> None:
    """Calls `tell` with the file and its unused settings, when the script first sets accelerate up.

    An import says nothing, since transformers imports accelerate whether or not it is used.
    """
    state_class = state_module.AcceleratorState
    original = state_class.__init__

    def after(_: object, args: tuple[Any, ...]) -> None:
        state_class.__init__ = original
        path = default_path(os.environ)
        if not os.path.isfile(path):
            return
        with open(path, "rb") as file:
            text = file.read(_MOST_BYTES).decode(errors="replace")
        state = args[0]
        if unused := unused_settings(text, state.distributed_type.value, state.mixed_precision, os.environ):
            tell(path, unused)

    wrap(state_class, "__init__", after)


def default_path(env: Mapping[str, str]) -> str:
    home = env.get("HF_HOME", os.path.join(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    return os.path.join(os.path.expanduser(home), "accelerate", "default_config.yaml")


def unused_settings(text: str, strategy: str, precision: str, env: Mapping[str, str]) -> list[str]:
    """What the config selects, and neither the script nor a variable has made a choice about."""
    unused = []
    selected = _value(text, "distributed_type").upper()
    is_chosen = strategy in _STRATEGIES or any(f"ACCELERATE_USE_{name}" in env for name in _STRATEGIES)
    if selected in _STRATEGIES and not is_chosen:
        unused.append(_STRATEGIES[selected])
    selected = _value(text, "mixed_precision").lower()
    is_chosen = precision in _PRECISIONS or "ACCELERATE_MIXED_PRECISION" in env
    if selected in _PRECISIONS and not is_chosen:
        unused.append(f"{selected} precision")
    return unused


def _value(text: str, key: str) -> str:
    """The file is YAML, or JSON where `accelerate config default` has written it."""
    for line in text.splitlines():
        for entry in line.partition("#")[0].split(","):
            name, _, value = entry.partition(":")
            if name.strip(" \"'{") == key:
                return value.strip(" \"'}")
    return ""
