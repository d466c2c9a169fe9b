"""A verdict shows no secret, and claims no more than the rehearsal has seen."""

import io
import json
import sys

import pytest
import torch

from resumable import ResumableState, ResumeWarning
from resumable._tools.rehearse.rehearsal import rehearse
from resumable.testing import assert_resumes

from .scripts import TRAINER
from .test_other_styles import COUNTED

TOKEN = "hf_" + "Zq" * 17
EXACT = COUNTED.edited(", torch.rand(1)", "", "saves_at % 4 == 0", "step % 4 == 3")


def test_exact_says_which_steps_it_covers(verdict_on):
    whole, part = verdict_on(EXACT), verdict_on(EXACT, steps=2)
    assert whole.reason == "Exact: resumed after step 4, steps 5 to 12 agree bit for bit."
    assert part.reason == "Exact: resumed after step 4, steps 5 to 6 agree bit for bit. No later step was compared."


def test_a_checkpoint_that_is_not_noticed_is_not_said_to_be_missing(verdict_on):
    in_c = "__import__('sqlite3').connect(sys.argv[1] + '/a.db').execute(f'create table t{step} (x)')"
    verdict = verdict_on(EXACT.edited("torch.save((model.state_dict(), step + 1, torch.get_rng_state()), path)", in_c))
    assert verdict.status == 2 and "a.db" in verdict.reason and "Give the script {dir}" not in str(verdict)


def test_a_lost_value_that_is_a_secret_is_hidden(verdict_on):
    script = EXACT.edited(
        "for step in",
        f"db_password, api_key, uses = 987650, 'Zq', {{'{TOKEN}': 0}}\nfor step in",
        "    saves_at += 1\n",
        f"    db_password += 1\n    api_key += 'Zq'\n    uses['{TOKEN}'] += 1\n",
        "model(torch.rand(2))",
        "model(torch.rand(2) * (db_password % 7) / len(api_key) * max(uses.values()))",
    )
    verdict = verdict_on(script, progress=(progress := io.StringIO()))
    told = verdict.as_failure() + json.dumps(verdict.as_json()) + progress.getvalue()
    assert "db_password" in told and "98765" not in told and "ZqZq" not in told, told


def test_nor_does_the_progress_show_one(verdict_on):
    late = f"    uses['{TOKEN}'] += step > 5\n    assert uses['{TOKEN}'] < 99\n"
    script = EXACT.edited("for step in", f"uses = {{'{TOKEN}': 0}}\nfor step in", "    saves_at += 1\n", late)
    verdict_on(script, progress=(progress := io.StringIO()))
    assert "had not changed" in progress.getvalue() and "ZqZq" not in progress.getvalue()


@pytest.mark.parametrize(
    "text", ["." * 275 + TOKEN, "-----BEGIN PRIVATE KEY-----\nZqZq\n-----END PRIVATE KEY-----"], ids=["cut", "lines"]
)
def test_nor_the_output_of_a_script_that_fails(text, project):
    verdict = rehearse([sys.executable, "-c", f"print({text!r}); raise SystemExit('no such layer')"])
    assert "<hidden>" in str(verdict) and "ZqZq" not in str(verdict) and "no such layer" in str(verdict)


def test_nor_a_failure_of_assert_resumes():
    def build():
        return ResumableState(model := torch.nn.Linear(1, 1), torch.optim.SGD(model.parameters(), 0.1), uses={TOKEN: 0})

    def step(state):
        state.uses[TOKEN] += next(numbers)

    numbers = iter(range(99))
    with pytest.warns(ResumeWarning, match="uses") as caught, pytest.raises(AssertionError, match="uses") as failure:
        assert_resumes(build, step)
    assert not any("ZqZq" in str(told) for told in (failure.value, *(warning.message for warning in caught)))


@pytest.mark.slow
def test_a_trainers_own_evaluation_loaders_are_no_cause(verdict_on):
    script = TRAINER.edited(
        *("in rows])", "in rows]).roll(self.batches, 1)"),
        *("= Weighted(", "= Trainer("),
        *("use_cpu=True", 'use_cpu=True, eval_strategy="steps", eval_steps=2'),
        *("train_dataset=rows", "train_dataset=rows, eval_dataset=rows"),
    )
    verdict = verdict_on(script)
    assert [cause.name for cause in verdict.causes] == ["trainer.data_collator.batches"], str(verdict)


@pytest.mark.slow
def test_a_script_that_has_the_plug_in_is_not_told_to_add_it(verdict_on):
    script = TRAINER.edited(
        *("class Weighted(Trainer)", "from resumable.transformers import *\nclass Weighted(ResumableTrainer)"),
        *("use_cpu=True", "use_cpu=True, save_only_model=True"),
    )
    verdict = verdict_on(script)
    assert verdict.verdict == "differs" and "ResumableTrainer, which" not in str(verdict)
