"""The trainers of TRL and sentence-transformers, with the mixin."""

import random
import warnings

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from resumable import ResumeWarning
from resumable.transformers import ResumableMixin

from .jobs import cases, forked

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
sentence_transformers = pytest.importorskip("sentence_transformers")
from sentence_transformers.sentence_transformer import losses, modules  # noqa: E402
from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: E402

WORDS = [f"w{number}" for number in range(29)]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# The checkpoint of step 3 falls between two lines of the log.
ARGUMENTS = {"max_steps": 6, "save_steps": 3, "logging_steps": 2, "per_device_train_batch_size": 4}
ARGUMENTS |= {"learning_rate": 0.01, "use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    llama = transformers.LlamaConfig(**SIZES, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    transformers.LlamaForCausalLM(llama).save_pretrained(folder / "llama")
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(folder / "bert")
    for name in "llama", "bert":
        tokenizer().save_pretrained(folder / name)
    return folder


def table(*columns):
    draws = random.Random(0)
    texts = {name: [" ".join(draws.choices(WORDS, k=5)) + " " for _ in range(16)] for name in columns}
    return datasets.Dataset.from_dict(texts)


def sft(mix, base, output):
    args = trl.SFTConfig(output, **ARGUMENTS, gradient_accumulation_steps=2)
    return mix(SFTTrainer)(str(base / "llama"), args, train_dataset=table("text"), processing_class=tokenizer())


def dpo(mix, base, output):
    args = trl.DPOConfig(output, **ARGUMENTS, sync_ref_model=True, ref_model_sync_steps=2)
    data = table("prompt", "chosen", "rejected")
    return mix(DPOTrainer)(str(base / "llama"), args=args, train_dataset=data, processing_class=tokenizer())


def grpo(mix, base, output, **more):
    """A generation serves steps 3 and 4."""

    def reward(completions, **kwargs):
        return [float(len(completion)) for completion in completions]

    sampling = {"num_generations": 2, "max_completion_length": 4, "steps_per_generation": 2}
    entropy = {"use_adaptive_entropy": True, "entropy_target": 10.0, "entropy_coef": 0.01}
    args = trl.GRPOConfig(output, **ARGUMENTS | sampling | entropy | more)
    data = table("prompt")
    return mix(GRPOTrainer)(str(base / "llama"), reward, args, train_dataset=data, processing_class=tokenizer())


def grpo_with_a_reference(mix, base, output):
    return grpo(mix, base, output, beta=0.1, sync_ref_model=True, ref_model_sync_steps=2, num_iterations=2)


def embeddings(mix, base, output, **more):
    layers = [modules.Transformer(str(base / "bert")), modules.Pooling(16), modules.Dense(16, 16)]
    model = sentence_transformers.SentenceTransformer(modules=layers, device="cpu")
    data = table("a", "b").add_column("label", [number % 3 for number in range(16)])
    args = sentence_transformers.SentenceTransformerTrainingArguments(output, **ARGUMENTS | more)
    cls = mix(sentence_transformers.SentenceTransformerTrainer)
    return cls(model, args, train_dataset=data, eval_dataset=data, loss=losses.SoftmaxLoss(model, 16, 3))


def best_embeddings(mix, base, output):
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "greater_is_better": True}
    return embeddings(mix, base, output, **best, batch_sampler="no_duplicates")


def mixed(cls):
    return type("Mixed", (ResumableMixin, cls), {})


def run(make, base, output, resume=None, *, mix=mixed, ranks=1, warns=False):
    """The weights of all that trains, the log without its timings, and the report. A warning fails."""

    def work():
        transformers.set_seed(0)
        trainer = make(mix, base, str(output))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if warns else "error", ResumeWarning)
            trainer.train(resume_from_checkpoint=resume and str(resume))
        held = (getattr(trainer, name, None) for name in ("model", "ref_model", "loss"))
        weights = [
            w.numpy().tobytes() for it in held if isinstance(it, torch.nn.Module) for w in it.state_dict().values()
        ]
        lines = trainer.state.log_history[:-1]
        log = [{key: it for key, it in line.items() if "time" not in key and "second" not in key} for line in lines]
        return [weights, log, str(getattr(trainer, "resume_report", None))]

    return forked(work, ranks)[0]


TRAINERS = [sft, dpo, grpo, grpo_with_a_reference, embeddings, best_embeddings]


@pytest.mark.parametrize("make", cases(TRAINERS, quick=[sft, dpo, grpo, embeddings]))
@pytest.mark.sampled(2)
def test_it_resumes_exactly_with_its_logged_totals(make, pretrained, tmp_path):
    weights, log, _ = run(make, pretrained, tmp_path)
    assert run(make, pretrained, tmp_path, tmp_path / "checkpoint-3") == [weights, log, "Resumed exactly."]


@pytest.mark.slow
@pytest.mark.parametrize("make", [sft, dpo, grpo, embeddings])
def test_so_it_does_on_two_processes(make, pretrained, tmp_path):
    weights, log, _ = run(make, pretrained, tmp_path, ranks=2)
    assert run(make, pretrained, tmp_path, tmp_path / "checkpoint-3", ranks=2) == [weights, log, "Resumed exactly."]


@pytest.mark.slow
@pytest.mark.parametrize("make", [sft, dpo, grpo, embeddings])
def test_it_trains_and_takes_a_stock_checkpoint_as_without_the_mixin(make, pretrained, tmp_path):
    def plain(cls):
        return cls

    checkpoint = tmp_path / "stock/checkpoint-3"
    assert run(make, pretrained, tmp_path / "stock", mix=plain)[:2] == run(make, pretrained, tmp_path / "ours")[:2]
    theirs = run(make, pretrained, tmp_path / "theirs", checkpoint, mix=plain)
    assert run(make, pretrained, tmp_path / "ours", checkpoint, warns=True)[0] == theirs[0]


@pytest.mark.slow
def test_grpo_generates_again_when_its_batches_are_split_anew(pretrained, tmp_path):
    def split(mix, base, output):
        trainer = grpo(mix, base, output, gradient_accumulation_steps=2, steps_per_generation=4)
        trainer.add_callback(Seeds())
        return trainer

    class Seeds(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            transformers.set_seed(state.global_step)

    run(grpo, pretrained, tmp_path, ranks=2)
    weights, _, report = run(split, pretrained, tmp_path / "ours", tmp_path / "checkpoint-3", warns=True)
    assert weights == run(split, pretrained, tmp_path / "theirs", tmp_path / "checkpoint-3", mix=lambda cls: cls)[0]
    assert "split anew" in report
