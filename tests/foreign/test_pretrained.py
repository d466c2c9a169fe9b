"""What transformers and PEFT write lands on the right weights. The oracle is the model that wrote it."""

import copy
import re
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from resumable import MismatchError, ResumableState, ResumeWarning

from .same import assert_same

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"num_key_value_heads": 2, "vocab_size": 16}


def vit(cls="ViTForImageClassification"):
    return getattr(transformers, cls)(transformers.ViTConfig(image_size=8, patch_size=4, **SMALL))


def mixtral(experts=11):  # From the eleventh on, the experts' names do not sort as their numbers do.
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=experts, **TEXT))


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))


def gpt2():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def lora(base=llama, name="default", **options):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "v_proj"], "r": 2} | options
    return peft.get_peft_model(base(), peft.LoraConfig(**options), adapter_name=name)


def adapted(config):
    torch.manual_seed(0)
    return peft.get_peft_model(llama(), config)


def injected():
    torch.manual_seed(0)
    model = llama()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], r=2, modules_to_save=["lm_head"]))
    return model


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def trained(model):
    for parameter in trainable(model):
        nn.init.normal_(parameter, std=0.1)
    return model


def same_weights(a, b):
    assert_same(dict(a.state_dict()), dict(b.state_dict()))


@pytest.mark.parametrize("form", ["folder", "file", "shards", "state dict"])
@pytest.mark.parametrize("build", [vit, mixtral, gpt2])
def test_a_model_comes_back_from_each_form_of_its_weights(build, form, tmp_path):
    writer, state = trained(build()), ResumableState(nn.DataParallel(build()))
    writer.save_pretrained(tmp_path, max_shard_size=2000 if form == "shards" else "1GB")
    torch.save(writer.state_dict(), tmp_path / "plain.pt")
    state.load(tmp_path / {"file": "model.safetensors", "state dict": "plain.pt"}.get(form, ""))
    same_weights(state.model.module, writer)


def test_a_backbone_goes_into_a_model_with_a_head_and_into_a_child(tmp_path):
    writer = trained(vit("ViTModel"))
    writer.save_pretrained(tmp_path)
    headed, holder = vit(), nn.ModuleDict({"net": vit("ViTModel")})
    ResumableState(headed).load(tmp_path, skip=["classifier.*", "pooler.*"])
    ResumableState(holder).load(tmp_path, rename={"": "net"})
    writer_weights = writer.state_dict()
    assert_same(dict(headed.vit.state_dict()), {name: writer_weights[name] for name in headed.vit.state_dict()})
    same_weights(holder.net, writer)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 16}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


def bert():
    return transformers.BertModel(transformers.BertConfig(vocab_size=16, max_position_embeddings=8, **SMALL))


OBSOLETE = {
    gpt2: "transformer.h.0.attn.bias",
    t5: "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",
    bert: "embeddings.position_ids",
    llama: "model.layers.0.self_attn.rotary_emb.inv_freq",
}


@pytest.mark.parametrize("form", ["folder", "in a holder", "wrapped", "a holder's"])
@pytest.mark.parametrize("build", OBSOLETE)
def test_what_from_pretrained_drops_is_dropped_and_nothing_else(build, form, tmp_path):
    writer, reader, old = trained(build()), build(), OBSOLETE[build]
    state = ResumableState(nn.ModuleDict({"net": reader}) if "holder" in form else reader)

    def load(extra, **options):
        prefix = {"wrapped": "module.", "a holder's": "net."}.get(form, "")
        weights = {prefix + name: value for name, value in {**writer.state_dict(), extra: torch.ones(2)}.items()}
        torch.save(weights, tmp_path / "pytorch_model.bin")
        return state.load(tmp_path, **options)

    assert old in str(load(old))
    same_weights(reader, writer)
    load(old, skip=f"*{old}")
    with pytest.raises(MismatchError, match="stranger"):
        load("stranger.weight")


