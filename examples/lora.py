"""Fine-tune a language model with LoRA. Stop it at any time, and the same command goes on.

    python examples/lora.py runs/lora

It needs the `examples` extra and downloads distilgpt2. The text is Python's own language reference. A checkpoint holds
the adapter and its optimizer state, and only fingerprints of the frozen base.
"""

from __future__ import annotations

import argparse
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import resumable
from resumable import ResumableLoader, ResumableState, Run

MODEL = "distilbert/distilgpt2"
CONTEXT, BATCH_SIZE, HELD_OUT = 64, 4, 8
SAVE_EVERY = 10


def token_rows() -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    return tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)


@torch.no_grad()
def validate(model: nn.Module, rows: Tensor) -> float:
    loss = model.eval()(input_ids=rows, labels=rows).loss
    model.train()
    return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    rows = token_rows()
    adapter = LoraConfig(r=8, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapter).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    loader = ResumableLoader(DataLoader(TensorDataset(rows[HELD_OUT:]), batch_size=BATCH_SIZE, shuffle=True))

    state = ResumableState(resumable.trainable(model), optimizer, loader=loader)
    with Run(arguments.folder, state, keep_best="val_loss", save_on_exit=True, verify=True) as run:
        print(run.resume(), flush=True)
        for (tokens,) in islice(loader.forever(), max(0, arguments.steps - state.step)):
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            if (state.step + 1) % SAVE_EVERY == 0:
                state.step += 1  # By hand, so that no stop falls between this step and its score.
                state.log(val_loss=validate(model, rows[:HELD_OUT]))
                print(f"step {state.step}: validation loss {state.metrics['val_loss'][-1]}", flush=True)
                run.save()
            else:
                run.step()

    print(resumable.checkpoints(arguments.folder))
    print(f"The whole model would take {sum(p.nbytes for p in model.parameters()) / 1e6:.0f} MB.")
    model.save_pretrained(str(arguments.folder / "adapter"))


if __name__ == "__main__":
    main()
