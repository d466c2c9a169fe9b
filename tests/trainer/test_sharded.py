"""FSDP2 on two processes, and going on with another number of them."""

from functools import partial

import accelerate
import pytest
import torch
import torch.distributed.checkpoint.state_dict  # Imported once here, and not in each process.
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import merge_fsdp_weights
from packaging.version import Version
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback

import resumable
from resumable import CorruptError, UnsupportedError
from resumable.transformers import ResumableTrainer

from .jobs import GROUPED, Kill, Stop, build, cases, fit, forked, gpt2, loaded, tokens, train

SHARDED, FULL = "SHARDED_STATE_DICT", "FULL_STATE_DICT"
SETUP = {"model": gpt2, "data": partial(tokens, 16), "per_device_train_batch_size": 2, "max_steps": 6}


def with_fsdp(cls, form, version=2):
    """On a CPU accelerate falls back to DDP, unless it is told otherwise afterwards."""

    class Sharding(cls):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            policy = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["GPT2Block"]}
            plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=form, **policy)
            plugin.fsdp_version = version
            AcceleratorState().fsdp_plugin, self.is_fsdp_enabled = plugin, True
            AcceleratorState().distributed_type = PartialState().distributed_type = DistributedType.FSDP

    return Sharding


def sharded(folder, resume=None, *, form=SHARDED, cls=ResumableTrainer, **setup):
    return forked(lambda: train(folder, resume, cls=with_fsdp(cls, form), **SETUP | setup), ranks=2)


def results(ranks):
    return [(rank.state, rank.history) for rank in ranks]


@pytest.fixture(scope="module", params=cases([SHARDED, FULL], quick=[SHARDED]))
def run(request, tmp_path_factory):
    """The unbroken run's folder, its form of checkpoint, and its ranks' outcomes."""
    folder = tmp_path_factory.mktemp("sharded")
    return folder, request.param, sharded(folder, form=request.param)


class NeverGathers(TrainerCallback):
    def on_init_end(self, *args, **kwargs):
        self.stock = DTensor.full_tensor
        DTensor.full_tensor = lambda tensor: None if tensor.numel() > 1 else self.stock(tensor)

    def on_train_end(self, *args, **kwargs):
        DTensor.full_tensor = self.stock


def test_a_killed_run_ends_as_an_unbroken_one(run, tmp_path):
    _, form, unbroken = run
    assert sharded(tmp_path, form=form, callbacks=[Kill(3)], save_total_limit=1) == [None, None]
    resumed = sharded(tmp_path, True, form=form, extra={"callbacks": [NeverGathers()] * (form == SHARDED)})
    assert results(resumed) == results(unbroken)
    assert all(rank.report.exact and not rank.warned for rank in resumed), resumed[0].report


@pytest.mark.slow
def test_full_checkpoints_are_gathered_no_more_than_by_the_stock_trainer(tmp_path):
    def gathered(cls, resume):
        def work():
            sizes, redistribute = [], DTensor.redistribute
            DTensor.redistribute = lambda it, *args, **kw: sizes.append(it.numel()) or redistribute(it, *args, **kw)
            setup = SETUP | {"max_steps": 2, "lr_scheduler_type": "constant"}
            trainer = build(tmp_path / cls.__name__, cls=with_fsdp(cls, FULL), **setup)
            trainer.train(resume and str(tmp_path / cls.__name__ / resume))
            return sum(sizes)

        return forked(work, ranks=2)

    for resume in None, "checkpoint-1":
        assert gathered(ResumableTrainer, resume) == gathered(Trainer, resume) != [0, 0]


def test_weights_and_moments_are_stored_once(run):
    assert sum(file.stat().st_size for file in run[0].glob("checkpoint-3/resumable*")) < 80_000


def test_one_process_loads_the_same_weights_and_moments(run, tmp_path):
    folder, _, unbroken = run
    state, report = loaded(tmp_path, folder, **SETUP | {"per_device_train_batch_size": 4})
    assert state == unbroken[0].state
    assert not report.exact and "world" in str(report)


def test_the_stock_tools_open_the_folder(run, tmp_path):
    folder, form, unbroken = run
    theirs = sharded(tmp_path, str(folder / "checkpoint-3"), form=form, cls=Trainer, save_strategy="no")
    loads_moments = form == FULL or Version(accelerate.__version__) >= Version("1.16")
    assert theirs[0].state == unbroken[0].state if loads_moments else theirs[0].state["step"] == 6
    if form == FULL:
        weights = GPT2LMHeadModel.from_pretrained(folder / "checkpoint-6").state_dict()
    else:
        forked(partial(merge_fsdp_weights, str(folder / "checkpoint-6/pytorch_model_fsdp_0"), str(tmp_path / "merged")))
        resumable.export(folder / "checkpoint-6", tmp_path / "exported.safetensors")
        weights = load_file(tmp_path / "merged/model.safetensors") | load_file(tmp_path / "exported.safetensors")
    assert all(unbroken[0].state[name] == value.numpy().tobytes() for name, value in weights.items())


