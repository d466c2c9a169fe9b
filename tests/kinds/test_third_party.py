"""The optimizers of the pytorch-optimizer package, wherever plain torch resumes them exactly."""

import copy
import warnings

import pytest
import torch

from resumable import ResumableState

from ..support import Net, assert_same, loss_of, seed, unbroken_and_resumed

po = pytest.importorskip("pytorch_optimizer")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")

ARGUMENTS = {"ranger21": {"num_iterations": 20}, "bsam": {"num_data": 8}, "soap": {"precondition_frequency": 3}}
WRAPPERS = {
    "Lookahead": lambda groups, _: po.Lookahead(torch.optim.AdamW(groups), k=3),
    "OrthoGrad": lambda groups, _: po.OrthoGrad(torch.optim.AdamW(groups)),
    "TRAC": lambda groups, _: po.TRAC(torch.optim.AdamW(groups)),
    "ScheduleFreeWrapper": lambda groups, _: po.ScheduleFreeWrapper(torch.optim.RMSprop(groups)),
    "Magma": lambda groups, _: po.Magma(torch.optim.AdamW(groups)),
    "SAM": lambda groups, _: po.SAM(groups, torch.optim.AdamW),
    "LookSAM": lambda groups, _: po.LookSAM(groups, torch.optim.AdamW, k=3),
    "FriendlySAM": lambda groups, _: po.FriendlySAM(groups, torch.optim.AdamW),
    "WSAM": lambda groups, model: po.WSAM(model, groups, torch.optim.AdamW),
    "GaLore with a rank": lambda groups, _: po.GaLore(
        groups, rank=2, update_proj_gap=3, scale=1.0, projection_type="std"
    ),
}
NAMES = [*po.get_supported_optimizers(), *WRAPPERS]


def make(name, reverse):
    model = Net()
    layers = [[model.fc1, model.norm], [model.fc2], [model.head]]
    groups = [{"params": [p for layer in some for p in layer.parameters()]} for some in layers]
    if "muon" in name or name == "adago":
        groups = [{"params": [p], "use_muon": p.dim() == 2} for p in model.parameters()]
    groups = groups[::-1] if reverse else groups
    if name in WRAPPERS:
        optimizer = WRAPPERS[name](groups, model)
    elif name in ("adammini", "lomo", "adalomo"):
        optimizer = po.load_optimizer(name)(model)
    else:
        optimizer = po.load_optimizer(name)(groups, **ARGUMENTS.get(name, {}))
    if hasattr(optimizer, "train"):
        optimizer.train()
    return ResumableState(model, optimizer)


def step(state):
    name = type(state.optimizer).__name__

    def closure():
        state.model.zero_grad()
        loss = loss_of(state.model)
        loss.backward(create_graph=name in ("AdaHessian", "SophiaH"))
        return loss

    if "LOMO" in name:
        return state.optimizer.fused_backward(loss_of(state.model), 0.01)
    loss = closure()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if "SAM" in name.upper() or name == "LBFGS":
            return state.optimizer.step(closure)
        return state.optimizer.step(lambda: loss.detach()) if name == "AliG" else state.optimizer.step()


def plain_torch(name, stops, reversals=()):
    seed(0)
    state = make(name, False)
    for count in range(8):
        if count in reversals:
            state.optimizer.param_groups.reverse()
        if count in stops:
            saved = copy.deepcopy([state.model.state_dict(), state.optimizer.state_dict()])
            generators = ResumableState().state_dict()
            state = make(name, False)
            state.model.load_state_dict(saved[0])
            state.optimizer.load_state_dict(saved[1])
            ResumableState().load_state_dict(generators)
        step(state)
    return weights(state)


def weights(state):
    return torch.cat([value.flatten() for value in state.model.state_dict().values()])


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(10)
def test_resumes_wherever_plain_torch_does(name, path):
    try:
        expected = plain_torch(name, stops=())
        exact = torch.equal(plain_torch(name, stops=(2, 5)), expected)
    except Exception as error:
        pytest.skip(f"plain torch cannot train or resume it here: {error!r}")
    if not exact:
        pytest.skip("plain torch does not resume it exactly")
    _, resumed = unbroken_and_resumed(lambda: make(name, False), path, step=step)
    assert_same(weights(resumed), expected)
    if name != "dadaptsgd":  # It keeps a norm in whichever group came first, and cannot step with another there.
        # Some sum over all parameters, or draw for each in turn. So the unbroken run reverses its own groups too.
        _, resumed = unbroken_and_resumed(lambda: make(name, False), path, rebuild=lambda: make(name, True), step=step)
        assert_same(weights(resumed), plain_torch(name, stops=(), reversals=(2, 5)))
