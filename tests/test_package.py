"""What needs a package index or a model hub: `make test-network`."""

import importlib.metadata
import os
import re
import subprocess
import sys
import venv

import pytest
import torch

import resumable
from benchmarks.s3_server import S3Server

from .manual.pages import DOCS, blocks
from .support import ROOT

pytestmark = pytest.mark.network

WHAT_A_READER_HAS = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)

def train_one_epoch():
    optimizer.zero_grad()
    loss = model(torch.randn(2)).square().sum()
    loss.backward()
    optimizer.step()
    scheduler.step()
    return loss.item()
"""
README = WHAT_A_READER_HAS + blocks(ROOT / "README.md", "python")[0]
STREAMS = """
import datasets
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from resumable import ResumableLoader, ResumableState

def build():
    stream = datasets.Dataset.from_dict({"x": range(9)}).to_iterable_dataset().shuffle(seed=0, buffer_size=4)
    return ResumableState(ours=ResumableLoader(DataLoader(stream)), theirs=StatefulDataLoader(range(9)))

unbroken, resumed = build(), build()
batches = zip(unbroken.ours, unbroken.theirs)
next(batches)
unbroken.save("ckpt")
assert resumed.load("ckpt").exact
rest = list(batches)
assert len(rest) == 8 and list(zip(resumed.ours, resumed.theirs)) == rest
"""
PREAMBLE = f"""
import importlib.metadata, pathlib, sys, warnings, resumable
warnings.simplefilter("error", resumable.ResumeWarning)
folder = pathlib.Path(resumable.__file__).parent
assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").exists()
assert importlib.metadata.version("torch-resumable") == {resumable.__version__!r}
"""


def recipe(name):
    return blocks(DOCS / "recipes" / f"{name}.md", "python")[0]


# For each extra: a script that needs it, and a call of the command on what the script has left.
USES = {
    "": (README, "verify ckpt.safetensors"),
    "getting started": (blocks(DOCS / "getting-started.md", "python")[0], "rehearse -- {python} train.py"),
    "plot": (README, "plot ckpt.safetensors -o curves.png"),
    "s3": (recipe("s3"), "verify {bucket}/linear"),
    "streams": (STREAMS, "verify ckpt"),
    "lightning": (recipe("lightning"), "verify checkpoints/last.ckpt"),
    "transformers": (recipe("trainer"), None),
    "examples": (f"{recipe('lora')}\nfrom sklearn.datasets import load_digits\nload_digits()", "verify runs/lora"),
}


def pip(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], env=environment, check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", ROOT, "--wheel-dir", folder)
    (built,) = folder.glob("torch_resumable-*.whl")
    return built


@pytest.fixture(scope="module")
def server():
    with S3Server() as server:
        yield server


@pytest.fixture
def python(tmp_path):
    """A new environment with nothing but torch, which is linked from this one because it is so large."""
    venv.create(tmp_path / "venv")
    linked, installed = tmp_path / "linked", importlib.metadata.distribution("torch")
    linked.mkdir()
    for name in {file.parts[0] for file in installed.files} - {".."}:
        (linked / name).symlink_to(installed.locate_file(name))
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "linked.pth").write_text(str(linked))
    return tmp_path / "venv" / "bin" / "python"


def test_each_extra_is_tried(wheel):
    (built,) = importlib.metadata.distributions(path=[str(wheel)])
    assert {"", "getting started", *built.metadata.get_all("Provides-Extra")} == set(USES)


@pytest.mark.parametrize("extra", USES, ids=lambda extra: extra or "none")
def test_a_copy_from_a_wheel_and_then_one_from_git_work(extra, wheel, python, server, tmp_path):
    """The second goes on from the first one's checkpoints. Git gives the last commit, without later edits."""
    script, command = USES[extra]
    bucket = server.new_bucket()
    environment = {**server.environment(), "CHECKPOINTS": bucket, "PYTHONPATH": ""}
    options = {"cwd": tmp_path, "env": environment, "check": True, "stdout": subprocess.PIPE, "text": True}
    (tmp_path / "train.py").write_text(PREAMBLE + script)
    for url in (wheel.as_uri(), f"git+file://localhost{ROOT}"):
        name = f"torch-resumable[{extra.removeprefix('getting started')}]"
        requirements = [f"{name} @ {url}", f"torch=={torch.__version__}"]
        pip("--python", python, "install", "--no-compile", *requirements)
        output = subprocess.run([python, "train.py"], **options).stdout
        if command:
            words = command.format(bucket=bucket, python=python).split()
            subprocess.run([python.with_name("resumable"), *words], **options)
        pip("--python", python, "uninstall", "--yes", "torch-resumable")
    assert not re.search(r"print\((run.resume|state.load)", script) or output.startswith("Resumed exactly.")


def test_distilgpt2_resumes_exactly_and_gains_tokens():
    result = subprocess.run([sys.executable, ROOT / "examples/distilgpt2.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "equal the unbroken run's" in result.stdout and "50,257 old rows kept their moments" in result.stdout
