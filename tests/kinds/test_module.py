import contextlib
import itertools
import random
import signal

import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel

from resumable import MismatchError, ResumableState, ResumeWarning

from ..support import Net, assert_same, contents, groups, kinds, loss_of, seed, train, unbroken_and_resumed

WRAPPERS = [nn.DataParallel, lambda module: torch.compile(module, backend="eager"), checkpoint_wrapper]


def wrapped_at_random(chosen):
    def wrap(module):
        for wrapper in chosen.sample(WRAPPERS, k=chosen.choice([0, 0, 1, 2, 3])):
            module = wrapper(module)
        return module

    model = Net()
    per_parameter = groups(model)
    chosen.shuffle(per_parameter)
    for name in ("fc1", "fc2", "head"):
        setattr(model, name, wrap(getattr(model, name)))
    optimizer = torch.optim.AdamW(per_parameter)
    # Recomputing batch norm would update its statistics twice.
    outer = chosen.choice([lambda module: module, *WRAPPERS[:2]])
    return ResumableState(outer(model), optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10))


@pytest.mark.parametrize("case", range(15))
def test_any_order_and_any_wrappers_resume_bit_for_bit(case, path):
    chosen = random.Random(case)
    with torch.compiler.set_stance("force_eager"):
        unbroken, resumed = unbroken_and_resumed(lambda: wrapped_at_random(chosen), path)
    assert_same(contents(resumed), contents(unbroken))


def test_a_real_child_called_module_stays(path):
    saved = AveragedModel(nn.DataParallel(Net()))
    ResumableState(nn.DataParallel(saved)).save(path)
    live = AveragedModel(Net())
    assert ResumableState(live).load(path).exact
    assert torch.equal(live.module.fc1.weight, saved.module.module.fc1.weight)
    with pytest.raises(MismatchError, match="renamed"):
        ResumableState(Net()).load(path, strict=False)


def tied(tie=True):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    if tie:
        model[2].weight = model[0].weight
    return ResumableState(model, torch.optim.Adam(model.parameters()))


def test_tied_weights_are_stored_once_and_stay_tied(path):
    unbroken, resumed = unbroken_and_resumed(tied, path)
    assert_same(contents(resumed), contents(unbroken))
    assert resumed.model[2].weight is resumed.model[0].weight
    assert b'"model/2.weight":' not in path.read_bytes()


def test_two_values_for_one_tied_tensor_are_reported(path):
    saved = train(tied(False))
    saved.save(path)
    state = tied()
    with pytest.warns(ResumeWarning, match=r"2\.weight.*tied"):
        assert not state.load(path).exact
    assert torch.equal(state.model[2].weight, saved.model[0].weight)


