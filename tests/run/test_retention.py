"""Properties of pruning, over seeded random histories of saves."""

import math
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from resumable._format.catalog import Checkpoint, Name
from resumable._run import retention
from resumable._run.retention import Best, Milestones, valid_ones


def surplus(checkpoints, keep_last, rules):
    return retention.Policy("", keep_last, rules).surplus(checkpoints)


@dataclass
class Policy:
    keep_last: int | None
    keep_best: str | None = None
    mode: str = "min"

    def rules(self):
        return [Best(self.keep_best, self.mode)] if self.keep_best else []

    def surplus(self, checkpoints):
        return surplus(checkpoints, self.keep_last, self.rules())

    def best(self, checkpoints):
        return next((best for rule in self.rules() for best in rule.keeps(valid_ones(checkpoints))), None)


seeded = settings(derandomize=True, max_examples=200, deadline=None)
scores = st.sampled_from([None, math.nan, math.inf, -math.inf]) | st.integers(-3, 3).map(float)
policies = st.builds(Policy, st.integers(1, 4), st.sampled_from([None, "loss"]), st.sampled_from(["min", "max"]))


@st.composite
def histories(draw, damage=False):
    saves = draw(st.lists(st.tuples(scores, st.booleans(), st.booleans(), st.integers(0, 12)), max_size=20))
    return [
        Checkpoint(
            Name(sequence, sum(save[-1] for save in saves[: sequence + 1]), "0123abcd"),
            {"metrics": {} if score is None else {"loss": score}, "finite": finite, "rules": []},
            damage and damaged,
        )
        for sequence, (score, finite, damaged, _) in enumerate(saves)
    ]


def kept(policy, checkpoints):
    surplus = policy.surplus(checkpoints)
    return [checkpoint for checkpoint in checkpoints if checkpoint not in surplus]


@seeded
@given(policies, histories())
def test_what_is_kept_is_the_newest_the_best_and_the_last_finite(policy, history):
    expected = set(history[-policy.keep_last :]) | set([c for c in history if c.finite][-1:])
    best = None
    for checkpoint in history if policy.keep_best else ():
        score = checkpoint.metrics.get("loss", math.nan) * (1 if policy.mode == "min" else -1)
        if math.isfinite(score) and (best is None or (not checkpoint.finite, score) < best[0]):
            best = (not checkpoint.finite, score), checkpoint
    assert set(kept(policy, history)) == expected | ({best[1]} if best else set())
    assert policy.best(history) == (best and best[1])


@seeded
@given(policies, histories())
def test_pruning_after_every_save_ends_like_pruning_once(policy, history):
    folder = []
    for checkpoint in history:
        folder = kept(policy, [*folder, checkpoint])
        assert len(folder) <= policy.keep_last + 2
    assert folder == kept(policy, history)


@seeded
@given(policies, histories(damage=True), st.randoms(use_true_random=False))
def test_the_order_of_a_listing_does_not_matter(policy, history, random):
    assert policy.surplus(random.sample(history, len(history))) == policy.surplus(history)


@seeded
@given(policies, histories(damage=True))
def test_a_damaged_checkpoint_never_displaces_a_sound_one(policy, history):
    valid = [checkpoint for checkpoint in history if not checkpoint.damaged]
    assert [checkpoint for checkpoint in kept(policy, history) if not checkpoint.damaged] == kept(policy, valid)


@seeded
@given(histories(damage=True))
def test_keep_last_none_keeps_all(history):
    assert Policy(None).surplus(history) == []


@seeded
@given(histories(damage=True), st.integers(1, 3), st.integers(1, 4))
def test_rules_that_are_combined_keep_what_each_keeps_alone(history, count, every):
    rules = [Best("loss", "min", count), Best("loss", "max"), Milestones(every)]
    each = [set(surplus(history, 1, [rule])) for rule in rules]
    assert set(surplus(history, 1, rules)) == set.intersection(*each)
