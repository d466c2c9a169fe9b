"""Torn and damaged folders, rotation, and saves that are cut off."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback

from resumable import CorruptError
from resumable.transformers import ResumableTrainer

from .jobs import Kill, Stop, fit, gpt2, stock, tokens

FILES = ["model.safetensors", "optimizer.pt", "resumable.state", "rng_state.pth", "scheduler.pt", "trainer_state.json"]
FIRST_IS_BEST = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": False}
FIRST_IS_BEST |= {"metric_for_best_model": "rank", "extra": {"compute_metrics": lambda _: {"rank": 1}}}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return folder, fit(folder).state


@pytest.fixture
def run(reference, tmp_path):
    """Checkpoints 3 and 4 of 6."""
    for name in "checkpoint-3", "checkpoint-4":
        shutil.copytree(reference[0] / name, tmp_path / name)
    return tmp_path


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 9 // 10] ^= 1
    path.write_bytes(data)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def dying(at_save, how=lambda: os.kill(os.getpid(), signal.SIGKILL)):
    """A trainer that fails in this one of its saves, when the weights are written and the optimizer is not."""

    class Dying(ResumableTrainer):
        saves = 0

        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)
            self.saves += 1
            if self.saves == at_save:
                how()

    return Dying


@pytest.mark.parametrize(
    ("harm", "name"), [*((flip, name) for name in FILES), (cut, FILES[0]), (cut, FILES[2]), (os.remove, FILES[1])]
)
@pytest.mark.sampled(2)
def test_a_damaged_folder_is_passed_over_with_a_warning(harm, name, run, reference):
    harm(run / "checkpoint-4" / name)
    resumed = fit(run, True)
    assert resumed.state == reference[1] and resumed.report.exact
    (warning,) = resumed.warned
    assert f"Resuming from {run}/checkpoint-3" in warning and f"checkpoint-4/{name}" in warning


def test_a_damaged_folder_that_is_named_is_an_error(run):
    flip(run / "checkpoint-4/optimizer.pt")
    with pytest.raises(CorruptError, match=r"optimizer\.pt fails its checksum"):
        fit(run, run / "checkpoint-4")


def test_a_runs_folder_means_its_newest_checkpoint(run):
    shutil.copy(run / "checkpoint-3/trainer_state.json", run)  # As `save_state` leaves one.
    assert f"{run}/checkpoint-4: Resumed exactly." in fit(run / "elsewhere", run).logged


def test_missing_ok_with_a_path_starts_anew_only_a_run_that_has_no_checkpoint(run):
    with pytest.raises(FileNotFoundError, match="checkpoint-40"):
        fit(run, run / "checkpoint-40", options={"missing_ok": True})
    assert not fit(run / "new", run / "new", options={"missing_ok": True}, max_steps=1).report.found


def test_a_run_never_starts_anew_over_damaged_checkpoints(run):
    for step in 3, 4:
        flip(run / f"checkpoint-{step}/model.safetensors")
    with pytest.raises(CorruptError, match="Every checkpoint"):
        fit(run, True, options={"missing_ok": True})


def test_no_checkpoint_is_an_error_unless_missing_ok(tmp_path, reference):
    with pytest.raises(ValueError, match="missing_ok"):
        fit(tmp_path, True)
    assert fit(tmp_path, cls=dying(at_save=1)) is None
    started = fit(tmp_path, True, options={"missing_ok": True}, seed=0)
    assert started.state == reference[1] and not started.report.found
    assert "checkpoint-1 was never written to its end" in started.warned[0]


@pytest.mark.parametrize(
    "harm",
    [lambda path: os.remove(path / FILES[5]), lambda path: cut(path / FILES[5]), lambda path: cut(path / FILES[1])],
)
def test_a_torn_stock_folder_is_passed_over(harm, tmp_path, reference):
    stock(tmp_path, callbacks=[Kill(2)])
    harm(tmp_path / "checkpoint-2")
    resumed = fit(tmp_path, True)
    assert resumed.state == reference[1] and "checkpoint-2" in resumed.warned[0]


def test_a_kill_in_a_save_costs_no_checkpoint_under_a_limit_of_one(tmp_path, reference):
    assert fit(tmp_path, cls=dying(at_save=3), save_total_limit=1) is None
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    assert fit(tmp_path, True, save_total_limit=1).state == reference[1]
    assert names(tmp_path) == ["checkpoint-6"]
    assert torch.load(tmp_path / "checkpoint-6/training_args.bin", weights_only=False).save_total_limit == 1


def test_later_steps_and_damaged_folders_do_not_count_in_rotation(run):
    shutil.copytree(run / "checkpoint-4", run / "checkpoint-8")
    for step in 4, 8:
        flip(run / f"checkpoint-{step}/model.safetensors")
    for step in 2, 9:
        (run / f"checkpoint-{step}").mkdir()
    (run / "checkpoint-9/checkpoint-is-incomplete.txt").touch()
    fit(run, True, save_total_limit=2, callbacks=[Kill(4)])
    assert names(run) == ["checkpoint-3", "checkpoint-4", "checkpoint-8"]


def test_a_folder_that_is_repaired_or_copied_in_late_is_kept_and_resumed(run, reference):
    shutil.copytree(reference[0] / "checkpoint-6", run / "checkpoint-6")
    flip(run / "checkpoint-6/optimizer.pt")

    class Repairs(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            shutil.copytree(reference[0] / "checkpoint-6", run / "checkpoint-6", dirs_exist_ok=True)

    fit(run, True, save_total_limit=1, callbacks=[Repairs(), Kill(5)])
    assert names(run) == ["checkpoint-5", "checkpoint-6"]
    assert any(f"{run}/checkpoint-6: Resumed" in line for line in fit(run, True).logged)


def test_files_that_no_load_needs_may_be_edited_or_deleted(tmp_path):
    setup = {"model": gpt2, "data": tokens}
    unbroken = fit(tmp_path, **setup)
    folder = tmp_path / "checkpoint-3"
    (folder / "config.json").write_text("{}")
    for name in "generation_config.json", "training_args.bin", "rng_state.pth", "scheduler.pt":
        (folder / name).unlink()
    resumed = fit(tmp_path, folder, **setup)
    assert resumed.state == unbroken.state and resumed.report.exact and not resumed.warned


class DropsOldOptimizers(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        Path(args.output_dir, f"checkpoint-{state.global_step - 1}/optimizer.pt").unlink(missing_ok=True)


@pytest.mark.parametrize("first", [ResumableTrainer, Trainer])
def test_the_best_model_and_the_limit_need_no_old_optimizer(first, tmp_path):
    setup = FIRST_IS_BEST | {"save_total_limit": 3}
    fit(tmp_path / "ours", cls=first, callbacks=[DropsOldOptimizers(), Kill(2)], **setup)
    ours = fit(tmp_path / "ours", True, callbacks=[DropsOldOptimizers()], **setup)
    assert ours.state == stock(tmp_path / "theirs", **setup).state
    assert names(tmp_path / "ours") == ["checkpoint-1", "checkpoint-5", "checkpoint-6"]


def test_the_advice_for_a_folder_without_its_optimizer_works(run):
    (run / "checkpoint-4/optimizer.pt").unlink()
    with pytest.raises(CorruptError, match=r"delete resumable\.state"):
        fit(run, run / "checkpoint-4")
    (run / "checkpoint-4/resumable.state").unlink()
    assert "[missing] optimizer" in str(fit(run, run / "checkpoint-4").report)


def test_a_kill_while_a_step_is_saved_again_leaves_the_earlier_save(run, reference):
    assert fit(run, run / "checkpoint-3", cls=dying(at_save=1)) is None
    shutil.rmtree(run / "checkpoint-3")
    assert fit(run, True, save_total_limit=1).state == reference[1]
    assert names(run) == ["checkpoint-6"]


def test_a_failed_save_puts_the_folder_back_as_it_was(run):
    def full():
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        fit(run, run / "checkpoint-3", cls=dying(1, full))
    assert names(run) == ["checkpoint-3", "checkpoint-4"]
    assert set(FILES) < set(names(run / "checkpoint-4"))


def test_steps_that_the_run_has_gone_back_behind_do_not_outrank_newer_saves(run, reference):
    fit(run, reference[0] / "checkpoint-1", callbacks=[Kill(2)])
    assert f"{run}/checkpoint-2: Resumed exactly." in fit(run, True).logged


def test_a_stopped_run_keeps_its_last_checkpoint_and_a_finished_one_only_the_best(tmp_path):
    setup = FIRST_IS_BEST | {"save_total_limit": 1}
    fit(tmp_path, callbacks=[Stop(4)], **setup)
    assert names(tmp_path) == ["checkpoint-1", "checkpoint-4"]
    assert "checkpoint-4" in fit(tmp_path, True, **setup).logged[-1]
    assert names(tmp_path) == ["checkpoint-1"]


def test_a_damaged_best_checkpoint_is_not_loaded_and_does_not_replace_the_last(tmp_path):
    setup = FIRST_IS_BEST | {"save_total_limit": 1}
    fit(tmp_path, callbacks=[Kill(3)], **setup)
    flip(tmp_path / "checkpoint-1/model.safetensors")
    resumed = fit(tmp_path, True, **setup)
    assert "keeps its last weights" in resumed.warned[0]
    assert "checkpoint-6" in names(tmp_path)
