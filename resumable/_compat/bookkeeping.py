"""What other packages keep for themselves. It changes as they run, and is no part of a run's state."""

from __future__ import annotations

import sys

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.data import dataloader as _dataloader

from . import Private
from .optimizers import TRANSIENT

# Whatever these define is a handle: a logger, writer, progress bar, file, lock, thread, or a runtime's own machinery.
HANDLE_PACKAGES = frozenset(
    {
        *("_io", "_thread", "asyncio", "concurrent", "io", "logging", "queue", "socket", "threading", "weakref"),
        *("aim", "clearml", "comet_ml", "dvclive", "mlflow", "neptune", "swanlab", "trackio", "visdom", "wandb"),
        *("tensorboard", "tensorboardX", "matplotlib", "pygame", "loguru", "structlog", "absl.logging", "codecarbon"),
        *("seaborn", "plotly", "bokeh", "sqlalchemy", "alembic"),
        *("alive_progress", "fastprogress", "progressbar", "rich", "tqdm", "click", "typer", "submitit", "psutil"),
        *("IPython", "ipykernel", "ipywidgets", "_pytest", "filelock", "fsspec", "h5py", "lmdb", "zarr"),
        *("boto3", "botocore", "httpx", "huggingface_hub", "requests", "urllib3", "yaml", "jinja2"),
        *("torch._C", "torch._dynamo", "torch._functorch", "torch._inductor", "torch._ops", "torch.fx", "torch.jit"),
        *("torch.autograd", "torch.amp.autocast_mode", "torch.cuda.graphs", "torch.cuda.streams", "torch.profiler"),
        *("torch.distributed", "torch.utils.hooks", "torch.utils.tensorboard", "torch.utils.weak", "triton"),
        *("accelerate.hooks", "accelerate.state", "accelerate.tracking", "transformers.utils.output_capturing"),
        *(f"{package}.loggers" for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning")),
        *("sentence_transformers.model_card", "sentence_transformers.base.model_card"),
        "resumable",
    }
)
PLOT_SETTINGS = ("matplotlib", "rcParams")
OF_THE_DISPLAY = ("backend", "interactive")  # How those of its keys begin that the first figure sets.
# The globals of these only make up names, or compile code.
_NAMING_PACKAGES = (
    *("datasets.fingerprint", "joblib", "sympy", "attr", "networkx.utils.decorators"),
    *("numba", "llvmlite", "omegaconf.grammar", "hydra.grammar", "antlr4"),
)
_RUNTIME_PREFIXES = tuple(f"{package}." for package in (*HANDLE_PACKAGES, *_NAMING_PACKAGES, "torch", "numpy"))
# How the variables of the environment begin that change no step of a process which is running.
IDLE_ENVIRONMENT = (
    "PYTHONHASHSEED",
    "TOKENIZERS_PARALLELISM",
    "PL_GLOBAL_SEED",
    "PL_SEED_WORKERS",
    "WANDB_",
    "MLFLOW_",
)
# The objects of these are tables, images and tokenizers, which are replaced rather than changed in place.
READ_ONLY_PACKAGES = frozenset(
    {
        *("pandas", "polars", "pyarrow", "datasets.table", "datasets.info", "datasets.features", "PIL", "cv2"),
        *("tokenizers", "sentencepiece", "tiktoken", "_tiktoken", "regex", "_regex", "pydantic_core", "safetensors"),
        *("nltk.tokenize", "nltk.redos"),
    }
)
# So are the objects that these define in C, apart from their tensors, arrays and generators.
NUMERIC_PACKAGES = frozenset({"numpy", "scipy", "sklearn", "torch"})

# A module's tables. What they hold is named as an attribute of the module.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Hooks are kept under numbers that differ from one process to the next, so only their order counts.
HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *("_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)
# Gradient checkpointing in transformers and PEFT adds one of these whenever it is turned on, as TRL does at each step.
RUNTIME_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")
_MODULE = {
    *(vars(nn.Module()).keys() - {*MODULE_TABLES, *HOOK_TABLES, "_non_persistent_buffers_set", "training"}),
    *("_compiled_call_impl", "_is_hf_initialized", "_output_capturing_hooks_installed", "_loss_function"),
    *("_torchdynamo_force_dynamic", "torchdynamo_force_dynamic", "_is_fsdp_managed_module", "_fsdp_use_orig_params"),
}
_OPTIMIZER = {
    *TRANSIENT,
    *("step", "grad_scale", "found_inf", "_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured"),
    *(f"_optimizer_{call}_{when}_hooks" for call in ("state_dict", "load_state_dict") for when in ("pre", "post")),
}
_BY_CLASS: dict[type, set[str]] = {
    nn.Module: _MODULE,
    nn.RNNBase: {"_flat_weights", "_flat_weight_refs"},
    LazyModuleMixin: {"_initialize_hook", "_load_hook", "_forward_pre_hooks", "__class__"},
    Optimizer: _OPTIMIZER,
    LRScheduler: set(TRANSIENT),
    DataLoader: {"_iterator", "_IterableDataset_len_called"},
}
# By the package that defines a base of the class.
_CACHES = {
    "torchmetrics.metric": {"_computed", "_forward_cache", "_cache", "_is_synced"},
    "sentence_transformers.": {"_similarity", "_similarity_pairwise", "_similarity_fn_name"},
}

loader_iterator_class = Private("torch", "_BaseDataLoaderIter")
LOADER_ITERATOR: type = loader_iterator_class(_dataloader)


def bookkeeping_of(cls: type) -> frozenset[str]:
    """The attributes of this class's objects that the walk passes over."""
    names = {name for base, some in _BY_CLASS.items() if issubclass(cls, base) for name in some}
    modules = [str(base.__module__) for base in cls.__mro__]
    caches = (some for package, some in _CACHES.items() if any(module.startswith(package) for module in modules))
    return frozenset(names.union(*caches))


def is_runtime(module: str) -> bool:
    """Whether all that this module keeps in its globals is its own machinery, or is saved in another way."""
    return module.partition(".")[0] in sys.stdlib_module_names or f"{module}.".startswith(_RUNTIME_PREFIXES)


def is_trainer(cls: type) -> bool:
    """One of transformers. It is no handle, although our plug-in may be among its bases."""
    return any((base.__module__, base.__name__) == ("transformers.trainer", "Trainer") for base in cls.__mro__)
