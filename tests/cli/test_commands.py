"""inspect, verify, diff and plot, and what every command does with a wrong call."""

import json
import os
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from tests.foreign.samples import CASES, checkpoint
from tests.loop.scripts import start


def test_inspect_shows_progress_versions_groups_and_histories(cli, trained):
    status, out, _ = cli("inspect", "a.safetensors")
    assert status == 0
    for text in (
        "epoch 2, step 6",
        f"torch {torch.__version__}",
        "AdamW",
        "StepLR",
        "group 1",
        "lr 0.005",
        "6 records",
    ):
        assert text in out
    assert "█" in out and "▁" in out


def test_inspect_as_json_gives_the_figures(cli, trained):
    trained.log(loss=float("nan"))
    trained.save("a.safetensors")
    summary = json.loads(cli("inspect", "a.safetensors", "--json", "--all").out, parse_constant=pytest.fail)
    model = summary["entries"]["model"]
    assert model["bytes"] == sum(tensor.nbytes for tensor in trained.model.state_dict().values())
    assert model["shapes"]["head.weight"] == [3, 4]
    assert summary["entries"]["optimizer"]["groups"][0]["names"] == ["conv.weight", "head.weight"]
    assert (summary["epoch"], summary["step"], summary["entries"]["best"]["value"]) == (2, 6, 0.25)
    history = summary["histories"]["loss"]
    assert (history["min"], history["last"], history["sparkline"][-1]) == (min(trained.metrics["loss"][:6]), "nan", "!")


@pytest.mark.parametrize("case", CASES)
def test_other_tools_files_are_inspected_and_verified(cli, case):
    entries = json.loads(cli("inspect", checkpoint(case), "--json").out)["entries"]
    assert {entry["kind"] for entry in entries.values()} >= ({"module"} if case == "ssd" else {"module", "optimizer"})
    assert cli("inspect", checkpoint(case), "--all").status == cli("verify", checkpoint(case)).status == 0


def test_an_array_is_shown_up_to_the_saved_epoch(cli):
    assert "first 13 of 100" in cli("inspect", checkpoint("speech")).out
    assert "100 records" in cli("inspect", checkpoint("speech"), "--all").out


def test_a_trainer_log_gives_one_history_for_each_key(cli):
    torch.save(
        {"log_history": [{"loss": 2.0, "step": 1}, {"eval_loss": 3.0, "step": 1}, {"loss": 1.0, "step": 2}]}, "f"
    )
    histories = json.loads(cli("inspect", "f", "--json").out)["histories"]
    assert {name: one["last"] for name, one in histories.items()} == {"log_history/loss": 1, "log_history/eval_loss": 3}


def test_text_from_a_file_cannot_drive_the_terminal(cli):
    hostile = "\x1b]0;x\x07\n\u202e\x9b"
    torch.save({hostile: hostile, "epoch": hostile, "m": {f"{hostile}.w": torch.ones(1)}, f"{hostile}$": [1.0]}, "a")
    torch.save({}, "b")
    for call in (
        ["inspect", "a", "--all"],
        ["diff", "a", "b"],
        ["convert", "a", "c", "--to", "torch"],
        ["verify", hostile],
    ):
        _, out, err = cli(*call)
        assert "\\x1b]0;x\\x07\\n" in out + err
        assert all(line.isprintable() for line in (out + err).split("\n"))


def test_verify_finds_one_flipped_bit(cli, trained):
    assert cli("verify", "a.safetensors") == (0, "a.safetensors is sound: every checksum matches.\n", "")
    torch.save(trained.model.state_dict(), "b.pt")
    for path in map(Path, ("a.safetensors", "b.pt")):
        data = bytearray(path.read_bytes())
        data[data.index(trained.model.head.weight.detach().numpy().tobytes())] ^= 1
        path.write_bytes(data)
        status, _, err = cli("verify", path)
        assert status == 1 and "is damaged" in err


def test_verify_says_when_a_format_has_no_checksums(cli):
    assert "would go unseen" in cli("verify", checkpoint("ssd")).out


def test_diff_names_what_differs_and_by_how_much(cli, trained):
    trained.save("b.safetensors")
    assert cli("diff", "a.safetensors", "b.safetensors").status == 0
    trained.model.head.bias.data[1] += 0.5
    trained.optimizer.state[trained.model.bn.bias]["exp_avg"][0] = float("nan")
    trained.model.conv.weight.requires_grad = False
    trained.step, trained["new"] = 7, 1
    trained.log(loss=0.0)
    trained.save("b.safetensors")
    status, out, _ = cli("diff", "a.safetensors", "b.safetensors")
    lines = {" ".join(line.split()).partition(" (")[0] for line in out.splitlines()}
    assert status == 1
    assert lines >= {
        "model/head.bias 1 of 3 values differ, by up to 0.5",
        "optimizer/bn.bias/exp_avg 1 of 4 values differ; 1 not finite on one side",
        "metrics/loss 6 -> 7 items, the same as far as both go",
        "step 6 -> 7",
        "new only in B",
        "6 differences",
    }


