"""A fault in this package surfaces as itself, and is never blamed on the checkpoint or on the user's code."""

import pytest
import torch

from resumable import ResumableState
from resumable._kinds.module import routing
from resumable._kinds.optimizer import load
from resumable._kinds.scheduler import rates

from ..support import Net, train


def build():
    model = Net()
    model.register_load_state_dict_post_hook(lambda module, keys: None)
    optimizer = torch.optim.Adam(model.parameters())
    return ResumableState(model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step))


@pytest.mark.parametrize(
    ("module", "name"), [(load, "plan_states"), (rates, "active"), (rates, "move"), (routing, "key_cleaner")]
)
def test_a_bug_is_not_taken_for_a_mismatch(module, name, path, monkeypatch):
    def broken(*arguments, **keywords):
        raise KeyError("our bug")

    state = train(build(), 2)
    torch.save({name: state[name].state_dict() for name in ("model", "optimizer", "scheduler")}, path)
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(KeyError, match="our bug"):
        build().load(path)
