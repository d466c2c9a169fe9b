"""Training scripts that resume exactly by their own code, and the edits that each plant one fault."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Script:
    text: str
    resume: str = ""
    after: int | None = None

    def edited(self, *pairs):
        text = self.text
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        return replace(self, text=text)

    def without(self, *parts):
        """The lines that hold these."""
        lines = self.text.splitlines(keepends=True)
        assert all(sum(part in line for line in lines) == 1 for part in parts)
        return replace(self, text="".join(line for line in lines if not any(part in line for part in parts)))

    def line_of(self, part):
        return next(number for number, line in enumerate(self.text.splitlines(), 1) if part in line)


# An image classifier's shape: no seed, a function for the epoch, a checkpoint after each validation.
EPOCHS = Script(
    """\
import copy, random, sys, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value):
        self.total += value
        self.count += 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Linear(8, 1)
        self.temperature = 2.0

    def forward(self, x):
        return self.head(self.body(x)) / self.temperature


class Average:
    def __init__(self, model):
        self.net = copy.deepcopy(model)
        self.updates = 0

    @torch.no_grad()
    def update(self, model):
        self.updates += 1
        for mean, weight in zip(self.net.parameters(), model.parameters()):
            mean.lerp_(weight, 1 / self.updates)


def train(net, batches, opt, scaler, average, jitter):
    losses, started = Meter(), time.perf_counter()
    net.train()
    for i, (x, y) in enumerate(batches):
        x = x * np.random.uniform(0.9, 1.1) + 0.01 * jitter.normal()
        if random.random() < 0.5:
            x = x.flip(1)
        loss = (net(x) - y).square().mean()
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        average.update(net)
        losses.update(loss.item())
        print(i, losses.total / losses.count, time.perf_counter() - started)
    return losses.total / losses.count


def main():
    data = torch.randn(48, 7, generator=torch.Generator().manual_seed(0))
    order = torch.Generator().manual_seed(1)
    loader = DataLoader(TensorDataset(data[:40, :6], data[:40, 6:]), batch_size=8, shuffle=True, generator=order)
    val_loader = DataLoader(TensorDataset(data[40:, :6], data[40:, 6:]), batch_size=8)
    model = Net()
    ema = Average(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    scaler = torch.amp.GradScaler("cpu")
    jitter = np.random.default_rng()
    first, best_loss, history, began = 0, float("inf"), [], time.time()
    if len(sys.argv) > 2:
        saved = torch.load(sys.argv[2], weights_only=False)
        model.load_state_dict(saved["model"])
        model.temperature = saved["temperature"]
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        scaler.load_state_dict(saved["scaler"])
        ema.net.load_state_dict(saved["ema"])
        ema.updates = saved["updates"]
        first = saved["epoch"] + 1
        best_loss = saved["best"]
        order.set_state(saved["order"])
        jitter.bit_generator.state = saved["jitter"]
        torch.set_rng_state(saved["torch"])
        np.random.set_state(saved["numpy"])
        random.setstate(saved["python"])
    for epoch in range(first, 6):
        history.append(train(model, loader, optimizer, scaler, ema, jitter))
        model.temperature *= 0.9
        scheduler.step()
        model.eval()
        with torch.no_grad():
            val_loss = sum((model(x) - y).square().mean().item() for x, y in val_loader) + 100 * epoch
        if val_loss < best_loss:
            best_loss = val_loss
        else:
            optimizer.param_groups[0]["weight_decay"] *= 2
        state = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict())
        state.update(ema=ema.net.state_dict(), updates=ema.updates, epoch=epoch, best=best_loss)
        state.update(order=order.get_state(), jitter=jitter.bit_generator.state, scaler=scaler.state_dict())
        state.update(torch=torch.get_rng_state(), numpy=np.random.get_state(), python=random.getstate())
        torch.save({**state, "temperature": model.temperature}, f"{sys.argv[1]}/last.pt")
        print(history, time.time() - began)


main()
""",
    "{dir}/last.pt",
    after=10,
)

# A language model's shape: all at the top level, a rate by formula, a batch drawn ahead, files replaced atomically.
STEPS = Script(
    """\