@pytest.mark.parametrize(
    ("a", "b", "text"),
    [
        (torch.tensor([0.0, 1]), torch.tensor([-0.0, 1]), "1 of 2 values differ"),
        (torch.tensor([2**60, 0]), torch.tensor([2**60 + 1, 0]), "1 of 2 values differ"),
        (torch.ones(2), torch.ones(2).half(), "float32 -> float16"),
        (torch.ones(2), torch.ones(3), "shape [2] -> [3]"),
        (torch.eye(2).to_sparse(), (2 * torch.eye(2)).to_sparse(), "by up to 1"),
        (0.1, 0.1 + 1e-12, "0.1 -> 0.100000000001"),
        (1, 1.0, "1 (int) -> 1 (float)"),
    ],
)
def test_diff_sees_the_smallest_difference(cli, a, b, text):
    torch.save({"x": a, "nan": float("nan")}, "a")
    torch.save({"x": b, "nan": float("nan")}, "b")
    status, out, _ = cli("diff", "a", "b")
    assert status == 1 and text in out and out.endswith("1 difference\n")


def test_plot_draws_each_history(cli, trained):
    pytest.importorskip("matplotlib")
    for step in range(400):
        trained.log(**{"$_lr": float("inf") if step == 9 else 0.9**step})
    trained.save("a.safetensors")
    assert cli("plot", "a.safetensors", "-o", "out/p.png") == (0, "Drew loss, $_lr in out/p.png.\n", "")
    assert Path("out/p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "status", "text"),
    [
        ([], 2, "usage"),
        (["diff", "a.safetensors"], 2, "required"),
        (["inspect", "absent"], 2, "absent does not exist"),
        (["inspect", ""], 2, "path is empty"),
        (["inspect", "nonesuch://a"], 2, "Cannot reach"),
        (["inspect", "a.safetensors/x"], 2, "Not a directory"),
        (["inspect", "a.safetensors", "-s", "anon"], 2, "KEY=VALUE"),
        (["inspect", "."], 1, "It holds a.safetensors"),
        (["verify", __file__], 1, "not a checkpoint"),
        (["plot", "a.safetensors", "-o", "p.doc"], 2, ".png"),
        (["plot", checkpoint("ssd"), "-o", "p.png"], 2, "no history"),
        (["convert", "a.safetensors", "./a.safetensors", "--to", "weights"], 2, "lose the original"),
        (["convert", "a.safetensors", "w", "--to", "weights", "--entry", "ema"], 2, "It has model"),
    ],
)
def test_an_expected_error_is_a_message_and_a_status(cli, trained, call, status, text):
    outcome = cli(*call)
    assert (outcome.status, outcome.out) == (status, "") and text in outcome.err


def test_storage_options_reach_the_filesystem(cli, trained):
    class Locked(MemoryFileSystem):
        protocol, store, pseudo_dirs = "locked", {}, [""]

        def __init__(self, key=None, **options):
            super().__init__(**options)
            assert key == {"id": 1}

    fsspec.register_implementation("locked", Locked, clobber=True)
    assert cli("convert", "a.safetensors", "locked:///a", "-s", 'key={"id": 1}').status == 0
    assert cli("diff", "a.safetensors", "locked:///a", "-s", 'key={"id": 1}').status == 0


def test_the_module_runs_on_a_terminal_without_unicode(trained, tmp_path):
    command = [sys.executable, "-m", "resumable", "inspect", tmp_path / "a.safetensors"]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"}, check=True)
    assert b"6 records" in done.stdout and b"\\u" not in done.stdout and not done.stderr


@pytest.mark.parametrize(
    "optimizer",
    [
        {"param_groups": [{"params": 5}]},
        {"param_groups": [{"params": [[0]], "param_names": None}], "state": {}},
        {"param_groups": [], "state": 3},
    ],
)
def test_a_sound_file_with_an_odd_optimizer_is_not_called_damaged(cli, optimizer):
    torch.save({"opt": optimizer}, "a")
    assert cli("inspect", "a").status == cli("diff", "a", "a").status == 0


def test_two_equal_runs_of_loop_do_not_differ_in_mid_epoch(cli, tmp_path):
    script = """
        for epoch in loop(range(2), RUN):
            for i in loop(range(3)):
                learn()
    """
    for name in "ab":
        start(script, tmp_path / name, kill_at=2)
    assert cli("diff", tmp_path / "a", tmp_path / "b").status == 0
