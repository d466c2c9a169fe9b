"""`background="overlap"`: the file is that of a blocking save at the call, or there is an error and no file."""

import copy
import ctypes
import gc
import io
import threading

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from resumable import CheckpointError, ResumableState, Run, checkpoints

from ..support import Net, assert_same, contents, loss_of, seed, train
from .test_background import in_forked_child


def build(optimizer=torch.optim.AdamW, **options):
    model = Net()
    return train(ResumableState(model, optimizer(model.parameters(), lr=0.01, **options)), 2)


def overlapped(state):
    """Begin a save. The function that it returns waits for it and compares it with a blocking one."""
    expected, file = io.BytesIO(), io.BytesIO()
    state.save(expected)
    future = state.save(file, background="overlap")

    def check():
        future.result()
        assert file.getvalue() == expected.getvalue()

    return check


def soon(event):
    threading.Timer(0.1, event.set).start()


class Lookahead(torch.optim.Optimizer):
    """Like many wrappers it does not call `Optimizer.__init__`, and so has no hooks of its own."""

    def __init__(self, parameters, lr):
        self.optimizer = torch.optim.Adam(parameters, lr=lr)
        self.param_groups, self.state, self.defaults = self.optimizer.param_groups, {}, {}

    def zero_grad(self):
        self.optimizer.zero_grad()

    def state_dict(self):
        return self.optimizer.state_dict()

    def step(self):
        self.optimizer.step()
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(0.99)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
        (Lookahead, {}),
    ],
)
def test_forward_and_backward_run_before_the_copy_and_the_step_after_it(optimizer, options, copy_may_start):
    state = build(optimizer, **options)
    addresses = [parameter.data_ptr() for parameter in state.model.parameters()]
    check = overlapped(state)
    loss_of(state.model).backward()  # Batch norm writes to its buffers.
    soon(copy_may_start)
    state.optimizer.step()
    assert copy_may_start.is_set()
    train(state, 2)
    check()
    assert [parameter.data_ptr() for parameter in state.model.parameters()] == addresses


def test_training_with_a_save_at_every_step_is_training_without(path):
    def run(save):
        seed(0)
        state = build()
        state.ema = AveragedModel(state.model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
        for _ in range(8):
            train(state)
            check = overlapped(state) if save else bool
            state.ema.update_parameters(state.model)
            train(state)
            check()
        return contents(state), state.ema.state_dict()

    assert_same(run(True), run(False))


def test_a_scaler_that_skips_the_step_holds_nothing_up(copy_may_start):
    state = build()
    state.scaler = torch.amp.GradScaler("cpu")
    state.scaler.scale(torch.ones(()))
    check = overlapped(state)
    for factor in torch.inf, 1:
        state.optimizer.zero_grad()
        state.scaler.scale(loss_of(state.model) * factor).backward()
        state.scaler.step(state.optimizer)
        state.scaler.update()
        assert copy_may_start.is_set() == (factor == 1)
        soon(copy_may_start)
    check()


def test_an_embedding_that_renormalises_in_forward_is_copied_at_once(copy_may_start):
    model = nn.Embedding(4, 8, max_norm=0.1)
    check = overlapped(ResumableState(model, torch.optim.SGD(model.parameters())))
    model(torch.arange(4))
    copy_may_start.set()
    check()


@pytest.mark.parametrize("name", ["model/fc1.weight", "optimizer/head.bias/exp_avg"])
def test_a_write_outside_the_step_fails_the_save_and_keeps_the_old_file(name, path, copy_may_start):
    state = build()
    state.save(path)
    before = path.read_bytes()
    future = train(state).save(path, background="overlap")
    with torch.no_grad():
        moment = state.optimizer.state[state.model.head.bias]["exp_avg"]
        (state.model.fc1.weight if name.startswith("model") else moment).clamp_(-0.1, 0.1)
    copy_may_start.set()
    train(state)
    assert isinstance(future.exception(), CheckpointError)
    with pytest.raises(CheckpointError, match=f"{name} changed outside.*background=True"):
        state.wait()
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    overlapped(state)()


def fused_kernel(weight):
    torch._fused_sgd_(
        [weight.data],
        [torch.ones_like(weight)],
        [],
        **dict(weight_decay=0.0, momentum=0.0, lr=1.0, dampening=0.0),  # noqa: C408
        **dict.fromkeys(["nesterov", "maximize", "is_first_step"], False),
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data[0, 0].add_(1),
        lambda weight: torch._foreach_mul_([weight.data], 0.5),
        lambda weight: setattr(weight, "data", weight.data * 2),
        lambda weight: weight.detach().numpy().fill(3),
        fused_kernel,
    ],
)
def test_a_write_that_torch_does_not_count_never_reaches_the_file(write, copy_may_start):
    state = build()
    before = state.model.fc1.weight.detach().clone()
    check = overlapped(state)
    write(state.model.fc1.weight)
    assert not torch.equal(state.model.fc1.weight, before)
    copy_may_start.set()
    check()


