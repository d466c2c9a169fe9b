"""Counters, histories and other plain values in another tool's file."""

import sys
import types

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from resumable import ResumableState

from .same import assert_same
from .trios import dicts, load, network, trio, unused


@pytest.mark.parametrize("epoch", [None, "latest", 2.5, -1])
def test_the_epoch_is_never_reinterpreted(epoch):
    state = ResumableState()
    load(state, {"epoch": epoch, "global_step": 7})
    assert (state.epoch, state.step, state.global_step) == (epoch, 7, 7)


def test_a_saved_step_wins_over_global_step():
    state = ResumableState()
    load(state, {"global_step": 7, "step": 3})
    assert state.step == 3


def test_values_are_found_beside_nested_weights_but_not_in_settings():
    state = ResumableState(network(1), best=0.0)
    load(state, {"app": {"model": network(0).state_dict(), "epoch": 4, "best": 0.5}, "hparams": {"step": 30}})
    assert (state.epoch, state.best, state.step) == (4, 0.5, 0)


def test_histories_are_filled_from_the_top_level_and_from_a_dict():
    state = ResumableState(metrics={"loss": [], "acc": np.zeros(3), "lr": []})
    load(state, {"loss": [2.0, 1.0], "history": {"acc": [0.5], "f1": [0.1]}, "metrics": {"lr": [1], "top5": 0.9}})
    assert_same(dict(state.metrics), {"loss": [2.0, 1.0], "acc": np.array([0.5, 0, 0]), "lr": [1], "top5": [0.9]})
    assert state.history == {"f1": [0.1]}


def test_a_file_of_tensors_that_are_no_weights_gives_values():
    state = ResumableState(embedding=nn.Parameter(torch.zeros(2)))
    load(state, {"embedding": torch.ones(2), "count": torch.tensor(3)})
    assert state.embedding.tolist() == [1, 1] and state["count"] == 3


@pytest.mark.parametrize("key", ["amp_scaler", "scaler_state_dict", "MixedPrecision"])
def test_a_scaler_is_found_under_its_usual_names(key):
    state = ResumableState(scaler=torch.amp.GradScaler("cpu"))
    load(state, {key: torch.amp.GradScaler("cpu", init_scale=8.0).state_dict()})
    assert state.scaler.get_scale() == 8


def test_keys_that_are_reserved_here_do_not_stop_a_load(tmp_path):
    state = ResumableState()
    load(state, {"rng": 42, "metrics": "accuracy", "config": {"lr": 1}, "save": True, "a/b": 1, "": 2})
    state.save(tmp_path / "a")
    again = ResumableState()
    again.load(tmp_path / "a")
    assert (again["rng"], again["save"], again["a/b"]) == (42, True, 1)


@pytest.mark.parametrize("metrics", [[{"acc": 0.5}], {"per_class": {"cat": 0.5}}, 0.5])
def test_metrics_that_are_no_histories_are_kept(metrics, tmp_path):
    state, again = ResumableState(), ResumableState()
    assert not unused(load(state, {"metrics": metrics}))
    state.save(tmp_path / "a")
    again.load(tmp_path / "a")
    assert again["metrics (as saved)"] == metrics


def test_settings_in_the_classes_of_config_libraries_are_plain_values(monkeypatch):
    def instance(name, *args, base=object, **fields):
        module, _, short = name.rpartition(".")
        for package in (module, module.partition(".")[0]):
            monkeypatch.setitem(sys.modules, package, sys.modules.get(package, types.ModuleType(package)))
        if not hasattr(sys.modules[module], short):
            setattr(sys.modules[module], short, type(short, (base,), {"__module__": module}))
        value = getattr(sys.modules[module], short)(*args)
        vars(value).update(fields)
        return value

    config = OmegaConf.create({"betas": [0.5, 0.75]})
    betas = config.betas
    data = dict(zip(["model", "optimizer", "scheduler"], dicts(trio(0, steps=1)), strict=True), cfg=config)
    rate = instance("ruamel.yaml.scalarfloat.ScalarFloat", 0.1, base=float, _width=3)
    data["optimizer"]["param_groups"][0].update(betas=betas, initial_lr=rate)
    data["scheduler"]["base_lrs"] = instance("ruamel.yaml.comments.CommentedSeq", [rate], base=list)
    state = ResumableState(*trio(1))
    load(state, data, prefer="checkpoint")
    assert list(state.optimizer.param_groups[0]["betas"]) == state.cfg.betas == [0.5, 0.75]
    assert_same(state.scheduler.base_lrs, [0.1])
