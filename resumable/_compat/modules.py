"""The insides of `nn.Module` and of tensors."""

from . import Private

# Unlike the public iterators, these tables keep Nones and repeats.
children_of = Private("torch", "_modules")
parameters_of = Private("torch", "_parameters")
buffers_of = Private("torch", "_buffers")
non_persistent_names = Private("torch", "_non_persistent_buffers_set")
load_method = Private("torch", "_load_from_state_dict")
load_pre_hooks = Private("torch", "_load_state_dict_pre_hooks")
load_post_hooks = Private("torch", "_load_state_dict_post_hooks")
forward_pre_hooks = Private("torch", "_forward_pre_hooks")
pruned_name = Private("torch", "_tensor_name")
has_rebuilt_buckets = Private("torch", "_has_rebuilt_buckets")

write_count = Private("torch", "_version")
storage_id = Private("torch", "_cdata")
raw_indices = Private("torch", "_indices")
raw_values = Private("torch", "_values")
make_per_tensor_quantized = Private("torch", "_make_per_tensor_quantized_tensor")
make_per_channel_quantized = Private("torch", "_make_per_channel_quantized_tensor")
view_base = Private("torch", "_base")

FABRIC_WRAPPER = "_FabricModule"
FABRIC_ORIGINAL = "_original_module"  # Fabric keeps the module there, and again beside it in its DDP.

USE_MARK = "_resumable_use"  # Our own attribute on a gradient.


def is_compiler_mark(attribute: str) -> bool:
    """`torch.compile` leaves notes on the tensors that it has seen."""
    return attribute.startswith(("_dynamo", "_has_dynamo", "_inductor"))
