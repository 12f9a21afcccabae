"""The plugin behind `--sanitize`: torch's stream sanitizer, told on which streams each operator really runs.

With `TORCH_CUDA_SANITIZER`, torch books every operator on the current device's stream. That is wrong for a tensor on
another device, and for a copy between two. So its bookkeeping is kept, and its dispatch mode is replaced.
"""

import collections
import sys

import pytest
import torch
from torch.cuda import _sanitizer  # the import starts the tracing of streams, events and allocations
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dp_patch import _torch

BOOKS = _sanitizer.cuda_sanitizer.dispatch.event_handler
WITHOUT_A_KERNEL = ("aten::empty", "aten::new_empty", "aten::set_", "aten::record_stream", "aten::is_", "aten::_has_")


class Sanitizer(TorchDispatchMode):
    """Like any dispatch mode, it sees this thread and backward. It does not see the threads of replicas."""

    def __init__(self):
        super().__init__()
        self.races = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a spread tensor has no memory; its operators come back with plain tensors
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not (func.is_view or func._schema.name.startswith(WITHOUT_A_KERNEL)):
            uses = [("result", result, True)]
            for argument, value in _sanitizer.zip_arguments(func._schema, args, kwargs):
                uses.append((argument.name, value, bool(argument.alias_info and argument.alias_info.is_write)))
            with torch._C.DisableTorchFunction():
                self._book(func._schema, uses)
        return result

    def _book(self, schema, uses):
        """Each tensor is used on its own device's stream: a copy makes the two streams wait for each other."""
        read = collections.defaultdict(set)
        written = collections.defaultdict(set)
        names = collections.defaultdict(list)
        for name, value, is_written in uses:
            for tensor in filter(_has_gpu_memory, tree_leaves(value)):
                (written if is_written else read)[tensor.device].add(tensor.data_ptr())
                names[tensor.data_ptr()].append(name)
        for device in read.keys() | written.keys():
            stream = torch.cuda.current_stream(device).cuda_stream
            only_read = read[device] - written[device]
            self.races += BOOKS._handle_kernel_launch(stream, only_read, written[device], set(), schema, names)


def _has_gpu_memory(value):
    return isinstance(value, torch.Tensor) and value.is_cuda and value.layout is torch.strided and value.numel() > 0


@pytest.fixture(autouse=True)
def races():
    """The test's races. They fail it at its end, since code under test may catch an error.

    torch's books have no lock, so backward runs on one thread. It uses the same streams there.
    """
    with pytest.MonkeyPatch.context() as patch, Sanitizer() as sanitizer:
        patch.setattr(sys, "tracebacklimit", 16, raising=False)  # each use keeps its stack, most of which is pytest's
        # Under a mode of the program's, the default would keep every call exact.
        modes = _torch.modes_of_the_program
        patch.setattr(_torch, "modes_of_the_program", lambda: [mode for mode in modes() if mode is not sanitizer])
        with torch.autograd.set_multithreading_enabled(False):
            yield sanitizer.races
    assert not sanitizer.races, f"{len(sanitizer.races)} races. The first:\n{sanitizer.races[0]}"
