"""The model of the frozen ZeRO folders, and the script that made them.

With DeepSpeed installed, `python -m tests.foreign.zero FOLDER [CASE...]` trains on two CPU ranks and saves. Beside
each checkpoint it writes what DeepSpeed itself reports: the weights and moments at the save, and a step later.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

STEPS = 3
CASES = {
    "stage1": {"zero_optimization": {"stage": 1}},
    "stage2": {"zero_optimization": {"stage": 2}},
    "stage2_round_robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "stage3": {"zero_optimization": {"stage": 3, "sub_group_size": 20, "stage3_param_persistence_threshold": 0}},
    "stage2_bf16": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}},
}


class Model(nn.Module):
    """It has a tie, a frozen weight, a buffer, two layers of one shape, and sizes that two ranks do not divide."""

    def __init__(self):
        super().__init__()
        self.embed, self.first, self.second = nn.Embedding(7, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.frozen, self.head = nn.Linear(3, 3, bias=False).requires_grad_(False), nn.Linear(3, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(3) + 0.5)

    def forward(self, tokens):
        hidden = self.second(self.first(self.embed(tokens)).tanh())
        hidden = hidden * self.scale.to(hidden.dtype)
        return nn.functional.cross_entropy(self.head(self.frozen(hidden)).float(), (tokens + 1) % 7)


def optimizer_and_scheduler(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == rank], "weight_decay": 0.1 * (rank - 1)} for rank in (2, 1)]
    optimizer = torch.optim.AdamW(groups, lr=0.05)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def batch(step, rank=0, ranks=1):
    return torch.randint(7, (8,), generator=torch.Generator().manual_seed(step))[rank::ranks]


def _write(folder, config):
    import deepspeed
    from deepspeed.utils import safe_get_full_optimizer_state
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    torch.manual_seed(0)
    model, rank, size = Model(), dist.get_rank(), dist.get_world_size()
    optimizer, scheduler = optimizer_and_scheduler(model)
    config = {**config, "train_batch_size": 8 // size * size, "gradient_clipping": 0}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    reported = {}
    for step in range(STEPS + 1):
        if step == STEPS:
            engine.save_checkpoint(folder, client_state={"epoch": 1})
            if getattr(engine.optimizer, "_hp_optimizer_states_linked", False):  # It has linked the first group alone.
                engine.optimizer._hp_optimizer_states_linked = False
                engine.optimizer._lazy_init_hp_params_optimizer_state()
            for name, parameter in model.named_parameters():
                for key in ("exp_avg", "exp_avg_sq") if parameter.requires_grad else ():
                    reported[f"{key}/{name}"] = safe_get_full_optimizer_state(parameter, key).clone()
        engine.backward(engine(batch(step, rank, size)))
        engine.step()
    engine.save_checkpoint(folder / "next")
    dist.barrier()
    if rank == 0:
        for label, saved in (("weights", folder), ("next", folder / "next")):
            weights = get_fp32_state_dict_from_zero_checkpoint(saved)
            reported |= {f"{label}/{name}": value.detach().clone() for name, value in weights.items()}
        save_file(reported, folder / "reported.safetensors")
        shutil.rmtree(folder / "next")
        for script in folder.glob("*.py"):  # DeepSpeed's own code.
            script.unlink()


def _rank(rank, size, store, folder, cases):
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(size))
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None  # Gloo serves, and this would need a compiler.
    for name, config in cases.items():
        _write(folder / name, config)


def write(folder, cases, size=2):
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(_rank, (size, f"{scratch}/store", Path(folder), cases), nprocs=size)


if __name__ == "__main__":
    write(sys.argv[1], {name: CASES[name] for name in sys.argv[2:] or CASES})
