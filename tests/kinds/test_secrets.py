"""Tokens and passwords in entries of plain data."""

import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import resumable
from resumable import ResumableState, ResumeWarning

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


TOKEN = "hf_" + "aB3" * 12


class Client:
    def __init__(self):
        self.calls = 0


# Each puts a credential into a dict: a plain entry, or the attributes of an object.
SETTERS = {
    "by name": lambda slots: slots.update(api_key=OLD),
    "by form": lambda slots: slots.update(text=TOKEN),
    "random text": lambda slots: slots.update(token=f"0123456789{OLD}"),
    "read from a file": lambda slots: slots.update(text=f"{TOKEN}\n"),
    "random key": lambda slots: slots.update(client_key=f"0123456789{OLD}"),
    "user of a url": lambda slots: slots.update(remote=f"https://{TOKEN}@hub.example/me/model"),
    "within a text": lambda slots: slots.update(command=f"upload -t {os.environ['UPLOAD_TOKEN']} model.pt"),
    "an option": lambda slots: slots.update(command=f"upload --token 0123456789{OLD} model.pt"),
    "an option's word": lambda slots: slots.update(command=["upload", f"--password={OLD}!"]),
    "an option's next word": lambda slots: slots.update(command=["upload", "--password", f"{OLD}!"]),
    "a variable": lambda slots: slots.update(command=f"PASSWORD={OLD} upload -v"),
    "curl's login": lambda slots: slots.update(command=f"curl -u me:{OLD} -T model.pt"),
    "an argument": lambda slots: slots.update(command=f"curl -H 'Authorization: Bearer {TOKEN}' -T model.pt"),
    "a service's token": lambda slots: slots.update(mlflow_token=f"0123456789{OLD}"),
    "signed url": lambda slots: slots.update(link=f"https://b.example/a.tar?Expires=9&X-Amz-Signature=0123456789{OLD}"),
    "webhook": lambda slots: slots.update(link=f"https://hooks.slack.com/services/{OLD}"),
    "login": lambda slots: slots.update(auth=("me", OLD)),
    "bytes": lambda slots: slots.update(text=TOKEN.encode()),
    "from the environment": lambda slots: slots.update(text=os.environ["SERVICE_TOKEN"]),
    "url": lambda slots: slots.update(address=f"postgres://me:{OLD}@db/runs"),
    "header": lambda slots: slots.update(headers={"Authorization": f"Token {OLD}"}),
    "key": lambda slots: slots.update(quota={TOKEN: [3]}),
    "member": lambda slots: slots.update(used={TOKEN}),
    "long list": lambda slots: slots.update(pool=[*map(str, range(2000)), TOKEN]),
    "long dict": lambda slots: slots.update(pool={**{str(n): "a" for n in range(2000)}, "db_password": OLD}),
}
OWNERS = {"object": (Client, vars), "dict": (lambda: {"calls": 0}, lambda slots: slots)}
each_setter = pytest.mark.parametrize("setter", SETTERS.values(), ids=SETTERS)
each_owner = pytest.mark.parametrize(("make", "slots_of"), OWNERS.values(), ids=OWNERS)


@pytest.fixture
def _token_in_the_environment(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", OLD)
    monkeypatch.setenv("UPLOAD_TOKEN", f"9876543210{OLD}")


def assert_no_credential(path):
    assert OLD.encode() not in path.read_bytes() and TOKEN.encode() not in path.read_bytes()
    assert OLD not in repr(resumable.read(path)) and TOKEN not in repr(resumable.read(path))


@each_setter
@each_owner
@pytest.mark.usefixtures("_token_in_the_environment")
def test_a_credential_that_training_sets_is_named_and_not_stored(setter, make, slots_of, path):
    saved = ResumableState(client=make())
    setter(slots_of(saved.client))
    slots_of(saved.client)["calls"] = 5
    with pytest.warns(ResumeWarning, match="client/.*a password or token") as caught:
        saved.save(path)
    assert_no_credential(path)

    live = ResumableState(client=make())
    with pytest.warns(ResumeWarning):
        report = live.load(path)
    assert not report.exact and slots_of(live.client)["calls"] == 5
    assert TOKEN not in f"{report} {caught[0].message}"


@each_owner
@pytest.mark.parametrize(
    ("how", "is_set_later"),
    [*((how, False) for how in SETTERS), *((how, True) for how in ("by name", "url", "header"))],
)
@pytest.mark.usefixtures("_token_in_the_environment")
def test_a_credential_that_the_code_sets_before_the_load_stays_in_silence(how, is_set_later, make, slots_of, path):
    setter = SETTERS[how]

    def start():
        client = make()
        if not is_set_later:
            setter(slots_of(client))
        state = ResumableState(client=client)
        if is_set_later:
            setter(slots_of(client))
        return state, state.load(path, missing_ok=True)

    saved, _ = start()
    slots_of(saved.client)["calls"] = 5
    saved.save(path)
    assert_no_credential(path)
    live, report = start()
    assert report.exact and slots_of(live.client) == slots_of(saved.client)


def test_what_training_counts_under_a_token_comes_back_under_the_codes_token(path):
    def build(token):
        client = Client()
        client.quota = {"anonymous": 0, token: 0}
        return ResumableState(client=client)

    saved, live = build(TOKEN), build(TOKEN + "new")
    saved.client.quota[TOKEN] = 7
    saved.save(path)
    assert_no_credential(path)
    assert live.load(path).exact and live.client.quota == {"anonymous": 0, TOKEN + "new": 7}


@each_owner
def test_texts_that_only_look_like_secrets_are_restored(make, slots_of, path, monkeypatch):
    for name, value in {
        "PAD_TOKEN": "<|endoftext|>",
        "S3_KEY": "imagenet1k-train-2024",
        "PASSWORD": "postgres",
    }.items():
        monkeypatch.setenv(name, value)
    texts = {
        "last": "<|endoftext|>",
        "shard": "s3://data/imagenet1k-train-2024/0001.tar",
        "question": "What is postgres?",
        "client_key": "client_3",
        "_token": "reserved_special_token_12",
        "baseline": "sk-learn_baseline_run_number_1",
        "token": "the",
        "secret_word": "apple",
        "next_page_token": "Ab3dEf6hIj9",
        "continuation_token": "Ab3dEf6hIj9Ab3dEf6hIj9Ab3dEf6hIj9",
        "page": "https://data.example/rows?offset=100&design=2",
        "sample": f"Set HF_TOKEN={TOKEN} and password: hunter2 in your shell.",
        "quote": "Change your PASSWORD regularly --the admins",
        "words": ["AUTHORIZATION", "required", "here"],
        "command": "evaluate --no-auth runs/last.pt",
        "slug": "sk-hynix-opens-a-plant-in-2024",
        "image": "https://cdn.example/a@2x.png?signature=abc",
    }
    saved, live = ResumableState(data=make()), ResumableState(data=make())
    slots_of(saved.data).update(texts)
    saved.save(path)
    assert live.load(path).exact and slots_of(live.data) == {"calls": 0, **texts}
