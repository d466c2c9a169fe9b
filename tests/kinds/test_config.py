"""`config` keeps no secrets, and may have any shape."""

import dataclasses
import io
import pathlib
from argparse import Namespace

import pytest
import torch

import resumable
from resumable import ResumableState
from resumable._format import native
from resumable._format.snapshot import SavedConfig, Snapshot
from resumable._storage import locate
from resumable._tools.cli import main


@dataclasses.dataclass
class Hub:
    hub_token: str
    repo: str = "me/model"


class Client:
    def __init__(self, key):
        self.key = key

    def __repr__(self):
        return f"Client(api_key={self.key!r}, retries=3)"


SECRETS = {
    "token": lambda s: Namespace(token=s),
    "hf_token": lambda s: Namespace(hf_token=s),
    "camel case": lambda s: {"accessToken": s, "dbPassword": s, "apikey": s},
    "environment": lambda s: {"env": {"WANDB_API_KEY": s, "AWS_SECRET_ACCESS_KEY": s, "DB_PASS": s}},
    "storage options": lambda s: {"storage_options": {"key": s, "secret": s}},
    "dataclass": lambda s: {"hubs": [Hub(s)]},
    "under a secret's name": lambda s: {"credentials": {"one": s}, "api_keys": [s], "passwords": {s}},
    "bytes": lambda s: {"private_key": s.encode()},
    "header": lambda s: {"headers": {"Authorization": f"Basic {s}", "X-Other": f"Bearer {s}"}},
    "URL": lambda s: {"db": f"postgresql://me:{s}@db/x", "repo": f"https://{s}@git.example/x"},
    "URL as a key": lambda s: {f"redis://:{s}@cache:6379/0": 1},
    "signed URL": lambda s: {"data": f"https://example.com/a?X-Amz-Signature={s}&sig={s}&part=1"},
    "path": lambda s: {"out": pathlib.Path(f"runs/token={s}")},
    "argv": lambda s: {"argv": ["train.py", "--hf-token", s, f"--password={s}", f"wandb.api_key={s}"]},
    "command": lambda s: {"command": f"HF_TOKEN={s} python train.py --api-key '{s}'"},
    "repr": lambda s: {"client": Client(s)},
    "by its form": lambda s: {"note": f"use hf_{s * 4}", "other": f"sk-proj-{s * 3}"},
}
OLD, NEW = "Old9Zq7xW2", "New4Kd8yT5"


def saved(config):
    file = io.BytesIO()
    ResumableState(config=config).save(file)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("kind", SECRETS)
def test_a_secret_is_not_stored_and_a_new_one_is_no_change(kind):
    config = SECRETS[kind](OLD)
    file = saved(config)
    assert OLD.encode() not in file.getvalue() and OLD not in repr(resumable.read(file)["config"])
    assert repr(config) == repr(SECRETS[kind](OLD))
    file.seek(0)
    assert str(ResumableState(config=SECRETS[kind](NEW)).load(file)) == "Resumed exactly."


@pytest.mark.parametrize("writer", ["version 1", "torch.save"])
def test_secrets_that_a_file_holds_are_never_shown(writer, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for secret in (OLD, NEW):
        config = {"hf_token": secret, "db": f"mysql://me:{secret}@db", "argv": ["--token", secret], "lr": secret < "O"}
        if writer == "torch.save":
            torch.save({"config": config, "args": Namespace(**config), "api_key": secret}, secret[:3])
        else:
            native.encode(Snapshot({"config": SavedConfig(config)})).write(locate(secret[:3], None), durable=False)
    for command in ("inspect Old", "inspect Old --all --json", "diff Old New --all"):
        main(command.split())
    shown = capsys.readouterr().out + str(ResumableState(config={"lr": 3}).load("Old", only="config"))
    assert "config/lr" in shown and "hf_token" in shown and OLD not in shown and NEW not in shown
    if writer == "version 1":
        assert main(["convert", "Old", "copy"]) == 0 and OLD.encode() not in (tmp_path / "copy").read_bytes()


def test_settings_that_only_sound_like_secrets_are_kept():
    config = {
        **{"pad_token": "pad", "eos_token": "</s>", "new_token": "<think>", "tokenizer": "gpt2", "max_tokens": 512},
        **{"eos_token_id": 2, "hf_token": None, "use_auth_token": True, "label_key": "val/top1", "token_type": "bpe"},
        **{"url": "http://localhost:8000/a@b?part=1", "repo": "hf://datasets/a/b@main", "keys": ["image", "label"]},
        **{"argv": ["--lr", "0.1", "--pad-token", "x"], "prompt": "Question: what is it? Answer: ", "author": "me"},
    }
    assert resumable.read(saved(config))["config"] == config


def family(lr):
    config = Namespace(lr=lr)
    config.parts = [Namespace(parent=config, lr=lr) for _ in range(20)]
    for part in config.parts:
        part.siblings = list(config.parts)
    return config


def doubled(lr):
    config = {"lr": lr}
    for _ in range(40):
        config = {"left": config, "right": config}
    return config


def chain(lr):
    config = None
    for _ in range(5000):
        config = [config]
    return {"lr": lr, "deep": config}


@pytest.mark.parametrize("make", [family, doubled, chain])
def test_a_config_with_cycles_or_endless_repeats_is_saved_and_compared(make):
    file = saved(make(0.1))
    assert not ResumableState(config=make(0.1)).load(file).changes
    file.seek(0)
    assert "0.1 saved, 0.2 here" in {change.detail for change in ResumableState(config=make(0.2)).load(file).changes}


def test_a_part_that_is_shared_equals_two_copies_of_it():
    sizes = {"width": [1, 2]}
    file = saved({"a": sizes, "b": sizes})
    assert not ResumableState(config={"a": {"width": [1, 2]}, "b": {"width": [1, 2]}}).load(file).changes


def test_a_dict_entry_with_many_references_to_its_parent_resumes(path):
    def build():
        args = {}
        args.update({name: {"parent": args, "root": args, "count": 0} for name in "abc"})
        return ResumableState(args=args)

    saved, state = build(), build()
    saved.args["a"]["count"] = 1
    saved.save(path)
    assert state.load(path).exact
    assert state.args["a"]["count"] == 1 and state.args["a"]["parent"] is state.args
