"""The code in the README and the manual runs as it is printed, and their links and quotations hold."""

import re
import typing
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn

import resumable
from resumable import MismatchError, ResumableState
from resumable._report import Kind

from ..support import ROOT, Net, loss_of
from .pages import DOCS, RECIPES, TOPICS, blocks, text_of

TESTED_ELSEWHERE = {"getting-started.md", "runs.md", "data.md", "migration.md"}


def what_a_reader_has():
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)

    def train_one_epoch():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    return {"__name__": "__main__", "torch": torch, "nn": nn, **locals()}


@pytest.mark.parametrize(
    "page", [p for p in TOPICS if blocks(p, "python") and p.name not in TESTED_ELSEWHERE], ids=lambda p: p.name
)
def test_the_examples_run_and_run_again(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if page.name == "distributed.md":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
    for _ in range(2):
        names = what_a_reader_has()
        exec("\n".join(blocks(page, "python")), names)
    assert page.name != "README.md" or len(names["state"].metrics["loss"]) == 10


def test_the_error_in_the_readme_is_the_real_one(tmp_path, monkeypatch):
    def build(name, classes):
        return ResumableState(nn.Sequential(OrderedDict([(name, nn.Linear(4, 4)), ("head", nn.Linear(4, classes))])))

    monkeypatch.chdir(tmp_path)
    build("fc2", 10).save("ckpt.safetensors")
    with pytest.raises(MismatchError) as caught:
        build("body", 12).load("ckpt.safetensors")
    assert f"MismatchError: {caught.value}\n" in blocks(ROOT / "README.md", "text")


@pytest.mark.parametrize("page", [*TOPICS, *RECIPES, ROOT / "CHANGELOG.md"], ids=lambda p: str(p.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", text_of(target))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_the_reference_has_every_public_name():
    modules = [resumable, resumable.testing, resumable.lightning, resumable.transformers]
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__} - {"resumable.__version__"}
    assert {f"resumable.{name}" for name in re.findall(r"(?m)^\| `(.*?)`", text_of(DOCS / "reference.md"))} == public


def test_examples_in_docstrings_have_the_heading_that_the_site_shows_as_code():
    assert [path for path in (ROOT / "resumable").rglob("*.py") if re.search(r"Example:\s+>>>", text_of(path))] == []


def test_the_manual_explains_every_kind_of_change_and_of_finding():
    source = "".join(map(text_of, (ROOT / "resumable").rglob("*.py")))
    changes = [kind for literal in typing.get_args(Kind) for kind in typing.get_args(literal)]
    for kinds, page in [(changes, "api.md"), (re.findall(r'Finding\(\s*"([a-z-]+)"', source), "checking.md")]:
        assert kinds and [kind for kind in kinds if f"`{kind}`" not in text_of(DOCS / page)] == []


def test_the_report_in_the_manual_is_the_real_one(path):
    def build(name):
        model = nn.Sequential(OrderedDict([(name, nn.Linear(4, 4, bias=False))]))
        return ResumableState(model)

    build("fc").save(path)
    state = build("body")
    state.model.double()
    assert f"{state.load(path, rename={'fc': 'body'})}\n" in blocks(DOCS / "api.md", "text")
