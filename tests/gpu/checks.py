"""What `make test-gpu` runs. Without a GPU, all that can run on the CPU does."""

import copy
import io
import os
import subprocess
import sys
import tempfile
import unittest
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn

import resumable
from resumable import CheckpointError, ResumableState, ResumeWarning
from resumable._save.staging import Staged

from ..support import ROOT, Net, assert_same, contents, seed

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WAYS_TO_SAVE = (False, True, "overlap")
needs_gpu = unittest.skipUnless(ON_GPU, "needs a CUDA device")


def build(make_model=Net, **options):
    model = make_model().to(DEVICE)
    return ResumableState(model, torch.optim.AdamW(model.parameters(), **{"lr": 0.01, **options}))


def loss_of(model):
    """Its inputs and its dropout come from the device's generator."""
    output = model(torch.randn(8, 6, device=DEVICE))
    return ((output[0] if isinstance(output, tuple) else output).float() - 1).square().mean()


def step(state):
    state.optimizer.zero_grad()
    loss_of(state.model).backward()
    state.optimizer.step()


def steps(state, count, one=step):
    for _ in range(count):
        one(state)
    return state


class Case(unittest.TestCase):
    def setUp(self):
        folder, filters = tempfile.TemporaryDirectory(), warnings.catch_warnings()
        self.addCleanup(folder.cleanup)
        self.folder, self.path = Path(folder.name), Path(folder.name, "ckpt.safetensors")
        filters.__enter__()
        self.addCleanup(filters.__exit__, None, None, None)
        warnings.simplefilter("error", ResumeWarning)
        seed(0)

    def assert_resumes(self, make, one=step, stops=(2, 5), count=8):
        """Against a run that never saves. Training goes on beside each save, and what it did meanwhile is lost."""
        seed(0)
        expected = contents(steps(make(), count, one))
        for background in WAYS_TO_SAVE:
            with self.subTest(background=background):
                seed(0)
                state = make()
                for done in range(count):
                    if done in stops:
                        state.save(self.path, background=background)
                        steps(state, 2, one).wait()
                        seed(100 + done)
                        state = make()
                        report = state.load(self.path)
                        self.assertTrue(report.exact, report)
                    one(state)
                assert_same(contents(state), expected)


class Steps(Case):
    def test_plain(self):
        self.assert_resumes(build)

    def test_fused(self):
        self.assert_resumes(lambda: build(fused=True))

    def test_a_rate_in_a_tensor_under_a_scheduler(self):
        def make():
            state = build(lr=torch.tensor(0.01, device=DEVICE), fused=True)
            state.scheduler = torch.optim.lr_scheduler.ExponentialLR(state.optimizer, 0.9)
            return state

        self.assert_resumes(make, lambda state: (step(state), state.scheduler.step()))

    def test_amp_with_a_scaler_that_overflows_and_grows(self):
        def scaled(state):
            state.optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = loss_of(state.model)
            state.scaler.scale(loss).backward()
            state.scaler.step(state.optimizer)
            state.scaler.update()

        for fused in False, True:

            def make(fused=fused):
                state = build(fused=fused)
                state.scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**19, growth_interval=2)
                return state

            self.assert_resumes(make, scaled)

    def test_amp_in_the_middle_of_an_accumulation_window(self):
        def accumulate(state):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = loss_of(state.model)
            loss.backward()
            state.step += 1
            if state.step % 3 == 0:
                state.optimizer.step()
                state.optimizer.zero_grad()

        self.assert_resumes(build, accumulate)


class Compiled(Case):
    def test_a_compiled_model_and_step(self):
        backend = "inductor" if ON_GPU else "aot_eager"  # On the CPU, inductor needs a C++ compiler.
        compiled = {}

        def make():
            torch.compiler.reset()  # Each new optimizer is compiled anew, and torch would give up after eight.
            state = build()
            compiled["model"] = torch.compile(state.model, backend=backend)
            compiled["step"] = torch.compile(state.optimizer.step, backend=backend)
            return state

        def one(state):
            state.optimizer.zero_grad()
            loss_of(compiled["model"]).backward()
            compiled["step"]()

        self.assert_resumes(make, one, stops=(2,), count=4)


class Graphs(Case):
    def captured(self, with_step):
        """A state, and a function that replays a step of it. On the CPU that is an eager step on the same tensors."""
        state = build(capturable=ON_GPU and with_step)

        def record():
            loss_of(state.model).backward()
            if with_step:
                state.optimizer.step()

        if ON_GPU:
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                steps(state, 3)
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            state.optimizer.zero_grad()
            with torch.cuda.graph(graph):
                record()
        else:
            graph = SimpleNamespace(replay=lambda: (state.optimizer.zero_grad(set_to_none=False), record()))

        def replay(_):
            graph.replay()
            if not with_step:
                state.optimizer.step()

        return steps(state, 3, replay), replay

    def test_a_load_after_the_capture_is_seen_by_the_graph(self):
        def addresses(state):
            moments = (tensor for table in state.optimizer.state.values() for tensor in table.values())
            return [tensor.data_ptr() for tensor in (*moments, *(p.grad for p in state.model.parameters()))]

        for with_step, background in ((with_step, way) for with_step in (True, False) for way in WAYS_TO_SAVE):
            with self.subTest(with_step=with_step, background=background):
                state, replay = self.captured(with_step)
                state.save(self.path, background=background)
                expected = contents(steps(state, 3, replay))
                state.wait()
                for resumed, again in (state, replay), self.captured(with_step):
                    before = addresses(resumed)
                    report = resumed.load(self.path)
                    self.assertTrue(report.exact, report)
                    self.assertEqual(addresses(resumed), before)
                    assert_same(contents(steps(resumed, 3, again)), expected)


