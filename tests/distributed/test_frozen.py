"""What two ranks stored in format version 1 opens whole, and goes on as if it had been put back by hand."""

import safetensors.torch
import torch
import torch.distributed as dist

from ..support import ROOT, assert_same, kinds
from . import frozen

FOLDER = ROOT / "tests/data/v1"


def put_back(state, tensors):
    state.model.load_state_dict({name: tensors[name] for name in state.model.state_dict()})
    optimizer = getattr(state.optimizer, "optim", state.optimizer)
    for name, parameter in state.model.named_parameters():
        if moments := {key.split("/")[1]: value for key, value in tensors.items() if key.startswith(f"{name}/")}:
            optimizer.state[parameter] = moments
    state.total, state.seen = tensors["total"], int(tensors["seen"])
    torch.set_rng_state(tensors["rng"])


def go_on():
    for kind in "ddp", "zero", "stages":
        stored = safetensors.torch.load_file(FOLDER / f"{kind}.expected")
        own = f"{dist.get_rank()}/"
        expected = {name.removeprefix(own): value.clone() for name, value in stored.items() if name.startswith(own)}
        state, by_hand = frozen.build(kind), frozen.build(kind)
        assert kinds(state.load(FOLDER / kind)) <= {"version"}
        assert_same(frozen.tensors(state), expected)
        frozen.advance(state, 3)
        resumed = frozen.tensors(state)
        put_back(by_hand, expected)
        frozen.advance(by_hand, 3)
        assert_same(resumed, frozen.tensors(by_hand))


def test_each_rank_gets_its_own_state_back_and_goes_on_bit_for_bit(ranks):
    ranks(2, go_on)
