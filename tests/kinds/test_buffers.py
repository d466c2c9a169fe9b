import pytest
import torch
from torch import nn

from resumable import ResumableState, ResumeWarning

from ..support import assert_same, kinds, unbroken_and_resumed


class Drifting(nn.Module):
    """A layer with a buffer that training changes in one of several ways."""

    def __init__(self, how):
        super().__init__()
        self.how, self.linear = how, nn.Linear(3, 3)
        if "registered" not in how:
            start = torch.zeros(3, dtype=torch.int64 if how == "promoted" else torch.float32)
            self.register_buffer("mean", None if "unset" in how else start, persistent="transient" not in how)

    def forward(self, x):
        if getattr(self, "mean", None) is None:
            self.register_buffer("mean", x.clone(), persistent="transient" not in self.how)
        if self.how == "transient in place":
            self.mean.data += x
        else:
            self.mean = (self.mean + x).to(
                {"narrowed": torch.bfloat16, "widened": torch.float64}.get(self.how, x.dtype)
            )
        return self.linear(x + self.mean.float())


WAYS = ["transient", "transient in place", "transient unset", "transient registered", "registered"]
WAYS += ["promoted", "narrowed", "widened"]


def step(state):
    state.optimizer.zero_grad()
    state.model(torch.randn(3)).square().sum().backward()
    state.optimizer.step()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("how", WAYS)
def test_a_buffer_that_training_changes_comes_back(how, hooked, path):
    def build():
        model = nn.Sequential(Drifting(how))
        if hooked:
            model.register_load_state_dict_post_hook(lambda module, keys: None)
        return ResumableState(model, torch.optim.Adam(model.parameters()))

    unbroken, resumed = unbroken_and_resumed(build, path, step=step)
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert_same(resumed.model[0].mean, unbroken.model[0].mean)


def with_table(values):
    model = nn.Linear(1, 1)
    model.register_buffer("table", values, persistent=False)
    return ResumableState(model)


def test_a_large_constant_buffer_is_compared_and_not_stored(path):
    with_table(torch.arange(100_000.0)).save(path)
    assert path.stat().st_size < 30_000
    assert with_table(torch.arange(100_000.0)).load(path).exact
    with pytest.warns(ResumeWarning, match="model/table: differs"):
        assert not with_table(torch.rand(100_000)).load(path).exact


def test_a_cast_of_the_whole_model_is_not_taken_for_training(path):
    ResumableState(Drifting("plain")).save(path)
    state = ResumableState(Drifting("plain").double())
    assert kinds(state.load(path)) == {"cast"} and state.model.mean.dtype == torch.float64


class Cached(nn.Linear):
    """Like a rotary embedding, it keeps its cache's length in a plain attribute."""

    def __init__(self, as_tensor):
        super().__init__(1, 1)
        self.as_tensor, self.length = as_tensor, 2
        self.register_buffer("cache", torch.ones(2), persistent=False)

    def forward(self, length):
        if length > self.length:
            self.cache, self.length = torch.rand(length), torch.tensor(length) if self.as_tensor else length
        return super().forward(self.cache[:length, None])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_cache_comes_back_with_the_attributes_that_describe_it(as_tensor, path):
    def step(state):
        state.log(sum=state.model([2, 6, 4, 5, 3, 8, 7, 2][state.step]).sum())
        state.step += 1

    unbroken, resumed = unbroken_and_resumed(lambda: ResumableState(Cached(as_tensor)), path, step=step, stops=(2, 3))
    assert resumed.metrics == unbroken.metrics
    assert resumed.check() == []


def test_a_persistent_buffer_that_training_makes_longer_comes_back(path):
    def build():
        model = nn.Linear(1, 1)
        model.register_buffer("queue", torch.zeros(1))
        return ResumableState(model)

    def step(state):
        state.model.queue = torch.cat([state.model.queue, torch.rand(1)])

    unbroken, resumed = unbroken_and_resumed(build, path, step=step)
    assert_same(resumed.model.queue, unbroken.model.queue)


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_buffer_that_starts_as_another_one_stays_or_parts_as_it_had(persistent, replaced, path):
    def build():
        model = nn.Module()
        model.register_buffer("first", torch.ones(2), persistent=persistent)
        model.register_buffer("present", model.first, persistent=False)
        return ResumableState(model)

    def step(state):
        state.model.present = state.model.present + 1 if replaced else state.model.present.add_(1)

    unbroken, resumed = unbroken_and_resumed(build, path, step=step)
    assert_same([resumed.model.first, resumed.model.present], [unbroken.model.first, unbroken.model.present])