def test_weights_that_a_model_computes_itself_are_not_missing(tmp_path):
    def marian():
        sizes = {
            f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
        }
        tokens = {"vocab_size": 16, "pad_token_id": 1, "decoder_start_token_id": 1, "max_position_embeddings": 8}
        return transformers.MarianMTModel(transformers.MarianConfig(d_model=8, **sizes, **tokens))

    writer, state = marian(), ResumableState(marian())
    writer.save_pretrained(tmp_path)
    assert "computes itself" in str(state.load(tmp_path, skip=["rng", "epoch", "step"]))
    same_weights(state.model, writer)


def test_moments_from_a_model_whose_layers_had_other_names_and_another_order_are_warned_of(tmp_path):
    writer, reader = vit(), vit()
    optimizer = torch.optim.Adam(writer.parameters())
    writer(torch.ones(1, 3, 8, 8)).logits.sum().backward()
    optimizer.step()
    swap = {"q_proj": "attention.key", "k_proj": "attention.query"}
    old = {re.sub("[qk]_proj", lambda m: swap[m[0]], name): value for name, value in writer.state_dict().items()}
    torch.save({"model": old, "optimizer": optimizer.state_dict()}, tmp_path / "old.pt")
    with pytest.warns(ResumeWarning, match="had its parameters in another"):
        ResumableState(reader, torch.optim.Adam(reader.parameters())).load(tmp_path / "old.pt")


def test_fused_experts_are_refused_and_resized_under_their_live_names(tmp_path):
    writer, state = trained(mixtral(3)), ResumableState(mixtral(4))
    writer.save_pretrained(tmp_path)
    with pytest.raises(MismatchError, match="3 rows saved, 4 here"):
        state.load(tmp_path)
    state.load(tmp_path, resize=["*.mlp.*"])
    for name, value in writer.state_dict().items():
        assert torch.equal(state.model.state_dict()[name][: len(value)], value)


def test_experts_that_do_not_go_together_are_a_mismatch_and_change_nothing(tmp_path):
    from safetensors.torch import load_file, save_file

    mixtral(2).save_pretrained(tmp_path)
    weights, state = load_file(tmp_path / "model.safetensors"), ResumableState(mixtral(2))
    weights[next(name for name in weights if ".w2." in name)] = torch.ones(3, 3)
    save_file(weights, tmp_path / "model.safetensors")
    before = copy.deepcopy(state.model)
    with pytest.raises(MismatchError, match="down_proj"):
        state.load(tmp_path)
    same_weights(state.model, before)


ADAPTERS = {
    "lora": lora,
    "modules to save": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "dora": lambda: lora(use_dora=True),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "vit with biases": lambda: lora(vit, bias="all", modules_to_save=["classifier"]),
    "named": lambda: lora(name="task"),
    "injected": injected,
    "ia3": lambda: adapted(peft.IA3Config(task_type="CAUSAL_LM")),
    "adaption prompt": lambda: adapted(peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1)),
    "prompt": lambda: adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_loads_without_its_base_and_the_report_says_so(kind, tmp_path):
    writer, state = trained(ADAPTERS[kind]()), ResumableState(ADAPTERS[kind]())
    writer.save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        report = state.load(tmp_path / "task" if kind == "named" else tmp_path, skip=["rng", "epoch", "step"])
    same_weights(state.model, writer)
    assert not report.exact and "frozen base" in str(report)


def test_an_adapter_goes_to_the_one_that_its_folder_is_named_for(tmp_path):
    def build():
        model = lora()
        model.add_adapter("other", model.peft_config["default"])
        model.set_adapter("other")
        return model

    writer, state = trained(build()), ResumableState(build())
    writer.save_pretrained(tmp_path)
    state.load(tmp_path / "other" / "adapter_model.safetensors")
    same_weights(state.model, writer)


def test_an_adapter_goes_into_a_model_that_it_was_injected_into(tmp_path):
    saved = lora(init_lora_weights=False)
    saved.save_pretrained(tmp_path)
    torch.manual_seed(0)
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj", "v_proj"], r=2), llama())
    ResumableState(model).load(tmp_path)
    assert_same(model.state_dict(), saved.get_base_model().state_dict())