class Versioned(nn.Module):
    """Version 2 stores its scale as a logarithm, under a new name."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.randn(2))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}log_scale"] = state.pop(f"{prefix}scale").log()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_version_metadata_follows_a_module_through_wrappers_and_renames(path):
    saved = nn.ModuleDict({"old": nn.DataParallel(Versioned())})
    ResumableState(nn.DataParallel(saved)).save(path)
    live = nn.ModuleDict({"new": checkpoint_wrapper(Versioned())})
    assert ResumableState(live).load(path, rename={"old": "new"}).exact
    assert torch.equal(live.new.log_scale, saved.old.module.log_scale)


def test_a_modules_own_hook_may_migrate_names(path):
    saved = nn.Module()
    saved.scale = nn.Parameter(torch.full((2,), 3.0))
    ResumableState(nn.Sequential(saved)).save(path)
    live = nn.Sequential(Versioned())
    before = live[0].log_scale.clone()
    assert kinds(ResumableState(live).load(path, dry_run=True)) == {"migrated"}
    assert torch.equal(live[0].log_scale, before)
    ResumableState(live).load(path)
    assert torch.equal(live[0].log_scale, saved.scale.log())


class Extra(nn.Linear):
    def __init__(self, fail=False):
        super().__init__(2, 2)
        self.seen, self.fail = {"count": random.random()}, fail

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state
        if self.fail:
            raise KeyError("no such field")


def test_extra_state_comes_back(path):
    saved, live = Extra(), Extra()
    ResumableState(saved).save(path)
    ResumableState(live).load(path)
    assert_same(dict(live.state_dict()), dict(saved.state_dict()))


@pytest.mark.filterwarnings("ignore::resumable.ResumeWarning")
def test_a_hook_that_raises_leaves_every_layer_as_it_was(path):
    ResumableState(nn.Sequential(nn.Linear(2, 2), Extra(), Extra()), step=3).save(path)
    state = ResumableState(nn.Sequential(nn.Linear(2, 2), Extra(), Extra(fail=True)))
    before = contents(state)
    with pytest.raises(MismatchError, match="no such field"):
        state.load(path)
    assert_same(contents(state), before)
    state.save(path)


@pytest.mark.filterwarnings("ignore:Lazy modules")
@pytest.mark.parametrize("stops", [(2, 5), (0, 3)])
def test_lazy_layers_take_their_shape_from_the_checkpoint(stops, path):
    def build():
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
        return ResumableState(model, torch.optim.Adam(model.parameters()))

    unbroken, resumed = unbroken_and_resumed(build, path, stops=stops)
    assert_same(contents(resumed), contents(unbroken))


def test_observers_and_unset_buffers_resize_themselves(path):
    def build():
        model = nn.Sequential(PerChannelMinMaxObserver())
        model.register_buffer("empty", torch.empty(0))
        model.register_buffer("unset", None)
        return model

    saved, live = build(), build()
    saved(torch.randn(3, 4))
    saved.empty, saved.unset = torch.randn(2, 2), torch.arange(3)
    ResumableState(saved).save(path)
    assert ResumableState(live).load(path).exact
    assert_same(dict(live.state_dict()), dict(saved.state_dict()))


@pytest.mark.filterwarnings("ignore")
def test_quantized_and_scripted_modules(path):
    def build():
        quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
        return ResumableState(quantized, scripted=torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))))

    saved, live, x = build(), build(), torch.randn(2, 4)
    saved.save(path)
    assert live.load(path).exact
    assert torch.equal(live.scripted(live.model(x)), saved.scripted(saved.model(x)))


def test_a_layer_that_was_unfrozen_mid_run_is_named(path):
    ResumableState(Net()).save(path)
    live = Net()
    live.fc1.requires_grad_(False)
    with pytest.warns(ResumeWarning, match=r"fc1\.weight.*trainable when saved"):
        assert not ResumableState(live).load(path).exact
    assert not live.fc1.weight.requires_grad


@pytest.mark.parametrize(("dtype", "lossy"), [(torch.float64, False), (torch.bfloat16, True)])
def test_another_dtype_follows_the_live_parameter(dtype, lossy, path):
    def build(dtype):
        model = Net().to(dtype)
        return ResumableState(model, torch.optim.Adam(model.parameters()))

    saved, state = train(build(torch.float32)), build(dtype)
    saved.save(path)
    with pytest.warns(ResumeWarning, match="loses precision") if lossy else contextlib.nullcontext():
        assert not state.load(path).exact  # Wider arithmetic takes another course too.
    moments = [s.optimizer.state[s.model.fc1.weight] for s in (saved, state)]
    assert_same(moments[1], {**{key: value.to(dtype) for key, value in moments[0].items()}, "step": torch.tensor(1.0)})
    assert torch.equal(state.model.fc1.weight, saved.model.fc1.weight.to(dtype))
    train(state)


def test_gradients_of_a_half_finished_window_come_back(path):
    def build():
        model = Net()
        return ResumableState(model, torch.optim.Adam(model.parameters()))

    def accumulate(state, batches):
        for batch in batches:
            loss_of(state.model).backward()
            if batch % 3 == 2:
                state.optimizer.step()
                state.optimizer.zero_grad()
        return state

    unbroken = accumulate(build(), range(6))
    seed(0)
    accumulate(build(), range(4)).save(path, grads=True)
    resumed = accumulate(build(), itertools.repeat(0, 2))  # Stale gradients must not be added to.
    resumed.load(path)
    assert_same(contents(accumulate(resumed, range(4, 6))), contents(unbroken))


def test_a_load_is_seen_by_autograd(path):
    model = Net()
    state = ResumableState(model)
    state.save(path)
    loss = loss_of(model)
    state.load(path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_extra_state_keeps_its_classes(path):
    saved, live = Extra(), Extra()
    saved.seen = {"level": signal.SIGTERM}
    ResumableState(saved).save(path)
    ResumableState(live).load(path)
    assert live.seen["level"] is signal.SIGTERM


def test_a_module_whose_own_methods_take_no_options(path):
    class Own(nn.Linear):
        def state_dict(self):
            return {"twice": self.weight.detach() * 2}

        def load_state_dict(self, state):
            self.weight.data.copy_(state["twice"] / 2)

    saved, live = Own(2, 2), Own(2, 2)
    ResumableState(saved).save(path)
    assert ResumableState(live).load(path).exact and torch.equal(live.weight, saved.weight)


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (torch.ones(3, 4), torch.empty(0, 4)),
        (torch.empty(0), torch.ones(2)),
        (torch.eye(2), torch.ones(2).expand(2, 2)),
    ],
)
def test_empty_and_expanded_buffers(saved, live, path):
    modules = [nn.Module(), nn.Module()]
    for module, buffer in zip(modules, (saved, live), strict=True):
        module.register_buffer("queue", buffer)
    ResumableState(modules[0]).save(path)
    assert ResumableState(modules[1]).load(path).exact
    assert_same(modules[1].queue, saved)


def test_a_hook_that_is_a_closure_resizes_on_a_load_but_not_on_a_dry_run(path):
    def build(size):
        module = nn.Module()
        module.register_buffer("queue", torch.randn(size))
        module.register_load_state_dict_pre_hook(lambda _, state, *__: setattr(module, "queue", state["queue"] * 0))
        return ResumableState(module)

    saved, state = build(5), build(2)
    saved.save(path)
    before = contents(state)
    state.load(path, dry_run=True)
    assert_same(contents(state), before)
    assert state.load(path).exact
    assert_same(contents(state), contents(saved))
