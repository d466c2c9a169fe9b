"""The errors that the troubleshooting page quotes are the ones that torch and this library raise."""

import ast
import io
import re

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, Adamax, RMSprop, lr_scheduler

from ..support import ROOT
from .pages import DOCS, text_of

NEED_A_GPU = {
    "CUDA out of memory",
    "Expected all tensors to be on the same device",
    "Tensors of the same index must be on the same device and the same dtype",
}


def quotations(section):
    """The code in the first column of the section's table."""
    text = re.search(rf"(?ms)^## {section}\n(.*?)(?=^## |\Z)", text_of(DOCS / "troubleshooting.md"))[1]
    return [quoted for line in re.findall(r"(?m)^\| (.*?) \|", text) for quoted in re.findall("`(.*?)`", line)]


def texts_in(path):
    """Its strings, with an ellipsis for each value that is formatted into one."""
    for node in ast.walk(ast.parse(text_of(path))):
        parts = node.values if isinstance(node, ast.JoinedStr) else [node] if isinstance(node, ast.Constant) else []
        yield "".join(str(part.value) if isinstance(part, ast.Constant) else "…" for part in parts)


def test_our_errors_are_quoted_from_the_source():
    source = "\n".join(text for path in (ROOT / "resumable").rglob("*.py") for text in texts_in(path))
    quoted = quotations("Errors from this library")
    assert quoted and [text for text in quoted if text not in source] == []


def step(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


def parameters(*shapes):
    return [nn.Parameter(torch.ones(shape)) for shape in shapes]


def resume(old, new):
    new.load_state_dict(step(old).state_dict())
    step(new)


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def load(data, weights_only=False):
    torch.load(io.BytesIO(data), weights_only=weights_only)


def past_one_cycle():
    scheduler = lr_scheduler.OneCycleLR(step(SGD(parameters(1))), 0.1, total_steps=100)
    for _ in range(101):
        scheduler.step()


def cast_after_a_step():
    model = nn.Linear(2, 2)
    optimizer = step(Adam(model.parameters(), foreach=True))
    model.half()
    step(optimizer)


def fill_history():
    torch.zeros(10)[:13] = torch.zeros(13)


LINEAR = nn.Linear(2, 2)
FAULTS = [
    lambda: resume(Adam(parameters(7, 3)), Adam(parameters(3, 7))),
    lambda: resume(Adam(parameters(1, 3)), Adam(parameters(3, 1))),
    lambda: resume(Adam(parameters(1)), Adam([{"params": [p]} for p in parameters(1, 1)])),
    lambda: resume(Adam(parameters(1)), Adam(parameters(1, 1))),
    lambda: resume(Adam(parameters(1)), SGD(parameters(1))),
    lambda: resume(SGD(parameters(1), momentum=0.9), Adam(parameters(1))),
    lambda: resume(RMSprop(parameters(1)), Adam(parameters(1))),
    lambda: resume(Adamax(parameters(1)), Adam(parameters(1))),
    cast_after_a_step,
    lambda: torch.set_rng_state(torch.get_rng_state().float()),
    lambda: LINEAR.load_state_dict(nn.DataParallel(LINEAR).state_dict()),
    lambda: LINEAR.load_state_dict({f"_orig_mod.{name}": value for name, value in LINEAR.state_dict().items()}),
    lambda: LINEAR.load_state_dict(nn.Linear(2, 3).state_dict()),
    lambda: lr_scheduler.StepLR(SGD(parameters(1)), 1, last_epoch=3),
    past_one_cycle,
    fill_history,
    lambda: torch.amp.GradScaler("cpu").load_state_dict(torch.amp.GradScaler("cpu", enabled=False).state_dict()),
    lambda: load(saved(LINEAR), weights_only=True),
    lambda: load(saved({}, pickle_protocol=4), weights_only=True),
    lambda: load(b"cgone\nNet\n."),
    lambda: load(b"c__main__\nNet\n."),
    lambda: load(
        saved(torch.ones(1), _use_new_zipfile_serialization=False).replace(b"\3\0\0\0cpu", b"\7\0\0\0cuda:99")
    ),
    lambda: load(saved(torch.ones(9))[:-100]),
    lambda: load(b""),
    lambda: load(b"version https://git-lfs.github.com/spec/v1"),
    lambda: load(b"<!DOCTYPE html>"),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.skipif(
    torch.__version__ < "2.13" or torch.cuda.is_available(), reason="The page quotes torch 2.13 on a CPU."
)
def test_torchs_errors_are_quoted_as_torch_raises_them():
    raised = ""
    for fault in FAULTS:
        with pytest.raises(Exception) as caught:
            fault()
        raised += f"{caught.typename}: {caught.value}\n"
    patterns = {text: ".*".join(map(re.escape, text.split("…"))) for text in quotations("Errors from plain torch")}
    assert {text for text, pattern in patterns.items() if not re.search(pattern, raised)} == NEED_A_GPU
