"""Errors and warnings show neither a URL's secrets nor control characters."""

import io
import traceback

import pytest
from torch import nn

import resumable
from resumable import CheckpointError, ResumableState, ResumeWarning, Run

from .web import Answer, Web

SECRETS = ("hunter2", "Zx81", "Qq77")


class Always(Web):
    def answer(self, request):
        return self.always


def shown(error):
    return "".join(traceback.format_exception(error)) + repr(error)


def with_secrets(url):
    return f"{url.replace('://', f'://user:{SECRETS[0]}@')}/a.pt?X-Amz-Signature={SECRETS[1]}&se={SECRETS[2]}"


@pytest.mark.parametrize("answer", [Answer(404), Answer(403), Answer(500), Answer(200, b"no checkpoint"), None])
def test_no_error_or_its_traceback_repeats_a_password_or_signature(answer):
    with Always() as web:
        web.always = answer
        for call in ResumableState().load, resumable.read, ResumableState().save, resumable.checkpoints:
            with pytest.raises((OSError, CheckpointError)) as caught:
                call(with_secrets(web.url))
            assert "/a.pt" in str(caught.value)
            assert [secret for secret in SECRETS if secret in shown(caught.value)] == []


def test_nor_does_that_of_an_unknown_protocol():
    with pytest.raises(CheckpointError, match="Check the protocol") as caught:
        ResumableState().load(with_secrets("nosuchstore://bucket"))
    assert [secret for secret in SECRETS if secret in shown(caught.value)] == []


def test_nor_does_a_report(tmp_path):
    ResumableState(nn.Linear(1, 1)).save(file := io.BytesIO())
    with Always() as web:
        web.always = Answer(200, file.getvalue())
        report = str(Run(tmp_path, ResumableState(nn.Linear(1, 1))).resume(init=with_secrets(web.url)))
    assert "/a.pt" in report and [secret for secret in SECRETS if secret in report] == []


def test_the_paths_of_a_run_still_open(tmp_path):
    with Run(f"memory://user:{SECRETS[0]}@{tmp_path}", ResumableState()) as run:
        run.save()
    assert ResumableState().load(run.latest).exact


@pytest.mark.parametrize("control", ["\x1b[2J", "\x9b2J", "\r", "\u202e"])
def test_a_name_from_a_file_cannot_steer_the_terminal(tmp_path, control):
    path, name = tmp_path / "a", f"ema{control}"
    ResumableState(nn.ModuleDict({name: nn.Linear(1, 1)}), **{name: nn.Linear(1, 1)}).save(path)
    with pytest.raises(CheckpointError, match="ema") as caught:
        ResumableState(nn.Linear(1, 1)).load(path)
    (state := ResumableState()).load(path)
    with pytest.warns(ResumeWarning, match="loses.*ema") as warned:
        state.save(path)
    ResumableState(**{name: 1}).save(path)
    state.load(path)
    with pytest.raises(AttributeError, match="ema") as absent:
        state.typo  # noqa: B018
    assert control not in shown(caught.value) + str(warned[0].message) + shown(absent.value)
