"""A job that is killed in `on_save` or stopped by a callback, and what belongs to that job alone."""

import os
import random
import shutil
import signal
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainingArguments

from resumable.transformers import ResumableTrainer

from ..lightning import limits
from .jobs import Kill, Stop, cases, fit, forked, needs, train


class Uploads(TrainerCallback):
    def __init__(self, target):
        self.target = target

    def on_save(self, args, state, control, **kwargs):
        name = f"checkpoint-{state.global_step}"
        shutil.copytree(Path(args.output_dir, name), self.target / name, dirs_exist_ok=True)


class Shrinks(TrainerCallback):
    def on_save(self, *args, model, **kwargs):
        model.head.bias.data *= 0.5


def test_a_kill_inside_on_save_is_named(tmp_path):
    assert fit(tmp_path, callbacks=[Shrinks(), Kill(2)]) is None
    resumed = fit(tmp_path, True, callbacks=[Shrinks()])
    assert not resumed.report.exact and "callbacks/Shrinks/on_save" in resumed.warned[0]


@pytest.mark.slow
def test_a_copy_that_on_save_makes_is_named_unless_the_hook_is_ignored(tmp_path):
    setup = {"callbacks": [Uploads(tmp_path / "copies")]}
    unbroken = fit(tmp_path, **setup)
    assert not fit(tmp_path, tmp_path / "copies/checkpoint-5", **setup).report.exact
    assert str(fit(tmp_path, tmp_path / "checkpoint-5", **setup).report) == "Resumed exactly."
    resumed = fit(tmp_path, tmp_path / "copies/checkpoint-2", **setup, extra={"ignore": ["callbacks/Uploads/on_save"]})
    assert resumed.state == unbroken.state and str(resumed.report) == "Resumed exactly."