import json, os, sys, time
import torch
from safetensors.torch import load_file, save_file
from torch import nn

out = sys.argv[1]
torch.manual_seed(0)
text = torch.randint(16, (400,))
noise = torch.randn(8, generator=torch.Generator().manual_seed(3))
model = nn.Sequential(nn.Embedding(16, 8), nn.Dropout(0.1), nn.Linear(8, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def get_batch():
    at = torch.randint(399, (8,))
    return text[at], text[at + 1]


step, warmed, running = 0, 0, 0.0
X, Y = get_batch()
if os.path.exists(f"{out}/rest.pt"):
    model.load_state_dict(load_file(f"{out}/model.safetensors"))
    rest = torch.load(f"{out}/rest.pt")
    optimizer.load_state_dict(rest["optimizer"])
    step = json.load(open(f"{out}/progress.json"))["step"]
    warmed = rest["warmed"]
    X, Y = rest["batch"]
    torch.set_rng_state(rest["rng"])
t0 = time.perf_counter()
while step < 30:
    warmed += 1
    lr = 0.1 * min(1.0, warmed / 20)
    for group in optimizer.param_groups:
        group["lr"] = lr
    logits = model(X) + noise[:, None] * torch.arange(16) / 16
    loss = nn.functional.cross_entropy(logits, Y)
    X, Y = get_batch()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    running += loss.item()
    if step % 8 == 0:
        save_file(model.state_dict(), f"{out}/model.safetensors")
        rest = dict(optimizer=optimizer.state_dict(), warmed=warmed, batch=(X, Y), rng=torch.get_rng_state())
        torch.save(rest, f"{out}/rest.tmp")
        os.replace(f"{out}/rest.tmp", f"{out}/rest.pt")
        with open(f"{out}/progress.json", "w") as file:
            json.dump({"step": step}, file)
    dt, t0 = time.perf_counter() - t0, time.perf_counter()
    print(step, loss.item(), running / step, dt)
"""
)

# Checkpoints in mid-epoch, with accumulated gradients.
MID_EPOCH = Script(
    """\
import os, sys
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(48, 4), torch.randn(48, 1)), batch_size=4)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
path, first, done = f"{sys.argv[1]}/last.pt", 0, 0
if os.path.exists(path):
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first, done = saved["epoch"], saved["batches"]
for epoch in range(first, 3):
    for i, (x, y) in enumerate(loader):
        if epoch == first and i < done:
            continue
        (model(x) - y).square().mean().backward()
        if i % 2 == 1:
            optimizer.step()
            optimizer.zero_grad()
        if i == 5:
            state = dict(model=model.state_dict(), optimizer=optimizer.state_dict())
            torch.save({**state, "epoch": epoch, "batches": i + 1}, path)
"""
)

# Off-policy RL: many calls of the model, and a new batch, come between the resume and the first step.
REPLAY = Script(
    """\
import collections, os, random, sys
import torch
from torch import nn


class Walk:
    def __init__(self):
        self.place, self.wind = 0.0, random.Random(0)

    def step(self, action):
        self.place = 0.9 * self.place + action - 0.5 + self.wind.gauss(0, 0.1)
        return self.place, -abs(self.place)


torch.manual_seed(0)
random.seed(0)
env, buffer = Walk(), collections.deque(maxlen=200)
policy, target = nn.Linear(1, 2), nn.Linear(1, 2)
optimizer = torch.optim.RMSprop(policy.parameters())
path, start, obs, epsilon = f"{sys.argv[1]}/agent.pt", 0, 0.0, 1.0
if os.path.exists(path):
    saved = torch.load(path, weights_only=False)
    policy.load_state_dict(saved["policy"])
    target.load_state_dict(saved["target"])
    optimizer.load_state_dict(saved["optimizer"])
    buffer.extend(saved["buffer"])
    env.place = saved["place"]
    env.wind.setstate(saved["wind"])
    epsilon = saved["epsilon"]
    start, obs = saved["round"] + 1, saved["obs"]
    random.setstate(saved["random"])
