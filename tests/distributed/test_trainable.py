"""A frozen base that is sharded."""

import torch.distributed as dist

from resumable import ResumableState, trainable

from ..support import assert_same
from . import jobs


def change_one_shard(path):
    def build():
        model = jobs.build("fsdp").model
        model.fc1.requires_grad_(False)
        return ResumableState(trainable(model), process_group=dist.group.WORLD)

    state, resumed = build(), build()
    if dist.get_rank() == 1:
        state.model.fc1.weight.to_local().data.add_(1)
    state.save(path)
    assert resumed.load(path).exact
    assert_same(resumed.model.fc1.weight.full_tensor(), state.model.fc1.weight.full_tensor())


def test_a_weight_that_has_changed_on_one_rank_is_stored_by_all(ranks, path):
    ranks(2, change_one_shard, path)
