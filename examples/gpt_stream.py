"""Train a small GPT on a shuffled stream of text, with workers, dropout and gradient accumulation.

Kill it whenever you like and start it again: it ends with the same weights. The text is Python's standard library.

    python examples/gpt_stream.py [FOLDER] [--steps N]
"""

from __future__ import annotations

import argparse
import random
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from resumable import ResumableLoader, ResumableState, Run

CONTEXT, WIDTH, BATCH, ACCUMULATE, BUFFER = 32, 64, 8, 4, 64


class Text(IterableDataset[Tensor]):
    """Each worker reads its files in a random order and mixes their pieces. Nothing here is for resuming."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __iter__(self) -> Iterator[Tensor]:
        worker = get_worker_info()
        files = self.files[worker.id :: worker.num_workers] if worker else self.files
        buffer: list[bytes] = []
        for file in random.sample(files, len(files)):
            text = file.read_bytes()
            for start in range(random.randrange(CONTEXT), len(text) - CONTEXT, CONTEXT):
                buffer.append(text[start : start + CONTEXT + 1])
                if len(buffer) == BUFFER:
                    yield torch.tensor(list(buffer.pop(random.randrange(BUFFER))))
        yield from (torch.tensor(list(piece)) for piece in buffer)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.1, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        hidden, mask = self.bytes(text) + self.places.weight, nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)


def build(files: list[Path]) -> ResumableState:
    torch.manual_seed(0)
    model = Gpt()
    loader = ResumableLoader(DataLoader(Text(files), BATCH, num_workers=2))
    return ResumableState(model, torch.optim.AdamW(model.parameters(), lr=3e-3), loader=loader)


def train(state: ResumableState, folder: Path, steps: int, every_steps: int = 50) -> bool | None:
    """A step is one batch, so checkpoints also fall inside an accumulation window."""
    model, optimizer = state["model"], state["optimizer"]
    with Run(folder, state, every_steps=every_steps, save_on_exit=True, verify=True) as run:
        print(run.resume())
        for batch in islice(state.loader.forever(), max(0, steps - state.step)):
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
            (loss / ACCUMULATE).backward()
            if (state.step + 1) % ACCUMULATE == 0:
                optimizer.step()
                optimizer.zero_grad()
            run.step()
            if state.step % 100 == 0:
                print(f"Step {state.step}: loss {loss.item():.4f}")
    return run.verified


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT on a stream. Kill it and start it again.")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/gpt_stream"))
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    state = build(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    if (verified := train(state, options.folder, options.steps)) is not None:
        print("The repeated steps were", "the same as before the stop." if verified else "different.")


if __name__ == "__main__":
    main()
