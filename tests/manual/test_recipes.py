"""Each recipe's script runs, resumes, ends like an unbroken run after a kill, and passes mypy."""

import json
import os
import re
import subprocess
import sys

import pytest

from benchmarks.s3_server import S3Server

from ..support import ROOT
from .pages import DOCS, RECIPES, blocks

PAGES = [DOCS / "getting-started.md", *(page for page in RECIPES if page.stem != "proving")]  # That one is a test.
QUIET = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
ENVIRONMENT = {**os.environ, **QUIET, "PYTHONPATH": str(ROOT)}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def script_of(page):
    return blocks(page, "python")[0]


def ranks_of(page):
    return 2 if "torchrun --nproc-per-node 2 train.py\n" in blocks(page, "bash") else 1


@pytest.fixture(scope="module")
def launcher():
    command = [sys.executable, "-m", "tests.manual.launcher"]
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


@pytest.fixture(scope="module")
def server():
    with S3Server() as server:
        yield server


@pytest.fixture
def new_job(page, tmp_path_factory, request):
    """Makes a folder that holds the page's script, and gives it with the variables that the script needs."""

    def make():
        folder = tmp_path_factory.mktemp(page.stem)
        (folder / "train.py").write_text(re.sub(r"time\.sleep\(.*?\)", "pass", script_of(page)))
        if page.stem != "s3":
            return folder, {}
        server = request.getfixturevalue("server")
        return folder, {**server.environment(), "CHECKPOINTS": server.new_bucket()}

    return make


@each_page
def test_a_recipe_resumes_after_its_end_and_after_a_kill(page, new_job, launcher):
    def run(folder, environment, kill_at=None):
        request = {"folder": str(folder), "ranks": ranks_of(page), "environment": environment, "kill_at": kill_at}
        print(json.dumps(request), file=launcher.stdin, flush=True)
        codes = json.loads(launcher.stdout.readline())
        assert all(codes) if kill_at else not any(codes), [log.read_text() for log in folder.glob("log-*")]
        return None if kill_at else json.loads((folder / "seen-0").read_text())

    finished, killed = new_job(), new_job()
    unbroken, again = run(*finished), run(*finished)
    assert again["exact"] and all(again["exact"])

    run(*killed, kill_at=len(unbroken["steps"]) * 2 // 3)
    assert run(*killed)["steps"][-1] == unbroken["steps"][-1]


@pytest.mark.slow
@each_page
def test_a_recipe_runs_twice_in_new_processes(page, new_job):
    folder, environment = new_job()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "2"] if ranks_of(page) > 1 else []
    for _ in range(2):
        subprocess.run([sys.executable, *torchrun, "train.py"], cwd=folder, env=ENVIRONMENT | environment, check=True)


@pytest.mark.parametrize("settings", ["the project's", pytest.param("the default", marks=pytest.mark.slow)])
def test_the_recipes_pass_mypy(settings, tmp_path):
    """With the project's settings, mypy finds torch and the trainers in the cache that `make lint` has filled."""
    as_by_default = "# mypy: allow-untyped-defs, no-warn-unused-ignores\n"
    for page in PAGES:
        (tmp_path / f"recipe_{page.stem.replace('-', '_')}.py").write_text(script_of(page) + as_by_default)
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-datasets.*]\nignore_missing_imports = True\n")  # It has no types.
    options = ["--cache-dir", ROOT / ".mypy_cache" / "default"] if settings == "the default" else []
    folder = tmp_path if options else ROOT
    command = [sys.executable, "-m", "mypy", *options, tmp_path]
    result = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
