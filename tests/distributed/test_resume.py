import contextlib
import itertools
import shutil

import pytest
import safetensors
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import resumable
from resumable import ResumableLoader, ResumableState, ResumeWarning
from resumable._tools.cli import main

from ..support import Net, assert_same, kinds, train
from .jobs import buffers, build, gathered

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def twice(kind, path, background):
    unbroken = train(build(kind), 7)
    state = build(kind)
    for count in (2, 3):
        train(state, count).save(path, background=background)
        train(state).wait()  # Training goes on beside the write.
        state = build(kind, start=50)
        report = state.load(path)
        assert report.exact, report
    return [(gathered(s), buffers(s), s.step) for s in (train(state, 2), unbroken)]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "zero", "tp"])
@pytest.mark.sampled(2)
def test_two_ranks_resume_bit_for_bit_with_dropout(kind, background, ranks, path):
    for resumed, unbroken in ranks(2, twice, kind, path, background):
        assert_same(resumed, unbroken)
    assert path.is_file() == (kind == "ddp")
    assert kind == "ddp" or len(list(path.iterdir())) == 2


@pytest.mark.parametrize("kind", ["fixed", "fsdp"])
@pytest.mark.sampled(2)
def test_three_ranks_resume_bit_for_bit_where_sums_keep_their_order(kind, ranks, path):
    for resumed, unbroken in ranks(3, twice, kind, path, False):
        assert_same(resumed, unbroken)


def test_ddp_on_three_ranks_says_that_it_may_round_differently(ranks, path):
    ranks(3, save, "ddp", path)
    assert [kinds(report) for _, report, _, _ in ranks(3, load, "ddp", path)] == [{"rounding"}] * 3


def save(kind, path):
    state = train(build(kind), 3)
    state.save(path)
    return gathered(state)


