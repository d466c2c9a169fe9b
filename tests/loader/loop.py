"""A loop that can stop after any batch and after any epoch."""

import io
import warnings
from itertools import islice

import torch

from resumable import ResumableState, ResumeWarning
from tests.support import seed

from .streams import listed


def reloaded(state, loader, **entries):
    file = io.BytesIO()
    state.save(file)
    file.seek(0)
    new = ResumableState(loader=loader, **entries)
    return new, new.load(file)


def train(make, stops=(), epochs=3, reports=None, before_epoch=lambda state: None, limit=None):
    """Each batch with its epoch and a draw in place of dropout. Without `reports`, every load must be exact."""
    seed(0)
    state, log, chances = ResumableState(loader=make()), [], iter(range(10**6))

    def stopped():
        nonlocal state
        if next(chances) not in stops:
            return False
        file = io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("error" if reports is None else "ignore", ResumeWarning)
            state.save(file)
            file.seek(0)
            seed(len(log) + 1)
            state = ResumableState(loader=make())
            report = state.load(file)
        assert report.exact or reports is not None
        (reports if reports is not None else []).append(report)
        return True

    while state.epoch < epochs:
        before_epoch(state)
        for batch in islice(state.loader, limit and limit - sum(entry[0] == state.epoch for entry in log)):
            log.append((state.epoch, listed(batch), torch.rand(()).item()))
            if stopped():
                break
        else:
            state.epoch += 1
            stopped()
    return log
