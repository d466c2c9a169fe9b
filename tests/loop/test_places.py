"""The place: every way of writing loops, killed at every step."""

import pytest

from resumable import UnsupportedError

from .scripts import assert_same_result, assert_survives_every_kill, start

SHAPES = {
    "a validation with the weights put aside by a context manager": """
        import contextlib

        @contextlib.contextmanager
        def halved():
            kept = copy.deepcopy(model.state_dict())
            model.load_state_dict({name: weight / 2 for name, weight in kept.items()})
            yield
            model.load_state_dict(kept)

        for epoch in loop(range(2), RUN):
            learn()
            with halved():
                for x in loop(data.split(6)):
                    tick()
    """,
    "a result that waits in the statement which trains": """
        @torch.no_grad()
        def evaluate():
            return model(data).sum().item()

        def train():
            for x in loop(data.split(4)):
                learn(x)

        for epoch in loop(range(3), RUN):
            log.append((evaluate(), train()))
    """,
    "such a result after another loop, and from the second of two calls": """
        def train():
            for x in loop(data.split(4)):
                learn(x)

        for epoch in loop(range(2), RUN):
            train()
            log.append((model[0](data).sum().item(), train()))
    """,
    "a loop that has ended and left a variable as it was at the start": """
        def train():
            for x in loop(data.split(6)):
                learn(x)
            return 2

        misses = 0
        for epoch in loop(range(3), RUN):
            for x in loop(data.split(6)):
                misses = 0
            misses += train()
            log.append(misses)
    """,
    "a prefetcher that starts as it is made": """
        class Ahead:
            def __init__(self, loader):
                self.batches = iter(loader)
                self.ready = next(self.batches)

            def __iter__(self):
                while self.ready is not None:
                    batch, self.ready = self.ready, next(self.batches, None)
                    yield batch

        loader = DataLoader(data, 4, shuffle=True)
        for epoch in loop(range(2), RUN):
            for x in loop(Ahead(loader)):
                learn(x)
    """,
    "a result on its way into a list that the epoch has made": """
        def train():
            for x in loop(data.split(6)):
                loss = learn(x)
            for x in loop(data.split(6)):
                tick()
            return loss

        stats = {}
        for epoch in loop(range(2), RUN):
            losses, stats["losses"] = [], []
            for client in range(2):
                losses.append(train())
            stats["losses"].append(train())
            log.append([*losses, *stats["losses"]])
    """,
    "totals that are zeroed in place between two loops": """
        sums, count = torch.zeros(2), np.zeros(1)
        for epoch in loop(range(2), RUN):
            for x in loop(data.split(6)):
                sums += torch.tensor([learn(x), 1.0])
                count += 1
            log.append(sums[0].item() / sums[1].item() / count.item())
            sums.zero_(), count.fill(0)
            for x in loop(data.split(6)):
                tick()
    """,
    "a function that each epoch makes for its inner loop": """
        for epoch in loop(range(2), RUN):
            weight = lambda step: 1 / (1 + step + epoch)
            for step in loop(range(2)):
                learn(weight=weight(step))
    """,
    "steps, with a batch fetched ahead": """
        count, batch = 0, torch.randn(4, 2)
        for _ in loop(itertools.count(), RUN):
            optimizer.param_groups[0]["lr"] = 0.1 / (count + 1)
            learn(batch)
            batch = torch.randn(4, 2)
            count += 1
            if count == 4:
                break
        log.append(count)
    """,
    "epochs in functions": """
        def train(loader):
            total = 0.0
            for i, x in enumerate(loop(loader)):
                total += learn(x, 1 / (i + 1))
            return total

        def main():
            loader, best = DataLoader(data, 4, shuffle=True), None
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=3)
            for epoch in loop(range(2), RUN):
                scheduler.step()
                total = train(loader)
                best = min(total, best or total)
            log.append((epoch, best))

        main()
    """,
    "inner loops in a row, whose totals are divided": """
        class Meter:
            def __init__(self):
                self.sum = self.count = 0

        def validate(loader):
            meter, outputs = Meter(), []
            model.eval()
            for x in loop(loader):
                tick()
                outputs.append(model(x).detach())
                meter.sum, meter.count = meter.sum + outputs[-1].sum().item(), meter.count + 1
            return meter.sum / meter.count + torch.cat(outputs).mean().item()

        training, held_out = DataLoader(data, 6, shuffle=True), DataLoader(data, 6)
        for epoch in loop(range(2), RUN):
            model.train()
            total = seen = 0
            for x in loop(training):
                total, seen = total + learn(x), seen + 1
            log.append(total / seen)
            log.append(validate(held_out) + validate(training))
    """,
    "a validation now and then, by a counter in an object": """
        class Trainer:
            def __init__(self):
                self.step, self.loader = 0, DataLoader(data, 3, shuffle=True)

            def fit(self):
                for batch in loop(self.loader, RUN):
                    self.step += 1
                    learn(batch)
                    if self.step % 2 == 0:
                        for x in loop(data.split(6)):
                            tick()
                            log.append(model(x + batch.sum()).sum().item())

        Trainer().fit()
    """,
    "branches that are drawn, and an unwrapped loop between": """
        tasks = [1, 2]
        for epoch in loop(range(2), RUN):
            task = tasks.pop(0)
            for repeat in range(2):
                if random.random() < 0.8:
                    for indices in loop(torch.randperm(12).split(6)):
                        learn(data[indices], task)
                else:
                    for k in loop(range(np.random.randint(1, 3))):
                        learn(weight=repeat + k)
    """,
    "break, continue, else and return": """
        def search():
            for i in loop(range(5)):
                if learn() and i == 1:
                    return "found"
            return "not found"

        loader = DataLoader(data, 3, shuffle=True)
        for epoch in loop(range(2), RUN):
            for i, x in loop(enumerate(loader)):
                if i == 0:
                    continue
                learn(x)
                if i == 1:
                    break
            for j in loop(range(2)):
                learn()
                if epoch:
                    break
            else:
                log.append("no break")
            log.append(search())
            for k in loop(range(1)):
                learn()
    """,
    "three levels": """
        for epoch in loop(range(1, 3), RUN):
            for x in loop(DataLoader(data * epoch, 6, shuffle=True)):
                noise = torch.randn(2)
                for half in loop(x.split(3)):
                    learn(half + noise)
    """,
    "data that each epoch computes from the model": """
        for round in loop(range(2), RUN):
            with torch.no_grad():
                rollout = data * model(data)
                sizes = (rollout.sum(1) > rollout.sum(1).mean()).sum().item()
            for (x,) in loop(DataLoader(TensorDataset(rollout), 6, shuffle=True)):
                learn(x)
            for x, y in zip(loop(rollout.split(6)), rollout.split(6)):
                learn(x + y)
            for k in loop(range(sizes, sizes + 2)):
                learn(weight=k / 10)
    """,
    "a scheduler and a closure that each epoch makes": """
        def train(epoch):
            calls = 0
            def count():
                nonlocal calls
                calls += 1
                return calls
            warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / (epoch + 4))
            for i in loop(range(3)):
                learn(weight=1 / count())
                warmup.step()

        for epoch in loop(range(2), RUN):
            train(epoch)
    """,
    "an optimizer and a copy that training makes": """
        best = None
        for epoch in loop(range(3), RUN):
            if epoch == 1:
                optimizer = torch.optim.Adam(model.parameters(), 0.01)
            for i in loop(range(2)):
                learn()
            best = best or copy.deepcopy(model)
        log.append(best[0].weight)
    """,
    "folds, each with a model and a loader of its own": """
        def fit(rows):
            net = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout())
            adam, loader = torch.optim.Adam(net.parameters()), DataLoader(rows, 4, shuffle=True)
            decay = torch.optim.lr_scheduler.LambdaLR(adam, lambda epoch: 0.5**epoch)
            for epoch in loop(range(2)):
                for x in loop(loader):
                    tick()
                    net(x).exp().mean().backward()
                    adam.step()
                    adam.zero_grad()
                decay.step()
            return net[0].weight.detach()

        for fold in loop(range(2), RUN):
            log.append(fit(data.roll(fold * 4, 0)[:8]))
    """,
    "layers that are unfrozen": """
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[2].parameters(), 0.01)
        for epoch in loop(range(3), RUN):
            if epoch == 1:
                model[0].requires_grad_(True)
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})
            for i in loop(range(2)):
                learn()
    """,
    "accumulated gradients, and names that the state has too": """
        step, rng, metrics, config = 0, np.random.default_rng(0), {}, {"scale": 1.0}
        for epoch in loop(range(2), RUN):
            for x in loop(data.split(4)):
                tick()
                (model(x) * rng.random() * config["scale"]).mean().backward()
                step, config["scale"] = step + 1, config["scale"] * 0.9
                if step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            metrics[epoch] = step
        log.append(metrics)
    """,
    "a generator that shuffles and draws": """
        dice, order = np.random.default_rng(1), np.arange(12)
        def batches(rows):
            dice.shuffle(order)
            for start in range(0, 12, 4):
                yield rows[order[start : start + 4]] + torch.randn(2) * random.random()

        for epoch in loop(range(2), RUN):
            for x in loop(batches(data * model[0].bias[0].item())):
                learn(x.mul_(2))
    """,
    "a prefetcher": """
        class Prefetcher:
            def __init__(self, loader):
                self.loader, self.passes = loader, 0

            def __iter__(self):
                self.passes += 1
                self.batches = iter(self.loader)
                self.ahead = next(self.batches)
                return self

            def __next__(self):
                batch, self.ahead = self.ahead, next(self.batches, None)
                if batch is None:
                    raise StopIteration
                return batch / self.passes

        loader = Prefetcher(DataLoader(data, 4, shuffle=True))
        for epoch in loop(range(2), RUN):
            for x in loop(loader):
                learn(x)
    """,
    "a generator that cycles a loader": """
        def cycle(loader):
            while True:
                yield from loader

        for step, x in loop(zip(range(7), cycle(DataLoader(data, 4, shuffle=True))), RUN):
            learn(x, 1 / (step + 1))
    """,
    "an endless loader, taken with next and in slices": """
        batches = resumable.ResumableLoader(DataLoader(data, 5, shuffle=True)).forever()
        for epoch in loop(range(2), RUN):
            for _, x in loop(zip(range(2), batches)):
                learn(x + next(batches).sum())
    """,
    "a loop inside a generator of the script": """
        def paired(iterable):
            count, held = 0, []
            for item in iterable:
                held.append(item)
                if len(held) == 2:
                    count += 1
                    yield count, torch.cat(held)
                    held = []

        loader = DataLoader(data, 3, shuffle=True)
        for epoch in loop(range(2), RUN):
            for count, x in paired(loop(loader)):
                learn(x, count)
    """,
    "sums and comprehensions over an inner loop": """
        loader = DataLoader(data, 6, shuffle=True)
        for epoch in loop(range(3), RUN):
            log.append([learn(x) for x in loop(loader)])
            log.append(sum(model(x).sum().item() for x in loop(loader)))
    """,
    "two outer loops, with a folder each": """
        for epoch in loop(range(2), RUN):
            first = learn()
        optimizer = torch.optim.Adam(model.parameters(), first / 100)
        for epoch in loop(range(3), tick.folder + "/second", **tick.options):
            learn()
    """,
    "two outer loops, with one folder": """
        for epoch in loop(range(2), RUN):
            first = learn()
        optimizer = torch.optim.Adam(model.parameters(), first / 100)
        for epoch in loop(range(3), RUN):
            learn()
    """,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.sampled(4)
def test_a_script_survives_a_kill_at_every_step(shape, tmp_path):
    assert_survives_every_kill(SHAPES[shape], tmp_path)


def test_an_unwrapped_loop_that_gives_other_items_at_the_resume_is_named(tmp_path):
    script = """
        for epoch in loop(range(1), RUN):
            for weight in model[0].bias.tolist()[:1]:
                for x in loop(data.split(4)):
                    learn(x, weight)
    """
    start(script, tmp_path, kill_at=2)
    resumed = start(script, tmp_path)
    assert not resumed.report.exact
    assert "gives another weight than when saved; wrap its iterable" in resumed.said


def test_a_resume_after_the_first_epochs_last_batch_does_not_upset_the_scheduler(tmp_path):
    script = """
        import warnings
        warnings.filterwarnings("error", "Detected call of")
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for epoch in loop(range(1), RUN):
            for x in loop(data.split(6)):
                learn(x)
            scheduler.step()
            tick()
    """
    start(script, tmp_path, kill_at=3)
    assert start(script, tmp_path).report.exact


SPELLINGS = [
    "enumerate(loop(XS), 5)",
    "loop(enumerate(XS, 5))",
    "zip(loop(XS), 'abc')",
    "zip(range(10, 20), loop(XS))",
    "zip(range(2), loop(XS))",
    "loop(zip(itertools.count(3), XS))",
    "loop(zip(XS, XS2))",
    "tqdm(loop(XS), file=sink)",
    "loop(tqdm(XS, file=sink))",
    "enumerate(tqdm(loop(XS), file=sink))",
    "tqdm(enumerate(loop(XS)), file=sink)",
    "loop(enumerate(tqdm(XS, file=sink)))",
    "enumerate(zip(map(str, loop(XS)), enumerate([7, 8, 9])))",
]
BARS = "import io\nfrom tqdm.auto import tqdm\nsink = io.StringIO()\n"


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.sampled(2)
def test_wrappers_around_an_inner_loop_or_inside_it(spelling, tmp_path):
    script = f"""{BARS}
XS, XS2 = DataLoader(data, 4, shuffle=True), DataLoader(-data, 4, shuffle=True)
for epoch in loop(range(2), RUN):
    for item in {spelling}:
        log.append((str(item), learn()))
"""
    assert_survives_every_kill(script, tmp_path, stride=2)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.sampled(2)
def test_wrappers_of_the_outermost_loop_give_the_values_that_they_give_without_it(spelling, tmp_path):
    before, _, inside = spelling.partition("loop(")
    end = next(at for at in range(len(inside)) if inside[: at + 1].count(")") > inside[: at + 1].count("("))
    script = BARS + "XS, XS2 = [4, 5, 6], (1, 2, 3)\nfor item in {}:\n    tick()\n    log.append(item)\n"
    unbroken = assert_survives_every_kill(script.format(f"{before}loop({inside[:end]}, RUN{inside[end:]}"), tmp_path)
    assert_same_result(unbroken, start(script.format(f"{before}({inside}"), tmp_path))


@pytest.mark.parametrize("spelling", ["tqdm(loop(range(5), RUN), file=sink)", "loop(tqdm(range(5), file=sink), RUN)"])
def test_a_bar_goes_on_where_it_was(spelling, tmp_path):
    script = f"{BARS}for i in {spelling}:\n    tick()\n"
    start(script, tmp_path, kill_at=4)
    assert "5/5" in start(script, tmp_path).names["sink"].getvalue()


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("for x in itertools.islice(loop(loader), 2): learn()", r"loop\(islice\(\.\.\.\)\)"),
        ("for x in zip(loop(loader), loop(loader)): learn()", r"loop\(zip\(\.\.\.\)\)"),
        ("for x in zip(loop(loader), loader): learn()", r"loop\(zip\(\.\.\.\)\)"),
        ("for x in enumerate(y for y in loop(loader)): learn()", r"loop\(enumerate\(\.\.\.\)\)"),
        ("learn(next(iter(loop(loader))))", r"forever\(\)"),
    ],
)
def test_a_spelling_that_cannot_resume_is_refused_with_one_that_can(statement, advice, tmp_path):
    script = f"loader = DataLoader(data, 4)\nfor epoch in loop(range(2), RUN):\n    {statement}"
    with pytest.raises(UnsupportedError, match=advice):
        start(script, tmp_path, kill_at=1)


