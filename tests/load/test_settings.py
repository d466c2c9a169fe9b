"""Changed settings and groups."""

import pytest
import torch
from torch.optim import lr_scheduler as lr

from resumable import ResumableState, ResumeWarning

from ..support import Net, kinds, train
from .schedules import SCHEDULES, build, rates, settings

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The epoch parameter")


def test_a_changed_setting_loses_to_the_checkpoint_until_code_is_preferred(path):
    saved = train(build(weight_decay=0.1))
    saved.optimizer.param_groups[0]["lr"] /= 2
    saved.save(path)
    state = build(weight_decay=0.3)
    with pytest.warns(ResumeWarning, match=r"weight_decay 0\.1 saved, 0\.3 here"):
        state.load(path)
    assert settings(state, "weight_decay") == [0.1, 0.1]
    state.save(path)
    state = build(weight_decay=0.3)
    state.load(path, prefer="code")
    assert settings(state, "weight_decay") == [0.3, 0.3] and settings(state, "lr") == [0.005, 0.01]
    state = build(rate=0.04, weight_decay=0.1)
    state.load(path, prefer="code")
    assert settings(state, "lr") == [0.04, 0.04]


def test_a_split_group_merges_three_ways(path):
    saved = train(build(layout=[("fc1", "head")]))
    saved.optimizer.param_groups[0]["lr"] = 0.002
    saved.save(path)
    model = Net()
    groups = [{"params": model.fc1.parameters(), "weight_decay": 0.0}, {"params": model.head.parameters(), "lr": 0.5}]
    state = ResumableState(model, torch.optim.AdamW(groups, lr=0.01))
    with pytest.warns(ResumeWarning, match="the one here is used"):
        state.load(path)
    assert settings(state, "lr") == [0.002, 0.5] and settings(state, "weight_decay") == [0.0, 0.01]


def test_a_rate_decayed_before_registration_is_no_conflict(path):
    trained = train(build())
    trained.optimizer.param_groups[0]["lr"] = 0.001
    ResumableState(trained.model, trained.optimizer).save(path)
    state = build()
    assert state.load(path).changes == [] and settings(state, "lr") == [0.001, 0.01]
    state.load(path, prefer="code")
    assert settings(state, "lr") == [0.01, 0.01]


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_state_made_only_to_save_resumes_without_alarm(name, path):
    saved, state = train(build(name, 20), 7), build(name, 20)
    ResumableState(saved.model, saved.optimizer, saved.scheduler).save(path)
    assert state.load(path).changes == []
    assert rates(state) == rates(saved)


def test_an_option_that_needs_more_state_can_be_switched_on(path):
    train(build(), 2).save(path)
    state = build(amsgrad=True)
    state.load(path, prefer="code")
    assert "max_exp_avg_sq" in train(state).optimizer.state[state.model.fc1.weight]


def test_prefer_checkpoint_keeps_a_rate_that_was_cut_by_hand(path):
    saved, state = train(build("Multiplicative"), 2), build("Multiplicative")
    for group in saved.optimizer.param_groups:
        group["lr"] /= 10
    train(saved).save(path)
    state.load(path, prefer="checkpoint")
    assert rates(state) == rates(saved)


def test_a_group_that_was_added_mid_run_keeps_its_rate(path):
    def grown(state):
        state.optimizer.add_param_group({"params": state.model.fc1.parameters(), "lr": 0.5})
        return state

    train(grown(train(build("MultiStep", layout=[("head",)]), 4))).save(path)
    state = grown(build("MultiStep", 13, layout=[("head",)]))
    assert state.load(path, prefer="code").changes == [] and settings(state, "lr") == [0.001, 0.5]
    state = grown(build("MultiStep", 14, layout=[("head",)]))
    state.load(path, prefer="code")
    assert settings(state, "lr") == [0.001, 0.5]


@pytest.mark.parametrize("rate", [0.01, 0.0001])
def test_plateaus_reductions_apply_to_the_rate_of_a_skipped_optimizer(rate, path):
    saved, state = build(), build(rate=rate)
    for either in (saved, state):
        either.plateau = lr.ReduceLROnPlateau(either.optimizer, patience=0)
    for loss in (1, 2):
        saved.plateau.step(loss)
    saved.save(path)
    state.load(path, skip=["optimizer"])
    assert settings(state, "lr") == pytest.approx([rate / 10] * 2)


class EpochScheduler:
    """In the manner of timm's: no base class, and its own name for the base rates."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.base_values = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]

    def state_dict(self):
        return {"base_values": self.base_values}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(("prefer", "base"), [("checkpoint", 0.01), ("code", 0.5)])
def test_base_rates_under_another_name_follow_the_rate_that_won(prefer, base, path):
    saved, state = build(), build(rate=0.5)
    for either in (saved, state):
        either.schedule = EpochScheduler(either.optimizer)
    saved.save(path)
    assert "schedule" not in kinds(state.load(path, prefer=prefer))
    assert state.schedule.base_values == settings(state, "lr") == [base, base]
