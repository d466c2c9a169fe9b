"""Saving a LoRA model without its base.

It is PEFT's default LoRA on the attention layers. Both saves are synced.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import resumable
from resumable import ResumableState

from .results import Result
from .timing import interleave, scratch, seconds
from .workload import Gpt, Setup, give_state

TRIMMED, WHOLE = "`trainable(model)`", "the whole model"


def measure(setup: Setup) -> Iterator[Result]:
    import peft

    model = peft.get_peft_model(Gpt(setup.size).to(setup.device), peft.LoraConfig(target_modules=["attention"]))
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    give_state(optimizer)
    states = {TRIMMED: ResumableState(resumable.trainable(model), optimizer), WHOLE: ResumableState(model, optimizer)}
    trained = 3 * sum(parameter.nbytes for parameter in optimizer.param_groups[0]["params"])
    sizes = {"trained tensors and their moments": [trained / 1e3]}

    def trial(name: str) -> float:
        with scratch(setup.folder) as path:
            taken = seconds(lambda: states[name].save(path))
            sizes[name] = [path.stat().st_size / 1e3]
            return taken

    times = Result("frozen", "Save of a LoRA model", interleave({n: partial(trial, n) for n in states}, setup.rounds))
    yield times.compare("Save with `trainable`, against the whole model", WHOLE, 0.25, ours=TRIMMED)
    yield Result("frozen-size", "Size of a LoRA checkpoint", sizes, unit="kB")
