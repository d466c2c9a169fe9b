"""Train on handwritten digits, kill the process mid-epoch, resume it with changed code, and compare the weights.

Run it with `make demo`. Each of the three trainings is a process of its own, on the CPU.
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import random
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import resumable

PLANNED_EPOCHS, EPOCHS = 6, 8
KILL_AT = 3, 24  # The epoch and the batch.
TRAINING_IMAGES = 1500


class Digits(Dataset[tuple[Tensor, Tensor]]):
    """8 by 8 images, each with new noise and a new brightness every time that it is read."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.images[index] * random.uniform(0.8, 1.2) + 0.1 * torch.randn(64), self.labels[index]


def train(folder: Path, epochs: int, *, changed: bool = False, killer: Connection | None = None) -> None:
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(classes)
    dataset = Digits(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])

    # The two hidden layers have one shape, so matching by position would swap their moments in silence.
    model: nn.Module = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    groups = [{"params": [p], "weight_decay": 0.05 if p.dim() > 1 else 0.0} for p in model.parameters()]
    if changed:
        model = nn.DataParallel(model)
        random.Random(1).shuffle(groups)
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=0 if changed else 2)
    losses = []

    # An ordinary training loop. The two calls of `resumable.loop` are all that it takes.
    for epoch in resumable.loop(range(epochs), folder, every_steps=10):
        total = 0.0
        for i, (batch, targets) in enumerate(resumable.loop(loader)):
            if killer and (epoch, i) == KILL_AT:
                killer.send(f"epoch {epoch}, batch {i}")
                killer.recv()  # Nothing comes but the kill.
            loss = nn.functional.cross_entropy(model(batch), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        scheduler.step()
        losses.append(total / len(loader))
    guesses = model.eval()(images[TRAINING_IMAGES:]).argmax(1)
    print("Loss by epoch:", " ".join(f"{loss:.4f}" for loss in losses))
    print(f"Accuracy on held-out digits: {(guesses == labels[TRAINING_IMAGES:]).float().mean():.1%}")


def start(folder: Path, epochs: int, **options: object) -> multiprocessing.Process:
    sys.stdout.flush()
    process = multiprocessing.Process(target=train, args=(folder, epochs), kwargs=options)
    process.start()
    return process


def finish(process: multiprocessing.Process) -> None:
    process.join()
    if process.exitcode:
        sys.exit("The training process failed.")


def demonstrate(unbroken: Path, killed: Path) -> None:
    print(f"1. An unbroken run of {EPOCHS} epochs, with two data workers.")
    finish(start(unbroken, EPOCHS))

    print(f"\n2. The same run, planned for {PLANNED_EPOCHS} epochs.")
    ours, theirs = multiprocessing.Pipe()
    doomed = start(killed, PLANNED_EPOCHS, killer=theirs)
    theirs.close()
    place = ours.recv()
    doomed.kill()
    doomed.join()
    print(f"Killed with SIGKILL at {place}.")

    print("\n3. Resumed under DataParallel, with shuffled groups, no workers and two more epochs.")
    finish(start(killed, EPOCHS, changed=True))

    expected, got = resumable.read(unbroken)["model"], resumable.read(killed)["model"]
    equal = sum(torch.equal(got[name], expected[name]) for name in expected)
    print(f"\n4. Weight tensors equal to the unbroken run's, bit for bit: {equal} of {len(expected)}.")
    if equal != len(expected):
        sys.exit("The resumed run differs from the unbroken one.")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # DataParallel would move the resumed run to a GPU.
    torch.optim.SGD([torch.zeros(1)])  # A first optimizer makes slow imports, which the trainings then inherit.
    with tempfile.TemporaryDirectory() as root:
        demonstrate(Path(root, "unbroken"), Path(root, "killed"))
