"""Live entries are found among another tool's keys: by name, by the usual spellings, and by structure."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import resumable
from resumable import CorruptError, MismatchError, ResumableState, ResumeWarning

from .same import assert_same
from .samples import saved
from .trios import dicts, load, network, trio, unused

LAYOUTS = {
    "tutorial": lambda m, o, s: {"model_state_dict": m, "optimizer_state_dict": o, "scheduler_state_dict": s},
    "imagenet": lambda m, o, s: {"state_dict": m, "optim_dict": o, "lr_scheduler": s},
    "short": lambda m, o, s: {"net": m, "optim": o, "sched": s},
    "policy": lambda m, o, s: {"policy": m, "opt": o, "lr_sched": s},
    "lightning": lambda m, o, s: {"state_dict": m, "optimizer_states": [o], "lr_schedulers": [s]},
    "list": lambda m, o, s: [m, o, s],
    "unheard of": lambda m, o, s: {"a": s, "b": o, "c": m},
    "nested": lambda m, o, s: {"state": {"model": m, "optimizers": {"Adam": o}, "schedulers": {"StepLR": s}}},
    "wrapped": lambda m, o, s: {"model": {"state_dict": m, "arch": "mlp"}, "optimizer": {"optimizer": o}, "x": s},
    "labels": lambda m, o, s: {
        "model": "mlp",
        "optimizer": "adam",
        "scheduler": {"name": "step"},
        "w": m,
        "o": o,
        "s": s,
    },
}


@pytest.mark.parametrize("pickled", [False, True], ids=["state dicts", "whole objects"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_usual_layout_is_found(layout, pickled):
    writer, reader = trio(0, steps=2), trio(1)
    load(ResumableState(*reader), LAYOUTS[layout](*(writer if pickled else dicts(writer))))
    assert_same(dicts(reader), dicts(writer))


def test_a_file_of_a_bare_optimizer_dict_is_read_and_loaded():
    writer, reader = trio(0, steps=1), trio(1)
    data = resumable.read(io.BytesIO(saved(writer[1].state_dict())))
    resumable.load_optimizer_state_dict(reader[1], data, reader[0])
    assert_same(reader[1].state_dict(), writer[1].state_dict())


@pytest.mark.parametrize("keys", [("state_dict", "state_dict_ema"), ("generator", "ema"), ("model", "model_ema")])
def test_an_ema_copy_is_unused_unless_it_is_registered_or_asked_for(keys):
    data = {keys[1]: network(1).state_dict(), keys[0]: network(0).state_dict()}
    state = ResumableState(network(2))
    assert unused(load(state, data)) == {keys[1]}
    assert_same(state.model.state_dict(), data[keys[0]])
    load(state, data, rename={keys[1]: "model"})
    assert_same(state.model.state_dict(), data[keys[1]])
    both = ResumableState(ema=network(3), model=network(4))
    assert not unused(load(both, data))
    assert_same([both.model.state_dict(), both.ema.state_dict()], [data[key] for key in keys])


def test_a_registered_ema_does_not_take_other_weights():
    data = {"net": network(0).state_dict(), "best": network(1).state_dict()}
    with pytest.raises(MismatchError, match="ema  is not in the checkpoint"):
        load(ResumableState(network(2), ema=network(3)), data)


def test_two_equal_candidates_are_an_error_that_names_both_and_the_cure():
    data, state = {"student": network(0).state_dict(), "teacher": network(1).state_dict()}, ResumableState(network(2))
    with pytest.raises(MismatchError, match=r'(?s)student or teacher.*rename=\{"student": "model"\}'):
        load(state, data)
    assert_same(state.model.state_dict(), network(2).state_dict())
    load(state, data, rename={"teacher": "model"})
    assert_same(state.model.state_dict(), data["teacher"])


def test_a_module_saved_both_whole_and_as_its_state_dict_is_no_ambiguity():
    writer, state = network(0), ResumableState(network(1))
    load(state, {"a": writer, "b": writer.state_dict()})
    assert_same(state.model.state_dict(), writer.state_dict())


def gan_state(g, d):
    return ResumableState(discriminator=d[0], generator=g[0], opt_d=d[1], opt_g=g[1], sched_d=d[2], sched_g=g[2])


def lightning_gan(g, d):
    weights = nn.ModuleDict({"generator": g[0], "discriminator": d[0]}).state_dict()
    return {"state_dict": weights, "optimizer_states": dicts([g[1], d[1]]), "lr_schedulers": dicts([g[2], d[2]])}


def test_one_state_dict_and_lists_of_optimizers_are_shared_out_by_structure():
    g, d = trio(0, 2, 3, 4, steps=1), trio(1, 4, 5, 1, steps=2, gamma=0.3)
    new_g, new_d = trio(2, 2, 3, 4), trio(3, 4, 5, 1, gamma=0.3)
    assert not unused(load(gan_state(new_g, new_d), lightning_gan(g, d)))
    assert_same(dicts([*new_g, *new_d]), dicts([*g, *d]))


def test_twin_optimizers_in_a_list_need_rename():
    g, d, new_g, new_d = trio(0, steps=1), trio(1, steps=2), trio(2), trio(3)
    with pytest.raises(MismatchError, match="optimizer_states/0 or optimizer_states/1"):
        load(gan_state(new_g, new_d), lightning_gan(g, d))
    load(gan_state(new_g, new_d), lightning_gan(g, d), rename={"optimizer_states/0": "opt_g"})
    assert_same(dicts([*new_g, *new_d]), dicts([*g, *d]))


def test_twins_are_told_apart_by_the_words_in_their_names():
    g, d, new_g, new_d = trio(0, steps=1), trio(1, steps=2), trio(2), trio(3)
    data = dict(
        zip(["netG", "optimG", "g_scheduler", "netD", "D_optimizer_state", "schedD"], dicts([*g, *d]), strict=True)
    )
    names = ["g", "opt_g", "sched_g", "d", "opt_d", "sched_d"]
    load(ResumableState(**dict(zip(names, [*new_g, *new_d], strict=True))), data)
    assert_same(dicts([*new_g, *new_d]), dicts([*g, *d]))


def test_a_scheduler_named_for_something_else_is_not_taken():
    model, optimizer, scheduler = trio(1)
    data = dict(zip(["model", "optimizer", "actor_scheduler"], dicts(trio(0)), strict=True))
    with pytest.warns(ResumeWarning, match="critic_scheduler: not in the checkpoint"):
        load(ResumableState(model, optimizer, critic_scheduler=scheduler), data)


def test_an_object_with_a_name_that_says_nothing_does_not_take_the_weights():
    state = ResumableState(network(1), lr=torch.amp.GradScaler("cpu"))
    with pytest.warns(ResumeWarning, match="lr: not in the checkpoint"):
        load(state, {"state_dict": network(0).state_dict()})
    assert_same(state.model.state_dict(), network(0).state_dict())


@pytest.mark.parametrize(
    ("entry", "spoil"),
    [
        ("optimizer", lambda optimizer, _: optimizer["state"].update({0: np.ones(2)})),
        ("scheduler", lambda _, scheduler: scheduler.update({7: 1})),
        ("optimizer", lambda optimizer, _: optimizer["param_groups"][0].update(lr=[])),
    ],
)
def test_state_of_an_odd_form_is_a_mismatch_that_names_its_entry(entry, spoil):
    data = dicts(trio(0, steps=1))
    spoil(*data[1:])
    with pytest.raises(MismatchError, match=f"{entry}  what was saved for it has an unexpected form"):
        load(ResumableState(*trio(1)), data)


def test_a_new_module_does_not_take_anothers_weights():
    state = ResumableState(encoder=network(2), head=nn.Linear(9, 9))
    with pytest.warns(ResumeWarning, match="head: not in the checkpoint"):
        report = load(
            state,
            {"encoder": network(0).state_dict(), "decoder": nn.Linear(4, 4, bias=False).state_dict()},
            strict=False,
        )
    assert unused(report) == {"decoder"}


def test_weights_that_match_nowhere_get_the_error_with_the_likely_rename():
    with pytest.raises(MismatchError, match=r'rename=\{"old": "new"\}'):
        load(
            ResumableState(nn.ModuleDict({"new": nn.Linear(2, 2)})),
            {"x": nn.ModuleDict({"old": nn.Linear(2, 2)}).state_dict()},
        )


def test_state_that_no_entry_claims_is_unused_and_is_not_carried_on():
    model, optimizer, _ = trio(0, steps=1)
    state = ResumableState(network(1))
    data = {
        "net": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "more": {"best": model.state_dict(), "n": 1},
    }
    assert unused(load(state, data)) == {"optimizer", "more/best"}
    assert state.optimizer is None and state.more == {"n": 1}


def test_weights_in_numpy_arrays_load():
    writer, state = network(0), ResumableState(network(1))
    arrays = {key: value.numpy() for key, value in writer.state_dict().items()}
    state.load(io.BytesIO(pickle.dumps({"model": arrays, "__author__": "a zoo"})))
    assert_same(state.model.state_dict(), writer.state_dict())


def test_a_state_that_torch_save_stored_loads_as_native():
    writer, reader = trio(0, steps=2), trio(1)
    assert load(ResumableState(*reader), ResumableState(*writer).state_dict()).exact
    assert_same(dicts(reader), dicts(writer))


def test_nothing_is_changed_by_a_file_with_a_bad_crc_in_an_unused_tensor():
    state, marker = ResumableState(network(1)), torch.full((4,), 7.0)
    before = copy.deepcopy(state.model.state_dict())
    file = saved({"model": network(0).state_dict(), "other": {"x.w": marker}}).replace(
        marker.numpy().tobytes(), bytes(16)
    )
    with pytest.raises(CorruptError, match="CRC"):
        state.load(io.BytesIO(file))
    assert_same(state.model.state_dict(), before)


def test_a_paddle_weight_of_doubtful_layout_is_warned_of():
    data = {"weight": np.eye(2, dtype=np.float32), "StructuredToParameterName@@": {"weight": "w"}}
    with pytest.warns(ResumeWarning, match="Linear layers"):
        ResumableState(nn.Linear(2, 2, bias=False)).load(io.BytesIO(pickle.dumps(data)))


def test_an_absent_model_does_not_swallow_a_dict_of_modules():
    g, d = trio(0, 2, 3, 4, steps=1), trio(1, 4, 5, 1, steps=2, gamma=0.3)
    new_g, new_d = trio(2, 2, 3, 4), trio(3, 4, 5, 1, gamma=0.3)
    pairs = zip(["model", "optimizer", "scheduler"], dicts(g), dicts(d), strict=True)
    state = gan_state(new_g, new_d)
    load(state, {key: {"generator": ours, "discriminator": theirs} for key, ours, theirs in pairs})
    assert_same(dicts([*new_g, *new_d]), dicts([*g, *d]))
    assert state.model is None and state.optimizer is None


@pytest.mark.parametrize("labels", [(nn.Sequential, torch.optim.Adam, lr_scheduler.StepLR), ({}, {}, "step")])
def test_a_class_or_an_empty_dict_under_an_entrys_name_is_passed_over(labels):
    writer, reader = trio(0, steps=2), trio(1)
    keys = ["model", "optimizer", "scheduler", "weights", "optimizer_state", "scheduler_state"]
    load(ResumableState(*reader), dict(zip(keys, [*labels, *dicts(writer)], strict=True)))
    assert_same(dicts(reader), dicts(writer))


@pytest.mark.parametrize("numbers", [("1", "2"), ("_0", "_1"), ("", "_1"), ("", "2")])
@pytest.mark.parametrize(
    "layout",
    [
        lambda a, b: {"models": [a[0], b[0]], "optimizers": [a[1], b[1]]},
        lambda a, b: [a[0], b[0], a[1], b[1]],
        lambda a, b: [7, *a, *b],
        lambda a, b: [{"net": a[0], "optim": a[1]}, {"net": b[0], "optim": b[1]}],
    ],
)
def test_numbered_twins_keep_their_order_in_a_list(layout, numbers):
    a, b, new_a, new_b = trio(0, steps=1)[:2], trio(1, steps=2)[:2], trio(2)[:2], trio(3)[:2]
    names = [f"{stem}{number}" for number in numbers for stem in ("net", "opt")]
    load(ResumableState(**dict(zip(names, [*new_a, *new_b], strict=True))), layout(dicts(a), dicts(b)))
    assert_same(dicts([*new_a, *new_b]), dicts([*a, *b]))


def test_shapes_count_for_more_than_a_place_in_a_list():
    g, d = trio(0, 2, 3, 4, steps=1), trio(1, 5, 6, 4, steps=2)
    new_g, new_d = trio(2, 2, 3, 4), trio(3, 5, 6, 4)
    state = ResumableState(net1=new_g[0], net2=new_d[0], opt1=new_g[1], opt2=new_d[1])
    load(state, {"nets": dicts([g[0], d[0]]), "optimizers": dicts([d[1], g[1]])})
    assert_same(dicts([new_g[1], new_d[1]]), dicts([g[1], d[1]]))


def test_an_untrained_model_beside_the_trained_state_dict_is_warned_of():
    trained, state = network(0), ResumableState(network(2))
    data = {"model": network(1), "state_dict": trained.state_dict()}
    with pytest.warns(ResumeWarning, match=r'rename=\{"state_dict": "model"\}'):
        load(state, data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(state, {**data, "model": trained})
        load(state, data, skip=["state_dict"])
        load(state, data, rename={"state_dict": "model"})
    assert_same(state.model.state_dict(), trained.state_dict())


def test_the_optimizer_of_a_module_that_is_not_loaded_is_not_taken():
    g, d, reader = trio(0, 2, 3, 4, steps=1), trio(1, 5, 6, 4, steps=2), trio(2)
    data = {"netG": g[0].state_dict(), **dict(zip(["netD", "optD", "schedD"], dicts(d), strict=True))}
    with pytest.warns(ResumeWarning, match="not in the checkpoint"):
        load(ResumableState(*reader), data)
    assert not reader[1].state and reader[2].last_epoch == 0
    load(ResumableState(*reader[:2]), {"netG": data["netG"], "optim": data["optD"], "optim_G": g[1].state_dict()})
    assert_same(reader[1].state_dict(), g[1].state_dict())


def test_an_optimizer_and_a_scheduler_follow_the_model_that_was_chosen():
    best, last, reader = trio(0, steps=1), trio(1, steps=2), trio(2)
    keys = ["model", "optimizer", "scheduler"]
    data = {name: dict(zip(keys, dicts(run), strict=True)) for name, run in (("best", best), ("last", last))}
    load(ResumableState(*reader), data, rename={"last/model": "model"})
    assert_same(dicts(reader), dicts(last))


@pytest.mark.parametrize(
    "names", [("model", "net"), ("module", "module2"), ("nets.0", "nets.1"), ("nets.teacher", "nets.student")]
)
def test_modules_under_their_entries_names_in_one_state_dict_each_get_their_own(names):
    writers, readers = [network(0), network(1)], [network(2), network(3)]
    data = {f"{name}.{k}": v for name, net in zip(names, writers, strict=True) for k, v in net.state_dict().items()}
    entries = {name.removeprefix("nets."): net for name, net in zip(names, readers, strict=True)}
    state = ResumableState(nets=entries) if "." in names[0] else ResumableState(**entries)
    assert not unused(load(state, data))
    assert_same(dicts(readers), dicts(writers))


def test_one_of_the_modules_in_a_state_dict_loads_alone():
    whole, state = nn.ModuleDict({"model": network(0), "ema": network(1)}), ResumableState(ema=network(2))
    with pytest.warns(ResumeWarning, match="state_dict/model: no module here"):
        load(state, whole.state_dict())
    assert_same(state.ema.state_dict(), whole.ema.state_dict())