def test_stale_weights_in_a_folder_that_was_written_twice_are_warned_of(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size=1000)
    with pytest.warns(ResumeWarning, match="both model.safetensors and model.safetensors.index.json"):
        ResumableState(model).load(tmp_path)


def test_an_adapter_that_is_scaled_differently_here_is_warned_of(tmp_path):
    lora(lora_alpha=4).save_pretrained(tmp_path)
    with pytest.warns(ResumeWarning, match="lora_alpha: 4 saved, 16 here"):
        ResumableState(lora(lora_alpha=16)).load(tmp_path)


def test_an_adapter_from_before_the_models_layers_were_renamed(tmp_path):
    writer, state = trained(lora(vit)), ResumableState(lora(vit))
    old = {}
    for name, value in peft.get_peft_model_state_dict(writer).items():
        name = name.replace("q_proj", "attention.query").replace("v_proj", "attention.value")
        old[name.replace("vit.layers", "vit.encoder.layer")] = value
    torch.save(old, tmp_path / "adapter_model.bin")
    state.load(tmp_path)
    same_weights(state.model, writer)


def test_a_prompt_encoder_that_peft_does_not_save_is_missing(tmp_path):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4)
    adapted(config).save_pretrained(tmp_path)
    with pytest.raises(MismatchError, match=r"mlp_head.*here but not saved"):
        ResumableState(adapted(config)).load(tmp_path)


def test_a_whole_state_dict_of_an_adapted_model_may_not_lack_some_of_the_base(tmp_path):
    weights = lora().state_dict()
    del weights["base_model.model.lm_head.weight"]
    torch.save(weights, tmp_path / "whole.pt")
    with pytest.raises(MismatchError, match=r"lm_head.*here but not saved"):
        ResumableState(lora()).load(tmp_path / "whole.pt")


@pytest.mark.parametrize("change", ["more targets", "unfrozen base"])
def test_a_trained_weight_that_an_adapter_file_lacks_is_missing(change, tmp_path):
    lora().save_pretrained(tmp_path)
    model = lora(target_modules=["q_proj", "v_proj", "k_proj"]) if change == "more targets" else lora()
    model.lm_head.requires_grad_(change == "unfrozen base")
    with pytest.raises(MismatchError, match=r"(k_proj|lm_head).*here but not saved"):
        ResumableState(model).load(tmp_path)


@pytest.mark.parametrize("groups", [2, 1])
@pytest.mark.parametrize("build", [vit, mixtral, ADAPTERS["modules to save"], ADAPTERS["named"]])
@pytest.mark.sampled(4)
def test_a_trainers_moments_follow_the_weights(build, groups, tmp_path):
    def trainer(model):
        sample = {"input_ids": torch.arange(6), "labels": torch.arange(6)}
        data = [{"pixel_values": torch.randn(3, 8, 8), "labels": 1} if build is vit else sample] * 4
        options = {"max_steps": 2, "save_steps": 2, "weight_decay": 0.1, "use_cpu": True, "report_to": []}
        return transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data)

    writer, reader = trainer(trained(build())), trainer(build())
    writer.train()
    optimizer = reader.create_optimizer() if groups == 2 else torch.optim.AdamW(trainable(reader.model))
    ResumableState(reader.model, optimizer).load(tmp_path / "checkpoint-2", prefer="checkpoint", skip="scheduler")
    same_weights(reader.model, writer.model)
    for ours, theirs in zip(trainable(reader.model), trainable(writer.model), strict=True):
        assert_same(optimizer.state[ours], writer.optimizer.state[theirs])


def test_a_module_that_is_not_theirs_imports_neither_library(tmp_path):
    from safetensors.torch import save_file

    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "adapter_model.safetensors")
    script = (
        "import sys, torch, resumable; resumable.ResumableState(torch.nn.Linear(2, 2)).load(sys.argv[1]);"
        "assert not {'transformers', 'peft'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True, timeout=300)