@pytest.mark.slow
@pytest.mark.parametrize("form", [SHARDED, FULL])
def test_a_stock_checkpoint_resumes(form, tmp_path):
    unbroken = sharded(tmp_path, form=form, cls=Trainer, save_steps=3)
    resumed = sharded(tmp_path, tmp_path / "checkpoint-3", form=form, save_strategy="no")
    assert resumed[0].state == unbroken[0].state


@pytest.mark.slow
def test_a_damaged_shard_is_named(tmp_path):
    sharded(tmp_path, max_steps=1)
    (tmp_path / "checkpoint-1/optimizer_0/__1_0.distcp").write_bytes(b"")
    with pytest.raises(CorruptError, match=r"optimizer_0/__1_0\.distcp fails its checksum"):
        sharded(tmp_path, True)


@pytest.mark.slow
def test_evaluation_accumulation_and_the_best_model(tmp_path):
    setup = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "max_steps": 3}
    setup |= {"metric_for_best_model": "loss", "greater_is_better": True, "gradient_accumulation_steps": 2}
    setup |= {"extra": {"eval_dataset": tokens(16)}}
    unbroken = sharded(tmp_path, **setup)
    resumed = sharded(tmp_path, tmp_path / "checkpoint-2", **setup)
    assert results(resumed) == results(unbroken) and resumed[0].report.exact, resumed[0].report
    _, step = max((value, step) for step, key, value in resumed[0].history if key == "eval_loss")
    assert step < 3
    best = resumable.read(tmp_path / f"checkpoint-{step}")["model"]
    assert all(resumed[0].state[name] == value.numpy().tobytes() for name, value in best.items())


@pytest.mark.slow
def test_an_adapter_goes_on_sharded_and_in_one_process(tmp_path):
    from .test_models import LORA

    unbroken = sharded(tmp_path, model=LORA)
    state, report = loaded(tmp_path, **SETUP | {"model": LORA, "per_device_train_batch_size": 4})
    assert state == unbroken[0].state and "frozen base" in str(report)
    resumed = sharded(tmp_path, tmp_path / "checkpoint-3", model=LORA)
    assert results(resumed) == results(unbroken) and resumed[0].report.exact, resumed[0].report


def test_fsdp1_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="FSDP1"):
        fit(tmp_path, cls=with_fsdp(ResumableTrainer, FULL, version=1))


def numbered():
    return [{"input_ids": torch.tensor([index, 1]), "labels": torch.tensor([index, 1])} for index in range(24)]


class NumberedStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(numbered())


def served(folder, resume, ranks, *, cls=ResumableTrainer, **setup):
    """By step, the samples that all ranks have trained on, and the rate."""

    def work():
        seen = []

        class Recording(cls):
            def compute_loss(self, model, inputs, *args, **kwargs):
                step, rate = self.state.global_step, self.optimizer.param_groups[0]["lr"]
                seen.extend((step, rate, int(row[0])) for row in inputs["input_ids"])
                return super().compute_loss(model, inputs, *args, **kwargs)

        outcome = train(folder, resume, cls=Recording, model=gpt2, max_steps=9, **setup)
        assert not outcome.warned and not (resume and outcome.report.exact), outcome.warned
        return seen

    return sorted(sample for rank in forked(work, ranks) for sample in rank)


TWO = {"ranks": 2, "per_device_train_batch_size": 2}
ONE = {"ranks": 1, "per_device_train_batch_size": 4}
ACCUMULATED = {"ranks": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
MOVES = {
    "sharded to one": (TWO | {"cls": with_fsdp(ResumableTrainer, SHARDED)}, ONE, {}),
    "two to accumulation": (TWO, ACCUMULATED, {}),
    "one to sharded": (ONE, TWO | {"cls": with_fsdp(ResumableTrainer, SHARDED)}, {}),
    "another seed": (ACCUMULATED, ONE | {"data_seed": 5}, {}),
    "grouped": (ONE, ACCUMULATED, GROUPED),
    "stream, two to one": (TWO, ONE, {"data": NumberedStream}),
    "stream, one to two": (ONE, TWO, {"data": NumberedStream}),
}


@pytest.mark.parametrize("move", cases(MOVES, quick=["two to accumulation"]))
def test_the_same_global_batch_goes_on_with_the_very_next_samples(move, tmp_path):
    before, after, setup = MOVES[move]
    setup = {"data": numbered, **setup}
    unbroken = served(tmp_path / "unbroken", None, **before, **setup, save_strategy="no")
    first = served(tmp_path, None, **before, **setup, callbacks=[Stop(2)])
    assert first + served(tmp_path, True, **after, **setup, save_strategy="no") == unbroken
