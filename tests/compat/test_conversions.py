"""transformers still keeps its conversions where we look for them, and a version without any still loads."""

import pytest
import torch

from resumable import ResumableState, UnsupportedError
from resumable._compat import conversions

transformers = pytest.importorskip("transformers")


def model(cls, config, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}
    return cls(config(num_key_value_heads=2, vocab_size=16, **sizes, **options))


def test_experts_are_renamed_and_fused(tmp_path):
    model(transformers.MixtralModel, transformers.MixtralConfig, num_local_experts=2).save_pretrained(tmp_path)
    mixtral = transformers.MixtralModel.from_pretrained(tmp_path)
    default, used = conversions.Conversions.of(mixtral)
    names = [f"layers.0.block_sparse_moe.experts.{index}.w2.weight" for index in range(2)]
    for some in (default, used):
        target, pattern = some.targets(names, mixtral.state_dict())[names[0]]
        made = some.convert(target, [(name, pattern, lambda: torch.ones(8, 6)) for name in names])
        assert made["layers.0.mlp.experts.down_proj"].shape == (2, 8, 6)
    assert not conversions.keys_to_ignore_on_save(mixtral)


def test_a_name_that_has_moved_is_a_clear_error(tmp_path, monkeypatch):
    llama = model(transformers.LlamaModel, transformers.LlamaConfig)
    llama.save_pretrained(tmp_path)
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with pytest.raises(UnsupportedError, match="rename_source_key"):
        ResumableState(llama).load(tmp_path)
    monkeypatch.setattr(conversions, "_LOADING", "transformers.moved_away")
    with pytest.raises(UnsupportedError, match="moved_away"):
        ResumableState(llama).load(tmp_path)


def test_a_version_from_before_conversions_loads_by_name(tmp_path, monkeypatch):
    writer, reader = (model(transformers.LlamaModel, transformers.LlamaConfig) for _ in range(2))
    writer.save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.__version__", "4.57.0")
    monkeypatch.setattr(conversions, "_LOADING", "transformers.not_there_yet")
    ResumableState(reader).load(tmp_path)
    assert torch.equal(reader.embed_tokens.weight, writer.embed_tokens.weight)
