"""A lost value is harmless only if all its uses are seen to feed logs."""

import textwrap

import pytest

from resumable._tools.rehearse.mentions import Identifier
from resumable._tools.rehearse.source import Source

SCRIPT = """\
step, history, curves = 0, [], {{"loss": []}}
shown = tqdm(loader, initial=step)
class Meter:
    def update(self, value, n=1):
        self.sum += value * n
        self.mean = self.sum / n
def adopt(weight, at, threshold=40):
    if at < threshold:
        weight = 0.0
    return weight
def adjust(optimizer, at):
    for group in optimizer.param_groups:
        group["lr"] = 0.1 / (1 + at // 99)
def tell(at, value):
    if at % 10:
        return
    print(at, value)
def tick(value, at):
    return value.sum(), at + 1
def other(step):
    return step * 2
for x in shown:
    loss = model(x).sum() * other(3)
{}
    loss.backward()
    step += 1
    mean = loss.item() / step
    loss = mean * 100
    print(loss)
"""
HARMLESS = [
    "print(f'{step:5d}', math.log(step)); logger.info('%d', step)",
    "writer.add_scalar('loss', loss, step); wandb.log({'step': step})",
    "shown.update(step - shown.n); shown.n = step",
    "path = os.path.join(out, 'at-{}'.format(step)); os.makedirs(path); torch.save(model, f'{path}/a.pt')",
    "with open(f'{step}.json', 'w') as file: json.dump({}, file)",
    "state = {'step': step, 'net': model}; state['net'].zero_grad(); torch.save(state, path)",
    "if step % 10 == 0 and step > 50: speed = 1 / dt; print(speed); torch.save(model.state_dict(), path)",
    "history.append((step, loss)); curves['loss'].append(step); plt.plot(history)",
    "meter.update(step); print(meter.mean)",
    "tell(step, loss)",
    "loss, step = tick(loss, step)",
    "print(adopt(1.0, step))",
    "def log_norm(net): print(max(p.norm() for p in net.parameters()))\nif step % 40 == 0: log_norm(model)",
]
USED = [
    "loss = loss + adopt(1.0, step) * penalty",
    "loss = loss + adopt(1.0, at=step) * penalty",
    "loss = loss * (2 if (step := step + 1) > 40 else 1)",
    "is_late = step > 40\nif is_late: loss = loss * 2",
    "if step % 16 == 0: loss = loss + penalty",
    "loss = loss * math.log(step // 99 + 2)",
    "weight.data.add_(step // 99)",
    "adjust(optimizer, step)",
    "loss = model(x, step)",
    "model.dropout.p = step // 99",
    "library.anneal(step)",
    "if step % 40 == 0: save_image(torch.randn(2, 4), path)",
    "def log_samples(): writer.add_image('a', np.random.rand(3))\nif step % 40 == 0: log_samples()",
    "net = Net()\nif step % 40 == 0: print(net(x).item())",
    "def plot(net): plt.plot(net(x))\ndef report(): plot(model)\nif step % 40 == 0: report()",
    "step > 40 and model.eval()",
    "if step > 40: break",
    "if step % 99 == 0: continue",
    "for _ in range(step // 99): optimizer.step()",
    "history.append(step); loss = loss * len(history)",
    "meter.update(step); scheduler.step(meter.mean)",
    "loss = loss + np.load(f'shard{step // 99}.npy')",
    "class Net:\n    def forward(self, x): return x * (step > 40)",
    "scheduler = LambdaLR(optimizer, lambda _: step < 40); scheduler.step()",
]


@pytest.mark.parametrize("lines", HARMLESS + USED)
def test_a_count_is_followed_to_all_that_it_feeds(lines, tmp_path):
    (file := tmp_path / "train.py").write_text(SCRIPT.format(textwrap.indent(lines, "    ")))
    assert Source([str(file)]).is_used(Identifier("step", str(file), [1])) == (lines in USED)