def test_memory_that_others_can_write_to_is_copied_at_once(copy_may_start):
    state = build()
    array = state.model.fc1.weight.detach().numpy()
    state.model.fc2.share_memory()
    check = overlapped(state)
    array.fill(3)
    state.model.fc2.weight.data.fill_(3)
    copy_may_start.set()
    check()
    assert state.model.fc1.weight.unique().item() == 3


def test_weights_in_another_memory_layout_are_copied_late_too(copy_may_start):
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    check = overlapped(ResumableState(model, torch.optim.SGD(model.parameters())))
    model.weight.data.zero_()
    copy_may_start.set()
    check()


@pytest.mark.parametrize("next_call", ["load", "another state's load", "load_state_dict", "save"])
def test_a_load_or_a_save_waits_for_the_copy(next_call, path, copy_may_start):
    state = build()
    state.save(path)
    earlier = state.state_dict()
    check = overlapped(train(state))
    soon(copy_may_start)
    {
        "load": lambda: state.load(path),
        "another state's load": lambda: ResumableState(state.model, state.optimizer).load(path),
        "load_state_dict": lambda: state.load_state_dict(earlier),
        "save": lambda: state.save(path, background="overlap").result(),
    }[next_call]()
    assert copy_may_start.is_set()
    check()


def test_a_child_forked_before_the_copy_steps_without_it(copy_may_start):
    state = build()
    check = overlapped(state)
    assert in_forked_child(lambda: train(state)) == 0
    copy_may_start.set()
    check()


def test_the_objects_can_be_copied_meanwhile(copy_may_start):
    state = build()
    check = overlapped(state)
    model, optimizer = copy.deepcopy((state.model, state.optimizer))
    assert_same(contents(ResumableState(model, optimizer, step=2)), contents(state))
    copy_may_start.set()
    check()


class Sign(torch.optim.Optimizer):
    """Torch's own optimizers break the graph on purpose, so only one such as this compiles whole."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad.sign() * 0.01)


@pytest.mark.parametrize("compiled_first", [False, True])
@pytest.mark.parametrize("optimizer", [Sign, pytest.param(torch.optim.AdamW, marks=pytest.mark.slow)])
def test_a_compiled_step_spoils_no_save(optimizer, compiled_first, copy_may_start):
    torch.compiler.reset()
    state = build(optimizer)
    step = torch.compile(lambda: state.optimizer.step(), backend="aot_eager", fullgraph=optimizer is Sign)
    if compiled_first:
        step()
    for _ in range(3):
        copy_may_start.clear()
        check = overlapped(state)
        timer = threading.Timer(1, copy_may_start.set)  # A step that is being traced waits for the copy.
        timer.start()
        step()
        timer.cancel()
        copy_may_start.set()
        check()


@pytest.mark.parametrize("known_by", ["capturable", "the capture"])
def test_what_a_cuda_graph_steps_is_copied_at_the_call(known_by, copy_may_start, monkeypatch):
    state = build()
    if known_by == "capturable":
        state.optimizer.param_groups[0]["capturable"] = True
    else:
        with monkeypatch.context() as capturing:
            capturing.setattr(torch.cuda, "is_initialized", lambda: True)
            capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            state.optimizer.step()
    address = state.model.fc1.weight.data_ptr()
    check = overlapped(state)
    ctypes.memset(address, 0, 8)  # A replay writes to addresses, and runs no hook.
    copy_may_start.set()
    check()


def test_a_step_waits_for_the_copy_of_a_state_that_is_gone_and_before_the_users_hooks(copy_may_start):
    model = Net()
    optimizer, seen = torch.optim.SGD(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(copy_may_start.is_set()))
    check = overlapped(ResumableState(model, optimizer))
    gc.collect()
    soon(copy_may_start)
    optimizer.step()
    assert seen == [True]
    check()


def test_another_word_for_background_is_refused(path):
    with pytest.raises(ValueError, match='False, True or "overlap"'):
        build().save(path, background="async")


@pytest.mark.parametrize("background", [False, True, "overlap"])
@pytest.mark.parametrize(("value", "finite"), [(1.0, True), (torch.inf, False), (torch.nan, False)])
def test_a_run_notes_whether_the_weights_were_finite_at_the_call(value, finite, background, tmp_path):
    state = build()
    state.model.norm.weight.data[1] = value
    with Run(tmp_path, state, background=background) as run:
        run.save()
        state.model.norm.weight.data[1] = torch.nan if finite else 1.0
    assert [record.finite for record in checkpoints(tmp_path)] == [finite]


def test_staging_takes_little_more_than_the_state(path):
    model = nn.Sequential(*(nn.Linear(129, 129) for _ in range(9)))  # Each is just over a power of two.
    state = ResumableState(model, torch.optim.SGD(model.parameters()))
    state.save(path, background="overlap").result()
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert size < state._engine.saver.stager.arena.memory.nbytes < 1.05 * size
