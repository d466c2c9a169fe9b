import torch
from torch import nn


class Tied(nn.Module):
    """With a tie, running statistics, an integer buffer and a layout that is not row-major."""

    def __init__(self, seed, width=4):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(5, width), nn.Linear(width, 5)
        self.head.weight = self.embed.weight
        self.norm = nn.BatchNorm1d(width)
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        for _ in range(seed + 1):
            self.norm(torch.randn(3, width))


def mean_of(models):
    columns = {key: [model.state_dict()[key] for model in models] for key in models[0].state_dict()}
    return {
        key: (sum(t.double() for t in some) / len(some)).to(some[0].dtype) if some[0].is_floating_point() else some[-1]
        for key, some in columns.items()
    }


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
