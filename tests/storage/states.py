"""States that are told apart by one number."""

import torch

from resumable import ResumableState

MIB = 1 << 20


def holding(value, mebibytes=0):
    return ResumableState(data=torch.arange(mebibytes * MIB // 4 + 1, dtype=torch.int32) + value)


def stored(url, server, mebibytes=0):
    state = holding(-1, mebibytes)
    state.load(url, storage_options=server.options)
    assert torch.equal(state.data, holding(int(state.data[0]), mebibytes).data)
    return int(state.data[0])
