"""The code in the README and the manual runs as it is printed, and their links and quotations hold."""

import re
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn

from resumable import MismatchError, ResumableState

from .support import ROOT, Net, loss_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TESTED_ELSEWHERE = {"preemption.md", "data.md", "migration.md"}


def blocks(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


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

    return {"torch": torch, "nn": nn, **locals()}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p.name not in TESTED_ELSEWHERE], ids=lambda p: p.name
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


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
