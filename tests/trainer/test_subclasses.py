"""A subclass's own ways to save and load."""

import json
from abc import ABC
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback

from resumable.transformers import ResumableMixin, ResumableTrainer

from .jobs import Kill, Net, build, fit, forked, stock


class KeepsAFile(Trainer):
    """Notes each of its loads in a file, with what `super()` had loaded by then."""

    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "own.json").write_text("7")

    def _note(self, *words):
        with open(Path(self.args.output_dir, "calls"), "a") as file:
            print(*words, file=file)

    def _load_from_checkpoint(self, checkpoint, model=None):
        super()._load_from_checkpoint(checkpoint, model)
        self._note("model", json.loads(Path(checkpoint, "own.json").read_text()))

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            self._note("optimizer", self.lr_scheduler.last_epoch)

    def _load_rng_state(self, checkpoint):
        super()._load_rng_state(checkpoint)
        self._note("rng")


class Heir(KeepsAFile):
    pass


class MixedIn(ResumableMixin, Heir):
    pass


class Further(MixedIn, ABC):
    pass


class OnTop(KeepsAFile, ResumableTrainer):
    pass


@pytest.mark.parametrize("cls", [Further, OnTop])
def test_its_load_methods_run_once_and_the_resume_is_exact(cls, tmp_path):
    unbroken = fit(tmp_path, cls=cls)
    swapped = lambda: Net(("second", "first"))  # noqa: E731  The stock loads would mix up its moments.
    resumed = fit(tmp_path, tmp_path / "checkpoint-2", cls=cls, model=swapped)
    assert (tmp_path / "calls").read_text().splitlines() == ["model 7", "optimizer 2", "rng"]
    assert resumed.state == unbroken.state and resumed.report.exact and not resumed.warned


class FreshOptimizer(Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        pass


class NewSchedule(Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint:
            self.lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)


@pytest.mark.parametrize(
    ("cls", "named"), [(FreshOptimizer, "optimizer: left to"), (NewSchedule, "scheduler: changed")]
)
def test_one_that_changes_the_run_does_so_as_under_the_stock_trainer(cls, named, tmp_path):
    fit(tmp_path, callbacks=[Kill(2)])
    checkpoint = str(tmp_path / "checkpoint-2")
    resumed = fit(tmp_path, checkpoint, cls=type("Mixed", (ResumableMixin, cls), {}))
    assert resumed.state == stock(tmp_path, checkpoint, cls=cls).state
    assert not resumed.report.exact and named in str(resumed.report)


class SavesOneLayer(Trainer):
    def _save_checkpoint(self, model, trial):
        if self.state.global_step % 2:
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            folder.mkdir(exist_ok=True)
            torch.save(model.head.state_dict(), folder / "head.pt")


def test_a_save_that_is_no_checkpoint_is_left_as_it_is(tmp_path):
    fit(tmp_path, cls=type("Mixed", (ResumableMixin, SavesOneLayer), {}), save_total_limit=2)
    files = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*"))
    assert files == ["checkpoint-3", "checkpoint-3/head.pt", "checkpoint-5", "checkpoint-5/head.pt"]


class SavesOtherWeights(TrainerCallback):
    """As one does that swaps in an average for each save."""

    def on_step_end(self, *args, model, **kwargs):
        model.head.bias.data += 1

    def on_save(self, *args, model, **kwargs):
        model.head.bias.data -= 1


def test_a_resume_has_what_on_save_changed_and_the_best_model_has_what_was_written(tmp_path):
    setup = {"callbacks": [SavesOtherWeights()], "eval_strategy": "steps", "eval_steps": 1}
    setup |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    unbroken = fit(tmp_path, **setup)
    assert unbroken.state == stock(tmp_path / "theirs", **setup).state
    resumed = fit(tmp_path, tmp_path / "checkpoint-2", **setup)
    assert (resumed.state, resumed.history) == (unbroken.state, unbroken.history) and resumed.report.exact


def test_callbacks_and_subclasses_see_the_real_loader(tmp_path):
    class Looks(TrainerCallback):
        def on_step_end(self, *args, train_dataloader, **kwargs):
            assert isinstance(train_dataloader, torch.utils.data.DataLoader)

    class Asks(ResumableTrainer):
        def create_optimizer(self, *args, **kwargs):
            assert isinstance(self.get_train_dataloader(), torch.utils.data.DataLoader)
            return super().create_optimizer(*args, **kwargs)

    def work():
        trainer = build(tmp_path, cls=Asks, extra={"callbacks": [Looks()]})
        trainer.train()
        return [name for name, value in vars(trainer).items() if hasattr(value, "__wrapped__")]

    assert forked(work) == [[]]
