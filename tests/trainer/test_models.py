"""transformers' and PEFT's own models: other names on disk, ties, adapters, and no lock-in."""

from functools import partial

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    MixtralConfig,
    MixtralForCausalLM,
    Seq2SeqTrainer,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    ViTConfig,
    ViTForImageClassification,
)

from resumable import MismatchError
from resumable.transformers import ResumableMixin

from .jobs import GROUPED, Kill, Net, cases, fit, forked, gpt2, stock, tokens, train

peft = pytest.importorskip("peft")
SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
SLACK = 96_000  # Bytes: the generators' states, the names, and the constants of the layers.


def images():
    rows = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": row, "labels": index % 2} for index, row in enumerate(rows)]


def vit():
    return ViTForImageClassification(ViTConfig(**SMALL, image_size=8, patch_size=4, hidden_dropout_prob=0.1))


def mixtral():
    return MixtralForCausalLM(MixtralConfig(**SMALL, vocab_size=32, num_key_value_heads=2, num_local_experts=4))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(vocab_size=32, decoder_start_token_id=0, **sizes))


def adapted(base, base_seed=0, native=False, **config):
    """The base is the same in every process, as a pretrained one is, and the adapter is not."""
    with torch.random.fork_rng():
        torch.manual_seed(base_seed)
        model = base()
    config = peft.LoraConfig(r=2, lora_dropout=0.1, **config)
    if not native:
        return peft.get_peft_model(model, config)
    model.add_adapter(config)
    return model


class ResumableSeq2Seq(ResumableMixin, Seq2SeqTrainer):
    pass


LORA = partial(adapted, gpt2, target_modules=["c_attn"], fan_in_fan_out=True)
MODELS = {
    "tied": {"model": gpt2, "data": tokens},
    "vit": {"model": vit, "data": images},
    "mixtral": {"model": mixtral, "data": tokens},
    "seq2seq": {"model": t5, "data": tokens, "cls": ResumableSeq2Seq},
    "lora": {"model": partial(LORA, modules_to_save=["ln_f"]), "data": tokens},
    "native lora": {"model": partial(LORA, native=True), "data": tokens},
}


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize("name", cases(MODELS, quick=["mixtral", "seq2seq", "lora"]))
@pytest.mark.sampled(4)
def test_a_model_resumes_exactly_from_either_trainers_checkpoint_at_the_stock_size(name, tmp_path):
    setup = MODELS[name]
    unbroken = stock(tmp_path / "theirs", **setup | {"cls": Seq2SeqTrainer if name == "seq2seq" else Trainer})
    fit(tmp_path / "ours", callbacks=[Kill(3)], **setup)
    assert size(tmp_path / "ours/checkpoint-3") <= size(tmp_path / "theirs/checkpoint-3") + SLACK
    resumed = fit(tmp_path / "ours", True, **setup)
    assert resumed.state == unbroken.state
    assert resumed.report.exact and not resumed.warned, resumed.report
    assert fit(tmp_path / "adopted", tmp_path / "theirs/checkpoint-1", **setup).state == unbroken.state


@pytest.mark.parametrize("name", cases(["tied", "vit", "mixtral", "lora"], quick=["vit"]))
def test_the_best_model_is_loaded_and_from_pretrained_gives_the_same(name, tmp_path):
    setup = MODELS[name] | {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    setup |= {"metric_for_best_model": "loss", "greater_is_better": True, "extra": {"eval_dataset": setup["data"]()}}
    outcome = fit(tmp_path, **setup)
    _, best = max((value, step) for step, key, value in outcome.history if key == "eval_loss")
    assert best < 4
    if name == "lora":
        torch.manual_seed(0)
        opened = peft.PeftModel.from_pretrained(gpt2(), tmp_path / f"checkpoint-{best}")
    else:
        opened = type(setup["model"]()).from_pretrained(tmp_path / f"checkpoint-{best}")
    assert all(outcome.state[key] == value.numpy().tobytes() for key, value in opened.state_dict().items())


def test_batches_that_are_grouped_by_length(tmp_path):
    setup = MODELS["tied"] | GROUPED | {"per_device_train_batch_size": 2}
    unbroken = fit(tmp_path, **setup)
    assert fit(tmp_path, tmp_path / "checkpoint-5", **setup).state == unbroken.state


@pytest.mark.slow
def test_a_low_bit_optimizers_state_is_stored_once(tmp_path):
    pytest.importorskip("torchao")
    setup = MODELS["mixtral"] | {"optim": "adamw_torch_8bit"}
    with torch.compiler.set_stance("force_eager"):
        unbroken, resumed = fit(tmp_path, **setup), fit(tmp_path, tmp_path / "checkpoint-1", **setup)
    assert resumed.state == unbroken.state and resumed.report.exact
    assert (tmp_path / "checkpoint-1/resumable.state").stat().st_size < SLACK


def test_a_grown_vocabulary_keeps_its_tie(tmp_path):
    fit(tmp_path, model=gpt2, data=tokens, callbacks=[Kill(2)])
    resumed = fit(tmp_path, True, model=partial(gpt2, 40), data=tokens, options={"resize": ["lm_head.*"]})
    assert resumed.state["lm_head.weight"] == resumed.state["transformer.wte.weight"]
    assert "resized" in str(resumed.report)


def test_another_config_or_another_table_is_named(tmp_path):
    table = pytest.importorskip("datasets").Dataset.from_list(tokens())
    fit(tmp_path, model=LORA, data=lambda: table, callbacks=[Kill(3)])
    model = partial(adapted, partial(gpt2, heads=4), **LORA.keywords, lora_alpha=1)
    report = fit(tmp_path, True, model=model, data=lambda: table.shuffle(seed=0, keep_in_memory=True)).report
    assert not report.exact
    assert {change.name for change in report.changes if change.kind == "setting"} == {
        "config.n_head",
        "peft_config.default.lora_alpha",
        "train_dataset",
    }


def test_another_base_under_the_adapter_is_refused(tmp_path):
    fit(tmp_path, model=LORA, data=tokens, callbacks=[Kill(2)])
    with pytest.raises(MismatchError, match="c_attn"):
        fit(tmp_path, True, model=partial(LORA, base_seed=1), data=tokens)


def test_a_new_head_that_the_adapter_trains_need_not_be_seeded(tmp_path):
    def classifier():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = vit()
        model.classifier.reset_parameters()
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj", "query"], modules_to_save=["classifier"])
        )

    unbroken = fit(tmp_path, model=classifier, data=images)
    resumed = fit(tmp_path, tmp_path / "checkpoint-3", model=classifier, data=images)
    differing = {name for name, value in resumed.state.items() if value != unbroken.state[name]}
    assert differing == {f"base_model.model.classifier.original_module.{name}" for name in ("weight", "bias")}


