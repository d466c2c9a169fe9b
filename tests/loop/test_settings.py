"""Where people work: in a notebook, around a compiled step, and in a process that is really killed."""

import contextlib
import io
import multiprocessing
import os
import signal
import sys

import pytest
import torch

from ..support import assert_same
from .scripts import HEAD, Outside, assert_survives_every_kill, start

TRAINING_CELL = """
for epoch in loop(range({epochs}), tick.folder, background=False):
    total = 0.0
    for x in loop(loader):
        activations = torch.randn(100_000)
        total += learn(x)
        {extra}
    last = total
    scheduler.step()
    log.append(total)
"""
SETUP_CELL = """
loader = DataLoader(data, 4, shuffle=True)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
left_over = (row for row in data)
next(left_over)
"""


@contextlib.contextmanager
def notebook(folder, monkeypatch):
    shells = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(folder.parent / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # The shell replaces it.
    shell = shells.InteractiveShell()
    shell.user_ns["tick"] = Outside(str(folder), None, {})

    def run(cell, raises=None):
        with contextlib.redirect_stdout(io.StringIO()):
            error = shell.run_cell(cell, store_history=True).error_in_exec
        if raises is None and error is not None:
            raise error
        assert raises is None or isinstance(error, raises)
        return shell.user_ns

    run(HEAD)
    run(SETUP_CELL)
    yield run
    shell.history_manager.end_session()


def outcome(names):
    return [names["log"], names["last"], [p.detach() for p in names["model"].parameters()]]


def test_a_notebook_goes_on_after_an_interrupt_a_longer_range_and_a_restart(tmp_path, monkeypatch):
    def cell(epochs, extra=""):
        return TRAINING_CELL.format(epochs=epochs, extra=extra)

    with notebook(tmp_path / "a", monkeypatch) as run:
        expected = outcome(run(cell(4)))
    with notebook(tmp_path / "b", monkeypatch) as run:
        run(cell(2, "tick.ticks == 5 and __import__('signal').raise_signal(2)"), raises=KeyboardInterrupt)
        run(cell(2))
        assert run(cell(3))["tick"].ticks == 9
    with notebook(tmp_path / "b", monkeypatch) as run:
        names = run(cell(3))
        assert names["last"] == expected[0][2] and not names["tick"].ticks
        assert_same(outcome(run(cell(4))), expected)
    assert all(file.stat().st_size < 100_000 for file in (tmp_path / "b").glob("*.safetensors"))


def test_what_a_cell_has_restored_is_saved_again_though_the_kernel_had_kept_it(tmp_path, monkeypatch):
    cell = "for i in loop(range({}), tick.folder):\n    warm = warm or i == 0\n    marks[i] = 1\n    i or log.append(7)"
    with notebook(tmp_path / "a", monkeypatch) as run:
        run("warm, marks = False, np.zeros(3)")
        run(cell.format(1))
        run(cell.format(2).replace("marks[i] = 1", "marks.sum()"))
    with notebook(tmp_path / "a", monkeypatch) as run:
        run("warm, marks = False, np.zeros(3)")
        names = run(cell.format(2))
    assert (names["warm"], names["log"], names["marks"].tolist()) == (True, [7], [1, 0, 0])


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_a_compiled_step(compiled, tmp_path):
    script = f"""
        def step(x):
            loss = (model(x) - 1).square().mean()
            loss.backward()
            return loss.detach()

        {compiled} = torch.compile({compiled}, backend="eager")
        for epoch in loop(range(2), RUN):
            for x in loop(data.split(6)):
                tick()
                log.append(step(x))
                optimizer.step()
                optimizer.zero_grad()
    """
    torch.compiler.reset()
    assert_survives_every_kill(script, tmp_path, stride=3)


EPISODES = """
rewards = []
for episode in loop(range(3), RUN):
    for t in loop(range(9)):
        tick()
        rewards.append(model(data[t]).sigmoid().log().sum())
        if t == 1:
            break
    optimizer.zero_grad()
    torch.stack(rewards).sum().backward()
    optimizer.step()
    rewards.clear()
"""
SUMMED_LOSSES = """
summed = 0
for step in loop(range(1, 7), RUN):
    tick()
    summed = summed + model(data).square().mean()
    if step % 2 == 0:
        summed.backward()
        optimizer.step()
        optimizer.zero_grad()
        summed = 0
"""


@pytest.mark.parametrize("script", [EPISODES, SUMMED_LOSSES], ids=["episodes", "summed losses"])
def test_a_save_waits_for_a_graph_that_is_still_to_be_backpropagated(script, tmp_path):
    assert_survives_every_kill(script, tmp_path)


def test_graphs_that_are_never_backpropagated_hold_up_one_save_only(tmp_path):
    script = "kept = []\nfor step in loop(range(6), RUN):\n    learn()\n    kept.append(model(data).exp())"
    start(script, tmp_path, keep_last=None)
    assert len(list(tmp_path.glob("*.safetensors"))) == 5


def test_a_gymnasium_environment_with_a_replay_buffer(tmp_path):
    pytest.importorskip("gymnasium")
    script = """
        import gymnasium
        envs = gymnasium.make_vec("CartPole-v1", 2, "sync", wrappers=[gymnasium.wrappers.NormalizeObservation])
        envs.action_space.seed(0)
        observation, buffer = envs.reset(seed=0)[0], collections.deque(maxlen=16)
        for step in loop(range(40), RUN):
            following, reward, *_ = envs.step(envs.action_space.sample())
            buffer.append((observation, reward))
            observation = following
            learn(torch.tensor(random.choice(buffer)[0][:, :2]))
    """
    assert_survives_every_kill(script, tmp_path, stride=15, every_steps=13)


def test_a_real_kill_in_the_middle_of_background_saves(tmp_path):
    script = """
        import os
        loader = DataLoader(data, 2, shuffle=True, num_workers=1)
        for epoch in loop(range(3), RUN):
            for x in loop(loader):
                log.append(learn(x))
                if tick.options["background"] and tick.ticks == 7:
                    os.killpg(0, 9)
    """

    def doomed():
        os.setpgid(0, 0)
        start(script, tmp_path / "a", background=True)

    for _ in range(2):
        process = multiprocessing.get_context("fork").Process(target=doomed)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    resumed = start(script, tmp_path / "a", every_steps=100)
    assert resumed.report.exact and resumed.ticks <= 8
    assert resumed.names["log"] == start(script, tmp_path / "b", every_steps=100).names["log"]
