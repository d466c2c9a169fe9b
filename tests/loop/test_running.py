"""A loop as a `Run`: when it saves, how it stops, and what it refuses."""

import gc
import io
import logging
import os
import signal
import threading
import weakref

import pytest
import torch
from tqdm import tqdm

import resumable
from resumable import MismatchError, loop

from .scripts import HEAD, assert_same_result, start

NESTED = """
loader = DataLoader(data, 4, shuffle=True)
for epoch in loop(range(3), RUN):
    for x in loop(loader):
        learn(x)
        {}
"""


def steps_in(folder):
    return [record.step for record in resumable.checkpoints(folder)]


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


def handlers():
    return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]


def test_with_no_loop_running_it_just_iterates():
    loader = torch.utils.data.DataLoader(range(6), 2)
    wrapped = loop(loader)
    assert (len(wrapped), wrapped.dataset, wrapped.run, wrapped.report) == (3, range(6), None, None)
    assert [batch.tolist() for batch in wrapped] == [[0, 1], [2, 3], [4, 5]]
    assert not hasattr(loop(iter("ab")), "__len__")


def test_it_has_a_run_and_a_report_and_logs_one_line(tmp_path, caplog):
    def train(count):
        total = 0
        epochs = loop(range(count), tmp_path)
        for epoch in epochs:
            total += epoch
        return epochs, total

    first, _ = train(3)
    assert not first.report.found and first.run.latest == first.run.checkpoints[0]
    second, total = train(5)
    assert second.report.exact and total == 10
    tracking, resumed = (record.getMessage() for record in caplog.records if record.levelno == logging.INFO)
    assert "total" in tracking and "\n" not in tracking
    assert resumed.startswith("Resumed exactly.") and "\n" not in resumed


def test_the_scripts_objects_go_without_a_garbage_collection(tmp_path):
    def train(epochs):
        model, loader = torch.nn.Linear(1, 1), torch.utils.data.DataLoader(torch.ones(2, 1))
        for _ in loop(range(epochs), tmp_path, every_steps=1):
            for _, x in enumerate(loop(loader)):
                model(x)
        return weakref.ref(model), weakref.ref(loader)

    gc.disable()
    try:
        assert [reference() for epochs in (1, 2) for reference in train(epochs)] == [None] * 4
    finally:
        gc.enable()


def test_steps_are_the_iterations_that_ran_no_inner_loop(tmp_path):
    start(NESTED.format(""), tmp_path, every_steps=4, keep_last=None)
    assert steps_in(tmp_path) == [4, 8, 9]


