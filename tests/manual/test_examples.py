"""The longer programs run as commands, and a run in two parts ends like an unbroken one."""

import runpy
import sys

import pytest
import torch

import resumable

from ..support import ROOT


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def check(example, stop, end, **constants):
        main = runpy.run_path(str(ROOT / "examples" / example))["main"]
        main.__globals__.update(constants)
        for folder, steps in [("unbroken", end), ("resumed", stop), ("resumed", end)]:
            monkeypatch.setattr(sys, "argv", [example, str(tmp_path / folder), "--steps", str(steps)])
            main()
        assert capsys.readouterr().out.count("Resumed exactly.") == 1
        unbroken, resumed = resumable.read(tmp_path / "unbroken"), resumable.read(tmp_path / "resumed")
        assert unbroken["step"] == resumed["step"] == end
        torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)

    return check


def test_the_gpt_on_a_stream(check):
    check("gpt_stream.py", stop=2, end=4)


def test_lora_on_a_tiny_model(check, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "a": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "base")
    GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)).save_pretrained(tmp_path / "base")
    check("lora.py", stop=3, end=4, MODEL=str(tmp_path / "base"), SAVE_EVERY=2, topics={"text": "the a a the " * 400})


@pytest.mark.network
def test_lora_on_distilgpt2(check):
    check("lora.py", stop=3, end=4, SAVE_EVERY=2)
