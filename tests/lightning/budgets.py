"""Limits that count, and counters that only look like them."""

import math
import os
import time
from collections import Counter

import numpy as np
import torch

from .limits import WORLD, Limit, is_due


class Budget(Limit):
    steps, limit = 0, 2

    def step(self, step, bias):
        self.steps += 1
        return self.steps >= self.limit


class LongerBudget(Budget):
    limit = 5


class CountsDown(Limit):
    def __init__(self):
        self.left = 2

    def step(self, step, bias):
        self.left -= 1
        print(f"{self.left} to go")
        if self.left > 0:
            return False
        print("The budget is spent.")
        return True


SECONDS = 1.5


class SumsSeconds(Limit):
    spent = 0.0

    def step(self, step, bias):
        began = time.perf_counter()
        self.spent += 1 + time.perf_counter() - began
        is_over = self.spent > SECONDS
        return is_over


class Purse:
    def __init__(self):
        self.spent = 0

    @property
    def is_empty(self):
        return self.spent == 2


class HasAPurse(Limit):
    """Its other counter only says when to look."""

    def __init__(self):
        self.purse, self.count = Purse(), 0

    def step(self, step, bias):
        self.purse.spent += 1
        self.count += 1
        assert self.count == step
        return self.count % 1 == 0 and self.purse.is_empty


class InATensor(Limit):
    def __init__(self):
        self.steps = torch.zeros(())

    def step(self, step, bias):
        self.steps += 1
        return self.steps.item() >= 2


class TrainsByItsBudget(Limit):
    def __init__(self):
        self.steps, self.limit = 0, WORLD["stops at"]

    def step(self, step, bias):
        self.steps += 1
        bias += self.steps
        return self.limit is not None and self.steps >= self.limit


class NotesItsStop(Budget):
    stopped = False

    def step(self, step, bias):
        self.stopped |= super().step(step, bias)
        return self.stopped


class LogsItsRate(Budget):
    def step(self, step, bias):
        self.steps += 1
        if self.steps % 2 == 0:
            rate = self.steps / time.perf_counter()
            print(rate)
        if self.steps >= self.limit:
            self.report()
            return True
        return False

    def report(self):
        print("The budget is spent.")


class FillsAList(Limit):
    def __init__(self):
        self.steps = []

    def step(self, step, bias):
        self.steps.append(step)
        bias += len(self.steps)
        return len(self.steps) >= 2


class ComputesItsLimit(Limit):
    steps, share = 0, 0.125

    def step(self, step, bias):
        self.steps += 1
        bias += self.steps
        return self.steps >= self.share * 16


class ChecksNowAndThen(Limit):
    steps, every = 0, 3

    def step(self, step, bias):
        self.steps += 1
        bias += self.steps
        return step % self.every == 0 and self.steps >= 2


class InACounter(Limit):
    def __init__(self):
        self.seen = Counter()

    def step(self, step, bias):
        self.seen["steps"] += 1
        return self.seen["steps"] >= 2


class InNumpy(Limit):
    tokens = 0

    def step(self, step, bias):
        self.tokens += np.prod((2, 4))
        return bool(self.tokens >= 16)


class SumsAList(Limit):
    def __init__(self):
        self.sizes = []

    def step(self, step, bias):
        self.sizes.append(8)
        return sum(self.sizes) >= 16


BUDGETS = {Budget: "steps", CountsDown: "left", SumsSeconds: "spent", HasAPurse: "purse.spent", InATensor: "steps"}
BUDGETS |= {
    NotesItsStop: "steps",
    LogsItsRate: "steps",
    InACounter: "seen.steps",
    InNumpy: "tokens",
    SumsAList: "sizes",
}


class WarmsUpFirst(Limit):
    count = 0

    def step(self, step, bias):
        self.count += 1
        if self.count <= 1:
            return False
        if is_due(step):
            bias += 1
            return True
        bias += 1
        return False


class WarmsUpOrLooks(WarmsUpFirst):
    def step(self, step, bias):
        self.count += 1
        if self.count <= 1:
            bias.add_(1)
        elif is_due(step):
            return True
        return False


class WatchesItsAverage(Limit):
    average = 0.0

    def step(self, step, bias):
        self.average = 0.9 * self.average + 0.1 * bias.sum().item()
        bias += self.average
        return math.isnan(self.average) or is_due(step)


class IsFarFromItsLimit(Limit):
    count, limit = 0, 1000

    def step(self, step, bias):
        self.count += 1
        bias += self.count
        return self.count >= self.limit or is_due(self.count)


class IsToldByTheEnvironment(Limit):
    count = 0

    def step(self, step, bias):
        self.count += 1
        bias += self.count
        return self.count == int(os.environ.get("STOP_AT", "-1"))


NO_BUDGETS = [WarmsUpFirst, WarmsUpOrLooks, WatchesItsAverage, IsFarFromItsLimit, IsToldByTheEnvironment]
