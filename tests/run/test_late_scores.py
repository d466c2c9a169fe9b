"""A value of `keep_best` that is logged after the save of the weights that it is for."""

from pathlib import Path

import pytest
import torch.distributed as dist

import resumable
from resumable import ResumableState, Run

from .small import full_disk, learn, small
from .test_scores import scores

LOSSES = {3: 5.0, 6: 1.0, 9: 4.0, 12: 3.0, 15: 2.0}
OPTIONS = {"every_steps": 3, "keep_last": 1, "keep_best": "loss"}


class Killed(Exception):
    pass


def train(folder, *, killed_at=None, logs=True, process_group=None, **options):
    with Run(folder, state := small(process_group=process_group), **OPTIONS | options) as run:
        run.resume()
        while state.step < 16:
            learn(state)
            run.step()
            if state.step == killed_at:
                raise Killed
            if logs and state.step in LOSSES:
                state.log(loss=LOSSES[state.step])
    return run


@pytest.mark.parametrize("background", [False, True, "overlap"])
@pytest.mark.parametrize("killed_at", [None, 7, 10])
def test_it_counts_for_that_checkpoint_also_across_a_restart(tmp_path, background, killed_at):
    if killed_at:
        with pytest.raises(Killed):
            train(tmp_path, killed_at=killed_at, background=background)
    run = train(tmp_path, background=background)
    assert scores(tmp_path) == [(6, 1.0), (16, None)] and run.best == run.checkpoints[0]


def test_on_s3(server, bucket):
    url, storage = f"{bucket}/run", {"storage_options": server.options}
    with pytest.raises(Killed):
        train(url, killed_at=7, **storage)
    train(url, **storage)
    assert [(record.step, record.best) for record in resumable.checkpoints(url, **storage)] == [(6, True), (16, False)]


def logging_on_the_first_rank(folder):
    return train(folder, logs=dist.get_rank() == 0, process_group=dist.group.WORLD).best


@pytest.mark.slow
def test_one_rank_may_log_it_alone(ranks, tmp_path):
    assert len(set(ranks(2, logging_on_the_first_rank, tmp_path))) == 1
    assert scores(tmp_path) == [(6, 1.0), (16, None)]


def test_only_one_of_the_best_values_brings_a_save_forward(tmp_path):
    train(tmp_path, keep_last=None)
    assert scores(tmp_path) == sorted([*LOSSES.items(), (4, None), (7, None), (16, None)])


def test_a_value_after_every_step_does_not_save_at_every_step(tmp_path):
    with Run(tmp_path, state := small(), every_steps=4, keep_last=None, keep_best="loss", save_on_exit=False) as run:
        for _ in range(9):
            learn(state)
            run.step()
            state.log(loss=-state.step)
    assert scores(tmp_path) == [(4, -4), (5, -5), (8, -8), (9, None)]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("save 2 learn epoch 1 learn epoch save", [2, None]),
        ("save 2 save learn epoch save", [None, 2, None]),
        ("1 save 2 learn epoch save", [1, None]),
        ("save learn 1 learn epoch save", [None, None]),
        ("save 2", [None, 2]),
        ("save 2 failed learn epoch save", [2, None]),
        ("save learn resume 2 learn epoch save", [2, None]),
        ("save learn partly 2 learn epoch save", [None, None]),
        ("save 2 learn resume learn epoch save", [2, None]),
        ("save learn save back 2 learn epoch save", [None, None, None]),
    ],
)
def test_it_counts_once_and_only_for_the_same_weights(tmp_path, calls, expected):
    def failed():
        with full_disk(), pytest.raises(OSError, match="No space"):
            run.save()

    with Run(tmp_path, state := small(), keep_last=None, keep_best="loss", background=False) as run:
        actions = {
            "learn": lambda: learn(state),
            "save": run.save,
            "failed": failed,
            "epoch": lambda: setattr(state, "epoch", state.epoch + 1),
            "resume": run.resume,
            "partly": lambda: run.resume(skip=["head.*"]),
            "back": lambda: state.load(run.checkpoints[0]),
        }
        for call in calls.split():
            state.log(loss=int(call)) if call.isdigit() else actions[call]()
    assert [score for _, score in scores(tmp_path)] == expected


def test_each_later_checkpoint_notes_it(tmp_path):
    run = train(tmp_path, keep_last=2)
    Path(run.latest).write_bytes(b"damaged")
    assert [record.step for record in resumable.checkpoints(tmp_path) if record.best] == [6]


@pytest.mark.parametrize(("every", "expected"), [(2, [(2, 1.0), (3, None)]), (1, [(1, None), (2, None), (3, 1.0)])])
def test_where_steps_cannot_be_seen_the_save_that_it_causes_does_not_take_it(tmp_path, every, expected):
    with Run(tmp_path, ResumableState(), every_steps=every, keep_best="loss") as run:
        run.step()
        run.step()
        run.state.log(loss=1.0)
        run.step()
    assert scores(tmp_path) == expected
