"""What a rehearsal says when it cannot tell, how far it compares, and what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil
import pytest

from resumable._tools.cli import main
from resumable.testing import assert_command_resumes

from ..manual.pages import DOCS, blocks
from .scripts import EPOCHS, FAULTS, MID_EPOCH, RUN, STEPS, Script

SAVE = 'save_file(model.state_dict(), f"{out}/model.safetensors")'
STEP = "    optimizer.step()\n"


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """Where the scratch folder is made."""
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_the_text_names_the_variable_its_line_and_the_fix(python, project, capsys):
    script = FAULTS["no scheduler"][0]
    (project / "train.py").write_text(script.text)
    assert main(["rehearse", "--resume", script.resume, "--after", "10", "--", *python, "train.py", "{dir}"]) == 1
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [
        "Not exact: the resumed run differs from step 16 on.",
        f"  scheduler.last_epoch   2 before the stop, 0 after   changed at train.py:{script.line_of('scheduler.step')}",
        "",
        "To fix it:",
        "  Save scheduler.state_dict() with the checkpoint, and load it at the resume.",
        "Or leave the saving and loading to resumable.loop, which keeps all of this:",
        f'  train.py:{script.line_of("for epoch")}   for epoch in resumable.loop(range(first, 6), "runs/a"):',
        f"  train.py:{script.line_of('for i,')}   for i, (x, y) in resumable.loop(enumerate(batches)):",
    ]
    assert printed.out in blocks(DOCS / "checking.md", "console")[0]
    assert "time limit of 600 s" in printed.err and "step 10" in printed.err


def test_json_and_a_resume_word_that_is_an_option(python, project, capsys):
    (project / "train.py").write_text(STEPS.edited('os.path.exists(f"{out}/rest.pt")', '"--resume" in sys.argv').text)
    words = ["--after", "9", "--steps", "3", "--json", "--", *python, "train.py", "{dir}"]
    assert main(["rehearse", "--resume", "--resume", *words]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["verdict"], found["causes"], found["stop"], found["compared"]) == ("exact", [], 16, 3)
    assert "running" in found["notes"][0]  # It only feeds a log.

    assert main(["rehearse", *words]) == 1
    found = json.loads(capsys.readouterr().out)
    assert "started from nothing" in found["reason"] and found["causes"][0]["name"] == "the checkpoint"


@pytest.mark.parametrize(
    "words", [[], ["--steps", "0", "--", "x"], ["--resume", "'", "--", "x"], ["--", "no-such-program"]]
)
def test_a_wrong_call_exits_2(words, capsys, scratch):
    assert main(["rehearse", *words]) == 2
    assert "Traceback" not in capsys.readouterr().err and not list(scratch.iterdir())


def test_it_compares_past_another_checkpoint_and_an_epoch_and_no_further(verdict_on):
    verdict = verdict_on(MID_EPOCH.edited("range(first, 3)", "range(first, 10**9)"))
    assert (verdict.verdict, verdict.stop) == ("exact", 9)
    assert 6 < verdict.compared < 12


def test_it_does_not_wait_for_ever_for_another_checkpoint(verdict_on):
    verdict = verdict_on(MID_EPOCH.edited("range(first, 3)", "range(first, 10**9)", "i == 5", "i == 5 and not epoch"))
    assert verdict.verdict == "exact" and verdict.compared < 110


def test_the_recipe_passes_and_fails_as_it_says(python, project):
    page = DOCS / "recipes" / "proving.md"
    exec(blocks(page, "python")[0].replace("sys.executable", "*python"), names := {"python": python})
    options = ("sys.argv) > 2", "sys.argv) > 3", "sys.argv[2]", "sys.argv[4]", "sys.argv[1]", "sys.argv[2]")
    (project / "train.py").write_text(EPOCHS.edited(*options).text)
    names["test_the_resume_is_exact"]()
    (project / "train.py").write_text(FAULTS["no scheduler"][0].edited(*options).text)
    with pytest.raises(AssertionError) as failure:
        names["test_the_resume_is_exact"]()
    assert blocks(page, "text")[0] == f"AssertionError: {str(failure.value).splitlines()[0]}\n"


def test_a_compiled_step_is_seen(verdict_on):
    compiled = "step_of = torch.compile(lambda x: model(x), backend='eager', fullgraph=True)\nt0 = "
    script = STEPS.edited("\nt0 = ", f"\n{compiled}", "logits = model(X)", "logits = step_of(X)")
    assert verdict_on(script.without('rest["warmed"]'), steps=2).causes[0].name == "warmed"


def test_a_failure_in_a_test_leads_with_the_cause_and_shows_none_of_our_frames(python, project):
    (project / "train.py").write_text(FAULTS["no warm-up count"][0].text)
    with pytest.raises(AssertionError, match=r"^warmed: ") as failure:
        assert_command_resumes([*python, Path("train.py"), "{dir}"])
    assert "resumable/" not in str(failure.getrepr(style="long")).replace("resumable.loop", "")
    assert len(traceback.extract_tb(failure.tb)) <= 2
    (project / "train.py").write_text(STEPS.text)
    assert_command_resumes([*python, "train.py", "{dir}"], after=16, steps=2)


UNKNOWN = {
    "never saves": (STEPS.edited("step % 8 == 0", "False"), "no checkpoint was written before the script ended"),
    "saves last": (STEPS.edited("step % 8 == 0", "step == 30"), "no checkpoint was written that a step follows"),
    "saves another file": (Script(EPOCHS.text, "{dir}/other.pt"), "only to last.pt"),
    "takes no step": (STEPS.without("optimizer.step"), "no optimizer"),
    "fails": (STEPS.edited(STEP, "    raise KeyError('\\x1b[31mno such layer')\n"), "no such layer"),
    "fails to resume": (STEPS.edited('rest["warmed"]', 'rest["cooled"]'), "KeyError: 'cooled'"),
    "is not deterministic": (
        STEPS.edited("    loss.backward", "    (loss * (1 + os.urandom(1)[0])).backward"),
        "two unbroken runs differ",
    ),
    "seeds by the clock": (
        STEPS.edited("    warmed += 1", "    warmed += 1\n    torch.seed()").without('rest["rng"]'),
        "not deterministic",
    ),
    "rounds at random": (
        STEPS.edited(
            STEP, STEP + "    model[2].weight.data.mul_(1 + 1.2e-7 * (torch.tensor(list(os.urandom(8))) % 2))\n"
        ),
        "only rounding differs",
    ),
}


@pytest.mark.parametrize("name", UNKNOWN)
@pytest.mark.sampled(2)
def test_it_says_what_it_cannot_tell(name, verdict_on):
    script, reason = UNKNOWN[name]
    verdict = verdict_on(script)
    assert verdict.status == 2 and reason in str(verdict), str(verdict)
    assert "\x1b" not in str(verdict)


def test_the_time_limit_ends_a_script_that_hangs(verdict_on):
    verdict = verdict_on(Script("import time\ntime.sleep(1000)"), time_limit=0.5)
    assert verdict.status == 2 and "time limit of 0.5 s" in verdict.reason


def test_lost_state_shows_through_kernels_that_are_not_deterministic(verdict_on):
    verdict = verdict_on(UNKNOWN["rounds at random"][0].without("optimizer.load"))
    assert verdict.causes[0].name == "optimizer.state"


def test_a_running_generator_is_named_when_no_variable_differs(verdict_on):
    scales = "scales = (1 / n for n in range(1, 99))\nt0 = "
    verdict = verdict_on(
        STEPS.edited("\nt0 = ", f"\n{scales}", "    loss.backward", "    (loss * next(scales)).backward")
    )
    assert (verdict.verdict, verdict.causes[0].name) == ("differs", "scales")


def test_a_file_that_the_script_never_resumes_from_is_passed_over(verdict_on):
    best = '    if step == 6:\n        torch.save(model.state_dict(), f"{out}/best.pt")\n'
    verdict = verdict_on(STEPS.edited("    if step % 8", best + "    if step % 8"))
    assert (verdict.verdict, verdict.stop) == ("exact", 8)


def test_so_is_all_that_a_script_with_a_loop_saves_beside_it(verdict_on):
    text = """import sys, torch, resumable
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for epoch in resumable.loop(range(50), "runs/a", every_steps=20):
    optimizer.zero_grad(), model(torch.randn(8, 4)).square().mean().backward(), optimizer.step()
    torch.save(model.state_dict(), f"{sys.argv[1]}/{epoch}.pt")
