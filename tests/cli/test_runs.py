"""`average`, and every command on a run's folder."""

import json
from importlib import import_module
from pathlib import Path

import pytest
from safetensors.torch import load_file

import resumable
from resumable import ResumableState, Run
from tests.weights.models import Tied, assert_equal, mean_of


@pytest.fixture
def paths(cli):
    """Of three checkpoints in the folder `run`, at the steps 10, 20 and 30. The second is the best."""
    state = ResumableState(Tied(9))
    with Run("run", state, keep_last=3, keep_best="val", background=False) as run:
        for seed, score in enumerate([2.0, 1.0, 3.0]):
            state.model.load_state_dict(Tied(seed).state_dict())
            state.step += 10
            state.log(val=score)
            run.save()
    return [Path(record) for record in resumable.checkpoints("run")]


def damage(path):
    data = bytearray(path.read_bytes())
    data[8 + int.from_bytes(data[:8], "little") + 20] ^= 1
    path.write_bytes(data)


def test_inspect_shows_the_table_and_then_the_newest(cli, paths):
    status, out, _ = cli("inspect", "run")
    assert status == 0 and out.startswith(str(resumable.checkpoints("run"))) and "step 30" in out
    summary = json.loads(cli("inspect", "run", "--json").out)
    assert summary["step"] == 30
    assert [(c["step"], c["best"]) for c in summary["checkpoints"]] == [(10, False), (20, True), (30, False)]


def test_verify_checks_every_checkpoint(cli, paths):
    status, out, _ = cli("verify", "run")
    assert (status, out.count("is sound")) == (0, 3)
    damage(paths[1])
    status, out, err = cli("verify", "run")
    assert (status, out.count("is sound")) == (1, 2) and f"{paths[1].name} is damaged" in err


def test_verify_passes_over_what_is_pruned_meanwhile(cli, paths, monkeypatch):
    monkeypatch.setattr(
        import_module("resumable._tools.cli.commands"),
        "say",
        lambda line: (print(line), paths[0].unlink(missing_ok=True)),
    )
    status, out, _ = cli("verify", "run")
    assert (status, out.count("is sound")) == (0, 2)


def test_the_other_commands_take_the_newest_sound_checkpoint(cli, paths):
    assert cli("diff", "run", paths[2]).status == 0
    damage(paths[2])
    status, _, err = cli("convert", "run", "w", "--to", "weights")
    assert status == 0 and paths[2].name in err
    assert_equal(load_file("w"), Tied(1).state_dict())


def test_plot_draws_logged_values_at_their_steps(cli, paths, monkeypatch):
    pytest.importorskip("matplotlib")
    plot = import_module("resumable._tools.cli.plot")
    drawn, draw = [], plot._draw_panel
    monkeypatch.setattr(plot, "_draw_panel", lambda axes, series: (draw(axes, series), drawn.append(axes)))
    assert cli("plot", "run", "-o", "p.svg").status == 0
    assert drawn[0].get_xlabel() == "step"
    assert drawn[0].lines[0].get_xydata().tolist() == [[10, 2], [20, 1], [30, 3]]


def test_average_replaces_a_file_only_if_it_is_named_with_o(cli, paths):
    assert cli("average", *paths[:2], "w").status == 0
    assert_equal(load_file("w"), mean_of([Tied(0), Tied(1)]))
    status, _, err = cli("average", *paths)
    assert status == 2 and "-o" in err and cli("verify", "run").status == 0
    assert "mean of 3 checkpoints" in cli("average", *paths[:2], "run", "-o", "w", "--entry", "model").out
    assert_equal(load_file("w"), mean_of([Tied(0), Tied(1), Tied(2)]))


def test_average_of_different_models_is_a_message(cli, paths):
    ResumableState(Tied(0, width=3)).save("other")
    status, _, err = cli("average", "run", "other", "-o", "w")
    assert status == 1 and "cannot be averaged" in err and not Path("w").exists()