def test_a_comprehension_that_trains_is_refused_as_the_outermost_loop(tmp_path):
    with pytest.raises(UnsupportedError, match="appends to a list"):
        start("losses = [learn() for epoch in loop(range(2), RUN)]", tmp_path, kill_at=1)


def test_a_folder_on_the_inner_loop_alone_is_refused_before_an_epoch_is_skipped(tmp_path):
    script = "for epoch in range(2):\n    for x in loop(data.split(6), RUN):\n        learn(x)"
    with pytest.raises(UnsupportedError, match="give the folder to the outermost loop"):
        start(script, tmp_path)


FOLDS = """
def train(rows):
    net = nn.Linear(2, 1)
    own = torch.optim.SGD(net.parameters(), 0.1)
    for epoch in loop(range(2), RUN):
        net(rows).sum().backward()
        own.step()
"""


@pytest.mark.parametrize(
    "calls",
    [
        "__name__ = '__main__'\nfor seed in range(2): train(data)",
        "for fold in data.split(6): torch.manual_seed(0); train(fold)",
        "__name__ = '__main__'; train(data); train(data)",
    ],
)
def test_a_second_run_in_one_folder_is_refused_rather_than_given_the_first_ones_weights(calls, tmp_path):
    with pytest.raises(UnsupportedError, match="give each a folder of its own"):
        start(FOLDS + calls, tmp_path)


