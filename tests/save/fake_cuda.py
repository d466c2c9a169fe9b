"""A stand-in for CUDA's streams, with tensors that live on the CPU and say that they do not.

As on a GPU, an operation is only queued. Here it runs as late as CUDA allows: when something waits for it.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import torch

DEVICE = torch.device("cuda:0")


class Stream:
    def __init__(self, device=None):
        self.queue, self.done = [], 0

    def run(self, end):
        while self.done < end:
            self.done += 1
            with torch._C.DisableTorchFunctionSubclass():
                self.queue[self.done - 1]()

    def synchronize(self):
        self.run(len(self.queue))

    def record_event(self):
        return self, len(self.queue)

    def wait_event(self, event):
        self.queue.append(lambda: event[0].run(event[1]))


class Cuda:
    """What the library uses of `torch.cuda`."""

    Stream = Stream

    def __init__(self):
        self.training, self.pinned, self._local = Stream(), {}, threading.local()
        self.refuses_to_pin = False

    def check_launch(self):
        """CUDA keeps the last error of each host thread, and torch raises it after that thread's next kernel."""
        if vars(self._local).pop("error", None):
            raise RuntimeError("CUDA error: out of memory")

    def current_stream(self, device=None):
        return getattr(self._local, "stream", self.training)

    @contextmanager
    def stream(self, stream):
        self._local.stream = stream
        yield
        del self._local.stream

    def set_device(self, device):
        assert threading.current_thread() is not threading.main_thread()

    def cudart(self):
        def register(address, size, flags):
            if self.refuses_to_pin:
                self._local.error = 2
                return 2
            self.pinned[address] = size
            return 0

        return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=self.pinned.pop)


class OnGpu(torch.Tensor):
    cuda_: Cuda
    is_cuda, is_cpu, device = True, False, DEVICE

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs, stream, name = kwargs or {}, cls.cuda_.current_stream(), function.__name__
        if name in ("add_", "sum", "stack"):
            cls.cuda_.check_launch()
        if name == "copy_" and cls.cuda_.refuses_to_pin:  # A copy to pageable memory returns when it is done.
            stream.synchronize()
        elif name == "copy_":
            pinned = any(0 <= args[0].data_ptr() - start < size for start, size in cls.cuda_.pinned.items())
            assert pinned and kwargs["non_blocking"], "this copy would block the host"
            stream.queue.append(lambda: args[0].copy_(args[1]))
            return args[0]
        if name == "add_":
            torch.autograd.graph.increment_version(args[0])  # As it is queued, not as it runs.
            stream.queue.append(lambda: args[0].data.add_(*args[1:]))
            return args[0]
        if name in ("sum", "stack"):
            result = super().__torch_function__(function, types, args, kwargs).fill_(-1)
            stream.queue.append(lambda: result.copy_(function(*args, **kwargs)))
            return result
        if name == "tolist":
            stream.synchronize()
        return super().__torch_function__(function, types, args, kwargs)
