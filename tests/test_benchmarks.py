"""The benchmarks run, at a tiny size. No time is judged."""

import gc
import json
import logging
import sys
from functools import partial

import pytest
import torch

pytest.importorskip("accelerate")
pytest.importorskip("lightning")
pytest.importorskip("transformers")
pytest.importorskip("torchdata")
pytest.importorskip("matplotlib")
pytest.importorskip("torch_checkpointing")
if sys.platform != "linux":
    pytest.skip("The benchmarks read /proc.", allow_module_level=True)

from benchmarks import chart
from benchmarks.peers import Resumable, TorchSave, silence_notices
from benchmarks.robustness import under_lightning, under_transformers
from benchmarks.robustness.__main__ import row
from benchmarks.robustness.faults import FAULTS
from benchmarks.robustness.scenarios import SCENARIOS, judge
from benchmarks.robustness.trainers import CASES, judge_fit
from benchmarks.speed import memory
from benchmarks.speed.__main__ import SECTIONS
from benchmarks.speed.__main__ import main as speed
from benchmarks.speed.results import Target, with_rows
from benchmarks.speed.workload import SIZES, Gpt, Setup

from .support import ROOT


@pytest.fixture(autouse=True)
def benchmark_process():
    threads, level = torch.get_num_threads(), logging.root.level
    torch.set_num_threads(1)
    silence_notices()
    gc.freeze()  # Every timing starts with a full collection.
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
    logging.root.setLevel(level)


def test_the_full_model_has_as_many_parameters_as_gpt2_small():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Gpt(SIZES["full"]).parameters()) == 124_439_808


@pytest.mark.slow
def test_a_run_gives_tables_samples_and_a_chart_and_leaves_nothing_else(tmp_path, capsys):
    samples, picture = tmp_path / "speed.json", tmp_path / "speed.svg"
    sections = [name for name in SECTIONS if name not in ("memory", "s3", "import", "rehearse", "pause")]
    speed([*sections, "--size", "tiny", "--rounds", "1", "--folder", str(tmp_path), "--json", str(samples)])
    printed = capsys.readouterr().out
    targets = [target for result in json.loads(samples.read_text())["results"] for target in result["targets"]]
    assert len(targets) >= len(sections)
    for target in targets:
        is_a_difference = target["work"].startswith("What `loop` adds")  # Of two timings, so noise decides its sign.
        assert (target["value"] > 0 or is_a_difference) and target["work"] in printed, target
    chart.main([str(samples), str(picture)])
    assert "safetensors" in picture.read_text()
    assert sorted(tmp_path.iterdir()) == [samples, picture]


def test_measured_rows_replace_those_of_the_page_or_join_them():
    page = (ROOT / "docs/benchmarks.md").read_text()
    targets = [Target("Staging memory, against the state's size", 7, 1, "x")]
    updated = with_rows(page, [*targets, Target("New work", 1, 2, "x")], "9 cores")
    added = set(updated.splitlines()) - set(page.splitlines())
    assert len(added) == 3 and len(updated.splitlines()) == len(page.splitlines()) + 1


@pytest.mark.slow
def test_memory_is_measured_in_a_new_process(tmp_path):
    results = memory.measure(Setup(SIZES["tiny"], "cpu", 1, tmp_path), peers=(Resumable,))
    assert [target.value <= target.limit for result in results for target in result.targets] == [True, True]


VERDICTS = {
    "Same code, with dropout": "exact",
    "Mid-epoch, shuffled data": "exact",
    "Mid-epoch, shuffled data and dropout": "exact",
    "Groups in another order": "exact",
    "`DataParallel` removed": "exact",
    "A layer no longer compiled": "exact",
    "Renamed layer": "refuses by name",
    "Renamed layer, and the load is told": "exact",
    "Added layer": "refuses by name",
    "Added layer, and the load is told": "exact",
    "Resized head": "refuses by name",
    "Resized head, told to start fresh": "exact",
    "Longer schedule": "exact, says what changed",
    "Longer loss array": "exact, says what changed",
}


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_our_verdict_in_each_scenario(scenario, tmp_path):
    with torch.compiler.set_stance("force_eager"):
        assert judge(Resumable, scenario, tmp_path / "checkpoint") == VERDICTS[scenario.name]


def test_no_pinned_scenario_has_been_dropped():
    assert [scenario.name for scenario in SCENARIOS] == list(VERDICTS)
    assert [case.name for case in CASES] == list(PLUG_IN_VERDICTS)


def test_every_peer_is_exact_under_the_same_code():
    assert set(row("exact", lambda peer, path: judge(peer, SCENARIOS[0], path))) == {"exact"}


def test_a_silent_fault_is_seen(tmp_path):
    swapped = next(scenario for scenario in SCENARIOS if scenario.after.swap_groups)
    assert "silently wrong" in judge(TorchSave, swapped, tmp_path / "checkpoint")


def test_no_fault_does_harm(tmp_path):
    verdicts = [fault(Resumable, tmp_path / name, 2) for name, fault in FAULTS.items()]
    assert verdicts == ["2 intact", "2 refused", "refuses", "raises, old one intact"]


PLUG_IN_VERDICTS = {  # Under Lightning, and under the Trainer.
    "Mid-epoch, shuffled data and dropout": ("exact", "exact"),
    "On an epoch's last step": ("exact", "exact"),
    "Mid-epoch, random augmentation": ("exact", "exact"),
    "Mid-epoch, random augmentation in workers": ("exact", "exact"),
    "Layers defined in another order": ("exact", "exact"),
    "Unfrozen layer": ("exact, says what changed", "exact, says what changed"),
    "Renamed layer": ("refuses by name", "refuses by name"),
    "Newest checkpoint cut short": ("refuses by name", "exact, says what changed"),
    "One flipped bit in the newest checkpoint": ("refuses by name", "exact, says what changed"),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.slow
def test_our_plug_ins_verdicts_in_each_case(case):
    verdicts = row(case.name, partial(judge_fit, case=case), (under_lightning.Ours, under_transformers.Ours))
    assert tuple(verdicts[1:]) == PLUG_IN_VERDICTS[case.name]


def test_a_stock_trainers_silent_fault_is_seen(tmp_path):
    swapped = next(case for case in CASES if "another order" in case.name)
    assert "silently wrong" in judge_fit(under_transformers.Stock, swapped, tmp_path)
