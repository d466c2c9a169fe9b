"""A model, its optimizer and its scheduler, as another tool's file holds them."""

import io
from itertools import pairwise

import torch
from torch import nn
from torch.optim import lr_scheduler

from .samples import saved


def network(seed, *widths):
    torch.manual_seed(seed)
    widths = widths or (2, 3, 4)
    return nn.Sequential(*(nn.Linear(*pair) for pair in pairwise(widths)))


def trio(seed, *widths, steps=0, gamma=0.5):
    model = network(seed, *widths)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = lr_scheduler.StepLR(optimizer, 1, gamma)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(2, model[0].in_features)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return model, optimizer, scheduler


def dicts(objects):
    return [item.state_dict() for item in objects]


def load(state, data, **options):
    return state.load(io.BytesIO(saved(data)), **options)


def unused(report):
    return {change.entry for change in report.changes if change.kind == "unused"}
