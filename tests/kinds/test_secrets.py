"""Tokens and passwords in entries of plain data."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from resumable import ResumableState

OLD, NEW = "first-s3cr3t", "second-s3cr3t"


@dataclass
class Arguments:
    hf_token: str | None
    rate: float = 0.1


@dataclass(frozen=True)
class Frozen:
    password: str | None


HOLDERS = {
    "namespace": lambda secret: Namespace(hf_token=secret, rate=0.1),
    "dict": lambda secret: {"wandb": {"api_key": secret}, "rate": 0.1},
    "dataclass": Arguments,
    "frozen": lambda secret: (Frozen(secret), 1),
    "command line": lambda secret: ["train.py", "--token", secret],
    "url": lambda secret: {"database": f"postgres://me:{secret}@db/runs"},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_an_unchanged_secret_is_not_stored_and_the_live_one_stays(holder, path):
    saved = ResumableState(args=holder(OLD), api_key=OLD)
    saved.save(path)
    assert OLD.encode() not in path.read_bytes()
    assert saved.args == holder(OLD)

    state = ResumableState(args=holder(NEW), api_key=NEW)
    assert str(state.load(path)).strip() == "Resumed exactly."
    assert (state.args, state.api_key) == (holder(NEW), NEW)
    state.save(path)
    assert NEW.encode() not in path.read_bytes()


def test_the_rest_is_restored_and_an_unset_secret_stays_unset(path):
    saved = ResumableState(args=Arguments(OLD))
    saved.args.rate = 0.5
    saved.save(path)
    args = Arguments(None)
    assert ResumableState(args=args).load(path).exact
    assert args == Arguments(None, 0.5)


def test_a_secret_beside_a_module_is_not_stored(path):
    ResumableState(parts={"net": torch.nn.Linear(1, 1), "hf_token": OLD}).save(path)
    assert OLD.encode() not in path.read_bytes()
    parts = {"net": torch.nn.Linear(1, 1), "hf_token": NEW}
    assert ResumableState(parts=parts).load(path).exact
    assert parts["hf_token"] == NEW


def test_what_training_sets_is_restored_whatever_its_name(path):
    saved = ResumableState(cursor={"page_token": "one"}, words={"secret": 0, "password": 1})
    saved.cursor["page_token"] = "two"
    saved.save(path)
    saved.last_token = "three"
    saved.save(path)
    state = ResumableState(cursor={"page_token": "one"}, words={"secret": 1, "password": 0})
    assert state.load(path).exact
    assert (state.cursor, state.words) == ({"page_token": "two"}, {"secret": 0, "password": 1})
    assert state.last_token == "three"


def test_a_secret_that_the_code_lacks_is_named_and_stays_hidden_in_later_saves(path):
    ResumableState(args=Namespace(hf_token=OLD)).save(path)
    adopter = ResumableState()
    report = adopter.load(path)
    assert not report.exact and "args/hf_token" in str(report)
    adopter.save(path)

    state = ResumableState(args=Namespace(hf_token=NEW))
    assert state.load(path).exact and state.args.hf_token == NEW
    adopter.args = Namespace(hf_token=NEW)
    adopter.save(path)
    assert NEW.encode() not in path.read_bytes()


@pytest.mark.parametrize("entry", ["config", "args"])
@pytest.mark.parametrize(
    "value", [[("Authorization", OLD)], {"token": {"value": OLD}}, {"data": Path(f"https://me:{OLD}@host/a")}]
)
def test_a_secret_in_a_pair_in_wandbs_form_or_in_a_path_is_not_stored(path, entry, value):
    ResumableState(**{entry: value}).save(path)
    assert OLD.encode() not in path.read_bytes()
