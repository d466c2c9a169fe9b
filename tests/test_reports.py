"""Five public bug reports: what plain torch does, and the right answer."""

import copy
import io

import pytest
import torch
from torch import nn

from resumable import MismatchError, ResumableState, ResumeWarning

from .kinds.test_fused import fuse
from .support import Net, assert_same, contents, groups, kinds, seed, train

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["meta", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("order", [[7, 6, 5, 4, 3, 2, 1, 0], [4, 5, 2, 3, 0, 1, 6, 7]], ids=["crash", "silent"])
def test_detector_momentum_rate_and_decay_follow_the_name(order, path):
    def build(order):
        model = Net()
        made = [{**group, "weight_decay": index / 100} for index, group in enumerate(groups(model))]
        return ResumableState(model, torch.optim.SGD([made[index] for index in order], momentum=0.9))

    unbroken, plain, ours = train(build(range(8)), 3), build(order), build(order)
    unbroken.save(path)
    plain.model.load_state_dict(unbroken.model.state_dict())
    plain.optimizer.load_state_dict(copy.deepcopy(unbroken.optimizer.state_dict()))
    ours.load(path)
    for state in (unbroken, ours):
        seed(1)
        train(state)
    assert_same(contents(ours), contents(unbroken))
    seed(1)
    if order[0] == 7:
        with pytest.raises(RuntimeError, match=r"must match the size|doesn't match the broadcast"):
            train(plain)
    else:
        assert not torch.equal(train(plain).model.fc1.weight, unbroken.model.fc1.weight)


def test_speech_loss_arrays_are_cut_to_the_plan_and_the_best_loss_comes_back(path):
    losses = torch.arange(100.0)
    ResumableState(metrics={"tr_loss": losses}, epoch=13, best=0.25).save(path)
    planned = torch.zeros(10)
    with pytest.raises(RuntimeError, match=r"\(10\) must match the existing size \(13\)"):
        planned[:13] = losses[:13]
    state = ResumableState(metrics={"tr_loss": planned}, best=float("inf"))
    with pytest.warns(ResumeWarning, match="epoch 13, so a run of 10 epochs has no epochs left"):
        state.load(path)
    assert torch.equal(planned, losses[:10]) and (state.epoch, state.best) == (13, 0.25)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_face_recognition_head_grows_in_a_flat_buffer_of_another_order(device, path, monkeypatch):
    def build(classes, order, device):
        with torch.device(device):
            model = Net(classes)
        flat = fuse(list(model.parameters())[::order], padding=0)
        return ResumableState(model, torch.optim.SGD([flat], lr=0.1, momentum=0.9))

    saved = build(93_431, 1, "cpu")
    saved.model(torch.randn(4, 6)).square().mean().backward()
    saved.optimizer.step()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "2.1.0")
        saved.save(path)
    state = build(93_500, -1, device)
    with pytest.raises(MismatchError, match="93431 rows saved, 93500 here"):
        state.load(path)
    assert {"version", "resized"} <= kinds(state.load(path, resize=["head.*"]))
    (old,), (new,) = ([s["momentum_buffer"] for s in either.optimizer.state.values()] for either in (saved, state))
    assert new.device.type == device and new.shape == state.optimizer.param_groups[0]["params"][0].shape
    assert torch.equal(new[:93_431].cpu(), old[-93_431:]) and not new[93_431:93_500].any()
    assert torch.equal(state.model.head.weight[:93_431].cpu(), saved.model.head.weight)


@pytest.mark.parametrize("device", DEVICES)
def test_captioning_state_goes_to_the_live_device_and_the_encoder_starts_tuning(device, path):
    def build(device, tuning):
        encoder, decoder = Net().to(device), Net().to(device)
        optimizers = {
            "encoder_optimizer": torch.optim.Adam(encoder.parameters()) if tuning else None,
            "decoder_optimizer": torch.optim.Adam(decoder.parameters()),
        }
        return ResumableState(encoder=encoder, decoder=decoder, **optimizers)

    saved, state = build("cpu", False), build(device, True)
    train(ResumableState(saved.decoder, saved.decoder_optimizer))
    saved.save(path)
    with pytest.warns(ResumeWarning, match="encoder_optimizer: not in the checkpoint"):
        state.load(path)
    moments = state.decoder_optimizer.state[state.decoder.head.weight]
    device = "cpu" if device == "meta" else device  # There the load has put the weights.
    assert (moments["exp_avg"].device.type, moments["step"].device.type, moments["step"]) == (device, "cpu", 1)


def test_captioning_check_names_a_device_with_room(monkeypatch):
    free = {0: 100, 1: 10**9}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free[device.index], 10**9))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    (finding,) = ResumableState(Net()).check(device="cuda:0")
    assert finding.kind == "device-memory" and "100 are free; there is room on cuda:1" in finding.detail


@pytest.mark.parametrize("device", DEVICES)
def test_ssd_priors_are_named_prefixes_resolve_and_the_optimizer_is_missed(device):
    file = io.BytesIO()
    torch.save(nn.DataParallel(Net()).state_dict(), file)
    model = Net()
    model.priors = torch.rand(4)
    model.to(device)
    assert model.priors.device.type == "cpu"
    state = ResumableState(model, torch.optim.SGD(model.parameters()))
    assert [f.name for f in state.check() if f.kind == "unregistered-tensor"] == ["model/priors"]
    with pytest.warns(ResumeWarning, match="optimizer: not in the checkpoint"):
        state.load(io.BytesIO(file.getvalue()))


@needs_gpu
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}])
def test_a_run_on_a_gpu_resumes_bit_for_bit(options, background, path):
    def build():
        model = Net().cuda()
        return ResumableState(model, torch.optim.AdamW(model.parameters(), **options))

    unbroken = train(build(), 2)
    unbroken.save(path, background=background)
    train(unbroken, 3).wait()
    resumed = build()
    assert resumed.load(path).exact
    assert_same(contents(train(resumed, 3)), contents(unbroken))


def test_a_setting_that_differs_in_every_group_is_told_once():
    def build(lr):
        model = nn.Linear(1, 1)
        return ResumableState(model, torch.optim.SGD([{"params": [p]} for p in model.parameters()], lr))

    report = build(0.2).load_state_dict(build(0.1).state_dict(), prefer="code")
    assert "[setting] optimizer: lr 0.1 saved, 0.2 here" in str(report)
