"""Scripts that move weights and gradients in every way. Each takes `wrap`, and returns what its user would see."""

import contextlib
import threading

import pytest
import torch
from helpers import gradients, model_with, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 16
SCRIPTS = {}

in_both_modes = pytest.mark.parametrize("mode", ["replicas", "exact"])


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def stack(layers=8, width=WIDTH):
    return nn.Sequential(*(own for _ in range(layers) for own in (nn.Linear(width, width), nn.Tanh()))).cuda()


def batch(count=12):
    return rows(count, WIDTH)


def no_sync(model):
    return model.no_sync() if isinstance(model, nn.DataParallel) else contextlib.nullcontext()


def backward(model, count=12):
    model(batch(count)).square().sum().backward()


def train(model, step=backward, steps=3):
    """The first exact call shows which weights are needed. Only later ones can send them ahead."""
    net, seen = getattr(model, "module", model), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02)
    for number in range(steps):
        seen += [step(model), list(gradients(net).values())]
        optimizer.step()
        optimizer.zero_grad(set_to_none=number % 2 == 0)
    return seen


@contextlib.contextmanager
def on_new_streams(devices):
    """As a careful program changes streams: each waits for the one that it replaces, and that for it afterwards."""
    pairs = [(torch.cuda.current_stream(device), torch.cuda.Stream(device)) for device in sorted(set(devices))]
    with contextlib.ExitStack() as stack:
        for earlier, new in reversed(pairs):
            new.wait_stream(earlier)
            stack.enter_context(torch.cuda.stream(new))
        yield
    for earlier, new in pairs:
        earlier.wait_stream(new)


@script
def plain_steps(wrap):
    return train(wrap(stack()))


@script
def short_batches(wrap):
    counts = iter([12, 12, 2, 1, 12])
    return train(wrap(stack()), lambda model: backward(model, next(counts)), steps=5)


@script
def tied_weights_and_weight_decay(wrap):
    net = stack()
    net[-2].weight = net[0].weight
    return train(wrap(net), lambda model: (model(batch()).sum() + net[4].weight.square().sum()).backward())


@script
def two_forwards_and_two_backwards(wrap):
    def step(model):
        loss = (model(batch()) * model(batch())).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    return train(wrap(stack()), step)


@script
def branches_in_turn(wrap):
    net = model_with(lambda self, x, name: getattr(self, name)(self.stem(x)), stem=stack(2), a=stack(), b=stack())
    names = iter("aabba")
    return train(wrap(net), lambda model: model(batch(), next(names)).sum().backward(), steps=5)


@script
def sparse_gradients(wrap):
    table = nn.Embedding(WIDTH, WIDTH, sparse=True)
    net = model_with(lambda self, x: self.body(self.table(x.argmax(1))), table=table, body=stack())
    model = wrap(net)
    for _ in range(3):
        backward(model)
    assert table.weight.grad.is_sparse
    return table.weight.grad.to_dense(), gradients(net.body)


@script
def frozen_body(wrap):
    net = stack()
    net[:-8].requires_grad_(False)

    def step(model):
        backward(model)
        backward(model)
        net[2].weight.data.mul_(0.9)

    return train(wrap(net), step)


@script
def accumulation(wrap):
    def step(model):
        with no_sync(model):
            backward(model)
            backward(model)
        backward(model)

    return train(wrap(stack()), step)


@script
def gradient_read_while_a_window_closes(wrap):
    net = stack()

    def step(model):
        with no_sync(model):
            backward(model)
        with net[0].register_forward_hook(lambda layer, args, out: out.register_hook(look) and None):
            backward(model)

    def look(_):
        assert Outside.weight.grad is not None

    class Outside:  # a closure over the weight would see the replica's
        weight = net[-2].weight

    return train(wrap(net), step)


@script
def hooks_on_weights(wrap):
    net, seen = stack(), []
    net[2].weight.register_hook(lambda gradient: gradient / gradient.norm())
    net[8].bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
    return train(wrap(net)), seen


@script
def gradients_by_request(wrap):
    net = stack()
    return train(wrap(net), lambda model: torch.autograd.grad(model(batch()).sum(), [net[0].weight, net[-2].bias]))


@script
def second_derivatives(wrap):
    net = stack()

    def step(model):
        slopes = torch.autograd.grad(model(batch()).square().sum(), list(net.parameters()), create_graph=True)
        (sum(slope.square().sum() for slope in slopes) / 100).backward()

    return train(wrap(net), step)


def _checkpointed(wrap, use_reentrant):
    def forward(self, x):
        return checkpoint(self.b, checkpoint(self.a, self.stem(x), use_reentrant=use_reentrant), use_reentrant=False)

    return train(wrap(model_with(forward, stem=stack(1), a=stack(4), b=stack(4))))


@script
def reentrant_checkpoint(wrap):
    return _checkpointed(wrap, True)


@script
def other_checkpoint(wrap):
    return _checkpointed(wrap, False)


@script
def two_wrappers(wrap):
    return train(nn.Sequential(wrap(stack()), wrap(stack())))


@script
def after_a_backward_that_raised(wrap):
    net = stack()

    def refuse(layer, args, out):
        out.register_hook(lambda _: 1 / 0)

    def step(model):
        with net[2].register_forward_hook(refuse), pytest.raises(ZeroDivisionError):
            backward(model)
        net.zero_grad()
        backward(model)

    return train(wrap(net), step)


@script
def after_a_forward_that_raised(wrap):
    net = stack()

    def step(model):
        backward(model)
        with net[2].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            backward(model)

    return train(wrap(net), step)


@script
def streams_of_the_user(wrap):
    model = wrap(stack())
    with on_new_streams(getattr(model, "device_ids", [0])):
        return [[own.cpu() for own in seen] for seen in train(model)[1::2]]


@script
def window_across_streams(wrap):
    model = wrap(net := stack())
    backward(model)
    with no_sync(model):
        with on_new_streams(getattr(model, "device_ids", [0])):
            backward(model)
        backward(model)
    backward(model)
    return gradients(net)


def in_threads(wrap):
    models, batches, seen = [wrap(stack()) for _ in range(3)], [batch() for _ in range(3)], {}

    def work(number):
        seen[number] = train(models[number], lambda model: model(batches[number]).sum().backward())

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [seen[number] for number in range(3)]
