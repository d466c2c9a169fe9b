"""What `export` writes is judged by plain torch, by safetensors and by transformers."""

import io
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

from resumable import CorruptError, MismatchError, ResumableState, ResumeWarning, Run, UnsupportedError, export
from tests.foreign import samples

from .models import Tied, assert_equal

FORMS = pytest.mark.parametrize(("name", "opened"), [("w.safetensors", load_file), ("w.pt", torch.load)])


def load_back(path, **entries):
    ResumableState(**entries).load(path)


@FORMS
def test_an_export_opens_in_plain_torch_and_loads_back(name, opened):
    model, plain, ours = Tied(0), Tied(1), Tied(2)
    ResumableState(nn.DataParallel(model), torch.optim.Adam(model.parameters())).save("a")
    export("a", name)
    plain.load_state_dict(opened(name))
    load_back(name, model=ours)
    assert_equal(plain.state_dict(), model.state_dict())
    assert_equal(ours.state_dict(), model.state_dict())


LAYOUTS = {
    "ema": lambda a, b: {"model": a, "ema": AveragedModel(b)},
    "gan": lambda a, b: {"generator": a, "discriminator": b},
    "list": lambda a, b: {"nets": [a, b]},
    "dict": lambda a, b: {"nets": {"teacher": a, "student": b}},
    "alike": lambda a, b: {"model": a, "net": b},
    "wrappers' names": lambda a, b: {"module": a, "module2": b},
    "a child's name": lambda a, b: {"head": a, "norm": b},
}


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_modules_load_back_into_their_entries(layout, name):
    def weights(entries):
        held = [entries["nets"]] if "nets" in entries else [entries]
        return [m.state_dict() for m in (held[0].values() if isinstance(held[0], dict) else held[0])]

    saved, live = LAYOUTS[layout](Tied(0), Tied(1)), LAYOUTS[layout](Tied(2), Tied(3))
    ResumableState(**saved).save("a")
    export("a", name)
    load_back(name, **live)
    torch.testing.assert_close(weights(live), weights(saved), rtol=0, atol=0)


def test_an_entry_or_its_submodule_is_chosen():
    ema = AveragedModel(Tied(1))
    ResumableState(Tied(0), ema=ema, shadow={"w": torch.ones(2)}).save("a")
    for entry, expected in (("ema", ema), ("ema/module", ema.module), ("ema/module.norm", ema.module.norm)):
        export("a", "w.pt", entry=entry)
        assert_equal(torch.load("w.pt"), expected.state_dict())
    assert torch.load("w.pt")._metadata == {"": {"version": 2}}
    export("a", "w", entry="shadow")
    assert_equal(load_file("w"), {"w": torch.ones(2)})


@FORMS
def test_dtype_casts_the_floating_tensors_alone(name, opened):
    model = Tied(0)
    ResumableState(model).save("a")
    export("a", name, dtype=torch.bfloat16)
    weights = opened(name)
    assert_equal(weights, model.bfloat16().state_dict())
    assert name != "w.pt" or weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()


def test_a_value_that_the_dtype_cannot_hold_is_named():
    model = nn.Linear(2, 2)
    model.bias.data[:] = torch.tensor([-1e6, 0])
    model.register_buffer("mask", torch.tensor([float("-inf"), 0]))
    ResumableState(model).save("a")
    with pytest.warns(ResumeWarning, match=r"bias reaches 1e\+06") as caught:
        export("a", "w", dtype=torch.float16)
    assert len(caught) == 1


def test_from_pretrained_opens_an_export():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=11, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    ResumableState(model).save("a")
    export("a", "out/model.safetensors")
    config.save_pretrained("out")
    opened, info = transformers.GPT2LMHeadModel.from_pretrained("out", output_loading_info=True)
    assert not any(info.values())
    assert opened.lm_head.weight is opened.transformer.wte.weight
    assert_equal(opened.state_dict(), model.state_dict())


def test_urls_and_file_objects_serve_on_both_sides():
    model, file = Tied(0), io.BytesIO()
    ResumableState(model).save("memory://export/a")
    export("memory://export/a", "memory://export/w")
    export("memory://export/w", file)
    assert_equal(load(file.getvalue()), model.state_dict())


def test_a_run_stands_for_its_newest_checkpoint_and_may_hold_the_result():
    state = ResumableState(Tied(0))
    with Run("run", state, background=False) as run:
        run.save()
        state.model.head.bias.data += 1
        run.save()
    for _ in range(2):
        export("run", "run/model.safetensors")
    assert_equal(load_file("run/model.safetensors"), state.model.state_dict())
    with pytest.raises(MismatchError, match="lose the original"):
        export("run", run.latest)


def test_an_older_checkpoint_of_the_run_is_not_replaced():
    with Run("run", ResumableState(Tied(0)), background=False) as run:
        older = Path(run.save())
        run.save()
    before = older.read_bytes()
    with pytest.raises(MismatchError, match="would lose a checkpoint of a run"):
        export("run", older)
    assert older.read_bytes() == before


def test_the_state_inside_another_checkpoint_is_not_taken_for_weights():
    model = Tied(0)
    torch.save({"model": model.state_dict(), "training": ResumableState(Tied(1)).state_dict()}, "a")
    export("a", "w")
    assert_equal(load_file("w"), model.state_dict())


def test_a_file_of_the_source_folder_is_not_replaced():
    os.mkdir("hf")
    export(samples.checkpoint("ssd"), "hf/model.safetensors")
    export("hf", "hf/half.safetensors", dtype=torch.float16)
    with pytest.raises(MismatchError, match="lose the original"):
        export("hf", "hf/model.safetensors", dtype=torch.float16)


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"calls": 3}


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: export("a", "./a"), MismatchError, "lose the original"),
        (lambda: export("a", "w", entry="ema"), MismatchError, "no module ema. It has model"),
        (lambda: export("a", "w", entry="model/tail"), MismatchError, "no module model/tail"),
        (lambda: export("a", "w", dtype=torch.int8), ValueError, "floating-point"),
        (lambda: export("a", "w", dtype="bfloat16"), ValueError, "torch.bfloat16"),
        (lambda: export("bare", "w"), MismatchError, "holds no weights"),
        (lambda: export("extra", "w"), UnsupportedError, r"_extra_state.*\.pt"),
        (lambda: export("damaged", "w"), CorruptError, "checksum"),
        (lambda: export("absent", "w"), FileNotFoundError, "absent"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(call, error, text):
    ResumableState(Tied(0)).save("a")
    ResumableState().save("bare")
    ResumableState(WithExtraState(1, 1)).save("extra")
    Path("damaged").write_bytes(Path("a").read_bytes().replace(Tied(0).head.bias.detach().numpy().tobytes(), bytes(20)))
    Path("w").write_bytes(b"older")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(error, match=text):
        call()
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_wrappers_at_any_depth_are_taken_out_of_another_tools_names(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)}))
    wrapped = {f"module.{name.replace('.', '._orig_mod.', 1)}": value for name, value in model.state_dict().items()}
    torch.save(wrapped, tmp_path / "wrapped.pt")
    export(tmp_path / "wrapped.pt", tmp_path / "plain.pt")
    assert list(torch.load(tmp_path / "plain.pt")) == list(model.state_dict())
