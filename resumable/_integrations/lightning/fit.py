"""One call of `Trainer.fit`, and its entries."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from resumable import LoadReport

from ..interface import Earlier, PluginState, RandomState, is_bulky, random_state
from . import feed, files, objects, private
from .feed import Course, courses_of
from .hooks import replaced
from .loop import Loop
from .packages import package_of
from .stored import numbered
from .watch import Watch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_SETTINGS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "limit_train_batches")


class BeforeStop(NamedTuple):
    """The run as it was before the validation or the epoch's end that a stop has added."""

    state: Earlier
    shared: dict[str, Any]  # What our part says of all ranks.
    own: dict[str, Any]  # What it says of this one.


class Fit:
    """It outlives the call, since a checkpoint may be saved afterwards."""

    def __init__(self, trainer: Trainer, options: Mapping[str, Any], ignore: Collection[str]) -> None:
        self.trainer, self.loop, self.state = trainer, Loop(trainer), PluginState(options, ignore)
        self.watch = Watch(self.loop, self.state, self._data_attributes)
        self.loop.turns.around = self.watch.around
        self.report = LoadReport(found=False, exact=False)
        self.settings = {name: getattr(trainer, name) for name in _SETTINGS}
        self.settings["gradient_clip_algorithm"] = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
        self.unloaded: dict[str, Any] | None = None  # The checkpoint, from when Lightning reads it until it is loaded.
        self.accident: str | None = None  # What would be causing a save now, at a moment that nobody chose.
        self.before_stop: BeforeStop | None = None
        # What `train_dataloader` may have gone by when it was last called: the generators, and changed attributes.
        self.loaders_origin: tuple[RandomState, Any] | None = None
        self.objects: dict[str, Any] = {}  # The callbacks and the datamodule whose state dicts bear on the training.
        self._has_tuned = self._has_logged = False
        self._courses: dict[str, Course] = {}
        self._settings_at_start: dict[str, Any] | None = None  # None until the strategy has been set up.

    def follow(self, patches: ExitStack) -> None:
        """Patch the trainer's parts until `patches` is closed."""
        strategy, loop = self.trainer.strategy, self.loop.fit
        set_up, set_up_data, start = strategy.setup, private.SETUP_DATA(loop), private.ON_RUN_START(loop)

        def setup(trainer: Trainer) -> None:
            set_up(trainer)
            self._take_baseline()

        def on_run_start() -> None:
            if self._has_tuned and not self.is_tuning:  # Lightning 2.5.0 would go on with the tuner's last pass.
                feed.start_over(loop)
            self._has_tuned = self.is_tuning
            start()
            self._register_unless_tuning()
            self.state.settle()
            self.watch.begin()

        patches.enter_context(replaced(strategy, "setup", setup))
        patches.enter_context(replaced(loop, private.SETUP_DATA.name, lambda: self._build_loaders(set_up_data)))
        patches.enter_context(replaced(loop, private.ON_RUN_START.name, on_run_start))
        patches.callback(self.watch.job.close)
        patches.callback(self._log_report)
        self.loop.follow(patches)
        files.follow(self.trainer, self.loop.turns, patches)

    def _take_baseline(self) -> None:
        """The code has built all by now. The sanity check and `on_train_start` count as training."""
        users = objects.users_objects(self.trainer)
        self.objects = objects.with_own_state(self.trainer, users)
        self._settings_at_start = objects.trainer_settings(self.trainer)
        objects.claim(self.state, self.trainer, users)
        self.register(loaders=False)
        self.state.watch(users)
        self.state.leave_out(lambda: objects.file_names(self.trainer))
        self.watch.epoch_start.filled.take_baseline()

    def changed_settings(self) -> dict[str, Any]:
        """Those of the trainer that a hook has assigned."""
        return objects.differing(self._settings_at_start or {}, objects.trainer_settings(self.trainer))

    def _build_loaders(self, set_up_data: Callable[[], None]) -> None:
        trainer, loop = self.trainer, self.loop.fit
        may_build = not feed.loaders_of(loop) or trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        origin = (random_state(), self._data_attributes()) if may_build else None
        fetcher, process = private.FETCHER(loop), trainer.strategy.process_dataloader
        with replaced(trainer.strategy, "process_dataloader", lambda each: feed.for_training(process(each), trainer)):
            set_up_data()
        if private.FETCHER(loop) is not fetcher:
            self.loaders_origin = origin
            feed.hide_feeds(loop)
            self._register_unless_tuning()

    @property
    def is_tuning(self) -> bool:
        """Whether the loop is running inside a hook, as the tuner has it do, with a scheduler of its own."""
        return self.loop.turns.running is not None

    def _register_unless_tuning(self) -> None:
        if not self.is_tuning:
            self.register()

    def _data_attributes(self) -> dict[str, Any] | None:
        """What has changed in the datamodule, in the module apart from its layers, and in callbacks' small parts."""
        if self._settings_at_start is None:
            return None
        layers = (f"model/{name}" for name, _ in self.trainer.lightning_module.named_children())
        attributes = objects.attributes(self.trainer).items()
        bulky = (name for name, value in attributes if name.startswith("callbacks/") and is_bulky(value))
        return self.state.changed_attributes(["optimizer*", "scheduler*", *layers, *bulky])

    def go_on_training(self) -> None:
        """A batch begins, so no stop is under way."""
        self.before_stop, self.loop.extra_hooks, self.loop.batch_end_arguments = None, [], (None, None)
        self.watch.job.begin_step()
        self._note_surprises()
        self._log_report()

    def _log_report(self) -> None:
        """Not at the load, since the first batch may yet show that the data differs."""
        if self.report.found and not self._has_logged:
            self._has_logged = True
            package_of(self.trainer).utilities.rank_zero_info(str(self.report))

    def courses(self) -> dict[str, Course]:
        """By entry name. They are kept after the fit, when the loop has the user's loaders back."""
        self._courses = numbered("loader", courses_of(self.trainer.fit_loop)) or self._courses
        return self._courses

    def global_batch_size(self) -> int | None:
        """The samples of one optimizer step, over all devices. None if a loader does not say."""
        sizes = [getattr(course.original, "batch_size", None) for course in self.courses().values()]
        if not sizes or not all(isinstance(size, int) for size in sizes):
            return None
        replicas = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        return sum(filter(None, sizes)) * replicas * self.settings["accumulate_grad_batches"]

    def schedules(self) -> dict[str, str]:
        """By entry name, when Lightning steps each scheduler and what that acts on. No state dict holds this."""
        optimizers = {id(each): name for name, each in numbered("optimizer", self.trainer.optimizers).items()}

        def describe(config: Any) -> str:
            target = optimizers.get(id(getattr(config.scheduler, "optimizer", None)), "an optimizer that is not in use")
            return f"interval {config.interval} and frequency {config.frequency} on {target}"

        return numbered("scheduler", [describe(config) for config in self.trainer.lr_scheduler_configs])

    def _note_surprises(self) -> None:
        """Whether the data repeats its order shows only once batches are read."""
        found = [change for name, course in self._courses.items() for change in course.surprises(name)]
        if new := [change for change in found if change not in self.report.changes]:
            self.report = LoadReport(self.report.found, False, [*self.report.changes, *new])

    def end(self) -> None:
        for course in self.courses().values():
            course.end_workers()
        self.loop.end()
        self.register()

    def register(self, *, loaders: bool = True, **others: Any) -> None:
        """Callbacks add optimizers and replace schedulers, and loaders are built anew, so this is repeated."""
        if self._settings_at_start is None:  # `configure_optimizers` has asked for the loaders.
            return
        trainer = self.trainer
        in_module = {id(parameter) for parameter in trainer.lightning_module.parameters()}
        trained = [p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]]
        entries = {
            "model": trainer.strategy.model,
            "step": trainer.global_step,
            **numbered("parameter", [parameter for parameter in trained if id(parameter) not in in_module]),
            **numbered("optimizer", trainer.optimizers),
            **numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs]),
            **others,
            **{name: course.loader for name, course in self.courses().items() if loaders and not course.obstacle},
        }
        self.state.hold(entries)
