import pytest
import torch

from resumable import ResumableState, ResumeWarning

from ..support import Net, kinds


class DataModule:
    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


@pytest.mark.parametrize("hold", [lambda loader: loader, DataModule])
def test_planning_and_checking_do_not_start_a_loader(hold, path):
    nodes = pytest.importorskip("torchdata.nodes")
    before, after = (nodes.Loader(nodes.IterableWrapper(range(5))) for _ in range(2))
    batches = iter(before)
    next(batches), next(batches)
    ResumableState(data=hold(before)).save(path)
    state = ResumableState(data=hold(after))
    assert state.check() == [] and state.load(path, dry_run=True).exact and state.load(path).exact
    assert list(after) == [2, 3, 4]


def test_a_dry_run_leaves_no_trace_of_a_state_dict_with_side_effects(path):
    class Eager(DataModule):
        def state_dict(self):
            self.loader.append(torch.rand(1))
            return {}

    ResumableState(data=Eager([])).save(path)
    state, generator = ResumableState(data=Eager([])), torch.get_rng_state()
    state.load(path, dry_run=True)
    assert state.data.loader == [] and torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("name", ["scheduler", "ema"])
def test_an_entry_made_in_mid_run_is_not_dropped_in_silence(name, path):
    def build():
        model = Net()
        return ResumableState(model, torch.optim.SGD(model.parameters()), ema=None)

    def make(state):
        utils = torch.optim.swa_utils
        state[name] = utils.AveragedModel(state.model) if name == "ema" else utils.SWALR(state.optimizer, 0.1)
        return state

    make(build()).save(path)
    state = build()
    with pytest.warns(ResumeWarning, match=f"{name}: is None here.*build it and then load"):
        assert not state.load(path).exact
    assert make(state).load(path).exact
    assert kinds(ResumableState(Net()).load(path)) == {"unused"}  # Loading to evaluate gives no warning.
