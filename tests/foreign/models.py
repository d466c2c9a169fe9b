"""The models and optimizers that wrote the checkpoints in tests/data/foreign.

Every model has ``loss(step)``: the loss on a batch that depends only on
``step`` (NumPy's RandomState is stable across versions; there is no dropout).
"""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def floats(step, *shape):
    return torch.from_numpy(np.random.RandomState(1000 + step).randn(*shape).astype("float32"))


def ints(step, high, *shape):
    return torch.from_numpy(np.random.RandomState(2000 + step).randint(0, high, shape).astype("int64"))


def train_step(model, optimizer, step):
    optimizer.zero_grad()
    loss = model.loss(step)
    loss.backward()
    optimizer.step()
    return loss.item()


class Detector(nn.Module):
    """First layer frozen. twins=True makes fc_a and fc_b the same shape."""

    def __init__(self, twins=False):
        super().__init__()
        a, b = (6, 6) if twins else (9, 7)
        self.stem = nn.Conv2d(3, 4, 3)
        self.body = nn.Conv2d(4, 6, 3)
        self.fc_a = nn.Linear(6, a)
        self.fc_b = nn.Linear(a, b)
        self.classes = nn.Linear(b, 3)
        self.boxes = nn.Linear(b, 12)
        for p in self.stem.parameters():
            p.requires_grad = False

    def forward(self, x):
        x = torch.tanh(self.body(torch.tanh(self.stem(x)))).mean(3).mean(2)
        x = torch.tanh(self.fc_b(torch.tanh(self.fc_a(x))))
        return self.classes(x), self.boxes(x)

    def loss(self, step):
        classes, boxes = self(floats(step, 4, 3, 8, 8))
        return F.cross_entropy(classes, ints(step, 3, 4)) + F.mse_loss(boxes, floats(step + 500, 4, 12))


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.listener = nn.LSTM(5, 4, batch_first=True, bidirectional=True)
        self.embedding = nn.Embedding(11, 3)
        self.speller = nn.LSTMCell(11, 6)
        self.out = nn.Linear(6, 11)

    def forward(self, frames, previous):
        heard = self.listener(frames)[0].mean(1)
        return self.out(self.speller(torch.cat([heard, self.embedding(previous)], 1))[0])

    def loss(self, step):
        return F.cross_entropy(self(floats(step, 4, 7, 5), ints(step + 500, 11, 4)), ints(step, 11, 4))


class CaptionEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        for p in self.parameters():
            p.requires_grad = False

    def forward(self, x):
        return self.trunk(x).mean(3).mean(2)


class CaptionDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(13, 5)
        self.init_h = nn.Linear(4, 6)
        self.init_c = nn.Linear(4, 6)
        self.cell = nn.LSTMCell(5, 6)
        self.out = nn.Linear(6, 13)

    def forward(self, features, word):
        return self.out(self.cell(self.embedding(word), (self.init_h(features), self.init_c(features)))[0])


class Captioner(nn.Module):
    """Holds the two halves; the checkpoint stores them apart."""

    def __init__(self, encoder=None, decoder=None):
        super().__init__()
        self.encoder = CaptionEncoder() if encoder is None else encoder
        self.decoder = CaptionDecoder() if decoder is None else decoder

    def loss(self, step):
        scores = self.decoder(self.encoder(floats(step, 4, 3, 6, 6)), ints(step + 500, 13, 4))
        return F.cross_entropy(scores, ints(step, 13, 4))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, bias=False)
        self.bn = nn.BatchNorm2d(4)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(torch.tanh(self.bn(self.conv(x))).mean(3).mean(2))

    def loss(self, step):
        return F.cross_entropy(self(floats(step, 4, 3, 6, 6)), ints(step, 3, 4))


class MLP(nn.Module):
    """fc1 and fc2 have the same shape. With labels it returns what Hugging Face's Trainer wants."""

    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(5, 5)
        self.norm = nn.LayerNorm(5)
        self.fc2 = nn.Linear(5, 5)
        self.head = nn.Linear(5, 3, bias=False)

    def forward(self, x, labels=None):
        logits = self.head(torch.tanh(self.fc2(torch.tanh(self.norm(self.fc1(x))))))
        if labels is None:
            return logits
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def loss(self, step):
        return self(floats(step, 4, 5), ints(step, 3, 4))["loss"]


class PaddleTwin(nn.Module):
    """The torch equivalent of the network that wrote the Paddle files."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, bias=False)
        self.bn = nn.BatchNorm2d(4)
        self.wide = nn.Linear(4, 6)
        self.table = nn.Embedding(6, 6)  # square on purpose: must NOT be transposed
        self.square = nn.Linear(6, 6)  # must be transposed, and no shape error says so

    def forward(self, image, ids):
        x = torch.tanh(self.bn(self.conv(image))).mean(3).mean(2)
        return self.square(torch.tanh(self.wide(x) + self.table(ids)))

    def loss(self, step):
        return F.cross_entropy(self(floats(step, 4, 3, 6, 6), ints(step + 500, 6, 4)), ints(step, 6, 4))


# Optimizer builders: each takes the model and returns the optimizer.


def per_parameter_sgd(model, order=None):
    """One group per trainable parameter; biases get double lr and no decay."""
    named = dict(model.named_parameters())
    if order is None:
        order = [n for n, _ in model.named_parameters()]
    groups = []
    for name in order:
        if named[name].requires_grad:
            lr, decay = (0.02, 0) if name.endswith("bias") else (0.01, 0.0005)
            groups.append({"params": [named[name]], "lr": lr, "weight_decay": decay})
    return torch.optim.SGD(groups, lr=0.01, momentum=0.9)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.0005)


def adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.004, weight_decay=1e-5)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.05)


def adamw_named(model):
    return torch.optim.AdamW(model.named_parameters(), lr=0.01, weight_decay=0.05)


def adamw_decay_groups(model):
    """Matrices first with decay, then biases and norms without, as Trainer groups an MLP."""
    params = list(model.parameters())
    return torch.optim.AdamW(
        [
            {"params": [p for p in params if p.dim() > 1], "weight_decay": 0.05},
            {"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0},
        ],
        lr=0.01,
    )
