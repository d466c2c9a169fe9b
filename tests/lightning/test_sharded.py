"""FSDP2 under `ModelParallelStrategy`."""

import os
import shutil
import signal
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import resumable
from resumable import CorruptError, MismatchError, ResumeWarning

from ..support import Net, assert_same, kinds
from .jobs import EPOCH, Learner, SaveIn, fit, loader, outcome, report_of, validation
from .processes import KillAfter

AT_START = []


class Sharded(Learner):
    def configure_model(self):
        if self.device_mesh is not None:
            for layer in (self.net.fc1, self.net.fc2, self.net):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        AT_START.append(whole(self.net.fc1.weight.detach().clone()))


def whole(tree):
    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def run(*callbacks, net=Net, folders=True, start=0, **settings):
    """The trainer, after a fit on as many ranks as there are."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    size = dist.get_world_size()

    def job():
        data = {"train_dataloaders": loader(8 * EPOCH), "val_dataloaders": validation()}
        return Sharded(net()), data, {"strategy": ModelParallelStrategy(size, 1, folders), "devices": size}

    settings = {"accumulate_grad_batches": 2, "plugins": [LightningEnvironment()]} | settings
    trainer = fit(job, *callbacks, start=start + 10 * dist.get_rank(), **settings)
    trainer.lightning_module.net.reshard()
    return trainer


def train(folder, kill_after=None, start=0):
    saver = ModelCheckpoint(folder, every_n_train_steps=1, save_last=True, save_top_k=0)
    trainer = run(saver, KillAfter(kill_after), resume="last", start=start)
    return whole(outcome(trainer)), report_of(trainer)


def test_two_ranks_are_killed(processes, tmp_path):
    unbroken = processes(2, train, tmp_path / "unbroken")
    assert processes(2, train, tmp_path / "killed", 1) == [None, None]
    resumed = processes(2, train, tmp_path / "killed", None, 1)
    for (result, report), (expected, _) in zip(resumed, unbroken, strict=True):
        assert report.exact, str(report)
        assert_same(result, expected)
    assert os.listdir(tmp_path / "killed") == ["last.ckpt"]


def from_some_hooks(folder, folders):
    saver = SaveIn(folder, ["on_train_batch_end", "on_validation_end"])
    expected = whole(outcome(run(saver, folders=folders)))
    for path in (saver.paths[2], saver.paths[EPOCH]):  # With gradients waiting, and after a validation.
        resumed = run(resume=path, folders=folders, start=1)
        assert report_of(resumed).exact, str(report_of(resumed))
        assert_same(whole(outcome(resumed)), expected, path)
    return saver.paths, AT_START[-1]


@pytest.fixture(scope="module")
def saved(processes, tmp_path_factory):
    """The folders of a run on two ranks, and the weight that `on_train_start` saw on a resume from the fifth."""
    return processes(2, from_some_hooks, tmp_path_factory.mktemp("sharded"), True)[0]


@pytest.mark.slow
def test_hooks_before_training_see_the_loaded_weights(saved):
    assert_same(saved[1], resumable.read(saved[0][EPOCH])["state_dict"]["net.fc1.weight"])


@pytest.mark.slow
def test_a_file_that_the_strategy_gathers(processes, tmp_path):
    paths, _ = processes(2, from_some_hooks, tmp_path, False)[0]
    assert not any("net.fc1.weight" in key for key, _ in torch.load(paths[1])["resumable"]["state"][2])


class Split(Learner):
    def configure_model(self):
        plan = {"fc1": ColwiseParallel(output_layouts=Replicate()), "fc2": ColwiseParallel(output_layouts=Replicate())}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


def in_tensor_parallel(folder):
    def job():
        return Split(), {"train_dataloaders": loader()}, {"strategy": ModelParallelStrategy(1, 2), "devices": 2}

    expected = whole(outcome(fit(job, saver := SaveIn(folder, ["on_train_batch_end"]))))
    resumed = fit(job, resume=saver.paths[1], start=1)
    assert_same(whole(outcome(resumed)), expected)
    return report_of(resumed)


@pytest.mark.slow
def test_tensor_parallelism(processes, tmp_path):
    assert all(report.exact for report in processes(2, in_tensor_parallel, tmp_path))


def test_weights_and_moments_are_only_in_lightnings_shards(saved):
    folder = Path(saved[0][1])
    assert sorted(os.listdir(folder)) == [".metadata", "__0_0.distcp", "__1_0.distcp", "meta.pt"]
    own = [key for key, _ in torch.load(folder / "meta.pt")["resumable"]["state"][2]]
    assert not any("fc1" in key or "exp_avg" in key for key in own)


def untrained(path, **settings):
    """What a load alone leaves."""
    warnings.simplefilter("ignore", ResumeWarning)
    trainer = run(resume=path, max_steps=1, start=1, **settings)
    return whole(outcome(trainer)), report_of(trainer)


def on_one_device(path):
    warnings.simplefilter("ignore", ResumeWarning)
    trainer = fit(lambda: (Sharded(), {"train_dataloaders": loader(8 * EPOCH)}, {}), resume=path, max_steps=1, start=1)
    return outcome(trainer), report_of(trainer)


def assert_holds(result, path):
    dcp_to_torch_save(path, "whole.pt")
    stored = torch.load("whole.pt", weights_only=False)
    for name in ("net.fc1.weight", "net.head.bias"):
        assert_same(result["weights"][name], stored["state_dict"][name])
        assert_same(result["moments"][name]["exp_avg"], stored["optimizer_0"]["state"][name]["exp_avg"])


@pytest.mark.parametrize("load", [untrained, on_one_device])
def test_one_process_loads_what_two_saved(load, saved, processes):
    [(result, report)] = processes(1, load, saved[0][1])
    assert_holds(result, saved[0][1])
    assert "world-size" in kinds(report) and not kinds(report) & {"missing", "fresh", "edited"}


def stock_both_ways(ours, folder):
    loaded = whole(outcome(run(resume=ours, max_steps=1, start=1, resumable=None)))
    saver = SaveIn(folder, ["on_train_batch_end"])
    run(saver, max_steps=1, resumable=None)
    return loaded, untrained(saver.paths[1])[0]


def test_stock_lightning_resumes_from_ours_and_we_from_its(saved, processes, tmp_path):
    by_stock, by_us = processes(2, stock_both_ways, saved[0][1], tmp_path)[0]
    assert_holds(by_stock, saved[0][1])
    assert_holds(by_us, tmp_path / "01-on_train_batch_end.ckpt")


def killed_in_second_save(folder):
    save = torch.save

    def dying(data, file, **options):
        if isinstance(data, dict) and data.get("global_step") == 2:  # The shards have been written.
            os.kill(os.getpid(), signal.SIGKILL)
        save(data, file, **options)

    torch.save = dying
    train(folder)


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_last_folder(processes, tmp_path):
    assert processes(1, killed_in_second_save, tmp_path / "killed") == [None]
    [(result, report)], [(expected, _)] = processes(1, train, tmp_path / "killed"), processes(1, train, tmp_path / "a")
    assert report.exact and os.listdir(tmp_path / "killed") == ["last.ckpt"]
    assert_same(result, expected)


def refused(path, damaged):
    with pytest.raises(CorruptError, match="__1_0"):
        run(resume=damaged)
    with pytest.raises(MismatchError, match="resize"):
        run(resume=path, net=partial(Net, classes=5))
    return True


def test_a_damaged_or_unfitting_folder_is_refused_on_every_rank(saved, processes, tmp_path):
    damaged = shutil.copytree(saved[0][1], tmp_path / "damaged.ckpt")
    data = bytearray((damaged / "__1_0.distcp").read_bytes())
    data[data.index(resumable.read(damaged)["state_dict"]["net.fc1.weight"][-1].numpy().tobytes())] ^= 1
    (damaged / "__1_0.distcp").write_bytes(data)
    assert processes(2, refused, saved[0][1], damaged) == [True, True]