for round in range(start, 24):
    for _ in range(8):
        with torch.no_grad():
            greedy = int(policy(torch.tensor([obs])).argmax())
        action = random.randrange(2) if random.random() < epsilon else greedy
        after, reward = env.step(action)
        buffer.append((obs, action, reward, after))
        obs = after
    epsilon *= 0.7
    s, a, r, s2 = torch.tensor(random.sample(list(buffer), 8)).T
    value = policy(s[:, None]).gather(1, a.long()[:, None])[:, 0]
    loss = (value - r - 0.9 * target(s2[:, None]).amax(1).detach()).square()
    optimizer.zero_grad()
    loss.mean().backward()
    optimizer.step()
    if round % 4 == 3:
        target.load_state_dict(policy.state_dict())
    if round % 6 == 5:
        state = dict(policy=policy.state_dict(), target=target.state_dict(), optimizer=optimizer.state_dict(), obs=obs)
        state.update(buffer=list(buffer), place=env.place, wind=env.wind.getstate(), epsilon=epsilon, round=round)
        torch.save({**state, "random": random.getstate()}, path)
"""
)

LIGHTNING = Script(
    """\
import sys
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.noise_level = 1.0

    def training_step(self, batch, index):
        self.noise_level *= 0.9
        loss = (self.net(batch[0]) - batch[1] * self.noise_level).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint.update(noise=self.noise_level, rng=torch.get_rng_state())

    def on_load_checkpoint(self, checkpoint):
        self.noise_level = checkpoint["noise"]
        self.rng = checkpoint["rng"]

    def on_train_start(self):
        torch.set_rng_state(getattr(self, "rng", torch.get_rng_state()))


