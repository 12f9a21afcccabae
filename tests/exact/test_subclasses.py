"""Batches of a tensor subclass are shared out, and keep their class and their metadata."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, own_gradients, with_head
from helpers import assert_equal, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch


class Scan(torch.Tensor):
    """Hands its whole `__dict__` on to each result, and lists the operators that it has been through."""

    history = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        source = next((arg for arg in args if isinstance(arg, Scan)), None)
        if isinstance(result, Scan) and source is not None and func.__name__ in ("linear", "relu", "add", "add_"):
            result.__dict__ = dict(vars(source), history=(*source.history, func.__name__))
        return result

    def doubled(self):
        return self * 2


class Rebuilt(torch.Tensor):
    """Wraps each result by a constructor that is native code."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return torch._C._TensorBase.as_subclass(result, cls) if isinstance(result, torch.Tensor) else result


class Hidden(torch.Tensor):
    """Runs each operator where no mode can see it."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            return result.as_subclass(cls) if isinstance(result, torch.Tensor) else result


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2


def scan():
    x = rows().as_subclass(Scan)
    x.patient = "anonymous"
    return x


def described(tensor):
    return isinstance(tensor, Scan), dict(vars(tensor)), tensor.detach().as_subclass(torch.Tensor)


STEPS = {
    "nothing": lambda self, h: h,
    "an activation": lambda self, h: F.relu(h),
    "an edit in place": lambda self, h: h.add_(1),
    "a method of its own": lambda self, h: h.doubled(),
    "views": lambda self, h: h.view(len(h), 3, 3).transpose(1, 2).flatten(1),
    "several results": lambda self, h: torch.cat(h.chunk(3, 1)[::-1], 1) + h.max(1, keepdim=True).values,
    "a mean over the batch": lambda self, h: h - h.mean(0),
    "a branch of plain tensors": lambda self, h: h + self.head(torch.ones(h.shape, device=h.device)),
    "an operator without a rule": lambda self, h: torch.special.bessel_j0(h.detach()) + h,
    "batch norm": lambda self, h: F.batch_norm(h.tanh(), None, None, training=True),  # else the bias gets only rounding
    "a function": lambda self, h: Cube.apply(h),
    "a rowwise function": lambda self, h: dp_patch.rowwise(torch.tanh)(h),
    "a checkpoint": lambda self, h: checkpoint(self.head, h, use_reentrant=False),
    "a reentrant checkpoint": lambda self, h: checkpoint(self.head, h, use_reentrant=True),
    "its own type": lambda self, h: h + torch.ones(h.shape, device=h.device).as_subclass(type(h)),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_subclass_sees_every_operator_and_the_work_is_shared_out(devices, step):
    def script(wrap):
        model = with_head(lambda self, x: self.head(step(self, self.layer(x))))
        output = wrap(model)(scan())
        output.square().sum().backward()
        return described(output), own_gradients(model)

    assert_exact(script, devices)


def test_nothing_is_gathered_for_a_subclass(exact):
    model = nn.DataParallel(with_head(lambda self, x: self.head(F.dropout(self.layer(x).relu()))), exact)
    assert isinstance(model(scan()), Scan) and not dp_patch.explain(model).gathers


def test_gradients_and_hooks_reach_a_spread_instance(devices):
    def script(wrap):
        x, seen = scan().requires_grad_(), []
        output = wrap(with_head(lambda self, x: self.head(self.layer(x))))(x)
        output.retain_grad()
        output.register_hook(lambda gradient: seen.append(gradient.sum()))
        (gradient,) = torch.autograd.grad(output.square().sum(), output, retain_graph=True)
        output.tanh().sum().backward()
        return [tensor.as_subclass(torch.Tensor) for tensor in (gradient, x.grad, seen[-1])]

    assert_exact(script, devices)


def test_it_is_saved_and_copied_in_its_own_class(exact):
    with torch.no_grad():
        output = nn.DataParallel(with_head(lambda self, x: self.layer(x)), exact)(scan())
    file = io.BytesIO()
    torch.save(output, file)
    assert b"dp_patch" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(loaded) is Scan
    assert_equal(described(loaded), described(output))
    assert_equal(described(copy.copy(output)), described(output))


def test_it_goes_on_working_after_disable(devices):
    def script(wrap):
        model = with_head(lambda self, x: self.head(self.layer(x)))
        output = wrap(model)(scan())
        with dp_patch.disabled():
            (output + 1).square().sum().backward()
            return described(output + 1), own_gradients(model)

    assert_exact(script, devices)


@pytest.mark.parametrize("kind", [Rebuilt, Hidden])
@pytest.mark.parametrize("meets_spread_first", [False, True])
def test_a_subclass_that_needs_real_tensors_gets_them(devices, kind, meets_spread_first):
    kind = type(kind.__name__, (kind,), {})  # of which nothing is known yet

    def forward(self, x, plain):
        return self.head(x.mean(1, keepdim=True) * self.layer(plain) if meets_spread_first else self.layer(x))

    def script(wrap):
        model = with_head(forward)
        output = wrap(model)(rows().as_subclass(kind), rows())
        output.as_subclass(torch.Tensor).square().sum().backward()
        return type(output) is kind, output.as_subclass(torch.Tensor), own_gradients(model)

    assert_exact(script, devices, shared=False)
