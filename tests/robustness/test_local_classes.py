"""A search over settings defines its classes and functions anew in each trial. They close over that trial's model."""

import dataclasses
import gc
import weakref

import pytest
import torch
from helpers import FEATURES, WIDTH, rows
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import dp_patch


def a_module_class(body, run):
    class Net(nn.Sequential):
        def forward(self, x):
            return body(x) if model is self else super().forward(x)

    model = Net(body)
    run(model, rows())


def classes_of_arguments_and_outputs(body, run):
    @dataclasses.dataclass
    class Box:
        value: torch.Tensor

        def owner(self):
            return model

    class Net(nn.Sequential):
        def forward(self, x, box):
            self.last = Box(self[0](x))
            return self.last.value + box.value

    model = Net(body)
    run(model, rows(), Box(1.0))


def an_autograd_function(body, run):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2 if model else x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    class Net(nn.Sequential):
        def forward(self, x):
            return Double.apply(self[0](x))

    model = Net(body)
    run(model, rows())


def a_tensor_subclass(body, run):
    class Tagged(torch.Tensor):
        def owner(self):
            return body

    run(body, rows().as_subclass(Tagged))


def a_parameter_subclass(body, run):
    class Tagged(nn.Parameter):
        def owner(self):
            return body

    body.weight = Tagged(body.weight.detach())
    run(body, rows())


def a_hook(body, run):
    body.register_forward_hook(lambda module, args, output: output * len(body.weight))
    run(body, rows())


def a_mode(body, run):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return body and func(*args, **(kwargs or {}))

    with Watching():
        run(body, rows())


def declared_and_checkpointed_code(body, run):
    halve = dp_patch.rowwise(lambda x: x / 2 if model else x)

    @dp_patch.rowwise
    class Layer(nn.Tanh):
        def owner(self):
            return model

    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(lambda x: model and halve(self[1](self[0](x))), x, use_reentrant=False)

    model = Net(body, Layer())
    run(model, rows())


TRIALS = [
    a_module_class,
    classes_of_arguments_and_outputs,
    an_autograd_function,
    a_tensor_subclass,
    a_parameter_subclass,
    a_hook,
    a_mode,
    declared_and_checkpointed_code,
]


@pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")
@pytest.mark.parametrize("way", ["auto", "exact", "replicas", "devices"])
@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.slow
def test_the_model_of_a_finished_trial_is_freed(devices, trial, way):
    def run(model, *args):
        for _ in range(3):
            (model if way == "devices" else nn.DataParallel(model, devices))(*args).sum().backward()

    with dp_patch.enabled(**{"devices": devices} if way == "devices" else {"mode": way}):
        body = nn.Linear(FEATURES, WIDTH).cuda()
        trial(body, run)
        left = weakref.ref(body)
        del body
        gc.collect()
        assert left() is None
