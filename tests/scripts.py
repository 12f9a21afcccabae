"""The pieces from which tests write their training scripts."""

import contextlib
import threading

import pytest
import torch
from helpers import ROWS, assert_like_one_device, rows
from torch import nn
from torch.nn import parallel

import dp_patch


def on_devices(*counts):
    """Run a test once for each number of devices."""
    cases = [pytest.param(count, marks=pytest.mark.devices(count), id=f"{count} devices") for count in counts]
    return pytest.mark.parametrize("devices", cases, indirect=True)


def each(argument, cases):
    """Run a test once for each value of a dict, named by its key."""
    return pytest.mark.parametrize(argument, cases.values(), ids=list(cases))


def shard_sizes(devices, count=ROWS):
    return [len(shard) for shard in torch.empty(count).chunk(len(devices))]


def train(model, net, sizes=(ROWS, ROWS), shape=()):
    """One SGD step for each batch size. Returns the outputs and the final state."""
    optimizer, outputs = torch.optim.SGD(net.parameters(), lr=0.05), []
    for size in sizes:
        optimizer.zero_grad()
        output = model(rows(size, *shape))
        output.square().mean().backward()
        optimizer.step()
        outputs.append(output.detach())
    return outputs, dict(net.state_dict())


def no_sync(model):
    return model.no_sync() if isinstance(model, nn.DataParallel) else contextlib.nullcontext()


def put(module, name, value):
    """``setattr`` that returns the value, for forwards that are lambdas."""
    setattr(module, name, value)
    return value


@contextlib.contextmanager
def warns_once(*fragments):
    """The block gives exactly one of dp_patch's warnings, with all these fragments in it."""
    with pytest.warns(dp_patch.DataParallelWarning) as caught:
        yield
    messages = [str(warning.message) for warning in caught if warning.category is dp_patch.DataParallelWarning]
    assert len(messages) == 1, messages
    assert all(fragment in messages[0] for fragment in fragments), messages[0]


class OwnForward(nn.DataParallel):
    def forward(self, *inputs, **kwargs):
        inputs, kwargs = self.scatter(inputs, kwargs, self.device_ids)
        replicas = self.replicate(self.module, self.device_ids[: len(inputs)])
        return self.gather(self.parallel_apply(replicas, inputs, kwargs), self.output_device)


class ReplicatesFirst(nn.DataParallel):
    def forward(self, *inputs, **kwargs):
        replicas = self.replicate(self.module, self.device_ids)
        inputs, kwargs = self.scatter(inputs, kwargs, self.device_ids)
        return self.gather(self.parallel_apply(replicas[: len(inputs)], inputs, kwargs), self.output_device)


class KeepsReplicas(nn.DataParallel):
    def replicate(self, module, device_ids):
        self.replicas = super().replicate(module, device_ids)
        return self.replicas


class OwnThreads(nn.DataParallel):
    def parallel_apply(self, replicas, inputs, kwargs):
        outputs, grad = [None] * len(replicas), torch.is_grad_enabled()

        def work(rank):
            with torch.cuda.device(self.device_ids[rank]), torch.set_grad_enabled(grad):
                outputs[rank] = replicas[rank](*inputs[rank], **kwargs[rank])

        threads = [threading.Thread(target=work, args=(rank,)) for rank in range(len(replicas))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return outputs


def by_hand(net, devices):
    def call(*inputs):
        shards = parallel.scatter(inputs, devices)
        replicas = parallel.replicate(net, devices[: len(shards)])
        return parallel.gather(parallel.parallel_apply(replicas, shards), devices[0])

    return call


STYLES = {
    "DataParallel": nn.DataParallel,
    "a new wrapper for each call": lambda net, devices: lambda *inputs: nn.DataParallel(net, devices)(*inputs),
    "data_parallel": lambda net, devices: lambda *inputs: parallel.data_parallel(net, inputs, devices),
    "own forward": OwnForward,
    "replicates first": ReplicatesFirst,
    "keeps its replicas": KeepsReplicas,
    "own threads": OwnThreads,
    "by hand": by_hand,
}
every_style = each("style", STYLES)
# The second does not know its batch when it replicates, and so takes the other way through a call.
main_styles = each("style", {name: STYLES[name] for name in ("DataParallel", "replicates first")})


def assert_like_one_device_in(style, script, devices):
    assert_like_one_device(
        lambda wrap: script(lambda net: style(net, devices) if dp_patch.is_enabled() else net), devices
    )
