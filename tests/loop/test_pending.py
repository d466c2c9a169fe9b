"""A statement that holds values while it calls the function with the inner loop. A resume computes those again."""

import pytest

from .scripts import assert_same_result, start

SCRIPT = """
class Meter:
    __module__ = "__main__"
    rate = 0.5

    def read(self):
        return model[0].weight.sum().item()

def train(*_):
    for x in loop(data.split(3)):
        loss = learn(x)
        model.count += 1
    return loss / len(data)

def warm_up_and_read():
    for x in loop(()):
        pass
    return meter.read()

def warm_up():
    total = 1.5
    for x in loop(()):
        total += x
    return total / len(data)

def report(first):
    log.append((first, train()))

def keep(*values, **named):
    log.append([*values, *named.values()])

meter, w, model.count, total, best, history = Meter(), model[0].weight, 0, 0.0, 9.0, {"loss": []}
for epoch in loop(range(2), RUN):
    STATEMENT
log += [total, history]
"""

WAIT = [
    "log.append([model(data).sum().item(), train()])",
    "log.append(meter.read() + train())",
    "keep(w.norm().item(), train())",
    "keep((w * 2).data, train())",
    "keep(w.tolist()[0][0], train())",
    "keep(f'{w[0, 0]:.9f}', train())",
    "keep(str(w), train())",
    "keep(meter.read() if epoch else 0, train())",
    "keep([float(row[0].data) for row in w], train())",
    "keep([(train(), meter.read()) for _ in range(1)])",
    "keep(a=meter.read(), b=train())",
    "first = meter.read(); keep(first, train())",
    "first = [meter.read()]; keep(first, train())",
    "total += meter.read(); total += train()",
    "best = min(best, meter.read()); keep(best, train())",
    "meter.last = meter.read(); keep(meter.last, train())",
    "history['last'] = meter.read(); history['last'] += train()",
    "report(meter.read())",
    "keep(warm_up_and_read(), train())",
    "if model.count > 4: total = 7.0\n    total += train()",
]
GO_ON = [
    "meter.last = meter.read(); log.append(train())",
    "log.append(('{}'.format(epoch), len(data), train(meter.read())))",
    "if meter.read() < 100: log.append(train())",
    "keep(train(model, data, torch.device('cpu')))",
    "keep(f'epoch {epoch + 1:03d}', str(torch.device('cpu')), meter.rate, data.shape[0], train())",
    "total += train()",
    "total = 0.0; total += train()",
    "keep(model.count, w, train())",
    "history['loss'].append(train())",
    "keep({'epoch': epoch, 'loss': train()})",
    "report(epoch)",
    "keep(warm_up(), train())",
    "with torch.enable_grad():\n        for _ in range(1): total += train()",
    "try: 1 / 0\n    except ZeroDivisionError: keep(epoch, train())",
]


@pytest.mark.parametrize(
    "statement", [*WAIT[::2], *(pytest.param(one, marks=pytest.mark.slow) for one in WAIT[1::2]), *GO_ON]
)
@pytest.mark.sampled(2)
def test_a_save_waits_unless_all_that_the_statement_holds_will_come_out_the_same(statement, tmp_path, caplog):
    script = SCRIPT.replace("STATEMENT", statement)
    start(script, tmp_path / "a", kill_at=7, every_steps=2)
    assert caplog.text.count("saves wait") == (statement in WAIT)
    resumed = start(script, tmp_path / "a", every_steps=100)
    assert_same_result(resumed, start(script, tmp_path / "b", every_steps=100))
    assert resumed.report.exact and resumed.ticks == (4 if statement in WAIT else 2)


def test_a_number_that_only_the_repeat_changes_is_named(tmp_path):
    script = SCRIPT.replace("meter, w,", "sums = [Meter().read()]\nmeter, w,").replace(
        "STATEMENT",
        """if meter.read() != sums[epoch]: meter.rate = meter.read()
    keep(meter.rate, train())
    sums.append(meter.read())""",
    )
    start(script, tmp_path, kill_at=7)
    resumed = start(script, tmp_path)
    assert not resumed.report.exact and "meter.rate" in resumed.warnings[0]


def test_a_star_import_holds_no_save_up(tmp_path, caplog):
    start("from bisect import *" + SCRIPT.replace("STATEMENT", "train()"), tmp_path)
    assert "saves wait" not in caplog.text
