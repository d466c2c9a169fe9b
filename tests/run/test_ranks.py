"""Runs with two real ranks, which need not be alike."""

import math
import os
import signal
import socket
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import resumable
from resumable import ResumableState, ResumeWarning, Run
from tests.distributed.jobs import build, gathered
from tests.support import assert_same, train


def ddp():
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    return ResumableState(model, torch.optim.SGD(model.parameters(), lr=0.1), process_group=dist.group.WORLD)


def uneven(folder, batches, options, signal_at=None):
    state = ddp()
    try:
        with Run(folder, state, keep_last=None, **options) as run:
            run.resume()
            while state.epoch < 2:
                with state.model.join():
                    for _ in range(batches[dist.get_rank()]):
                        state.optimizer.zero_grad()
                        state.model(torch.randn(4, 2)).square().mean().backward()
                        state.optimizer.step()
                        if state.step == signal_at:
                            os.kill(os.getpid(), signal.SIGTERM)
                        run.step()
                state.epoch += 1
                if not options or signal_at:
                    run.save()
    except SystemExit as stop:
        return stop.code, state.epoch
    return state.step, state.model.module.weight.tolist()


def all_uneven(folder):
    cases = {
        "epochs": ((3, 5), {}),
        "steps": ((3, 5), {"every_steps": 2, "verify": True}),
        "first is longer": ((5, 3), {"every_steps": 5}),
        "exit": ((3, 5), {"save_on_exit": True}),
    }
    outcomes = {name: uneven(folder / name, *case) for name, case in cases.items()}
    stopped = uneven(folder / "signal", (3, 5), {}, signal_at=3 if dist.get_rank() else None)
    return outcomes, stopped, uneven(folder / "signal", (3, 5), {})


def test_ranks_with_uneven_batches_step_and_save_under_join(ranks, tmp_path):
    (outcomes, stopped, _), (theirs, stopped_too, _) = results = ranks(2, all_uneven, tmp_path)
    saved = {name: [record.step for record in resumable.checkpoints(tmp_path / name)] for name in outcomes}
    assert saved == {"epochs": [3, 6], "steps": [2, 4, 6, 6], "first is longer": [6, 10], "exit": [6]}
    for name, (_, weight) in outcomes.items():
        assert resumable.read(tmp_path / name)["model"]["weight"].tolist() == weight == theirs[name][1]
    assert stopped == stopped_too == (128 + signal.SIGTERM, 1)
    assert [resumed for _, _, resumed in results] == [outcomes["epochs"], theirs["epochs"]]


def uneven_without_join(folder):
    with Run(folder, ResumableState(process_group=dist.group.WORLD), every_steps=2, keep_last=None) as run:
        for _ in range(3 + 2 * dist.get_rank()):
            run.step()
        path = run.save()
    state = ResumableState(process_group=dist.group.WORLD)
    state.load(folder)
    return path, state.step


def test_a_rank_that_has_no_steps_left_waits_for_the_others(ranks, tmp_path):
    results = ranks(2, uneven_without_join, tmp_path)
    assert results == [(resumable.checkpoints(tmp_path)[-1].path, step) for step in (3, 5)]


def folders(root):
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="same path"):
        Run(root / str(rank), ResumableState(process_group=dist.group.WORLD))
    paths = []
    for folder in root / "shared", root / str(rank):
        with Run(folder, ResumableState(mine=rank)) as run:
            paths.append(run.save())
        dist.barrier()
    assert Run(root / str(rank), ResumableState()).resume().exact

    socket.gethostname = lambda: f"host{rank}"
    with Run(f"memory://{root}", ResumableState()) as run, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")  # Each process has a store of its own there, like a disk on each host.
        for _ in range(5):
            run.save()
    dist.barrier()
    return paths, [str(warning.message) for warning in caught]


def test_a_rank_writes_a_folder_of_its_own_and_leaves_a_shared_one_to_rank_0(ranks, tmp_path):
    ((shared, own), silent), ((unwritten, other), (warning,)) = ranks(2, folders, tmp_path)
    assert [resumable.read(path)["mine"] for path in (shared, own, other)] == [0, 0, 1]
    assert unwritten is None and len(os.listdir(tmp_path / "shared")) == 1
    assert not silent and "no checkpoint shows there on this host" in warning


def scoring(folder):
    state = build("fsdp")
    with Run(folder, state, keep_last=1, keep_best="val", keep_every=3) as run:
        for score in [[5, 1], [2, 9], [4, 0], [3, 7], [6, 6]]:
            train(state).log(val=score[dist.get_rank()])
            run.save()
        finite = gathered(state)
        if dist.get_rank() == 1:
            state.model.fc1.weight.to_local().data.fill_(math.nan)
        state.step += 1
        run.save()
        run.rollback()
        assert_same(gathered(state), finite)
    again = build("fsdp", start=5)
    with pytest.warns(ResumeWarning, match="not finite"):
        assert again.load(folder).exact
    assert_same(gathered(again), finite)
    return run.best


def test_sharded_ranks_agree_on_the_best_and_on_what_is_finite(ranks, tmp_path):
    best = ranks(2, scoring, tmp_path)
    records = resumable.checkpoints(tmp_path)
    assert [(r.step, r.best, r.finite) for r in records] == [
        (2, True, True),
        (3, False, True),
        (5, False, True),
        (6, False, False),
    ]
    assert best == [records[0].path] * 2
    assert records[0].size == sum(file.stat().st_size for file in tmp_path.glob("*-step2-*/**/*") if file.is_file())


def crash_and_resume(folder, kind, leaky_rank):
    verdicts = []
    for _ in range(2):
        state = build(kind)
        state.note, count = 0, 0
        with (
            Run(folder, state, every_steps=4, save_on_exit=False, verify=True) as run,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", ResumeWarning)
            run.resume()
            while state.step < 7:
                train(state).step -= 1
                count += 1
                state.note = count * (dist.get_rank() == leaky_rank)
                run.step()
        verdicts.append(run.verified)
    return verdicts, [str(warning.message) for warning in caught if warning.category is ResumeWarning]


def verifying(folder):
    sound = [crash_and_resume(folder / kind, kind, None) for kind in ("ddp", "fsdp", "zero")]
    return sound, crash_and_resume(folder / "leaky", "ddp", 1)


def test_all_ranks_share_one_verdict(ranks, tmp_path):
    for sound, (verdicts, (warning,)) in ranks(2, verifying, tmp_path):
        assert sound == [([None, True], [])] * 3
        assert verdicts == [None, False] and "At step 5 these entries differ on rank 1: note." in warning


@pytest.mark.slow
def test_three_ranks_are_verified_although_ddp_rounds_its_first_step_differently(ranks, tmp_path):
    assert ranks(3, crash_and_resume, tmp_path, "ddp", None) == [([None, True], [])] * 3
