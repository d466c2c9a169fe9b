import pytest
import torch
from torch import nn

import resumable
from resumable import MismatchError, ResumableState, ResumeWarning

from ..support import Net, assert_same, contents, kinds, train, unbroken_and_resumed


def build(base=0, second="fc2", wrap=lambda model: model):
    with torch.random.fork_rng():
        torch.manual_seed(base)
        model = Net(second=second).requires_grad_(False)
    model.head = nn.Linear(6, 3)
    return ResumableState(resumable.trainable(wrap(model)), torch.optim.Adam(model.head.parameters()))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_the_base_is_left_out_and_running_statistics_are_not(wrap, path):
    unbroken, resumed = unbroken_and_resumed(lambda: build(wrap=wrap), path)
    assert isinstance(resumed.model, nn.Module)
    assert_same(contents(resumed), contents(unbroken))
    assert b'"model/fc1.weight"' not in path.read_bytes() and b'"model/norm.running_mean"' in path.read_bytes()


def test_a_frozen_tensor_that_has_changed_is_stored_also_after_a_resume(path):
    saved = build()
    saved.model.fc1.weight.data[0, 0] += 1
    saved.save(path)
    for _ in range(2):
        state = build()
        assert state.load(path).exact
        assert_same(state.model.fc1.weight, saved.model.fc1.weight)
        state.save(path)


def test_another_base_is_named_and_changes_nothing(path):
    train(build()).save(path)
    state = build(base=1)
    before = contents(state)
    with pytest.raises(MismatchError, match=r"fc1.weight,fc1.bias,fc2.weight,fc2.bias.*frozen base"):
        state.load(path)
    assert_same(contents(state), before)
    with pytest.warns(ResumeWarning, match="frozen base"):
        assert not state.load(path, strict=False).exact
    assert state.step == 1


def test_the_base_follows_a_rename_and_an_unfrozen_layer_is_reported(path):
    build().save(path)
    assert kinds(build(second="body").load(path, rename={"fc2": "body"})) == {"renamed"}
    state = build()
    state.model.fc1.requires_grad_()
    with pytest.warns(ResumeWarning, match="was frozen when saved"):
        state.load(path)


def test_it_may_be_an_item_of_a_container(path):
    model = Net().requires_grad_(False)
    state = ResumableState(models=(resumable.trainable(model), 1))
    state.save(path)
    assert state.models == (model, 1) and b'"models/0/fc1.weight"' not in path.read_bytes()


def test_a_peft_lora_checkpoint_is_about_as_large_as_what_is_trained(path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

    def lora():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=4096, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
        )
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=16, lora_dropout=0.1))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return ResumableState(resumable.trainable(model.train()), torch.optim.AdamW(trained))

    def step(state):
        tokens = torch.randint(4096, (2, 8))
        state.optimizer.zero_grad()
        state.model(input_ids=tokens, labels=tokens).loss.backward()
        state.optimizer.step()

    unbroken, resumed = unbroken_and_resumed(lora, path, step=step)
    assert_same(contents(resumed), contents(unbroken))
    trained = sum(parameter.nbytes for parameter in resumed.optimizer.param_groups[0]["params"])
    assert path.stat().st_size < 1.1 * 3 * trained + 32_000


@pytest.mark.parametrize("register", [resumable.trainable, lambda model: model])
def test_a_save_while_an_adapter_is_merged_resumes_merged(register, path):
    peft = pytest.importorskip("peft")

    def lora():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights=False)
        return ResumableState(register(peft.get_peft_model(Net(), config)))

    state = lora()
    state.model.merge_adapter()
    state.save(path)
    resumed = lora()
    assert resumed.load(path).exact
    for model in state.model, resumed.model:
        model.unmerge_adapter()
    assert_same(resumed.model.state_dict(), state.model.state_dict())
