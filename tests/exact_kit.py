"""Spreading tensors by public means, and comparing an exact call with one device."""

import collections
import contextlib
import math
import traceback

import torch
from helpers import WIDTH, assert_equal, model_with, rows
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dp_patch
from dp_patch._sharded.tensor import parts_of, uncovered
from dp_patch._transport import fingerprint

_FINGERPRINT = fingerprint._float_product.__code__  # a check of the weights, and none of the model's work
_copy_by_rows = dp_patch.rowwise(torch.clone)


class Runs(nn.Module):
    def forward(self, function, *args):
        return function(*args)


def spread(tensor, axis, devices):
    """A copy of the tensor that is split along this axis."""
    result = nn.DataParallel(Runs(), devices, dim=axis)(_copy_by_rows, tensor)
    assert is_spread(result)
    return result


def is_spread(tensor):
    """Whether its rows lie in parts now. One that has been gathered is neither spread nor plain."""
    return parts_of(uncovered(tensor)) is not None


def is_plain(tensor):
    return type(tensor) is torch.Tensor or isinstance(tensor, nn.Parameter)


def is_simulated(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.is_cpu


class Work(TorchDispatchMode):
    """Counts the multiply-adds of each device, without asking dp_patch."""

    def __init__(self):
        super().__init__()
        self._results = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__module__.startswith("dp_patch") for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunction():  # or simulated devices would take torch's inner calls for the user's
            result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name == "mm" and any(frame.f_code is _FINGERPRINT for frame, _ in traceback.walk_stack(None)):
            return result
        if name in ("mm", "bmm", "addmm", "baddbmm", "linear", "matmul", "_grouped_mm"):
            self._results.append((result, result.numel() * args["add" in name].shape[-1]))
        elif name == "convolution":
            self._results.append((result, result.numel() * math.prod(args[1].shape[1:])))
        return result

    def assert_shared_by(self, devices):
        by_device = collections.Counter()
        for result, amount in self._results:  # only now, since simulated devices do not show below the dispatcher
            by_device[result.device.index] += amount
        even = by_device.total() / len(devices)
        busiest = max((amount / devices.count(device) for device, amount in by_device.items()), default=0)
        assert even and busiest <= 1.15 * even, f"work by device: {dict(by_device)}"


def assert_exact(script, devices, *, shared=True, **options):
    """`script(wrap)` returns the same in exact mode as on one device, and every device had its share of the work."""
    torch.manual_seed(0)
    expected = script(lambda module, **_: module)
    wrappers = []

    def wrap(module, **own):
        wrappers.append(nn.DataParallel(module, **{"device_ids": devices, **own}))
        return wrappers[-1]

    torch.manual_seed(0)
    with dp_patch.enabled(mode="exact", **options):
        with Work() if shared else contextlib.nullcontext() as work:
            got = script(wrap)
        assert_equal(got, expected)
        if shared and len(set(devices)) > 1:
            work.assert_shared_by(devices)
        elif shared:  # one GPU stands in for all, so only dp_patch can tell the parts apart
            shares = dp_patch.explain(wrappers[-1]).shares
            assert len(shares) > 1 and all(shares), shares
    return dp_patch.explain(wrappers[-1])


def with_head(forward, **attributes):
    """A model with `layer`, and a `head` that takes its output."""
    return model_with(forward, head=nn.Linear(WIDTH, WIDTH), **attributes)


def own_gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def one_step(forward, **attributes):
    """A script that runs this forward and a backward, and returns the output, the gradients and the state."""

    def script(wrap):
        model = with_head(forward, **attributes)
        output = wrap(model)(rows())
        output.square().sum().backward()
        return output, own_gradients(model), dict(model.state_dict())

    return script


def no_sync(call):
    return call.no_sync() if isinstance(call, nn.DataParallel) else contextlib.nullcontext()


def devices_seen_by(layer):
    """A set that gains the index of every device on which `layer` computes rows, as a replica or in an exact call."""
    seen = set()

    def note(rows):
        seen.add(rows.device.index)

    layer.register_forward_hook(lambda layer, inputs, out: (dp_patch.rowwise(note) if is_spread(out) else note)(out))
    return seen
