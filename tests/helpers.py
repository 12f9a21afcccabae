"""Small models, and the comparison with one device that most tests make."""

import contextlib
import sys
import warnings

import torch
from torch import nn

import dp_patch

ROWS, FEATURES, WIDTH = 20, 3, 9  # no shard of ROWS rows is as long as a feature axis


def model_with(forward, **attributes):
    """A module of a new class on device 0, with this `forward`, a linear `layer` and these attributes."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.layer = nn.Linear(FEATURES, WIDTH)
    for name, value in attributes.items():
        setattr(model, name, value)
    return model.cuda()


def rows(count=ROWS, *shape):
    """A random batch on device 0. It is drawn on the host, so that every run of a script sees the same."""
    return torch.randn(count, *(shape or (FEATURES,))).cuda()


def gradients(model):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def assert_equal(got, expected, exact=False, where="result"):
    if isinstance(expected, torch.Tensor):
        assert isinstance(got, torch.Tensor), f"{where}: {got!r} is not a tensor"
        assert got.device == expected.device, f"{where}: on {got.device}, not {expected.device}"
        tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-4, "atol": 1e-5}
        got, expected = got.detach().cpu(), expected.detach().cpu()
        torch.testing.assert_close(got, expected, **tolerance, msg=lambda message: f"{where}: {message}")
    elif isinstance(expected, dict):
        assert list(got) == list(expected), f"{where}: keys {list(got)} are not {list(expected)}"
        for key in expected:
            assert_equal(got[key], expected[key], exact, f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert type(got) is type(expected) and len(got) == len(expected), f"{where}: {got!r} is not like {expected!r}"
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_equal(*pair, exact, f"{where}[{index}]")
    else:
        assert got == expected, f"{where}: {got!r} is not {expected!r}"


def _run(script, wrap, scope):
    torch.manual_seed(0)
    with scope:
        return script(wrap)


def _wrapper(devices):
    return lambda module, **options: nn.DataParallel(module, **{"device_ids": devices, **options})


def assert_like_one_device(script, devices, mode="replicas", **options):
    """`script(wrap)` returns the same under dp_patch as when `wrap` does nothing."""
    expected = _run(script, lambda module, **options: module, dp_patch.disabled())
    assert_equal(_run(script, _wrapper(devices), dp_patch.enabled(mode=mode, **options)), expected)


def assert_like_stock(script, devices, exact=True):
    """`script(wrap)` returns the same on replicas as under stock DataParallel."""
    expected = _run(script, _wrapper(devices), dp_patch.disabled())
    assert_equal(_run(script, _wrapper(devices), dp_patch.enabled(mode="replicas")), expected, exact)


def python_calls(function):
    """On this thread, which does all of dp_patch's bookkeeping."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(events)


@contextlib.contextmanager
def recorded_warnings():
    """Yields a list that holds the messages of dp_patch's warnings once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is dp_patch.DataParallelWarning]
