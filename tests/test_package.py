"""What needs a package index or a model hub: `make test-network`."""

import os
import subprocess
import sys

import pytest

from .support import ROOT

pytestmark = pytest.mark.network

RESUME = """
import importlib.metadata, pathlib, sys, torch, resumable
from resumable.testing import assert_resumes
folder = pathlib.Path(resumable.__file__).parent
assert folder.parent == pathlib.Path(sys.argv[1]) and (folder / "py.typed").exists()
assert importlib.metadata.version("torch-resumable") == resumable.__version__

def build():
    model = torch.nn.Linear(2, 1)
    return resumable.ResumableState(model, torch.optim.Adam(model.parameters()))

def step(state):
    state.model(torch.randn(2)).sum().backward()
    state.optimizer.step()

assert_resumes(build, step)
build().save("ckpt")
assert build().load("ckpt").exact
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_saves_and_resumes(source, tmp_path):
    requirement, target = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        (requirement,) = tmp_path.glob("torch_resumable-*.whl")
    pip("install", requirement, "--target", target)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(target)}, "check": True}
    subprocess.run([sys.executable, "-c", RESUME, target], **options)
    subprocess.run([target / "bin" / "resumable", "verify", "ckpt"], **options)


def test_distilgpt2_resumes_exactly_and_gains_tokens():
    result = subprocess.run([sys.executable, ROOT / "examples/distilgpt2.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "equal the unbroken run's" in result.stdout and "50,257 old rows kept their moments" in result.stdout
