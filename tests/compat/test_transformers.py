"""The Trainer's private names are where the plug-in expects them."""

import inspect
from pathlib import Path

import pytest

from resumable import UnsupportedError

transformers = pytest.importorskip("transformers")
from resumable._integrations.transformers import private as compat  # noqa: E402
from resumable.transformers import ResumableTrainer  # noqa: E402

from ..trainer.jobs import build, forked  # noqa: E402


@pytest.mark.parametrize("name", compat.OVERRIDDEN)
@pytest.mark.sampled(2)
def test_the_trainer_calls_each_hook_and_its_absence_is_a_clear_error(name, monkeypatch):
    compat.require_hooks()
    assert f"self.{name}" in inspect.getsource(transformers.Trainer)
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(UnsupportedError, match=f"transformers {transformers.__version__} has no Trainer.{name}"):
        ResumableTrainer()


def test_a_release_that_is_too_old_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(compat.transformers, "__version__", "4.56.2")
    with pytest.raises(UnsupportedError, match=r"needs transformers 4\.57 or later, and this is 4\.56\.2"):
        ResumableTrainer()


def test_a_hook_with_other_arguments_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", lambda self, trial, model: None)
    with pytest.raises(UnsupportedError, match=r"_save_checkpoint\(trial, model\)"):
        ResumableTrainer()


@pytest.mark.parametrize("private", [compat.BATCH_SIZE, compat.LOGGED_STEP, compat.TOTAL_LOSS], ids=lambda p: p.name)
def test_the_trainer_keeps_its_counts_under_these_names(private):
    assert f"self.{private.name} = " in inspect.getsource(transformers.Trainer)


def test_a_loop_that_finds_its_start_in_another_way_is_a_clear_error():
    with pytest.raises(UnsupportedError, match="finds the epoch to resume in another way"):
        compat.StepCount(3).plain()


def test_a_checkpoint_is_pushed_once_and_only_when_it_is_sealed(tmp_path):
    def work():
        trainer, sealed = build(tmp_path, max_steps=2), []
        trainer.args.push_to_hub = True  # Set earlier, it would make a repository.
        trainer._push_from_checkpoint = lambda folder: sealed.append(Path(folder, "resumable.state").exists())
        trainer.train()
        return sealed

    assert forked(work) == [[True, True]]
