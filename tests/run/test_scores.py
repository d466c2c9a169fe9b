"""Which checkpoint a logged value counts for, and which way is better."""

import pytest
from torch import nn

import resumable
from resumable import ResumableState, Run

from .small import full_disk, learn, small


def scores(folder):
    return [(record.step, record.metrics.get("loss")) for record in resumable.checkpoints(folder)]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("learn log step", [(1, 1.0)]),
        ("learn log step step", [(1, 1.0), (2, None)]),
        ("log learn step", [(1, None)]),
        ("learn count count log count step", [(4, 1.0)]),
        ("log learn save", [(0, 1.0)]),
        ("log learn epoch save", [(0, None)]),
        ("learn log epoch save save", [(0, 1.0), (0, None)]),
        ("learn log swap step", [(1, 1.0)]),
    ],
)
def test_a_value_counts_for_the_next_checkpoint_of_the_weights_that_it_was_logged_for(tmp_path, calls, expected):
    with Run(tmp_path, state := small(), every_steps=1) as run:
        actions = {
            "learn": lambda: learn(state),
            "log": lambda: state.log(loss=1.0),
            "step": run.step,
            "save": run.save,
            "count": lambda: setattr(state, "step", state.step + 1),
            "epoch": lambda: setattr(state, "epoch", state.epoch + 1),
            "swap": lambda: state.model.load_state_dict(state.model.state_dict()),  # As after validating an average.
        }
        for call in calls.split():
            actions[call]()
    assert scores(tmp_path) == expected


@pytest.mark.parametrize(("every", "expected"), [(1, 1.0), (2, None)])
def test_without_an_optimizer_to_ask_a_value_lasts_one_step(tmp_path, every, expected):
    with Run(tmp_path, ResumableState(nn.Linear(1, 1)), every_steps=every) as run:
        run.state.log(loss=1.0)
        for _ in range(every):
            run.step()
    assert scores(tmp_path) == [(every, expected)]


@pytest.mark.parametrize("background", [True, False])
def test_a_value_counts_when_its_save_is_tried_again(tmp_path, background):
    with Run(tmp_path, small(), background=background) as run:
        run.state.log(loss=1.0)
        with full_disk(), pytest.raises(OSError, match="No space"):
            run.save()
            run.state.wait()
        run.save()
    assert scores(tmp_path) == [(0, 1.0)]


RISING = "acc val_accuracy valAcc val/Acc1 acc@5 top1 eval_f1 mAP mIoU AUROC rougeL bleu4 psnr mean_reward r2 pass@1"
RISING += " valacc testaccuracy prec@1 val_prec1 eval_em fitness elo si_snr pesq cosine_similarity"
OTHERS = "loss val_loss dice_loss top1_error reward_model_loss perplexity wer fid score accumulated_kl gap mape"


@pytest.mark.parametrize("metric", RISING.split())
def test_a_metric_that_plainly_rises_needs_a_mode(tmp_path, metric):
    with pytest.raises(ValueError, match='Pass mode="max"'):
        Run(tmp_path, ResumableState(), keep_best=metric)


@pytest.mark.parametrize(("metric", "mode"), [("accuracy", "min"), *((name, None) for name in OTHERS.split())])
def test_otherwise_the_smallest_is_the_best(tmp_path, metric, mode):
    with Run(tmp_path, ResumableState(), keep_best=metric, mode=mode, background=False) as run:
        paths = [run.state.log(**{metric: value}) or run.save() for value in (1, 2)]
    assert run.best == paths[0]


def test_a_score_that_comes_after_the_last_periodic_save_is_saved_at_the_end(tmp_path):
    with Run(tmp_path, small(), every_steps=1, keep_best="loss") as run:
        run.state.log(loss=2.0)
        run.step()
        run.step()
        run.state.log(loss=1.0)
    assert run.best == run.latest and resumable.history(tmp_path)["loss"] == [(0, 2.0), (2, 1.0)]
