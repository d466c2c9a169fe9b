"""Checkpoints that the real tools wrote load to their recorded answers, and train on as their writers did."""

import random
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.optim import lr_scheduler

import resumable
from resumable import ResumableState, ResumeWarning
from resumable._tools.cli import main

from . import models
from .samples import CASES, CORPUS, checkpoint, expected

NEED_ORDER = ("detector_shuffled_ambiguous", "detector_swapped_silent")


def build(case):
    answer = expected(case)
    torch.manual_seed(1)
    model = getattr(models, answer["model"]["class"])(**answer["model"]["kwargs"])
    optimizer = answer["optimizer"] and getattr(models, answer["optimizer"]["builder"])(model)
    entries = {"scaler": torch.amp.GradScaler("cpu")} if "scaler" in answer else {}
    if schedule := answer.get("scheduler"):
        arguments = schedule.get("kwargs", {"lr_lambda": lambda step: 1 - step / 12})
        entries["scheduler"] = getattr(lr_scheduler, schedule["class"])(optimizer, **arguments)
    return ResumableState(model, optimizer, **entries)


def order(case):
    return [name for group in expected(case)["saved_groups"] for name in group]


def assert_recorded_answer(case, model, optimizer):
    answer, named = expected(case), dict(model.named_parameters())
    for key, wanted in load_file(CORPUS / case / "expected.safetensors").items():
        kind, *names = key.split("/")
        if kind == "model":
            assert torch.equal(model.state_dict()[names[0]], wanted), key
        elif kind == "optimizer":
            assert optimizer.state[named[names[0]]][names[1]].tolist() == wanted.tolist(), key
    for name, settings in answer["hyperparameters"].items():
        group = next(group for group in optimizer.param_groups if any(p is named[name] for p in group["params"]))
        for key in settings.keys() - {"foreach", "fused", "capturable", "differentiable"}:
            assert group[key] == (tuple(settings[key]) if key == "betas" else settings[key]), (name, key)
    if optimizer is not None:
        assert_next_step(case, model, optimizer, 1e-3 if case in ("speech", "captioning") else 1e-5)


