"""The file: what it holds, and that damage anywhere in it changes nothing."""

import io
import json
import random

import pytest
import safetensors
import torch
from torch import nn

from resumable import CheckpointError, CorruptError, ResumableState, UnsupportedError
from resumable._format import native, tensorfile
from resumable._storage import locate

from ..support import Net, assert_same, contents, train


def build():
    model = Net()
    return ResumableState(model, torch.optim.AdamW(model.parameters()))


def test_safetensors_opens_it_and_finds_state_by_name(path):
    state = train(build())
    state.save(path)
    with safetensors.safe_open(path, "pt") as file:
        assert torch.equal(file.get_tensor("model/fc1.weight"), state.model.fc1.weight)
        moment = state.optimizer.state[state.model.fc2.weight]["exp_avg"]
        assert torch.equal(file.get_tensor("optimizer/fc2.weight/exp_avg"), moment)
        assert torch.__version__ in file.metadata()["manifest"]


def test_a_flipped_bit_anywhere_is_caught_and_changes_nothing(path):
    model = nn.Linear(2, 2)
    ResumableState(model, torch.optim.SGD(model.parameters(), momentum=0.9)).save(path)
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    model = nn.Linear(2, 2)
    state = ResumableState(model, torch.optim.SGD(model.parameters(), momentum=0.9))
    before = contents(state)
    chosen = random.Random(0)
    positions = [*range(64, header), *range(header, len(data) - 200, 37), *range(len(data) - 200, len(data))]
    flips = [*((at, bit) for at in range(64) for bit in range(8)), *((at, chosen.randrange(8)) for at in positions)]
    for at, bit in flips:
        damaged = bytearray(data)
        damaged[at] ^= 1 << bit
        with pytest.raises(CorruptError):
            state.load(io.BytesIO(damaged))
    assert_same(contents(state), before)


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("key", ["model/1.weight", "optimizer/1.weight/exp_avg"])
def test_damage_late_in_a_large_tensor_leaves_earlier_layers_alone(key, stepped, path):
    def build(stepped):
        model = nn.Sequential(nn.Linear(6, 1200), nn.Linear(1200, 1200))
        return train(ResumableState(model, torch.optim.Adam(model.parameters())), int(stepped))

    build(True).save(path, durable=False)
    data = bytearray(path.read_bytes())
    size = int.from_bytes(data[:8], "little")
    data[8 + size + json.loads(data[8 : 8 + size])[key]["data_offsets"][1] - 1] ^= 1
    path.write_bytes(data)
    state = build(stepped)
    before = contents(state)
    for options in ({}, {"dry_run": True}, {"skip": ["optimizer"]}, {"missing_ok": True}):
        with pytest.raises(CorruptError, match=key):
            state.load(path, **options)
    assert_same(contents(state), before)


@pytest.mark.parametrize("keep", [0, 5, 20, 500, -9000, -8, -1])
def test_a_cut_file_is_refused(keep, path):
    train(build()).save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(CorruptError):
        build().load(path, missing_ok=True)


def test_trailing_bytes_are_refused(path):
    build().save(path)
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(CorruptError, match="too long"):
        build().load(path)


def test_a_newer_format_version_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensorfile, "VERSION", 3)
        build().save(path)
    with pytest.raises(UnsupportedError, match=r"version 3.*Upgrade"):
        build().load(path)


def test_a_header_that_claims_more_than_the_file_has_allocates_nothing(path):
    build().save(path)
    path.write_bytes((2**62).to_bytes(8, "little") + path.read_bytes()[8:])
    with pytest.raises(CorruptError, match="limit"):
        build().load(path)


def test_a_fault_after_verifying_is_said_and_blocks_saving(path):
    train(build()).save(path)

    class Failing(io.BytesIO):
        seen = frozenset()

        def read(self, count=-1):
            if self.tell() > 1000 and (self.tell(), count) in self.seen:
                raise OSError("the disk has gone")
            self.seen |= {(self.tell(), count)}
            return super().read(count)

    state = build()
    failing = Failing(path.read_bytes())
    with pytest.raises(CheckpointError, match=r"midway.*the disk has gone"):
        state.load(failing)
    with pytest.raises(CheckpointError, match="partly loaded"):
        state.save(path)
    state.load(path)
    state.save(path)


def test_nothing_live_aliases_the_file(path):
    train(build(), 2).save(path)
    state = build()
    state.load(path)
    before = contents(state)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(contents(state), before)


def test_a_sound_file_with_an_unknown_field_is_not_called_damaged(path):
    encoded = native.encode(build()._engine.capture())
    encoded.manifest["entries"]["step"]["newer"] = 1
    encoded.write(locate(path), durable=False)
    with pytest.raises(UnsupportedError, match="Upgrade"):
        build().load(path)
