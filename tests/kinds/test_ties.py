import pytest
import torch
from torch import nn

from resumable import ResumableState, ResumeWarning


def build(tied, apart):
    first, second = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
    second.weight = first.weight if tied else nn.Parameter(first.weight.detach().clone())
    return ResumableState(first, head=second) if apart else ResumableState(nn.Sequential(first, second))


@pytest.mark.parametrize("apart", [False, True], ids=["one entry", "two entries"])
@pytest.mark.parametrize("tied", [False, True], ids=["gained", "lost"])
def test_a_tie_that_has_changed_is_reported_even_with_equal_values(tied, apart, path):
    build(tied, apart).save(path)
    assert build(tied, apart).load(path).exact
    with pytest.warns(ResumeWarning, match=r"\[tie\]"):
        assert not build(not tied, apart).load(path).exact


def test_a_lost_tie_shows_in_a_torch_file_too(path):
    torch.save(build(True, False).model.state_dict(), path)
    with pytest.warns(ResumeWarning, match="was tied to"):
        build(False, False).load(path)
