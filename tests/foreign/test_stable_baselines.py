"""An archive that stable-baselines3 wrote of a PPO agent, after 32 steps of CartPole."""

import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import resumable
from resumable import CorruptError, ResumableState

from . import samples

FOLDER = Path(__file__).parents[1] / "data" / "stable_baselines3"
ARCHIVE, REPORTED = FOLDER / "ppo.zip", load_file(FOLDER / "reported.safetensors")


def test_the_policy_its_optimizer_and_the_counters_load():
    towers = nn.ModuleDict([(name, nn.Sequential(nn.Linear(4, 4))) for name in ("policy_net", "value_net")])
    policy = nn.ModuleDict([("mlp_extractor", towers), ("action_net", nn.Linear(4, 2)), ("value_net", nn.Linear(4, 1))])
    state = ResumableState(policy, torch.optim.Adam(policy.parameters(), eps=1e-5), num_timesteps=0)
    state.load(ARCHIVE)
    for name, parameter in policy.named_parameters():
        assert torch.equal(parameter, REPORTED[f"weights/{name}"])
        assert torch.equal(state.optimizer.state[parameter]["exp_avg"], REPORTED[f"exp_avg/{name}"])
    assert state.num_timesteps == 32


def test_pickled_data_is_read_and_other_objects_stay_inert():
    data = resumable.read(ARCHIVE)
    assert data["_last_obs"].tolist() == REPORTED["last_obs"].tolist()
    assert data["ep_info_buffer"][0].keys() == {"r", "l", "t"}
    assert data["action_space"].type_name == "gymnasium.spaces.discrete.Discrete"


@pytest.mark.parametrize("name", ["policy.pth", "data"])
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_bad_member_is_named(name, fault):
    members = samples.members(ARCHIVE.read_bytes())
    content = members.pop(name)
    with pytest.raises(CorruptError, match=name):
        resumable.read(io.BytesIO(samples.zipped(members | ({name: content[:300]} if fault == "cut" else {}))))