def load(kind, path, options=None, changes=None):
    state = build(kind, start=50, **changes or {})
    before = gathered(state)
    report = state.load(path, **options or {})
    found = gathered(state), report, float(torch.rand(1)), before
    if kind != "tp":
        train(state).save(path)  # Over a file or a folder, whichever it was.
        again = build(kind, **changes or {}).load(path)
        may_round = kind in ("ddp", "zero") and dist.get_world_size() > 2
        assert not again.exact and kinds(again) == {"rounding"} if may_round else again.exact
    return found


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("fsdp", 2), ("fsdp", 3)),
        (("fsdp", 2), ("plain", 1)),
        (("plain", 1), ("fsdp", 2)),
        (("zero", 2), ("zero", 3)),
        (("zero", 2), ("plain", 1)),
        (("plain", 1), ("zero", 2)),
        (("tp", 2), ("tp", 3)),
        (("ddp", 2), ("ddp", 3)),
        (("fsdp", 3), ("zero", 2)),
    ],
    ids=str,
)
@pytest.mark.sampled(4)
def test_weights_and_moments_move_to_another_world_size(first, second, ranks, path):
    saved = ranks(first[1], save, first[0], path)[0]
    outcomes = ranks(second[1], load, second[0], path)
    for found, report, _, _ in outcomes:
        assert_same(found, saved)
        assert not report.exact and "world-size" in kinds(report)
    assert len({draw for _, _, draw, _ in outcomes}) == (1 if second[0] == "tp" else second[1])
    assert [file.name for file in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("kind", ["fsdp", "zero"])
@pytest.mark.sampled(2)
def test_rename_skip_and_resize_work_across_shards(kind, ranks, path):
    saved = ranks(2, save, kind, path)[0]
    options = {"rename": {"fc2": "body"}, "resize": ["head.*"], "skip": ["fc1.*"]}
    found, _, _, before = ranks(3, load, kind, path, options, {"classes": 7, "second": "body"})[0]
    assert_same(found["body.weight/exp_avg"], saved["fc2.weight/exp_avg"])
    assert_same(found["head.weight"], torch.cat([saved["head.weight"], before["head.weight"][5:]]))
    assert_same(found["head.bias/exp_avg"], torch.cat([saved["head.bias/exp_avg"], torch.zeros(2)]))
    assert (found["head.bias/exp_avg_sq"][5:] == saved["head.bias/exp_avg_sq"].mean()).all()
    assert torch.equal(found["fc1.weight"], before["fc1.weight"]) and "fc1.weight/step" not in found


def test_each_rank_writes_its_own_share_and_convert_makes_one_file(ranks, path):
    saved = ranks(2, save, "fsdp", path)[0]
    (shard,) = path.glob("*/shard-1.safetensors")
    with safetensors.safe_open(shard, "pt") as file:
        assert_same(file.get_tensor("model/head.weight@3,0"), saved["head.weight"][3:])
    assert_same(resumable.read(path)["model"]["head.weight"], saved["head.weight"])
    single = path.with_name("single")
    assert [
        main([str(x) for x in call]) for call in (["verify", path], ["inspect", path], ["convert", path, single])
    ] == [0] * 3
    assert single.is_file() and main(["diff", str(path), str(single)]) == 0
    copy = shutil.copytree(path, path.with_name("copy"))
    for from_file, from_folder in zip(ranks(2, load, "fsdp", single), ranks(2, load, "fsdp", copy), strict=True):
        assert from_file[1].exact
        assert_same([from_file[0], from_file[2]], [saved, from_folder[2]])


def first_rank_alone(path):
    state = train(build("ddp", group=False), 2)
    if dist.get_rank() == 0:
        state.save(path)
    dist.barrier()
    resumed = build("ddp", group=False, start=50)
    own = torch.get_rng_state()
    if dist.get_rank() == 0:
        report = resumed.load(path)
        assert not report.exact and "process_group" in str(report)
    else:
        with pytest.warns(ResumeWarning, match="rank 1 keeps its own"):
            resumed.load(path)
        assert torch.equal(torch.get_rng_state(), own)
    assert_same(gathered(resumed), gathered(state))


def test_rank_zero_saves_alone_and_the_others_keep_their_generators(ranks, path):
    assert ranks(2, first_rank_alone, path) == [None, None]


def a_file_for_each_and_then_one(folder):
    rank, state = dist.get_rank(), train(build("ddp", group=False), 2)
    state.save(folder / str(rank))
    dist.barrier()
    own = state.load(folder / str(rank)).exact
    with pytest.warns(ResumeWarning) if rank else contextlib.nullcontext():
        return own, state.load(folder / "0").exact


def test_without_a_group_rank_zero_is_exact_only_if_each_rank_loads_its_own_file(ranks, tmp_path):
    assert ranks(2, a_file_for_each_and_then_one, tmp_path) == [(True, False)] * 2


def read_some(path, count):
    data = list(range(48))
    loader = ResumableLoader(DataLoader(data, 2, sampler=DistributedSampler(data)))
    state = ResumableState(loader=loader, seen=[], process_group=dist.group.WORLD)
    if dist.get_rank() == 0:
        state.log(loss=1.0)
    with pytest.warns(ResumeWarning) if path.exists() else contextlib.nullcontext():
        state.load(path, missing_ok=True)
    state.seen = [int(x) for batch in itertools.islice(loader, count) for x in batch]
    dist.barrier()
    state.save(path)
    return state.seen


def test_the_loader_covers_the_rest_of_the_epoch_on_more_ranks(ranks, path):
    seen = [*ranks(2, read_some, path, 3), *ranks(3, read_some, path, None)]
    assert sorted(x for some in seen for x in some) == list(range(48))


def own_values(path):
    rank = dist.get_rank()

    def make(value):
        generator = torch.Generator().manual_seed(value)
        return ResumableState(
            Net(), total=value, table=torch.full((2,), value), noise=generator, process_group=dist.group.WORLD
        )

    saved, state = make(rank + 1), make(0)
    if rank == 1:
        saved.log(loss=0.5)
    saved.save(path)
    assert state.load(path).exact
    assert_same(dict(state.model.state_dict()), dict(saved.model.state_dict()))
    return state.total, state.table.tolist(), state.noise.initial_seed(), state.metrics


def test_whatever_differs_by_rank_comes_back_to_its_rank(ranks, path):
    assert ranks(2, own_values, path) == [(1, [1, 1], 1, {}), (2, [2, 2], 2, {"loss": [0.5]})]


def after_evaluation(path):
    state = train(build("fsdp"))
    with torch.no_grad():
        state.model(torch.randn(4, 6))  # Leaves the root's parameters unsharded.
    state.save(path)
    with torch.no_grad():
        state.model(torch.randn(4, 6))
    findings = state.check()
    return [*findings, *state.load(path).changes]


def test_fsdp_saves_and_loads_right_after_an_evaluation(ranks, path):
    assert ranks(2, after_evaluation, path) == [[], []]


def lazy_ema(path):
    saved, state = train(build("fsdp")), build("fsdp", start=50)
    saved.ema, state.ema = {name: p.detach() * 2 for name, p in saved.model.named_parameters()}, {}
    saved.save(path)
    state.load(path)
    return [all(torch.equal(state.ema[name].to_local(), copy.to_local()) for name, copy in saved.ema.items())]


def test_an_ema_that_is_filled_on_first_use_comes_back_sharded(ranks, path):
    assert ranks(2, lazy_ema, path) == [[True], [True]]


def split_by_hand(path, value):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, value * dist.get_rank())
    state = ResumableState(model, torch.optim.SGD(model.parameters()), process_group=dist.group.WORLD)
    state.save(path)


def test_weights_that_differ_by_rank_are_not_dropped_in_silence(ranks, path, capsys):
    other = path.with_name("other")
    ranks(2, split_by_hand, path, 1)
    ranks(2, split_by_hand, other, 2)
    with pytest.warns(ResumeWarning, match="model: differed by rank"):
        ResumableState(torch.nn.Linear(1, 1, bias=False)).load(path)
    assert main(["diff", str(path), str(other)]) == 1 and "rank 1/model/weight" in capsys.readouterr().out
    assert main(["convert", str(path), str(other), "--to", "weights"]) == 0
    assert "only rank 0's" in capsys.readouterr().out


def in_a_subgroup(path):
    group, _ = dist.new_group([0, 1]), dist.new_group([0, 2])
    if dist.get_rank() < 2:
        path.mkdir(exist_ok=True)
        state = ResumableState(step=dist.get_rank(), process_group=group)
        assert not state.load(path, missing_ok=True).found
        state.save(path / "ckpt", background=True).result()
        state.step = None
        assert state.load(path / "ckpt").exact and state.step == dist.get_rank()


def test_a_subgroup_saves_without_the_other_ranks(ranks, path):
    assert ranks(3, in_a_subgroup, path) == [None] * 3