def assert_next_step(case, model, optimizer, tolerance=1e-5):
    models.train_step(model, optimizer, 99)
    for name, wanted in load_file(CORPUS / case / "next_step.safetensors").items():
        torch.testing.assert_close(model.state_dict()[name], wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize("converted", [False, True], ids=["as written", "converted"])
@pytest.mark.parametrize("case", CASES)
def test_each_checkpoint_loads_to_its_answer_and_takes_its_writers_next_step(case, converted, tmp_path):
    state, answer, path = build(case), expected(case), checkpoint(case)
    if converted:
        source, path = path, tmp_path / "converted"
        assert main(["convert", str(source), str(path)]) == 0
    state.load(path, prefer="checkpoint", order=order(case) if case in NEED_ORDER else None)
    for name, wanted in answer["scalars"].items():
        if name not in ("args", "output_dir"):
            assert state[name] == wanted, name
    assert state.step == answer["scalars"].get("global_step", answer["scalars"].get("step", 0))
    if "scheduler" in answer:
        assert state.scheduler.last_epoch == answer["scheduler"]["last_epoch"]
        assert state.scheduler.get_last_lr() == pytest.approx(answer["scheduler"]["last_lr"])
    if "scaler" in answer:
        assert state.scaler.state_dict() == answer["scaler"]
    state.save(tmp_path / "native")
    assert_recorded_answer(case, state.model, state.optimizer)
    again = build(case)
    again.load(tmp_path / "native", prefer="checkpoint")
    assert_recorded_answer(case, again.model, again.optimizer)


def test_pickled_halves_load_into_entries_of_their_names():
    model = models.Captioner()
    optimizer = torch.optim.Adam(reversed(list(model.decoder.parameters())), lr=0.004, weight_decay=1e-5)
    entries = {"encoder_optimizer": None, "decoder_optimizer": optimizer}
    report = ResumableState(encoder=model.encoder, decoder=model.decoder, **entries).load(checkpoint("captioning"))
    assert "assumed" not in {change.kind for change in report.changes}
    assert_recorded_answer("captioning", model, optimizer)


def test_an_optimizer_that_was_none_when_saved_starts_fresh():
    model = models.Captioner()
    model.encoder.requires_grad_(True)
    state = ResumableState(encoder=model.encoder, decoder=model.decoder, encoder_optimizer=models.adam(model.encoder))
    with pytest.warns(ResumeWarning, match="encoder_optimizer: not in the checkpoint"):
        report = state.load(checkpoint("captioning"))
    assert not state.encoder_optimizer.state
    assert ("unused", "decoder_optimizer") in {(change.kind, change.entry) for change in report.changes}


def test_twin_shapes_start_fresh_and_are_named():
    case = "detector_shuffled_ambiguous"
    state, twins = build(case), {name for names in expected(case)["ambiguous"] for name in names}
    with pytest.warns(ResumeWarning) as caught:
        report = state.load(checkpoint(case))
    assert len(caught) == 1 and all(name in str(caught[0].message) for name in twins) and not report.exact
    answer = load_file(CORPUS / case / "expected.safetensors")
    for name, parameter in state.model.named_parameters():
        if name in twins or not parameter.requires_grad:
            assert not state.optimizer.state.get(parameter)
        else:
            assert torch.equal(
                state.optimizer.state[parameter]["momentum_buffer"], answer[f"optimizer/{name}/momentum_buffer"]
            )


def test_an_order_that_cannot_be_checked_is_reported_as_assumed():
    report = build("detector_swapped_silent").load(checkpoint("detector_swapped_silent"))
    assert not report.exact and "assumed" in {change.kind for change in report.changes}


@pytest.mark.parametrize("case", ["param_names", "dcp"])
def test_names_in_the_file_win_over_the_live_order(case):
    model = models.MLP()
    optimizer = torch.optim.AdamW(reversed(list(model.parameters())), lr=0.01, weight_decay=0.05)
    ResumableState(model, optimizer).load(checkpoint(case))
    assert_recorded_answer(case, model, optimizer)


def test_the_trainers_groups_are_not_silently_misread_by_one_flat_group():
    model = models.MLP()
    optimizer = models.adamw(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResumeWarning)
        ResumableState(model, optimizer).load(checkpoint("hf_trainer"))
    answer = load_file(CORPUS / "hf_trainer" / "expected.safetensors")
    for name, parameter in model.named_parameters():
        if optimizer.state.get(parameter):
            assert torch.equal(optimizer.state[parameter]["exp_avg"], answer[f"optimizer/{name}/exp_avg"])


def test_loss_arrays_fill_the_histories_of_their_names():
    state, saved = build("speech"), resumable.read(checkpoint("speech"))
    state.metrics.update(tr_loss=torch.zeros(10), cv_loss=[])
    with pytest.warns(ResumeWarning, match="epoch 13.*10 epochs has no epochs left"):
        state.load(checkpoint("speech"), prefer="checkpoint")
    assert torch.equal(state.metrics["tr_loss"], saved["tr_loss"][:10])
    assert state.metrics["cv_loss"][:13] == saved["cv_loss"][:13].tolist()


@pytest.mark.parametrize(("case", "file"), [("hf_trainer", "rng_state.pth"), ("accelerate", "random_states_0.pkl")])
def test_the_generators_continue_from_the_saved_state(case, file):
    pytest.importorskip("numpy._core", reason="plain pickle needs it for a file from NumPy 2")

    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    python, numpy, cpu = (v for k, v in torch.load(checkpoint(case) / file, weights_only=False).items() if k != "step")
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    wanted = draws()
    build(case).load(checkpoint(case))
    assert draws() == wanted


@pytest.mark.parametrize(
    ("case", "make"),
    [
        ("paddle_adam", lambda parameters: torch.optim.Adam(parameters, lr=0.004)),
        ("paddle_momentum", lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9)),
    ],
)
def test_paddles_own_optimizers_take_their_next_step_in_torch(case, make):
    model = models.PaddleTwin()
    optimizer = make(model.parameters())
    ResumableState(model, optimizer).load(CORPUS / case / "model.pdparams")
    assert_next_step(case, model, optimizer)


def test_paddle_state_that_cannot_be_named_starts_fresh_with_a_warning(tmp_path):
    for name in ("model.pdparams", "model.pdopt"):
        data = (CORPUS / "paddle_adam" / name).read_bytes()
        (tmp_path / name).write_bytes(data.replace(b"linear_0.w_0_", b"fused_99.w_0_"))
    model = models.PaddleTwin()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.warns(ResumeWarning, match="wide.weight"):
        ResumableState(model, optimizer).load(tmp_path / "model.pdparams")
    assert not optimizer.state.get(model.wide.weight) and optimizer.state[model.wide.bias]["step"] == 5