"""
    verdict = verdict_on(Script(text), after=None)
    assert (verdict.verdict, verdict.stop) == ("exact", 20)


def test_a_thread_that_saves_late_counts_for_the_step_that_started_it(verdict_on):
    late = (
        "__import__('threading').Thread(target=lambda s: [time.sleep(0.2), save_file(s, f'{out}/model.safetensors')], "
    )
    late += "args=[{k: v.clone() for k, v in model.state_dict().items()}]).start()"
    assert verdict_on(STEPS.edited(SAVE, late), steps=4).verdict == "exact"


ELSEWHERE = {
    "torch.save": 'torch.save({}, "mine/last.pt")',
    "a new name": 'torch.save({}, "mine/new")',
    "an open file": 'torch.save({}, open("mine/new", "wb"))',
    "a file without a suffix": 'open("mine/plain", "wb")',
    "safetensors": 'save_file(model.state_dict(), "mine/model.safetensors")',
    "a caught error": "exec(\"try: torch.save({}, 'mine/last.pt')\\nexcept BaseException: pass\")",
    "a rename": f'{SAVE}; os.replace(f"{{out}}/model.safetensors", "mine/last.pt")',
    "a copy": f'{SAVE}; __import__("shutil").copy(f"{{out}}/model.safetensors", "mine/last.pt")',
    "a link out of the folder": 'os.symlink(os.path.abspath("mine"), f"{out}/in"); torch.save({}, f"{out}/in/last.pt")',
    "a sidecar": 'open("mine/progress.json", "w")',
    "a trainer's folder": 'os.makedirs("mine/checkpoint-8")',
    "a removal": 'os.remove("mine/last.pt")',
    "a removal of the folder": '__import__("shutil").rmtree("mine")',
    "TorchScript": 'torch.jit.script(nn.Identity()).save("mine/last.pt")',
    "this library": '__import__("resumable").ResumableState(model).save("mine/state")',
    "a bucket": '__import__("fsspec").filesystem("memory").pipe("/bucket/last.ckpt", b"")',
}


@pytest.mark.parametrize("way", ELSEWHERE)
@pytest.mark.sampled(2)
def test_a_script_is_stopped_before_it_touches_the_users_checkpoints(way, verdict_on, project):
    (project / "mine").mkdir()
    files = {"last.pt": b"weeks of work", "plain": b"PK\x03\x04 more", "progress.json": b"{}"}
    for name, content in files.items():
        (project / "mine" / name).write_bytes(content)
    verdict = verdict_on(STEPS.edited(SAVE, ELSEWHERE[way]))
    assert verdict.status == 2 and "about to" in verdict.reason and "{dir}" in str(verdict), str(verdict)
    assert {path.name: path.read_bytes() for path in (project / "mine").iterdir()} == files


def test_logs_and_a_cache_of_data_may_be_written_anywhere(verdict_on, project):
    script = STEPS.edited(
        "noise = ", 'torch.save(text, "text.pt")\nnoise = ', STEP, STEP + '    open("log.txt", "w")\n'
    )
    assert verdict_on(script).verdict == "exact"


def test_a_runs_own_folder_is_neither_read_nor_written(verdict_on, project):
    (project / "runs" / "a").mkdir(parents=True)
    (project / "runs" / "a" / "ckpt-000001-step-9.safetensors").write_text("damaged")
    assert (
        verdict_on(Script(RUN.text + "assert __import__('resumable').read('runs/a')['step']"), steps=99).verdict
        == "exact"
    )
    assert [path.read_text() for path in (project / "runs" / "a").iterdir()] == ["damaged"]


STARTS_A_DAEMON = STEPS.edited(
    "\nt0 = ",
    "\ndaemon = __import__('subprocess').Popen(['sleep', '1000'], start_new_session=True)\n"
    "print(os.getpid(), daemon.pid, file=open('pids', 'a'), flush=True)\nt0 = ",
    "step < 30",
    "step < 10**9",
)


def survivors(project):
    processes = (
        psutil.Process(pid) for pid in map(int, (project / "pids").read_text().split()) if psutil.pid_exists(pid)
    )
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


def test_no_process_and_no_scratch_folder_is_left(verdict_on, project, scratch):
    assert verdict_on(STARTS_A_DAEMON).verdict == "exact"
    assert len((project / "pids").read_text().split()) == 4
    assert not survivors(project) and not list(scratch.iterdir())


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_nor_after_a_signal(number, status, python, project, scratch):
    (project / "train.py").write_text(STARTS_A_DAEMON.edited("step % 8 == 0", "time.sleep(0.1)").text)
    if not (pid := os.fork()):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os._exit(main(["rehearse", "--", *python, "train.py", "{dir}"]))
    while not (project / "pids").exists() or not (project / "pids").read_text():
        time.sleep(0.05)
    os.kill(pid, number)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status
    assert not survivors(project) and not list(scratch.iterdir())


def rehearse_anew(*command):
    """In new interpreters throughout."""
    words = [sys.executable, "-m", "resumable", "rehearse", "--json", "--", sys.executable, *command, "{dir}"]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=False).stdout)


@pytest.mark.slow
def test_a_module_that_sets_up_its_environment_before_it_imports_torch(project):
    (project / "package").mkdir()
    first = "import sys, builtins\nassert 'torch' not in sys.modules and builtins.CUSTOMISED\nimport resumable\n"
    (project / "package" / "train.py").write_text(first + FAULTS["no momentum"][0].text)
    (project / "site").mkdir()
    (project / "site" / "sitecustomize.py").write_text("import builtins\nbuiltins.CUSTOMISED = True")
    os.environ["PYTHONPATH"] += f"{os.pathsep}{project / 'site'}"
    cause = rehearse_anew("-m", "package.train")["causes"][0]
    assert (cause["name"], cause["file"]) == ("optimizer.state", "package/train.py")


TWO_RANKS = STEPS.edited(
    "torch.manual_seed(0)\n",
    "torch.distributed.init_process_group('gloo')\nrank = torch.distributed.get_rank()\ntorch.manual_seed(rank)\n",
    "optimizer = ",
    "ddp = nn.parallel.DistributedDataParallel(model)\noptimizer = ",
    "logits = model(X)",
    "logits = ddp(X)",
    "        save_file(",
    "        torch.save((X, Y, torch.get_rng_state()), f'{out}/{rank}.pt')\n"
    "    if step % 8 == 0 and not rank:\n        save_file(",
    '    torch.set_rng_state(rest["rng"])\n',
    "    X, Y, rng = torch.load(f'{out}/{rank}.pt')\n    torch.set_rng_state(rng)\n",
)


SPAWNED = """\
import os, sys
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard


def train(rank, out, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = fully_shard(torch.nn.Linear(4, 4), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    optimizer, first, noise = torch.optim.Adam(model.parameters()), 0, 1.0
    if os.listdir(out):
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)), step=0)
        dcp.load(state, checkpoint_id=out)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        first = state["step"] + 1
    for step in range(first, 9):
        optimizer.zero_grad()
        model(torch.full((2, 4), rank + noise)).square().mean().backward()
        optimizer.step()
        noise *= 0.9
        if step % 4 == 3:
            dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)), step=step), checkpoint_id=out)


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (sys.argv[1], f"{os.environ['TMPDIR']}/store-{os.getpid()}"), 2)
"""


@pytest.mark.slow
def test_spawned_ranks_with_sharded_checkpoints(project):
    (project / "train.py").write_text(SPAWNED)
    found = rehearse_anew("train.py")
    assert (found["step"], [cause["name"] for cause in found["causes"]]) == (5, ["noise"]), found


@pytest.mark.slow
@pytest.mark.parametrize("has_fault", [False, True])
def test_two_ranks_under_torchrun(has_fault, project):
    script = TWO_RANKS.edited("set_rng_state(rng)", 'set_rng_state(rest["rng"])') if has_fault else TWO_RANKS
    (project / "train.py").write_text(script.text)
    found = rehearse_anew(
        "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "train.py"
    )
    assert found["verdict"] == ("differs" if has_fault else "exact"), found
    if has_fault:
        assert found["causes"][0]["name"] == "torch's generator" and "rank 1" in found["causes"][0]["detail"]


@pytest.mark.slow
def test_a_rank_may_lag_behind_the_one_that_saves(project):
    script = TWO_RANKS.edited("optimizer.step()", "__import__('time').sleep(rank / 10), optimizer.step()")
    (project / "train.py").write_text(script.text)
    found = rehearse_anew(
        "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "train.py"
    )
    assert found["verdict"] == "exact" and "time limit" not in str(found), found