class GoodEnough(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        control.should_training_stop |= metrics["eval_loss"] < 100 and state.global_step == 2


class StopsAfterSaving(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == 2


STOPS = {"GoodEnough": GoodEnough(), "Stop": Stop(2), "StopsAfterSaving": StopsAfterSaving()}


@pytest.mark.parametrize("name", cases(STOPS, quick=["GoodEnough"]))
def test_the_first_line_names_the_callback_that_had_stopped_the_run(name, tmp_path):
    setup = {"callbacks": [STOPS[name]], "eval_strategy": "steps", "eval_steps": 2}
    assert fit(tmp_path, **setup).state["step"] == 2
    resumed = fit(tmp_path, True, **setup)
    assert resumed.state["step"] == 6 and f"callbacks/{name} had stopped the run" in str(resumed.report).split("\n")[0]
    assert resumed.report.exact == (name != "GoodEnough") == (not resumed.warned)


class LooksLikeClocks(TrainerCallback):
    def __init__(self, tokens):
        self.tokens = tokens

    def on_train_begin(self, *args, model, **kwargs):
        self.day, self.start_norm = datetime(2020, 1, 1), model.head.weight.norm().item()

    def on_step_end(self, *args, model, **kwargs):
        self.day, self.tokens = self.day + timedelta(1), self.tokens + 1000
        model.head.bias.data += (self.day.day + self.tokens % 7 + self.start_norm) / 100


class Listens(TrainerCallback):
    """Only one of its flags is the signal handler's."""

    def on_train_begin(self, *args, **kwargs):
        self.is_asked = self.is_warm = False
        signal.signal(signal.SIGUSR1, self.ask)

    def ask(self, *args):
        self.is_asked = True

    def on_step_end(self, args, state, control, model, **kwargs):
        self.is_warm |= state.global_step == 1
        model.head.bias.data += self.is_warm + self.is_asked


class WarmsUp(TrainerCallback):
    steps, began = 0, None

    def on_step_end(self, *args, **kwargs):
        self.steps += 1
        if self.steps == 1:
            self.began = time.time()
        assert time.time() >= self.began


def test_state_that_is_like_a_clock_or_beside_a_signals_flag_comes_back(tmp_path):
    setup = {"callbacks": [LooksLikeClocks(time.time() - 86400), Listens(), WarmsUp()]}
    unbroken = fit(tmp_path, **setup)
    resumed = fit(tmp_path, tmp_path / "checkpoint-4", **setup)
    assert resumed.state == unbroken.state and str(resumed.report) == "Resumed exactly."


class Signals(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 0:
            os.kill(os.getpid(), signal.SIGUSR1)


@pytest.mark.slow
def test_a_signals_flag_with_which_the_run_went_on_is_named(tmp_path):
    fit(tmp_path, callbacks=[Listens(), Signals(), Stop(4)])
    for step in 1, 4:
        report = fit(tmp_path / "next", tmp_path / f"checkpoint-{step}", callbacks=[Listens()]).report
        assert not report.exact and "callbacks/Listens/is_asked" in str(report)


class NotesTheSignal(TrainerCallback):
    number = None

    def on_train_begin(self, *args, **kwargs):
        signal.signal(signal.SIGUSR1, lambda number, frame: setattr(self, "number", number))

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= self.number is not None


class Deadline(TrainerCallback):
    def __init__(self, seconds):
        self.seconds = str(seconds)

    def on_train_begin(self, *args, **kwargs):
        self.end = time.monotonic() + float(self.seconds)

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= time.monotonic() > self.end


class StartsItsClockLate(Deadline):
    began, is_up = None, False
    on_train_begin = TrainerCallback.on_train_begin

    def on_step_begin(self, *args, **kwargs):
        self.began = self.began or time.time()

    def on_step_end(self, args, state, control, **kwargs):
        self.is_up |= time.time() >= self.began + float(self.seconds)
        control.should_training_stop |= self.is_up


TAKEN = []


class Stopwatch:
    def start(self):
        self.began = time.perf_counter_ns()


class HasHelpers(Deadline):
    """It checks that each of its three times is still the one that this job has taken."""

    def __init__(self, seconds):
        self.seconds, self.watch, self.times = str(seconds), Stopwatch(), {}

    def on_train_begin(self, *args, **kwargs):
        self.watch.start()
        self.times["start"] = time.time()
        self.set_deadline()
        TAKEN[:] = self.watch.began, self.times["start"], self.end

    def set_deadline(self):
        self.end = time.monotonic() + float(self.seconds)

    def on_step_end(self, args, state, control, **kwargs):
        assert [self.watch.began, self.times["start"], self.end] == TAKEN
        super().on_step_end(args, state, control)


LIMITS = {
    "helpers": ([HasHelpers(0)], [HasHelpers(3600)]),
    "signal": ([NotesTheSignal(), Signals()], [NotesTheSignal()]),
    "deadline": ([Deadline(0)], [Deadline(3600)]),
    "late clock": ([StartsItsClockLate(0)], [StartsItsClockLate(3600)]),
}


@pytest.mark.parametrize("name", cases(LIMITS, quick=["late clock"]))
def test_a_limit_of_one_job_does_not_stop_the_next(name, tmp_path):
    first, second = LIMITS[name]
    assert fit(tmp_path, callbacks=first).state["step"] == 1
    resumed = fit(tmp_path, True, callbacks=second)
    assert resumed.state["step"] == 6 and resumed.report.exact and not resumed.warned


class AsCallback(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        self.start()

    def on_step_end(self, args, state, control, model, **kwargs):
        control.should_training_stop |= self.step(state.global_step, model.head.bias.data)


def as_callback(kind):
    return type("Mine", (kind, AsCallback), {})()


@pytest.mark.parametrize("name", cases(limits.STOPS, quick=["a file"]))
def test_a_request_to_stop_ends_only_its_own_job(name, tmp_path):
    kind, verdict = limits.STOPS[name]
    with limits.job(stops_at=2):
        assert fit(tmp_path, callbacks=[as_callback(kind)]).state["step"] == 2
    resumed = fit(tmp_path, True, callbacks=[as_callback(kind)])
    assert resumed.state == fit(tmp_path / "unbroken", callbacks=[as_callback(kind)]).state
    assert str(resumed.report).split("\n")[0] == verdict and resumed.report.exact and not resumed.warned


@pytest.mark.slow
@pytest.mark.parametrize("kind", limits.TIMERS)
def test_a_killed_job_leaves_no_time_to_the_next(kind, tmp_path):
    fit(tmp_path, callbacks=[as_callback(kind)])
    with limits.later():
        resumed = fit(tmp_path, tmp_path / "checkpoint-2", callbacks=[as_callback(kind)])
    assert resumed.state["step"] == 6 and str(resumed.report) == "Resumed exactly."


@pytest.mark.slow
def test_a_signal_handler_is_the_users_own_again_afterwards(tmp_path):
    def work():
        train(tmp_path, callbacks=[callback := Listens()])
        return signal.getsignal(signal.SIGUSR1) == callback.ask

    assert forked(work) == [True]


class TellsTheOthers(limits.Counts):
    def step(self, step, bias):
        with limits.job(stops_at=None if dist.get_rank() else limits.WORLD["stops at"]):
            dist.broadcast(is_asked := torch.tensor(int(super().step(step, bias))), 0)
        return bool(is_asked)


@pytest.mark.slow
def test_a_flag_on_one_rank_costs_the_others_no_counter(tmp_path):
    def run(folder, resume=None):
        return forked(lambda: train(folder, resume, callbacks=[as_callback(TellsTheOthers)]), ranks=2)

    with limits.job(stops_at=2):
        assert run(tmp_path)[1].state["step"] == 2
    for resumed, unbroken in zip(run(tmp_path, True), run(tmp_path / "unbroken"), strict=True):
        assert resumed.state == unbroken.state and resumed.report.exact


class Obeys(limits.File, ResumableTrainer):
    def __init__(self, *args, **kwargs):
        ResumableTrainer.__init__(self, *args, **kwargs)
        self.is_asked, self.count = False, 0

    def training_step(self, model, *args, **kwargs):
        self.count += 1
        model.head.bias.data += self.count
        self.control.should_training_stop |= self.step(self.state.global_step + 1, None)
        return super().training_step(model, *args, **kwargs)


@pytest.mark.slow
def test_a_subclass_loses_its_flag_and_keeps_its_counter(tmp_path):
    with limits.job(stops_at=2):
        assert fit(tmp_path, cls=Obeys).state["step"] == 2
    resumed = fit(tmp_path, True, cls=Obeys)
    assert resumed.state == fit(tmp_path / "unbroken", cls=Obeys).state and resumed.report.exact


class ExitsAfterSaving(limits.File, TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        self.step(state.global_step, None)

    def on_save(self, *args, **kwargs):
        if self.is_asked:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_flag_on_which_on_save_exits_does_not_come_back(tmp_path):
    with limits.job(stops_at=2):
        assert fit(tmp_path, callbacks=[ExitsAfterSaving()]) is None
    assert fit(tmp_path, True, callbacks=[ExitsAfterSaving()]).state["step"] == 6


class SamplesElsewhere(ResumableTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.args.use_vllm = True  # As TRL's arguments have it.


@pytest.mark.slow
def test_the_random_state_of_vllm_is_named(tmp_path):
    fit(tmp_path, cls=SamplesElsewhere)
    report = fit(tmp_path, tmp_path / "checkpoint-5", cls=SamplesElsewhere).report
    assert not report.exact and "vLLM" in str(report)


class SeedsByTheClock(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        self.seed = self.began = time.time()

    def on_step_end(self, args, state, control, model, **kwargs):
        model.head.bias.data += self.draw(state.global_step)

    def draw(self, step):
        return hash((self.seed, step)) % 1000 / 1000


class SeedsByItsStart(SeedsByTheClock):
    def draw(self, step):
        return random.Random(self.began + step).random()


class AlsoLimitsByIt(SeedsByItsStart):
    def on_step_begin(self, args, state, control, **kwargs):
        control.should_training_stop |= time.time() > self.began + 3600


SEEDS = {"by its name": SeedsByTheClock, "by its use": SeedsByItsStart, "and a limit": AlsoLimitsByIt}


@pytest.mark.parametrize("name", cases(SEEDS, quick=["by its use"]))
def test_a_time_that_is_a_seed_comes_back_or_is_named(name, tmp_path):
    unbroken = fit(tmp_path, callbacks=[SEEDS[name]()])
    resumed = fit(tmp_path, tmp_path / "checkpoint-4", callbacks=[SEEDS[name]()])
    if name != "by its name":
        assert not resumed.report.exact and f"callbacks/{SEEDS[name].__name__}/began" in str(resumed.report)
    else:
        assert resumed.state == unbroken.state and str(resumed.report) == "Resumed exactly."


class ShrinksInEachHook(Shrinks):
    on_step_end = on_epoch_end = on_log = Shrinks.on_save


class PreemptedTrainer(ResumableTrainer):
    """Its just-in-time callback is told of the signal straight before this event of this step."""

    def __init__(self, *args, event, step, **kwargs):
        super().__init__(*args, **kwargs)
        (manager,) = (it.jit_manager for it in self.callback_handler.callbacks if hasattr(it, "jit_manager"))

        def request(args, state, *others, **kwargs):
            manager.is_checkpoint_requested = state.global_step == step

        setattr(signalled := TrainerCallback(), event, request)
        self.callback_handler.callbacks.insert(0, signalled)


PREEMPTIONS = {
    "a save is due": ("on_step_end", 2, {"save_steps": 2}),
    "none is due": ("on_step_end", 2, {"save_steps": 5}),
    "an evaluation is due": ("on_step_end", 2, {"save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}),
    "at a step's start": ("on_step_begin", 1, {"save_steps": 5}),
    "at the start of a step of two batches": ("on_step_begin", 1, {"save_steps": 5, "gradient_accumulation_steps": 2}),
    "before the update": ("on_pre_optimizer_step", 1, {"save_steps": 5}),
    "at an epoch's end": ("on_epoch_end", 3, {"save_strategy": "epoch"}),
    "at an epoch's end, with none due": ("on_epoch_end", 3, {"save_steps": 5}),
    "in an epoch's last step": ("on_step_end", 3, {"save_steps": 5}),
}


@needs(TrainingArguments, "enable_jit_checkpoint")
@pytest.mark.parametrize("name", cases(PREEMPTIONS, quick=["a save is due"]))
def test_a_just_in_time_save_neither_skips_a_hook_nor_adds_one(name, tmp_path):
    event, step, arguments = PREEMPTIONS[name]
    setup = {"callbacks": [ShrinksInEachHook()], "enable_jit_checkpoint": True, **arguments}
    assert fit(tmp_path, cls=PreemptedTrainer, extra={"event": event, "step": step}, **setup).state["step"] < 6
    resumed, unbroken = fit(tmp_path, True, **setup), fit(tmp_path / "unbroken", **setup)
    assert str(resumed.report) == "Resumed exactly."
    assert resumed.state == unbroken.state and resumed.history == unbroken.history


@needs(TrainingArguments, "enable_jit_checkpoint")
@pytest.mark.slow
def test_a_just_in_time_save_does_not_spoil_the_checkpoint_of_the_step_before(tmp_path):
    setup = {"enable_jit_checkpoint": True, "save_steps": 2}
    fit(tmp_path, cls=PreemptedTrainer, extra={"event": "on_step_begin", "step": 2}, **setup)
    assert str(fit(tmp_path / "next", tmp_path / "checkpoint-2", **setup).report) == "Resumed exactly."


class SavesAndStops(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if limits.is_due(state.global_step):
            control.should_save = control.should_training_stop = True


class SavesAndThenStops(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save |= limits.is_due(state.global_step)

    def on_save(self, args, state, control, **kwargs):
        control.should_training_stop |= limits.is_due(state.global_step)


@pytest.mark.parametrize(
    ("kind", "step", "is_exact"),
    [
        (SavesAndStops, 3, True),
        pytest.param(SavesAndStops, 2, True, marks=pytest.mark.slow),
        pytest.param(SavesAndThenStops, 3, False, marks=pytest.mark.slow),
    ],
)
def test_an_on_save_that_only_a_stop_has_caused_is_no_part_of_the_run(kind, step, is_exact, tmp_path):
    setup = {"callbacks": [kind(), Shrinks()], "save_steps": 2}
    with limits.job(stops_at=step):
        assert fit(tmp_path, **setup).state["step"] == step
    resumed = fit(tmp_path, True, **setup)
    assert resumed.state == fit(tmp_path / "unbroken", **setup).state and resumed.report.exact == is_exact