class Rnns(Case):
    @staticmethod
    def make():
        return build(lambda: nn.LSTM(6, 6, num_layers=2, dropout=0.5))

    def test_dropout_between_layers_is_exact_without_cudnn(self):
        with torch.backends.cudnn.flags(enabled=False):
            self.assert_resumes(self.make)

    @needs_gpu
    def test_dropout_between_layers_is_named_with_cudnn(self):
        steps(self.make(), 2).save(self.path)
        with self.assertWarnsRegex(ResumeWarning, "cuDNN"):
            self.assertFalse(self.make().load(self.path).exact)


class Copies(Case):
    def assert_saves_the_state_at_the_call(self, state, background):
        expected, file = copy.deepcopy(state.model.state_dict()), io.BytesIO()
        state.save(file, background=background)
        steps(state, 2).wait()
        resumed = build()
        resumed.load(io.BytesIO(file.getvalue()))
        assert_same(dict(resumed.model.state_dict()), dict(expected))

    def test_a_copy_follows_a_step_that_is_still_queued(self):
        state = steps(build(), 2)
        for background in WAYS_TO_SAVE:
            if ON_GPU:
                torch.cuda._sleep(1 << 30)
            self.assert_saves_the_state_at_the_call(steps(state, 1), background)

    @needs_gpu
    def test_the_copy_goes_to_pinned_memory(self):
        state = steps(build(), 2)
        state.save(self.path, background=True).result()
        self.assertTrue(state._engine.saver.stager.arena.memory.is_pinned())

    @needs_gpu
    def test_a_save_works_where_cuda_refuses_to_pin(self):
        runtime = torch.cuda.cudart()
        refusing = SimpleNamespace(cudaHostRegister=lambda address, size, flags: runtime.cudaHostRegister(0, 0, flags))
        with mock.patch.object(torch.cuda, "cudart", lambda: refusing):
            for background in True, "overlap":
                self.assert_saves_the_state_at_the_call(steps(build(), 2), background)

    @needs_gpu
    def test_a_write_through_data_fails_an_overlapped_save(self):
        state, finish = steps(build(), 2), Staged.finish

        def after_a_write(staged):
            state.model.fc1.weight.data[0, 0] += 1
            torch.cuda.synchronize()
            finish(staged)

        with mock.patch.object(Staged, "finish", after_a_write), self.assertRaises(CheckpointError):
            state.save(self.path, background="overlap").result()
        self.assertFalse(self.path.exists())

    def test_a_load_is_whole_on_return_and_takes_no_room_on_the_device(self):
        saved = nn.Linear(4000, 3000)
        ResumableState(saved).save(self.path)
        for dtype in torch.float32, torch.bfloat16:
            state = ResumableState(nn.Linear(4000, 3000, device=DEVICE, dtype=dtype))
            if ON_GPU:
                torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with warnings.catch_warnings(), torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
                warnings.simplefilter("ignore", ResumeWarning)  # Of the cast.
                state.load(self.path)
                self.assertLessEqual(torch.cuda.max_memory_allocated() - before, 16 << 20)
                self.assertTrue(torch.equal(state.model.weight.cpu(), saved.weight.to(dtype)))


class Scripts(Case):
    """Killed and started again, in new processes. With one GPU, NCCL has one rank."""

    def run_job(self, kind, folder, *kill_at):
        ranks = min(2, torch.cuda.device_count()) if ON_GPU else 2
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
        ]
        script = [str(Path(__file__).with_name("job.py")), str(self.folder / folder), kind, *kill_at]
        command = [sys.executable, *([] if kind == "alone" else torchrun), *script]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
        self.assertEqual(result.returncode != 0, bool(kill_at), result.stderr)
        return sorted(line for line in result.stdout.splitlines() if line.startswith("rank "))

    def assert_survives_a_kill(self, kind):
        expected = self.run_job(kind, "unbroken")
        self.run_job(kind, "killed", "20")
        self.assertTrue(expected and resumable.checkpoints(self.folder / "killed"))
        self.assertEqual(self.run_job(kind, "killed"), expected)

    def test_loop(self):
        self.assert_survives_a_kill("alone")

    def test_loop_under_ddp(self):
        self.assert_survives_a_kill("ddp")

    def test_loop_under_fsdp2(self):
        self.assert_survives_a_kill("fsdp")


class Pause(Case):
    def test_the_pause_beside_dcp(self):
        """It prints the times and judges none. What it checks is that the timed saves are right."""
        from benchmarks.peers import silence_notices
        from benchmarks.speed.background import Training, compare_pauses
        from benchmarks.speed.results import targets_markdown
        from benchmarks.speed.workload import SIZES, Gpt, gigabytes, reduced, trained_job

        silence_notices()
        size = reduced(SIZES["full" if ON_GPU else "tiny"])
        training = Training(trained_job(Gpt(size).to(DEVICE)), size, DEVICE)
        result = compare_pauses("pause", gigabytes(training.job), training.pauses(self.folder, 7 if ON_GPU else 1), 0.1)
        print("", result.markdown(), targets_markdown(result.targets), sep="\n\n")
        expected = training.job.model.tokens.detach().cpu().clone()
        training.ours.state.save(self.path, background="overlap")
        training.step()
        training.ours.state.wait()
        self.assertTrue(torch.equal(resumable.read(self.path)["model"]["tokens"], expected))