def test_what_changes_in_a_base_and_is_not_in_the_adapters_file_is_kept(tmp_path):
    setup = {"model": partial(adapted, Net, target_modules=["first"])}  # It has running statistics.
    unbroken = fit(tmp_path, **setup)
    assert fit(tmp_path, tmp_path / "checkpoint-4", **setup).state == unbroken.state


@pytest.mark.slow
def test_lora_in_two_processes(tmp_path):
    def run(resume=None):
        return forked(lambda: train(tmp_path, resume, **MODELS["lora"], per_device_train_batch_size=2), ranks=2)

    unbroken, resumed = run(), run(tmp_path / "checkpoint-1")
    assert [rank.state for rank in resumed] == [rank.state for rank in unbroken]


class Vocabulary:
    """All that the masking collator asks of a tokenizer."""

    mask_token, pad_token, padding_side = "mask", "pad", "right"

    def __len__(self):
        return 32

    def convert_tokens_to_ids(self, token):
        return 1

    def get_special_tokens_mask(self, ids, already_has_special_tokens):
        return [0] * len(ids)

    def save_pretrained(self, folder):
        pass


@pytest.mark.parametrize(
    ("seed", "workers"), [(7, 0), *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [(None, 0), (7, 1)])]
)
def test_the_masking_collator_with_and_without_a_seed_of_its_own(seed, workers, tmp_path):
    collator = DataCollatorForLanguageModeling(Vocabulary(), mlm_probability=0.5, seed=seed)

    def data():
        return [row["input_ids"] for row in tokens()]

    setup = {"model": gpt2, "data": data, "dataloader_num_workers": workers, "eval_strategy": "steps", "eval_steps": 1}
    setup["extra"] = {"data_collator": collator, "eval_dataset": data()}
    unbroken, resumed = fit(tmp_path, **setup), fit(tmp_path, tmp_path / "checkpoint-1", **setup)
    assert (resumed.state, resumed.history) == (unbroken.state, unbroken.history)


def test_a_callback_can_steer_a_masking_collator_that_has_a_seed(tmp_path):
    collator = DataCollatorForLanguageModeling(Vocabulary(), mlm_probability=0.5, seed=7)

    class MaskAll(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            collator.mlm_probability = 1.0

    def labels():
        seen, rows = [], [row["input_ids"] for row in tokens()]
        model = gpt2()
        model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["labels"]), with_kwargs=True)
        setup = {"model": lambda: model, "data": lambda: rows, "extra": {"data_collator": collator}}
        train(tmp_path, callbacks=[MaskAll()], max_steps=1, save_strategy="no", **setup)
        return [torch.cat(seen).min().item(), collator.seed]

    lowest, seed = forked(labels)[0]
    assert lowest >= 0 and seed == 7  # A token that is not masked has the label -100.


@pytest.mark.network
def test_a_pretrained_model_is_fine_tuned_killed_and_resumed(tmp_path):
    name = "distilbert/distilgpt2"

    def data():
        lines = [f"Checkpoint {step} was written before the machine went away." for step in range(12)]
        return [{"input_ids": ids, "labels": ids} for ids in AutoTokenizer.from_pretrained(name)(lines)["input_ids"]]

    setup = {"model": partial(AutoModelForCausalLM.from_pretrained, name), "data": data, "learning_rate": 5e-5}
    unbroken = stock(tmp_path / "unbroken", **setup, save_strategy="no")
    assert fit(tmp_path / "killed", **setup, save_steps=2, callbacks=[Kill(2)]) is None
    folder = tmp_path / "killed/checkpoint-2"
    assert (folder / "resumable.state").stat().st_size < size(folder) / 1000
    resumed = fit(tmp_path / "killed", True, **setup, save_steps=2, save_total_limit=1)
    assert resumed.state == unbroken.state and resumed.report.exact
    assert unbroken.history[-1][2] < unbroken.history[0][2]
