"""The errors of DistributedDataParallel."""

import re

from launcher import wording
from launcher.render.explanations.case import Case


def unfinished_reduction(case: Case) -> list[str]:
    text = case.failure.details
    if "your training graph has changed" in text:
        return [
            "This step used other parameters than the first, which static_graph=True rules out.",
            "Give DDP find_unused_parameters=True in its place.",
        ]
    skipped = "If a forward pass gets no backward(), as in an evaluation, run it under torch.no_grad()."
    if "`find_unused_parameters=True` is enabled" in text:
        unused = (
            "find_unused_parameters is already on, so make sure that the loss uses every output of forward()."
        )
    else:
        unused = (
            "If the model leaves them unused, freeze or remove them, or give DDP find_unused_parameters=True."
        )
    lead = "The fault lies in the step before this one: some parameters got no gradient"
    if names := re.search(r"Parameters which did not receive grad for rank \d+: (.+)", text):
        return [f"{lead}: {wording.some(names[1].split(', '), 4)}.", unused, skipped]
    return [f"{lead}. --env TORCH_DISTRIBUTED_DEBUG=DETAIL names them.", unused, skipped]


def ready_twice(case: Case) -> list[str]:
    return [
        "A parameter got its gradient twice in one step, and DDP reduces each only once.",
        "With activation checkpointing, pass use_reentrant=False (gradient_checkpointing_kwargs in transformers).",
        "Otherwise call backward() once per forward(), and use parameters only in forward(); or try static_graph=True.",
    ]


def different_models(case: Case) -> list[str]:
    if "match strides" in case.failure.details:
        return [
            "A parameter is laid out differently in memory on different ranks.",
            "Convert the model alike on every rank, to channels_last for example, before wrapping it in DDP.",
        ]
    # A rank that is in another collective meanwhile sends something else, which is read as its count.
    counts = [
        int(number) for number in re.findall(r"has (?:inconsistent )?(-?\d+) params", case.failure.details)
    ]
    lines = [
        "The ranks gave DDP different models: the number or the shapes of their trainable parameters differ.",
        "Build and freeze it alike everywhere. Look for a size from a rank's own data, or a change on rank 0 alone.",
    ]
    if any(not 0 < count < 10**6 for count in counts):
        lines.append(
            "Such a count may also mean that a rank never got to DDP's constructor, or was in another collective."
        )
    return lines
