import weakref

import torch
from torch import nn

from resumable._compat.swapping import is_swappable, swap_contents


def test_a_tensor_keeps_its_identity_and_its_hooks():
    parameter, seen = nn.Parameter(torch.empty(2, device="meta")), []
    reference = weakref.ref(parameter)
    parameter.register_hook(lambda grad: grad * 3)
    parameter.register_post_accumulate_grad_hook(lambda done: seen.append(done.grad.tolist()))
    swap_contents(parameter, torch.ones(2, requires_grad=True))
    parameter.sum().backward()
    assert reference() is parameter and type(parameter) is nn.Parameter and seen == [[3, 3]]


def test_a_view_stands_in_the_way():
    tensor = torch.empty(2, device="meta")
    view = tensor[:1]
    assert not is_swappable(tensor) and is_swappable(view)
