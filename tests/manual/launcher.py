"""Runs `train.py` as `python` or `torchrun` would, but forks, so that each package is imported only once.

It reads one request a line from standard input, and answers with the ranks' exit codes. Each rank leaves its output in
`log-RANK`, and what was seen of its training in `seen-RANK`.
"""

import ast
import gc
import hashlib
import json
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import warnings
from pathlib import Path

import fsspec.config
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from resumable import LoadReport, ResumeWarning

from ..support import read_packages


def watch(seen, kill_at):
    """Note the verdict of each load, and a digest of the parameters after each optimizer step."""

    def stepped(optimizer, args, kwargs):
        parameters = (p.detach().numpy() for group in optimizer.param_groups for p in group["params"])
        seen["steps"].append(hashlib.sha256(b"".join(p.tobytes() for p in parameters)).hexdigest())
        if len(seen["steps"]) == kill_at:
            os.killpg(0, signal.SIGKILL)

    def reported(report, *args, make=LoadReport.__init__, **kwargs):
        make(report, *args, **kwargs)
        if report.found:
            seen["exact"].append(report.exact)

    register_optimizer_step_post_hook(stepped)
    LoadReport.__init__ = reported


def run_rank(folder, rank, environment, kill_at):
    os.setpgid(0, 0)  # So that a kill takes the data workers too, and nobody waits for them.
    os.chdir(folder)
    log = os.open(f"log-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(environment)
    fsspec.config.set_conf_env(fsspec.config.conf)
    warnings.simplefilter("error", ResumeWarning)
    seen = {"steps": [], "exact": []}
    watch(seen, kill_at)
    sys.argv = ["train.py"]
    runpy.run_path("train.py", run_name="__main__")
    Path(f"seen-{rank}").write_text(json.dumps(seen))


def launch(folder, ranks, environment, kill_at):
    statements = ast.parse(Path(folder, "train.py").read_text()).body
    imports = [node for node in statements if isinstance(node, (ast.Import, ast.ImportFrom))]
    exec(compile(ast.Module(imports, []), "train.py", "exec"), imported := {})
    read_packages(*imported.values())
    gc.freeze()
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": ranks}
    processes = []
    for rank in range(ranks):
        place = {**group, "LOCAL_WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
        variables = {**environment, **{name: str(value) for name, value in place.items()}}
        processes.append(
            multiprocessing.get_context("fork").Process(target=run_rank, args=(folder, rank, variables, kill_at))
        )
        processes[-1].start()
    for process in processes:
        process.join(300)
        process.kill()
    return [process.exitcode for process in processes]


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # An import may print.
    torch.optim.SGD([torch.zeros(1)])  # Makes its slow imports here, and not in each process.
    for line in sys.stdin:
        print(json.dumps(launch(**json.loads(line))), file=answers, flush=True)
