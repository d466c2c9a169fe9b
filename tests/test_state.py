"""The front: entries by name, the options of a load, the report, and nesting."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn

from resumable import MismatchError, ResumableState, ResumeWarning, _version

from .support import Net, assert_same, contents, kinds, train


def build(**options):
    model = Net(**options)
    return ResumableState(model, torch.optim.Adam(model.parameters()))


def test_any_name_is_an_entry_and_reserved_ones_need_brackets(path):
    state = ResumableState(save=1)
    state["train/best"], state.patience = 2, 3
    with pytest.raises(AttributeError, match=r'state\["log"\]'):
        state.log = []
    with pytest.raises(AttributeError, match="no entry 'typo'"):
        _ = state.typo
    state.save(path)
    loaded = ResumableState()
    loaded.load(path)
    assert (loaded["save"], loaded["train/best"], loaded.patience, loaded.epoch, loaded.step) == (1, 2, 3, 0, 0)


def test_a_dry_run_reports_what_a_load_would_and_changes_nothing(path):
    train(build(), 2).save(path)
    state = build(classes=5)
    before, generator = contents(state), torch.get_rng_state()
    planned = state.load(path, resize=["head.*"], dry_run=True)
    assert_same([contents(state), torch.get_rng_state()], [before, generator])
    assert planned == state.load(path, resize=["head.*"])


def test_warnings_as_errors_make_a_strict_mode(path):
    ResumableState(Net()).save(path)
    state = build()
    before = contents(state)
    with warnings.catch_warnings(), pytest.raises(ResumeWarning, match="optimizer"):
        warnings.simplefilter("error")
        state.load(path)
    assert_same(contents(state), before)


def test_a_lenient_load_warns_but_needs_some_weight_to_match(path):
    saved = ResumableState(Net())
    saved.save(path)
    state = ResumableState(Net(second="body"))
    with pytest.warns(ResumeWarning, match=r"(?s)body\.weight.*fc2\.weight"):
        assert kinds(state.load(path, strict=False)) == {"missing", "unexpected"}
    assert torch.equal(state.model.fc1.weight, saved.model.fc1.weight)
    with pytest.raises(MismatchError, match="no weight matches"):
        ResumableState(nn.Embedding(2, 2)).load(path, strict=False)


def test_a_missing_module_is_a_mismatch(path):
    ResumableState(Net()).save(path)
    state = ResumableState(Net(), critic=nn.Linear(1, 1))
    with pytest.raises(MismatchError, match=r'skip=\["critic"\]'):
        state.load(path)
    with pytest.warns(ResumeWarning, match="critic"):
        state.load(path, strict=False)


def test_the_report_stays_short(path):
    ResumableState(nn.ParameterList(torch.ones(1) for _ in range(10_000))).save(path)
    report = ResumableState(nn.ParameterList(torch.ones(1).double() for _ in range(10_000))).load(path)
    assert len(report.changes) == 10_000 and len(str(report)) < 300


def test_version_drift_is_reported_in_version_order(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_version, "__version__", "0.0.9")
        patch.setattr(torch, "__version__", "2.100.0")
        ResumableState().save(path)
    report = ResumableState().load(path)
    assert report.exact
    assert {c.name: c.detail.rpartition("(")[2] for c in report.changes} == {
        "torch": "a downgrade)",
        "resumable": "an upgrade)",
    }


def test_the_whole_state_nests_in_a_torch_checkpoint_and_shares_no_memory():
    saved = train(build(), 2)
    expected, nested = contents(saved), saved.state_dict()
    train(saved)
    file = io.BytesIO()
    torch.save({"resumable": nested}, file)
    data = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["resumable"]
    untouched = copy.deepcopy(data)
    state = build(second="body")
    assert state.load_state_dict(data, rename={"fc2": "body"}).exact
    assert_same(list(contents(state).values()), list(expected.values()))
    train(state)
    assert_same(data, untouched)


def test_a_state_can_be_deep_copied(path):
    state = train(build())
    twin = copy.deepcopy(state)
    twin.save(path)
    train(state).load(path)
    assert_same(contents(state), contents(twin))


def test_the_report_gives_the_verdict_then_what_differs_then_the_cure(path):
    ResumableState(Net(), config={"width": 1}).save(path)
    state = ResumableState(Net(), config={"width": 2})
    assert str(state.load(path)).splitlines()[:2] == ["Resumed, but the code has changed config/width.", "Also noted:"]
    state = ResumableState(Net(), config={"width": 2})
    state.model.head.requires_grad_(False)
    with pytest.warns(ResumeWarning):
        lines = str(state.load(path)).splitlines()
    assert [line for line in lines if not line.startswith(" ")] == [
        "Resumed, but not exactly.",
        "What differs:",
        "To resume exactly:",
        "Also noted:",
    ]
    assert "model/head.weight" in lines[2] and "freeze" in lines[4] and "width" in lines[6]


def test_an_attribute_that_training_sets_to_none_comes_back(path):
    saved, layer = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    state = ResumableState(saved)
    saved.momentum = None
    state.save(path)
    assert ResumableState(layer).load(path).exact and layer.momentum is None
