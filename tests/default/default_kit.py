"""Training a model under a plain wrapper with no option, beside its twin on one device."""

import copy
import random
from typing import NamedTuple

import numpy as np
import torch
from exact_kit import Work
from helpers import ROWS, assert_equal, recorded_warnings, rows
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import dp_patch


class Outcome(NamedTuple):
    net: nn.Module
    on_replicas: int  # how many calls ran there
    report: str
    said: list[str]


def calls_on_replicas(model):
    report = dp_patch.explain(model)
    return report.calls - report._exact_calls


def copy_of(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


def state_of(net):
    """All that a user could look at, short of objects."""
    plain = (torch.Tensor, int, float, str, list, tuple, dict, type(None))
    seen = {
        f"{path}.{name}": value
        for path, module in net.named_modules()
        for name, value in sorted(vars(module).items())
        if not name.startswith("_") and isinstance(value, plain)
    }
    weights = {name: (weight.grad, dict(vars(weight))) for name, weight in net.named_parameters()}
    return copy_of([seen, weights, dict(net.state_dict())])


def _train(make, wrap, sizes, arguments, before_call):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    net = make()
    model, optimizer, seen = wrap(net), torch.optim.SGD(net.parameters(), lr=0.05), []
    for number, size in enumerate(sizes):
        before_call(net, number)
        optimizer.zero_grad()
        given = arguments(size)
        output = model(*given)
        terms = [leaf.sin().mean() for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.requires_grad]
        if terms:
            sum(terms).backward()
            optimizer.step()
        seen.append([copy_of(output), copy.copy(copy_of(given)), state_of(net)])
    return net, [seen, random.random(), np.random.rand(), torch.rand(1)]


def train_like_one_device(devices, make, sizes=(ROWS,) * 5, arguments=lambda size: (rows(size),), before_call=None):
    """Outputs, arguments, gradients, state and generators must be one device's after every call."""
    before_call = before_call or (lambda net, number: None)
    with dp_patch.disabled():
        _, expected = _train(make, lambda net: net, sizes, arguments, before_call)
    with dp_patch.enabled(mode="auto"), recorded_warnings() as said:
        net, got = _train(make, lambda net: nn.DataParallel(net, devices), sizes, arguments, before_call)
        outcome = Outcome(net, calls_on_replicas(net), str(dp_patch.explain(net)), said)
    assert_equal(got, expected)
    return outcome


def assert_shared_out(devices, model, *args):
    with Work() as work:
        model(*args)
    work.assert_shared_by(devices)
