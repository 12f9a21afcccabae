"""Finding the unchanged weights takes few kernels and little reading, and leaves each copy aligned as it was."""

import contextlib
import threading

import pytest
import torch
from helpers import FEATURES, model_with, rows
from scripts import each
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import dp_patch


class Kernels(TorchDispatchMode):
    """Those that the calling thread starts, and the bytes that they read."""

    count = read = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.count += 1
            self.read += sum(own.nbytes for own in tree_flatten(args)[0] if isinstance(own, torch.Tensor))
        return operator(*args, **kwargs or {})


def of_many_shapes():
    weights = [torch.randn(300 + size, 100) for size in range(100)] + [torch.randn(1201, 1001) for _ in range(2)]
    return model_with(lambda self, x: x, weights=nn.ParameterList(weights))


def multiplies_bytes():
    with contextlib.suppress(RuntimeError):
        square = torch.ones(32, 32, dtype=torch.int8).cuda()
        return torch._int_mm(square, square.t()) is not None
    return False


def test_a_hundred_shapes_take_few_kernels_and_at_most_two_passes(patched):
    net = of_many_shapes()
    model, x = nn.DataParallel(net, patched), rows()
    with dp_patch.enabled(mode="replicas", broadcast="changed"):
        model(x), model(x)
        with Kernels() as kernels:
            model(x)
    assert 0 < kernels.count < 50 * len(patched)
    if multiplies_bytes():
        assert 1 < kernels.read / len(patched) / sum(weight.nbytes for weight in net.parameters()) < 2


@pytest.mark.parametrize("entry", [0, 600_000, -1])
def test_one_bit_of_a_large_weight_sends_that_weight_alone(patched, entry):
    net = of_many_shapes()
    model, x, weight = nn.DataParallel(net, patched), rows(), net.weights[-2]
    with dp_patch.enabled(mode="replicas", broadcast="changed"):
        model(x)
        before = dp_patch.explain(net).bytes_sent
        weight.data.view(-1).view(torch.int32)[entry].add_(1)
        model(x)
    assert dp_patch.explain(net).bytes_sent - before == weight.nbytes * (len(patched) - 1)


@pytest.mark.distinct_devices
@each("mode", {"replicas": "replicas", "exact": "exact"})
def test_a_copy_keeps_its_alignment_whatever_travels_with_it(patched, mode):
    seen = {}

    @dp_patch.rowwise
    def note(x, *weights):
        seen[x.device] = [weight.storage_offset() * weight.element_size() % 16 for weight in weights]
        return x

    weights = nn.ParameterList(torch.randn(size) for size in (1, 2, 3, 5, 7))
    weights[1].requires_grad_(False)
    net = model_with(lambda self, x: note(self.layer(x), *self.weights), weights=weights)
    model, offsets = nn.DataParallel(net, patched), []
    for broadcast, changed in [("always", 0), ("always", 0), ("changed", 0), ("changed", 2), ("changed", 4)]:
        weights[changed].data.add_(1)
        with dp_patch.enabled(mode=mode, broadcast=broadcast):
            model(rows())
        offsets.append(dict(seen))
    assert len(seen) == len(patched)
    assert offsets == offsets[:1] * len(offsets)


def test_another_model_runs_while_one_waits_for_its_fingerprints(patched):
    waiting, other = (nn.DataParallel(nn.Linear(FEATURES, 2).cuda(), patched) for _ in range(2))
    x, outputs = rows(), []

    class RunsTheOther(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.stack.default:  # just before the fingerprints are read
                thread = threading.Thread(target=lambda: outputs.append(other(x)))
                thread.start()
                thread.join(timeout=30)
                outputs.append(thread.is_alive())
            return operator(*args, **kwargs or {})

    with waiting.no_sync():
        waiting(x)
        with RunsTheOther():
            waiting(x)
    assert outputs[1] is False


def test_weights_that_stop_changing_one_by_one_keep_no_outdated_buckets_alive(simulation):
    net = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12))).cuda()
    model, x = nn.DataParallel(net), rows(4, 64)
    with dp_patch.enabled(mode="replicas", broadcast="changed"), torch.no_grad():
        for settled in range(12):
            for weight in net[settled:].parameters():
                weight.add_(0.01)
            torch.testing.assert_close(model(x), net(x))
        assert torch.cuda.memory_allocated(1) < 2.5 * sum(weight.nbytes for weight in net.parameters())
