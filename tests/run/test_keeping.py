"""What a folder keeps, over many runs with changing arguments."""

import math
import os
import random
import signal
import socket
import traceback
from unittest import mock

import pytest

import resumable
from resumable import ResumableState, Run
from resumable._storage.base import Temporary


def score(folder, values, **options):
    state = ResumableState()
    with Run(folder, state, **{"keep_last": 1, **options}) as run:
        run.resume()
        for value in values:
            state.step += 1
            state.log(val=value)
            run.save()
    return run


def steps(folder):
    return [record.step for record in resumable.checkpoints(folder)]


@pytest.mark.parametrize(("mode", "kept"), [("min", [2, 4, 6]), ("max", [1, 5, 6])])
def test_best_k_keeps_that_many(tmp_path, mode, kept):
    run = score(tmp_path, [9, 1, 5, 2, 8, 6], keep_best="val", best_k=2, mode=mode)
    assert steps(tmp_path) == kept
    assert resumable.read(run.best)["step"] == kept[0]


def test_a_run_that_leaves_the_rules_out_goes_on_by_them(tmp_path):
    score(tmp_path, [1, 9, 8, 2, 3], keep_best="val", mode="max", best_k=2, keep_every=4)
    run = score(tmp_path, [1, 10, 1, 1, 1])
    assert steps(tmp_path) == [2, 4, 7, 8, 10]
    assert resumable.read(run.best)["step"] == 7


def test_a_new_interval_ends_the_old_one_but_keeps_its_milestones(tmp_path):
    score(tmp_path, range(5), keep_every=2)
    score(tmp_path, range(6), keep_every=5)
    score(tmp_path, range(2))
    assert steps(tmp_path) == [2, 4, 5, 10, 13]


def test_the_rules_outlast_damage_to_the_newest_checkpoint(tmp_path):
    run = score(tmp_path, [1, 2, 3], keep_best="val", keep_last=2)
    os.truncate(run.latest, 100)
    with pytest.warns(resumable.ResumeWarning, match="damaged"):
        score(tmp_path, [4, 5])
    assert steps(tmp_path) == [1, 4]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"best_k": 2}, "needs a metric"),
        ({"best_k": 0, "keep_best": "val"}, "best_k must be a positive integer;"),
        ({"best_k": None, "keep_best": "val"}, "best_k must be a positive integer;"),
        ({"keep_every": 0.5}, "keep_every must be a positive integer"),
    ],
)
def test_wrong_rules_are_refused(tmp_path, options, text):
    with pytest.raises((ValueError, TypeError), match=text):
        Run(tmp_path, ResumableState(), **options)


def session(folder, options, saves, kill_at):
    """In a forked child, which is killed at its `kill_at`th rename or delete. Gives what it has committed."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        countdown = iter(range(kill_at, -(10**6), -1))

        def fatal(function):
            def call(*arguments, **keywords):
                if next(countdown) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                function(*arguments, **keywords)
                if "ckpt-" in os.path.basename(arguments[-1]) and len(arguments) == 2:
                    os.write(writer, f"{os.path.basename(arguments[1])} ".encode())

            return call

        try:
            os.replace, os.unlink = fatal(os.replace), fatal(os.unlink)
            state = ResumableState()
            with Run(folder, state, background=False, ignore="countdown", **options) as run:
                run.resume()
                for metrics in saves:
                    state.step += 1
                    state.log(**metrics)
                    run.save()
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader) as pipe:
        committed = pipe.read().split()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
    return committed


@pytest.mark.filterwarnings("ignore:Checkpoints are being pruned, but none has competed")  # Some log no finite score.
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))])
@pytest.mark.sampled(2)
def test_saves_kills_and_reopenings_never_lose_what_a_rule_kept(tmp_path, seed):
    chance, logged, milestones, contests, kills = random.Random(seed), {}, set(), {}, 0
    expected = set()
    for _ in range(10):
        options = {"keep_last": chance.choice([1, 2, 3]), "keep_every": chance.choice([None, None, 3, 4])}
        if chance.random() < 0.5:
            options |= {"keep_best": chance.choice("ab"), "mode": chance.choice(["min", "max"])}
            options["best_k"] = chance.choice([1, 1, 2])
        saves = [{name: chance.choice([math.nan, *range(9)]) for name in chance.sample("ab", 1)} for _ in range(4)]
        before = {name for name in os.listdir(tmp_path) if name in logged}
        committed = session(tmp_path, options, saves, kill_at=chance.randrange(14))
        kills += len(committed) < len(saves)
        if not committed:
            assert expected <= set(os.listdir(tmp_path))
            continue
        logged |= dict(zip(committed, saves, strict=False))
        if every := options["keep_every"]:
            milestones |= {name for name in {*before, *committed} if int(name.split("-")[2][4:]) % every == 0}
        if "keep_best" in options:
            contests.setdefault((options["keep_best"], options["mode"], options["best_k"]), set()).update(before)
        expected = {*milestones, committed[-1]}
        for (metric, mode, count), rivals in contests.items():
            rivals.update(committed)
            scores = {name: logged[name].get(metric, math.nan) * (1 if mode == "min" else -1) for name in rivals}
            expected.update(
                sorted((n for n in rivals if not math.isnan(scores[n])), key=lambda n: (scores[n], n))[:count]
            )
        assert expected <= set(os.listdir(tmp_path))
    assert kills and (contests or milestones) and len(resumable.checkpoints(tmp_path)) < len(logged)


@pytest.mark.parametrize(
    ("host", "saves_survived"), [(socket.gethostname(), 0), ("elsewhere", 1)], ids=["here", "away"]
)
def test_another_hosts_unfinished_files_are_left_until_it_has_had_time_to_stop(tmp_path, host, saves_survived):
    """No lock on them is seen, as on a cluster filesystem whose locks hold on one host only."""
    name = "ckpt-000001-step5-0123abcd.safetensors"
    with mock.patch("socket.gethostname", lambda: host):
        files = [tmp_path / Temporary.of(name).new_name(), tmp_path / name / Temporary.of("current.json").new_name()]
    files[1].parent.mkdir()
    for file in files:
        file.touch()
    with Run(tmp_path, ResumableState(), background=False) as run:
        for saves in 1, 2:
            run.save()
            assert [file.exists() for file in files] == [saves <= saves_survived] * 2
    assert len(os.listdir(tmp_path)) == 2