@pytest.mark.parametrize(
    "calls",
    [
        "__name__ = '__main__'\nfor _ in range(2): torch.manual_seed(0); train(data)",
        "for seed in range(2): train(data)",
    ],
)
def test_but_not_the_same_run_again_or_a_test_of_it(calls, tmp_path):
    assert start(FOLDS + calls, tmp_path).report.exact


LENGTHENED = {
    "range": "for epoch in loop(range({}), RUN):\n    for x in loop(data.split(6)):\n        learn(x)",
    "list": "for weight in loop([0.5, 0.4, 0.3, 0.2][:{}], RUN):\n    learn(weight=weight)",
    "break last": "for step in loop(itertools.count(1), RUN):\n    learn()\n    if step == {}:\n        break",
    "break first": "for i, x in enumerate(loop(DataLoader(data), RUN)):\n    if i >= {}:\n        break\n    learn(x)",
    "return": "def main(n):\n    for i in loop(range(9), RUN):\n        learn()\n        if i > n: return\nmain({})",
}


@pytest.mark.parametrize("shape", LENGTHENED)
def test_a_finished_run_goes_on_once_it_is_lengthened(shape, tmp_path):
    short, long = LENGTHENED[shape].format(2), LENGTHENED[shape].format(4)
    first = start(short, tmp_path / "a", every_steps=100)
    assert not start(short, tmp_path / "a").ticks
    second, unbroken = start(long, tmp_path / "a"), start(long, tmp_path / "b")
    assert second.report.exact and first.ticks + second.ticks == unbroken.ticks
    assert_same_result(second, unbroken)


def test_a_range_with_another_start_goes_on_at_the_next_number(tmp_path):
    script = "for epoch in loop(range({}, 5), RUN):\n    tick()\n    log.append(epoch)"
    start(script.format(0), tmp_path, kill_at=4)
    assert start(script.format(2), tmp_path).names["log"] == [0, 1, 2, 3, 4]


def test_an_early_stop_stays_in_force_with_a_longer_range(tmp_path):
    script = "for epoch in loop(range({}), RUN):\n    loss = learn()\n    if loss < 100:\n        break"
    start(script.format(3), tmp_path)
    assert not start(script.format(9), tmp_path).ticks


def test_a_shorter_range_restores_the_state_and_runs_nothing(tmp_path):
    script = "for epoch in loop(range({}), RUN):\n    for i in loop(range(2)):\n        log.append(learn())"
    start(script.format(4), tmp_path, kill_at=6)
    again = start(script.format(2), tmp_path)
    assert (again.ticks, len(again.names["log"])) == (0, 5)
