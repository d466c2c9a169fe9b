import lightning.pytorch as pl
import pytest
from lightning.pytorch.loops import _FitLoop

from resumable import UnsupportedError
from resumable._integrations.lightning import private

from ..lightning.jobs import fit, silence


@pytest.fixture(autouse=True)
def _quiet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    silence()


def test_every_name_is_where_it_is_looked_for():
    trainer = fit(max_steps=1)
    loop, module = trainer.fit_loop, trainer.lightning_module
    epochs, connector = private.EPOCH_LOOP(loop), private.LOGGER_CONNECTOR(trainer)
    shared = "RUN RESET ON_RUN_START RESTARTING END_RESTART"
    names = [
        (loop, f"{shared} EPOCH_LOOP EPOCH_PROGRESS SETUP_DATA FETCHER LOADERS_EPOCH LOAD_STATE COMBINED_LOADER"),
        (loop, "MAY_STOP ON_RUN_END ON_ADVANCE_START ADVANCE ON_ADVANCE_END"),
        (epochs, f"{shared} ON_ADVANCE_END RESULTS VALIDATION_LOOP BATCH_PROGRESS LOGGED_STEPS"),
        (epochs, "BATCHES_ARE_DONE VALIDATION_IS_DUE UPDATE_SCHEDULERS"),
        (private.VALIDATION_LOOP(epochs), f"{shared} RESULTS COMBINED_LOADER"),
        (trainer, "LOGGER_CONNECTOR ACCELERATOR_CONNECTOR"),
        (private.ACCELERATOR_CONNECTOR(trainer), "ENVIRONMENT"),
        (connector, "CALLBACK_METRICS IN_FIRST_BATCH ON_BATCH_END LOG_STEP ON_EPOCH_END LOG_EPOCH"),
        (connector, "LOGGED_METRICS PROGRESS_BAR_METRICS"),
        (module, "CURRENT_HOOK"),
        (private.RESULTS(epochs)["training_step.train_loss"], "LOG_ARGUMENTS WAS_RESET STEP_VALUE TOTAL WEIGHT"),
        (pl.strategies.ModelParallelStrategy(), "SAVES_SHARDS"),
        (pl.callbacks.ModelPruning("l1_unstructured"), "ORIGINAL_LAYERS"),
        (module.mean, "UPDATE_COUNT"),
    ]
    found = {name: getattr(private, name)(owner) for owner, some in names for name in some.split()}
    assert found.keys() == {name for name, value in vars(private).items() if isinstance(value, private.Private)}


def test_a_name_that_has_moved_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(_FitLoop, "on_advance_end")
    with pytest.raises(UnsupportedError, match=f"lightning {pl.__version__} has no _FitLoop.on_advance_end"):
        fit()