def test_by_default_it_saves_every_ten_minutes(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for _ in loop(range(5), tmp_path, keep_last=None):
        now[0] += 250
    assert steps_in(tmp_path) == [3, 5]


@pytest.mark.parametrize(("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_finishes_the_iteration_and_saves(number, error, tmp_path):
    before = handlers()
    script = "import signal\n" + NESTED.format(f"if tick.ticks == 5: signal.raise_signal({int(number)})")
    with pytest.raises(error):
        start(script, tmp_path / "a", every_steps=100)
    assert steps_in(tmp_path / "a") == [5] and handlers() == before
    assert_same_result(start(script, tmp_path / "a"), start(NESTED.format(""), tmp_path / "b"))


def test_ctrl_c_in_the_iteration_that_breaks_still_stops_the_script(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        for _ in loop(range(3), tmp_path):
            signal.raise_signal(signal.SIGINT)
            break
        pytest.fail("the script has gone on")
    assert steps_in(tmp_path) == [1]


def test_an_exception_saves_nothing_finishes_the_write_and_restores_the_handlers(tmp_path):
    before = handlers()
    with pytest.raises(ZeroDivisionError):
        start(NESTED.format("1 / (tick.ticks - 5)"), tmp_path, every_steps=4, background=True)
    assert handlers() == before and [file.suffix for file in tmp_path.glob("*step*")] == [".safetensors"]
    assert steps_in(tmp_path) == [4]


def test_a_break_is_seen_though_a_bar_in_a_variable_keeps_the_iterator(tmp_path):
    before = handlers()
    bar = tqdm(enumerate(loop(range(5), tmp_path)), file=io.StringIO())
    for i, _ in bar:
        bar.set_postfix(i=i)
        if i == 2:
            break
    assert steps_in(tmp_path) == [3] and handlers() == before


def test_a_last_save_that_fails_after_a_break_raises(tmp_path):
    class Unwilling(torch.nn.Linear):
        def state_dict(self, *args, **kwargs):
            if self.bias.grad is not None:
                raise OSError("no state today")
            return super().state_dict(*args, **kwargs)

    model = Unwilling(1, 1)
    with pytest.raises(OSError, match="no state today"):
        for _ in loop(range(3), tmp_path):
            model(torch.ones(1)).backward()
            break
        model.zero_grad()


def test_a_save_that_the_body_asks_for_is_made_at_the_iterations_end(tmp_path):
    script = "steps = loop(range(4), RUN)\nfor i in steps:\n    i == 1 and steps.run.save()\n    learn()"
    start(script, tmp_path / "a", kill_at=3, every_steps=100)
    assert steps_in(tmp_path / "a") == [2]
    assert_same_result(start(script, tmp_path / "a"), start(script, tmp_path / "b"))


def test_keep_best_names_a_variable_whose_partial_sums_do_not_compete(tmp_path):
    script = """
        for epoch, score in loop(enumerate([5.0, 2.0, 4.0, 3.0]), RUN):
            learn()
            val_loss = 0.0
            for half in loop(range(2)):
                val_loss += score / 2
    """
    options = {"keep_best": "val_loss", "keep_last": 1, "every_steps": 100}
    start(script, tmp_path, kill_at=4, **options)
    start(script, tmp_path, **options)
    assert [(r.step, r.metrics.get("val_loss")) for r in resumable.checkpoints(tmp_path)] == [(4, 2.0), (8, None)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda folder: loop(range(3), every_steps=1), "no folder"),
        (lambda folder: loop(range(3), ""), "takes a folder"),
        (lambda folder: loop(folder, range(3)), "iterable first"),
        (lambda folder: loop(3, folder), r"range\(3\)"),
        (lambda folder: loop(range(3), folder, every_step=1), "every_step"),
        (lambda folder: loop(range(3), folder, resume_options={"renamed": {}}), "renamed"),
        (lambda folder: list(loop(range(3), folder, keep_best="absent")), "assigns none of that name"),
        (lambda folder: [loop(range(3), folder / "inner") for _ in loop(range(3), folder).__iter__()], "list"),
    ],
)
def test_a_wrong_call_is_refused_before_any_training(call, message, tmp_path):
    with pytest.raises((TypeError, ValueError, resumable.UnsupportedError), match=message):
        call(tmp_path / "run")
    assert not files_in(tmp_path / "run")


def test_an_inner_loop_takes_no_folder(tmp_path):
    with pytest.raises(TypeError, match="takes only its iterable"):
        start("for epoch in loop(range(2), RUN):\n    for i in loop(range(2), RUN): learn()", tmp_path, kill_at=1)


def test_a_folder_that_cannot_be_written_is_refused_before_any_training(tmp_path):
    before = handlers()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        start(NESTED.format(""), tmp_path / "file" / "run", kill_at=1)
    assert handlers() == before


@pytest.mark.parametrize("other", ["another model", "another size", "no model", "a Run"])
def test_a_checkpoint_of_another_script_is_refused_and_changes_nothing(other, tmp_path):
    if other == "a Run":
        resumable.Run(tmp_path, resumable.ResumableState(start("", tmp_path).names["model"]), background=False).save()
    elif other == "no model":
        start(
            "count = 0\nfor i in loop('ab', RUN):\n    count += 1",
            tmp_path,
            head="from resumable import loop\n",
            tail="",
        )
    else:
        head = (
            HEAD.replace("model", "net")
            if other == "another model"
            else HEAD.replace("4), nn", "4), nn.Linear(4, 4), nn")
        )
        start(NESTED.format(""), tmp_path, kill_at=5, head=head)
    files, before = files_in(tmp_path), handlers()
    script = "first = copy.deepcopy(model.state_dict())\ntry:\n    for epoch in loop(range(3), RUN): learn()\n"
    script += "except resumable.MismatchError as error:\n    log += [error, first]"
    refused = start(script, tmp_path)
    error, first = refused.names["log"]
    assert isinstance(error, MismatchError) and not refused.ticks
    assert all(map(torch.equal, first.values(), refused.names["model"].state_dict().values()))
    assert files_in(tmp_path) == files and handlers() == before


def test_skipping_the_loop_starts_it_anew_from_the_saved_weights(tmp_path):
    first = start(NESTED.format(""), tmp_path)
    again = start("for i in loop(range(2), RUN):\n    tick()", tmp_path, resume_options={"skip": ["loop"]})
    assert again.ticks == 2 and torch.equal(again.names["model"][0].weight, first.names["model"][0].weight)


def test_loops_in_other_threads_and_in_forked_children_just_iterate(tmp_path):
    def count(into):
        for i in loop(range(3)):
            into.append(i)

    for _ in loop(range(1), tmp_path, every_steps=1, keep_last=None):
        seen = []
        thread = threading.Thread(target=count, args=(seen,))
        thread.start()
        thread.join()
        if not (child := os.fork()):
            count([])
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0 and seen == [0, 1, 2]
    assert steps_in(tmp_path) == [1]


def test_the_logged_report_waits_for_the_loaders_check_of_its_epoch(tmp_path, caplog):
    script = """
        class Lines(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(data + {})

        for epoch in loop(range(2), RUN):
            for x in loop(DataLoader(Lines(), 3)):
                learn(x)
    """
    start(script.format(0), tmp_path, kill_at=3)
    resumed = start(script.format(1), tmp_path)
    assert not resumed.report.exact and "does not serve the data" in str(resumed.report)
    assert caplog.messages[-1].startswith("Resumed, but not exactly")


VALIDATES_FIRST = """
    def train():
        for x in loop(DataLoader(data, 4, shuffle=True)):
            learn(x)

    for epoch, score in loop(enumerate([5.0, 4.0, 2.0, 3.0]), RUN):
        val_loss = score
        log.append(model[0].weight.tolist())
        train()
"""


@pytest.mark.parametrize("kill_at", [None, 7, 8])
def test_keep_best_keeps_the_weights_that_were_scored_before_the_epochs_training(kill_at, tmp_path):
    options = {"keep_best": "val_loss", "keep_last": 1, "every_steps": 100 if kill_at != 8 else 1}
    start(VALIDATES_FIRST, tmp_path / "a", kill_at=kill_at, **options)
    resumed = start(VALIDATES_FIRST, tmp_path / "a", **options)
    (best,) = (record for record in resumable.checkpoints(tmp_path / "a") if record.metrics.get("val_loss") == 2)
    assert resumable.read(best)["model"]["0.weight"].tolist() == resumed.names["log"][2]
    assert resumed.report.exact and not resumed.warnings
    assert_same_result(resumed, start(VALIDATES_FIRST, tmp_path / "b"))


def test_iterators_that_only_locals_could_read_are_no_state(tmp_path):
    script = """
        def main():
            loader = DataLoader(data, 4, shuffle=True)
            for epoch in loop(range(2), RUN):
                batches = iter(loader)
                for x in loop(batches):
                    learn(x)
            log.append(locals()["epoch"])

        main()
    """
    start(script, tmp_path / "a", kill_at=3)
    resumed = start(script, tmp_path / "a")
    assert resumed.report.exact and not resumed.warnings
    assert_same_result(resumed, start(script, tmp_path / "b"))


@pytest.mark.parametrize(
    "statement",
    [
        'learn(next(locals()["train" + "_batches"]))',
        "for x in locals()[f\"{'train'}_batches\"]: learn(x); break",
        'for x in eval("train_batches"): learn(x); break',
    ],
)
def test_one_whose_items_are_taken_through_locals_is_named(statement, tmp_path):
    script = f"""
        def main():
            train_batches = (x for x in data.split(1))
            for step in loop(range(4), RUN):
                {statement}

        main()
    """
    assert "train_batches" in str(start(script, tmp_path, kill_at=3).warnings)
