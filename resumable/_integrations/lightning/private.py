"""Lightning's loops and its logged values, which no hook reaches.

The loops are instances of private classes, so their names are listed here even where they have no underscore.
"""

from __future__ import annotations

from functools import partial

from ..._compat import Private

_private = partial(Private, "lightning")

# Of `trainer.fit_loop`.
EPOCH_LOOP = _private("epoch_loop")
EPOCH_PROGRESS = _private("epoch_progress")
LOAD_STATE = _private("load_state_dict")
FETCHER = _private("_data_fetcher")
LOADERS_EPOCH = _private("_last_train_dl_reload_epoch")
MAY_STOP = _private("_can_stop_early")
ON_RUN_END = _private("on_run_end")
ON_ADVANCE_START = _private("on_advance_start")

# Of its epoch loop.
VALIDATION_LOOP = _private("val_loop")
BATCH_PROGRESS = _private("batch_progress")
LOGGED_STEPS = _private("_batches_that_stepped")
BATCHES_ARE_DONE = _private("_num_ready_batches_reached")
VALIDATION_IS_DUE = _private("_should_check_val_fx")
UPDATE_SCHEDULERS = _private("update_lr_schedulers")

# Of more than one loop.
SETUP_DATA = _private("setup_data")
RUN = _private("run")
RESET = _private("reset")
ON_RUN_START = _private("on_run_start")
ADVANCE = _private("advance")
ON_ADVANCE_END = _private("on_advance_end")
RESTARTING = _private("_restarting")
END_RESTART = _private("on_iteration_done")
RESULTS = _private("_results")
COMBINED_LOADER = _private("_combined_loader")

# Of the trainer, and of its connectors.
ACCELERATOR_CONNECTOR = _private("_accelerator_connector")
ENVIRONMENT = _private("cluster_environment")
LOGGER_CONNECTOR = _private("_logger_connector")
CALLBACK_METRICS = _private("_callback_metrics")
LOGGED_METRICS = _private("_logged_metrics")
PROGRESS_BAR_METRICS = _private("_progress_bar_metrics")
IN_FIRST_BATCH = _private("_first_loop_iter")
ON_BATCH_END = _private("on_batch_end")
LOG_STEP = _private("update_train_step_metrics")
ON_EPOCH_END = _private("on_epoch_end")
LOG_EPOCH = _private("update_train_epoch_metrics")

# Of a `LightningModule`: the hook under whose name `self.log` files a value.
CURRENT_HOOK = _private("_current_fx_name")

# What it notes on a module, a metric or a datamodule, and no run depends on. A name that has moved does no harm here.
MODULE_NOTES = (
    *(CURRENT_HOOK.name, "_metric_attributes", "_param_requires_grad_state", "_compiler_ctx", "_example_input_array"),
    *("_device", "_dtype", "_device_mesh", "_hparams_initial"),
)

# Of a logged value.
LOG_ARGUMENTS = _private("meta")
WAS_RESET = _private("has_reset")
STEP_VALUE = _private("_forward_cache")
TOTAL = _private("value")
WEIGHT = _private("cumulated_batch_size")

UPDATE_COUNT = Private("torchmetrics", "_update_count")

ORIGINAL_LAYERS = _private("_original_layers")  # Of a `ModelPruning`.
SAVES_SHARDS = _private("_save_distributed_checkpoint")  # Of a `ModelParallelStrategy`.
