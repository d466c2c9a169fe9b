"""Real training processes, and real signals."""

import os
import signal

import pytest

from resumable import Run

from .job import STEPS_PER_EPOCH, Job, build, outcome, preempt, train


@pytest.mark.slow
def test_a_job_killed_twenty_times_ends_like_an_unbroken_one(tmp_path):
    epochs = 20 * 14 // STEPS_PER_EPOCH
    train(tmp_path / "unbroken", epochs, workers=0)
    preempt(tmp_path / "killed", epochs, kills=20)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "unbroken")
    assert len(os.listdir(tmp_path / "killed")) <= 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_every_process_of_the_job_still_saves_the_next_step(tmp_path, number):
    with Job(tmp_path, epochs=2) as job:
        job.allow(3)
        assert [job.next_step() for _ in range(4)] == [1, 2, 3, 4]
        os.killpg(job.process.pid, number)
        assert job.finish() == 128 + number
    state = build()
    Run(tmp_path, state).resume()
    assert (state.step, state.loader.position) == (5, 5)


def test_the_workers_of_a_killed_job_do_not_keep_its_successor_out(tmp_path):
    with Job(tmp_path, epochs=2) as job:
        job.allow(STEPS_PER_EPOCH + 1)  # The second epoch's workers are forked while the folder is locked.
        while job.next_step() < STEPS_PER_EPOCH + 2:
            pass
        os.killpg(job.process.pid, signal.SIGSTOP)
        job.process.kill()
        job.process.join()
        train(tmp_path, epochs=2, workers=0)
    assert outcome(tmp_path)[-1][:2] == [2, 2 * STEPS_PER_EPOCH]
