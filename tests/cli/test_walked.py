"""What the walk has stored is read, shown, compared and exported under the names that reports give it."""

import collections
import copy
import dataclasses
import enum
import json

import numpy as np
import pytest
import torch
from torch import nn

import resumable
from resumable import MismatchError, ResumableState, ResumeWarning


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass
class Result:
    score: float
    parent: object = None


class Counting(nn.Linear):
    calls = 0


class Agent:
    def __init__(self):
        torch.manual_seed(0)
        self.actor, self.table = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.zeros(300, 300)
        self.steps, self.size, self.phase, self.stats = 0, 8, Phase.WARM, {"mean": np.zeros(2)}
        self.losses, self.replay, self.rng = [], collections.deque(maxlen=100), np.random.default_rng(0)
        self.best = self.result = self.upload_token = None

    def train(self, steps):
        for _ in range(steps):
            self.steps += 1
            self.losses.append(1 / self.steps)
            self.replay.append((np.full(2, self.steps), torch.tensor([self.steps]), self.rng.random()))
        self.actor(torch.randn(4, 2)).sum().backward()
        with torch.no_grad():
            self.actor[0].weight.add_(steps)
        self.stats["mean"] += steps
        self.phase, self.best, self.result = Phase.MAIN, copy.deepcopy(self.actor), Result(0.5)
        self.result.parent, self.row, self.upload_token = self.result, self.best[0].weight.detach()[1], f"Zq7xW{steps}"


def saved(path, steps=70):
    agent = Agent()
    state = ResumableState(Counting(2, 2), agent=agent, idle=Agent())
    agent.train(steps)
    state.model.calls = steps
    state.save(path)
    return state


def same_weights(a, b):
    torch.testing.assert_close(dict(a), dict(b), atol=0, rtol=0)


def test_read_gives_a_plain_objects_values_by_name(path):
    agent, data = saved(path).agent, resumable.read(path)
    read = data["agent"]
    assert (read["steps"], read["size"], read["phase"], read["losses"]) == (70, 8, "MAIN", agent.losses)
    assert read["stats.mean"].tolist() == [70, 70] and read["result"].score == 0.5
    assert [(a.tolist(), b.item(), c) for a, b, c in read["replay"]] == [
        (a.tolist(), b.item(), c) for a, b, c in agent.replay
    ]
    assert torch.equal(read["actor.0.weight"], agent.actor[0].weight) and torch.equal(read["row"], agent.row)
    same_weights(read["best"], agent.best.state_dict())
    assert data["model/calls"] == 70 and data["idle"]["steps"] == 0
    Counting(2, 2).load_state_dict(data["model"])


def test_a_state_that_has_changed_nothing_else_has_no_more_keys(path):
    ResumableState(nn.Linear(2, 2)).save(path)
    assert resumable.read(path).keys() == {"model", "optimizer", "scheduler", "rng", "epoch", "step"}


def test_only_chooses_among_them(path):
    saved(path)
    assert resumable.read(path, only=["agent/steps", "step"]) == {"agent": {"steps": 70}, "step": 0}
    assert resumable.read(path, only="model").keys() == {"model"}
    assert resumable.read(path, only="a*").keys() == {"agent"}
    with pytest.raises(MismatchError, match="matches nothing"):
        resumable.read(path, only="agent/stepz")


def test_inspect_shows_what_has_changed(cli, path):
    saved(path)
    shown = cli("inspect", path).out
    lines = {" ".join(line.split()) for line in shown.splitlines()}
    assert lines >= {"agent Agent", "agent/steps 70", "model/calls 70", "agent/upload_token '<hidden>'"}
    assert any(line.startswith("agent/losses █") for line in lines) and "agent/size" not in shown
    assert json.loads(cli("inspect", path, "--all", "--json").out)["entries"]["agent/size"]["value"] == 8


def test_inspect_names_what_could_not_be_stored(cli, path):
    state = ResumableState(agent=Agent())
    state.agent.batches = (number for number in range(3))
    next(state.agent.batches)
    with pytest.warns(ResumeWarning):
        state.save(path)
    assert json.loads(cli("inspect", path, "--json").out)["not_stored"] == {"agent/batches": "a running iterator"}


def test_diff_names_them(cli):
    for name, steps in (("a", 70), ("b", 71), ("c", 70)):
        saved(name, steps)
    shown = cli("diff", "a", "b", "--all").out
    assert {" ".join(line.split()) for line in shown.splitlines()} >= {"agent/steps 70 -> 71", "model/calls 70 -> 71"}
    assert "<changes>" not in shown and "Zq7xW" not in shown and cli("diff", "a", "c").status == 0


@pytest.mark.parametrize("to", ["native", "torch"])
def test_convert_keeps_them(cli, path, to):
    saved(path)
    assert cli("convert", path, "copy", "--to", to).status == 0
    assert (torch.load if to == "torch" else resumable.read)("copy")["agent"]["steps"] == 70


def test_export_and_average_take_a_module_inside_a_plain_object(tmp_path):
    first, second, out = saved(tmp_path / "a", 1), saved(tmp_path / "b", 3), tmp_path / "out.pt"
    resumable.export(tmp_path / "a", out)
    same_weights(torch.load(out), first.model.state_dict())
    for inner in ("actor", "best"):
        resumable.export(tmp_path / "a", out, entry=f"agent/{inner}")
        same_weights(torch.load(out), getattr(first.agent, inner).state_dict())
    resumable.average([tmp_path / "a", tmp_path / "b"], out, entry="agent/actor")
    torch.testing.assert_close(torch.load(out)["0.weight"], second.agent.actor[0].weight - 1)
    with pytest.warns(ResumeWarning, match="lacks table, which training did not change"):
        resumable.export(tmp_path / "a", out, entry="agent")


def test_values_that_share_or_nest_without_end_are_read_quickly(path):
    state = ResumableState(agent=Agent())
    doubled = chain = [1]
    for _ in range(35):
        doubled = [doubled, doubled]
    for _ in range(3000):
        chain = [chain]
    state.agent.doubled, state.agent.chain = doubled, chain
    state.save(path)
    read = resumable.read(path)["agent"]
    assert "nested too deeply" in repr(read["chain"]) and read["doubled"][1] == "<given in full at an earlier place>"


def test_a_checkpoint_of_loop_gives_the_variables(cli, tmp_path):
    net, losses, best, step = nn.Linear(2, 1), [], None, 100
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in resumable.loop(range(3), tmp_path / "run"):
        net(torch.ones(2)).sum().backward()
        optimizer.step()
        losses.append(net.bias.item())
        best, step = best or copy.deepcopy(net.state_dict()), step + 1
    data = resumable.read("run")
    assert (data["losses"], data["step"], data["step'"]) == (losses, 3, step)
    assert [name for name in data if name.startswith("<")] == []
    same_weights(data["net"], net.state_dict())
    for entry, wanted in ((None, net.state_dict()), ("best", best)):
        resumable.export("run", "out.pt", entry=entry)
        same_weights(torch.load("out.pt"), wanted)
    shown = " ".join(cli("inspect", "run").out.split())
    assert "Histories losses █" in shown and "None" not in shown
