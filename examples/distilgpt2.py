"""Fine-tune distilgpt2, resume it exactly in a new process, and resume it once more with new tokens.

Needs the `examples` extra, downloads the model, and writes about 2 GB to a temporary folder.
"""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import resumable
from resumable import ResumableState

MODEL = "distilbert/distilgpt2"
STOP, STEPS = 3, 6
TEXTS = [
    "A checkpoint is only as good as the resume that follows it.",
    "Momentum belongs to a parameter, not to a position in a list.",
    "The job was killed at night and nobody noticed in the morning.",
]


def build(new_tokens: tuple[str, ...] = ()) -> tuple[ResumableState, Any]:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()  # Its head is tied to its embedding.
    if tokenizer.add_tokens(list(new_tokens)):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=5e-5)
    scheduler = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=4, num_training_steps=20)
    return ResumableState(model, optimizer, scheduler), tokenizer


def train(state: ResumableState, tokenizer: Any, until: int, suffix: str = "") -> None:
    while state.step < until:
        ids = tokenizer(TEXTS[state.step % len(TEXTS)] + suffix, return_tensors="pt").input_ids
        loss = state.model(ids, labels=ids).loss
        loss.backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        state.scheduler.step()
        state.step += 1
        state.log(loss=loss)


def unbroken(folder: Path) -> None:
    state, tokenizer = build()
    train(state, tokenizer, STOP)
    state.save(folder / "stop.safetensors")
    train(state, tokenizer, STEPS)
    ResumableState(state.model, metrics=state.metrics).save(folder / "end.safetensors")


def resumed(folder: Path) -> None:
    state, tokenizer = build()
    print(state.load(folder / "stop.safetensors"))
    train(state, tokenizer, STEPS)
    expected = resumable.read(folder / "end.safetensors")
    weights = state.model.state_dict()
    assert all(torch.equal(weights[name], value) for name, value in expected["model"].items())
    assert state.metrics == expected["metrics"]
    print(f"All {len(weights)} weights and all {STEPS} losses equal the unbroken run's.")


def with_new_tokens(folder: Path) -> None:
    state, tokenizer = build(("<checkpoint>", "<resume>"))
    print(state.load(folder / "stop.safetensors", resize=["transformer.wte.*"]))
    embedding = state.model.get_input_embeddings().weight
    assert state.model.lm_head.weight is embedding
    saved = resumable.read(folder / "stop.safetensors")["optimizer"]["state"][0]
    for key in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(state.optimizer.state[embedding][key][: len(saved[key])], saved[key])
    train(state, tokenizer, STEPS, suffix="<checkpoint><resume>")
    print(f"The {len(saved['exp_avg']):,} old rows kept their moments, and training went on with {len(embedding):,}.")


def in_new_process(function: Callable[[Path], None], folder: Path) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=(folder,))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for stage in (unbroken, resumed, with_new_tokens):
            in_new_process(stage, Path(name))