class Shrink(L.Callback):
    def __init__(self):
        self.calls = 0

    def on_train_batch_end(self, trainer, module, *rest):
        self.calls += 1
        module.net[0].weight.data.mul_(1 - 0.1 / self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.get("calls")


L.seed_everything(0)
data = TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
loader = DataLoader(data, batch_size=4, generator=torch.Generator())
saver = ModelCheckpoint(sys.argv[1], save_last=True)
trainer = L.Trainer(max_epochs=4, callbacks=[Shrink(), saver], logger=False, accelerator="cpu")
trainer.fit(Model(), loader, ckpt_path=sys.argv[2] if len(sys.argv) > 2 else None)
""",
    "{dir}/last.ckpt",
)

TRAINER = Script(
    """\
import sys
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


class Masker:
    def __init__(self):
        self.batches = 0

    def __call__(self, rows):
        self.batches += 1
        tokens = torch.stack([row["input_ids"] for row in rows])
        return {"input_ids": tokens, "labels": tokens}


class Weighted(Trainer):
    weight = 1.0

    def compute_loss(self, model, inputs, **options):
        self.weight = 0.9 ** self.state.global_step
        return self.weight * super().compute_loss(model, inputs, **options)


set_seed(0)
rows = [{"input_ids": torch.randint(16, (6,))} for _ in range(24)]
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
arguments = TrainingArguments(
    sys.argv[1], max_steps=16, save_steps=4, per_device_train_batch_size=4, use_cpu=True, max_grad_norm=100
)
trainer = Weighted(model, arguments, data_collator=Masker(), train_dataset=rows)
trainer.train(resume_from_checkpoint=len(sys.argv) > 2)
""",
    "resume",
)

ACCELERATE = Script(
    """\
import sys
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
accelerator = Accelerator(cpu=True)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(TensorDataset(torch.randn(16, 4), torch.randn(16, 1)), batch_size=4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
accelerator.register_for_checkpointing(schedule)
first = 0
if len(sys.argv) > 2:
    accelerator.load_state(sys.argv[2])
    first = int(sys.argv[2].rpartition("_")[2]) + 1
for epoch in range(first, 4):
    for x, y in loader:
        accelerator.backward((model(x) - y).square().mean())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    accelerator.save_state(f"{sys.argv[1]}/epoch_{epoch}")
""",
    "{dir}/epoch_*",
)

# This library, with a folder of its own and saves by the clock.
RUN = Script(
    """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from resumable import ResumableLoader, ResumableState, Run

data = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
loader = ResumableLoader(DataLoader(TensorDataset(data[:, :4], data[:, 4:]), batch_size=4, shuffle=True))
state = ResumableState(model, torch.optim.Adam(model.parameters()), loader=loader)
strength = 1.0
with Run("runs/a", state, every_seconds=600) as run:
    run.resume()
    while state.epoch < 4:
        for x, y in loader:
            strength = 0.9**state.step
            state.optimizer.zero_grad()
            (model(x) - y * strength).square().mean().backward()
            state.optimizer.step()
            run.step()
        state.epoch += 1
"""
)

# A loaded checkpoint that stays in use, and a schedule that is given an offset.
OFFSET = MID_EPOCH.edited(
    "torch.manual_seed(0)\n",
    "saved = None\ntorch.manual_seed(0)\n",
    "for epoch in",
    "offset = first * 6 + done // 2\n"
    "schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9 ** (step + offset))\nfor epoch in",
    "if epoch == first and",
    "if saved and epoch == first and",
    "            optimizer.zero_grad()\n",
    "            optimizer.zero_grad()\n            schedule.step()\n",
)

LOOP = Script(
    """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import resumable

data = torch.randn(24, 5)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(TensorDataset(data[:, :4], data[:, 4:]), batch_size=4, shuffle=True)
strength = 1.0
for epoch in resumable.loop(range(4), "runs/a"):
    for i, (x, y) in enumerate(resumable.loop(loader)):
        strength *= 0.9
        optimizer.zero_grad()
        (model(x) - y * strength).square().mean().backward()
        optimizer.step()
"""
)

EXACT = {
    "offset": OFFSET,
    "loop": LOOP,
    "epochs": EPOCHS,
    "steps": STEPS,
    "mid-epoch": MID_EPOCH,
    "replay": REPLAY,
    "lightning": LIGHTNING,
    "trainer": TRAINER,
    "trainer: with the plug-in": TRAINER.edited(
        "class Weighted(Trainer)",
        "from resumable.transformers import ResumableTrainer\nclass Weighted(ResumableTrainer)",
        "= 0.9 ** self.state.global_step",
        "*= 0.9",
    ),
    "accelerate": ACCELERATE,
    "run": RUN,
}

_PERSISTENT = "data[40:, 6:]), batch_size=8, num_workers=1, persistent_workers=True)"
_SAVES_FIRST = (
    "        scheduler.step()\n",
    "",
    "        print(history",
    "        scheduler.step()\n        print(history",
)

# By the fault, the script and what the first cause's name must start with.
FAULTS = {
    "no scheduler": (EPOCHS.without("scheduler.load"), "scheduler.last_epoch"),
    "no optimizer": (EPOCHS.without("optimizer.load"), "optimizer.state"),
    "no weights": (EPOCHS.without("model.load"), "model"),
    "no buffers": (
        EPOCHS.edited('(saved["model"])', '({k: v for k, v in saved["model"].items() if "running" not in k}, False)'),
        "model",
    ),
    "weights in half precision": (
        EPOCHS.edited("model=model.state_dict()", "model={k: v.half() for k, v in model.state_dict().items()}"),
        "model",
    ),
    "no torch generator": (EPOCHS.without("torch.set_rng"), "torch's generator"),
    "no numpy generator": (EPOCHS.without("np.random.set_state"), "numpy's generator"),
    "no python generator": (EPOCHS.without("random.setstate"), "Python's random generator"),
    "no loader generator": (EPOCHS.without("order.set_state"), "order"),
    "no unseeded private generator": (EPOCHS.without('saved["jitter"]'), "jitter"),
    "a draw after the restore": (
        EPOCHS.edited("    for epoch in", "    example = torch.randn(2, 6)\n    for epoch in"),
        "torch's generator",
    ),
    "no attribute of a layer": (EPOCHS.without('saved["temperature"]'), "model.temperature"),
    "no average": (EPOCHS.without("ema.net.load"), "ema.net"),
    "no count of the average": (EPOCHS.without('saved["updates"]'), "ema.updates"),
    "no scaler": (EPOCHS.without("scaler.load"), "scaler"),
    "no best loss": (EPOCHS.without('saved["best"]'), "best_loss"),
    "an epoch repeats": (EPOCHS.edited('saved["epoch"] + 1', 'saved["epoch"]'), "epoch"),
    "saved before the scheduler steps": (EPOCHS.edited(*_SAVES_FIRST), "scheduler.last_epoch"),
    "persistent validation workers": (EPOCHS.edited("data[40:, 6:]), batch_size=8)", _PERSISTENT), "val_loader"),
    "no warm-up count": (STEPS.without('rest["warmed"]'), "warmed"),
    "no step": (STEPS.without("json.load"), "step"),
    "no prefetched batch": (STEPS.without('rest["batch"]'), ("X", "Y")),
    "unseeded fixed noise": (
        STEPS.edited("Generator().manual_seed(3)", "Generator().manual_seed(os.getpid())"),
        "noise",
    ),
    "unseeded data": (MID_EPOCH.without("manual_seed"), "loader.dataset.tensors"),
    "no record, which only picks the file to keep": (
        STEPS.edited(
            "running = 0, 0, 0.0",
            "running, top = 0, 0, 0.0, 0.0",
            "    dt, t0",
            "    if step > top:\n        top = step\n    dt, t0",
        ),
        "top",
    ),
    "no count that seeds the generator": (
        STEPS.edited("    lr = 0.1 * min(1.0, warmed / 20)", "    lr = 0.1\n    torch.manual_seed(warmed)").without(
            'rest["warmed"]', 'rest["rng"]'
        ),
        "warmed",
    ),
    "no count for a phase that is still to come": (
        STEPS.edited("    lr = 0.1 * min(1.0, warmed / 20)", "    lr = 0.1 if warmed < 5000 else 0.01").without(
            'rest["warmed"]'
        ),
        "warmed",
    ),
    "no momentum": (STEPS.without("optimizer.load"), "optimizer.state"),
    "the epoch starts again": (MID_EPOCH.edited('saved["batches"]', "0"), "loader"),
    "the rest of the epoch is skipped": (MID_EPOCH.edited('["epoch"], saved["batches"]', '["epoch"] + 1, 0'), "epoch"),
    "an order that only the first epoch repeats": (
        MID_EPOCH.edited("batch_size=4", "batch_size=4, shuffle=True"),
        "torch's generator",
    ),
    "no accumulated gradients": (MID_EPOCH.edited("i == 5", "i == 4"), "model's gradients"),
    "no replay buffer": (REPLAY.without("buffer.extend"), "buffer"),
    "no exploration rate": (REPLAY.without('saved["epsilon"]'), "epsilon"),
    "no environment": (REPLAY.without('saved["place"]'), "env.place"),
    "no target network": (REPLAY.without('saved["target"]'), "target"),
    "lightning: no generator": (LIGHTNING.without('checkpoint["rng"]'), "torch's generator"),
    "lightning: no attribute": (LIGHTNING.without('checkpoint["noise"]'), "Model.noise_level"),
    "lightning: no callback": (LIGHTNING.edited('state.get("calls")', "0"), "trainer.callbacks.0.calls"),
    "lightning: in mid-epoch": (LIGHTNING.edited("save_last=True", "save_last=True, every_n_train_steps=4"), "loader"),
    "trainer: no attribute": (TRAINER.edited("= 0.9 ** self.state.global_step", "*= 0.9"), "trainer.weight"),
    "trainer: no collator": (
        TRAINER.edited("in rows])", "in rows]).roll(self.batches, 1)"),
        "trainer.data_collator.batches",
    ),
    "trainer: weights only": (TRAINER.edited("use_cpu=True", "use_cpu=True, save_only_model=True"), "trainer."),
    "accelerate: no scheduler": (ACCELERATE.without("register_for"), "schedule.last_epoch"),
    "loop: an ignored variable": (LOOP.edited('"runs/a"', '"runs/a", ignore=["strength"]'), "strength"),
    "run: an unlisted variable": (RUN.edited("strength = 0.9**state.step", "strength *= 0.9"), "strength"),
}
