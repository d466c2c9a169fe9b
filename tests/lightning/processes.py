"""Jobs in processes of their own, forked from one that has only imported Lightning."""

import datetime
import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
from pathlib import Path

import torch
import torch._dynamo  # The first optimizer would import it in every process.
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ..support import read_packages
from .jobs import fit, outcome, report_of, silence


def in_processes(size, function, *arguments):
    """Each rank's result or traceback, or None if it was killed."""
    read_packages(Trainer, LightningModule)
    gc.freeze()  # Or each process would copy, page by page, all that has been imported.
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        TorchCheckpointIO().save_checkpoint({}, folder / "warm.ckpt")  # It imports the cloud stores' clients.
        ranks = [fork.Process(target=_main, args=(rank, size, folder, function, arguments)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
            process.kill()
        return [file.read_bytes() if file.exists() else None for file in (folder / str(r) for r in range(size))]


def _main(rank, size, folder, function, arguments):
    os.setpgid(0, 0)  # So that its loader's workers can be killed with it.
    os.chdir(folder)
    torch.set_num_threads(1)
    silence()
    if size > 1:
        os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=90))
    try:
        result = function(*arguments)
    except Exception:
        result = RuntimeError(traceback.format_exc())
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    if size > 1 and not isinstance(result, RuntimeError):
        dist.barrier()
    os._exit(0)


class KillAfter(Callback):
    """Kills the process when it is about to take the step after this one."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == self.step:
            os.killpg(os.getpid(), signal.SIGKILL)


def train(job, folder, kill_after=None, start=0):
    """As a script would that is started again and again, with `ckpt_path="last"`."""
    ranks = {"strategy": "ddp", "devices": dist.get_world_size()} if dist.is_initialized() else {}
    saver = ModelCheckpoint(folder, every_n_train_steps=1, save_last=True, save_top_k=0)
    own_seed = start + 10 * int(os.environ.get("LOCAL_RANK", 0))
    trainer = fit(job, saver, KillAfter(kill_after), resume="last", start=own_seed, **ranks)
    return outcome(trainer), report_of(trainer), trainer.lightning_module.batches
