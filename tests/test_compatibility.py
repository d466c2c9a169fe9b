"""Programs and checkpoints from a release keep working. Add to what is pinned here; change none of it."""

import dataclasses
import inspect
import operator
import shutil

import pytest
import safetensors.torch
import torch

import resumable
import resumable.testing
from resumable import Run

from . import frozen
from .support import ROOT, assert_same, kinds

SIGNATURES = {
    "ResumableState": (
        "(model=None, optimizer=None, scheduler=None, *, metrics=None, config=None, process_group=None, **entries)"
    ),
    "ResumableState.check": "(device=None)",
    "ResumableState.load": (
        "(path, *, strict=True, rename=None, resize=(), skip=(), only=None, prefer='auto', order=None,"
        " missing_ok=False, dry_run=False, storage_options=None)"
    ),
    "ResumableState.load_state_dict": "(state_dict, **options)",
    "ResumableState.log": "(**values)",
    "ResumableState.save": "(path, *, background=False, durable=True, grads=None, ignore=(), storage_options=None)",
    "ResumableState.state_dict": "()",
    "ResumableState.wait": "()",
    "Run": (
        "(directory, state, *, keep_last=3, keep_best=None, mode=None, every_steps=None, every_seconds=None,"
        " background=True, grads=None, storage_options=None, best_k=1, keep_every=None, save_on_exit=None,"
        " verify=False, ignore=())"
    ),
    "loop": "(iterable, directory=None, *, ignore=(), resume_options=None, **run_options)",
    "Run.rollback": "(**options)",
    "checkpoints": "(folder, *, storage_options=None)",
    "history": "(source, *, storage_options=None)",
    "Run.resume": "(*, init=None, **options)",
    "Run.save": "()",
    "Run.step": "()",
    "ResumableLoader": "(dataloader)",
    "ResumableLoader.forever": "()",
    "ResumableLoader.load_state_dict": "(state)",
    "ResumableLoader.set_epoch": "(epoch)",
    "ResumableLoader.state_dict": "()",
    "read": "(path, *, only=None, storage_options=None)",
    "register": "(cls, *, get_state, set_state)",
    "export": "(source, destination, *, entry=None, dtype=None, storage_options=None)",
    "average": "(sources, destination, *, entry=None, storage_options=None)",
    "trainable": "(model)",
    "optimizer_state_dict": "(optimizer, model)",
    "load_optimizer_state_dict": "(optimizer, saved, model, *, order=None)",
    "testing.assert_command_resumes": "(command, *, resume=(), after=None, steps=None, allow=())",
    "testing.assert_resumes": "(build, step, *, steps=6, stops=(2, 4))",
}


def shown(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert shown(operator.attrgetter(name)(resumable)) == SIGNATURES[name]


def test_public_names():
    errors = {"CheckpointError", "CorruptError", "MismatchError", "UnsupportedError", "ResumeWarning"}
    records = {
        "LoadReport": ["found", "exact", "changes"],
        "Change": ["kind", "entry", "name", "detail"],
        "CheckpointRecord": ["path", "step", "epoch", "metrics", "finite", "best", "size"],
        "Finding": ["kind", "name", "detail"],
    }
    assert set(resumable.__all__) == {*errors, *records, *(n for n in SIGNATURES if "." not in n), "__version__"}
    assert {name: [f.name for f in dataclasses.fields(getattr(resumable, name))] for name in records} == records
    properties = {"Run.checkpoints", "Run.latest", "Run.best", "Run.verified", "ResumableLoader.position"}
    classes = (resumable.ResumableState, resumable.Run, resumable.ResumableLoader)
    members = {f"{cls.__name__}.{name}" for cls in classes for name in dir(cls) if not name.startswith("_")}
    assert members == {*properties, *(name for name in SIGNATURES if "." in name and "testing" not in name)}


@pytest.mark.parametrize("name", ["single", "run", "sharded"])
def test_a_checkpoint_of_format_version_1_resumes_whole(name, tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/v1", tmp_path / "v1")
    state = frozen.build()
    if name == "run":
        run = Run(folder / name, state, keep_best="loss")
        report = run.resume()
        assert run.best == run.latest
    else:
        report = state.load(folder / name)
    assert kinds(report) <= {"version", "added", *(("world-size", "rank") if name == "sharded" else ())}
    expected = safetensors.torch.load_file(folder / f"{name}.expected")
    rest = expected.pop("rest")
    assert_same(frozen.tensors(state), expected)
    assert_same(state["values"], frozen.values())
    assert_same(torch.stack(list(frozen.advance(state))), rest)
    assert state.step == state.scheduler.last_epoch == 8
