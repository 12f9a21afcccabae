"""Another library may patch the same functions, before or after us, and may undo that in any order."""

import contextlib
import functools
import sys

import pytest
import torch
import wrapt
from helpers import assert_equal, rows
from robustness_kit import Stateful, assert_next_call_is_correct, twin_of
from torch import nn

import dp_patch

DATA_PARALLEL = sys.modules["torch.nn.parallel.data_parallel"]
TARGETS = {
    "forward": (nn.DataParallel, "forward"),
    "replicate method": (nn.DataParallel, "replicate"),
    "parallel_apply method": (nn.DataParallel, "parallel_apply"),
    "replicate": (DATA_PARALLEL, "replicate"),
    "parallel_apply": (DATA_PARALLEL, "parallel_apply"),
    "scatter_kwargs": (DATA_PARALLEL, "scatter_kwargs"),
}


def by_closure(original, calls):
    def traced(*args, **kwargs):
        calls.append(None)
        return original(*args, **kwargs)

    return traced


def by_functools(original, calls):
    return functools.wraps(original)(by_closure(original, calls))


def by_wrapt(original, calls):
    def traced(wrapped, instance, args, kwargs):
        calls.append(None)
        return wrapped(*args, **kwargs)

    return wrapt.FunctionWrapper(original, traced)


@contextlib.contextmanager
def tracer(owner, name, style):
    original, calls = vars(owner)[name], []
    setattr(owner, name, style(original, calls))
    try:
        yield calls
    finally:
        setattr(owner, name, original)


@pytest.fixture(params=TARGETS)
def target(request, devices):
    owner, name = TARGETS[request.param]
    original = vars(owner)[name]
    yield owner, name
    dp_patch.disable()
    setattr(owner, name, original)


@pytest.fixture(params=[by_closure, by_functools, by_wrapt])
def style(request):
    return request.param


def assert_patched(devices):
    net = Stateful().cuda()
    model, twin = nn.DataParallel(net, devices), twin_of(net)
    for _ in range(2):
        assert_next_call_is_correct(model, twin)


def assert_stock(devices):
    net = Stateful().cuda()
    nn.DataParallel(net, devices)(rows())
    assert net.calls == 0


def test_a_patch_from_before_ours_runs_and_survives_disable(devices, target, style):
    owner, name = target
    with tracer(owner, name, style) as calls:
        theirs = vars(owner)[name]
        with dp_patch.enabled():
            assert_patched(devices)
        assert len(calls) == 2
        assert vars(owner)[name] is theirs
        assert_stock(devices)


@pytest.mark.slow
def test_a_patch_from_after_ours_runs_and_survives_disable(devices, target, style):
    dp_patch.enable()
    with tracer(*target, style) as calls:
        assert_patched(devices)
        dp_patch.disable()
        assert_stock(devices)
        dp_patch.enable()
        assert_patched(devices)
        assert len(calls) == 5
        dp_patch.disable()
    assert_stock(devices)  # although they have put our wrapper back
    with dp_patch.enabled():
        assert_patched(devices)


def test_enable_recovers_after_an_earlier_patcher_has_restored_torch_over_us(devices, target):
    owner, name = target
    original = vars(owner)[name]
    with tracer(owner, name, by_closure):
        dp_patch.enable()
    dp_patch.disable()
    assert vars(owner)[name] is original
    with dp_patch.enabled():
        assert_patched(devices)
    assert vars(owner)[name] is original


def test_a_program_may_replace_the_encoder_s_forward(devices, monkeypatch):
    stock = nn.TransformerEncoder.forward
    monkeypatch.setattr(nn.TransformerEncoder, "forward", lambda self, *args, **kwargs: stock(self, *args, **kwargs))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).cuda().eval()
    x, padding = rows(6, 4, 8), (torch.arange(4) > 1).repeat(6, 1).cuda()
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        for _ in range(2):
            with dp_patch.enabled(mode="exact"):
                assert_equal(nn.DataParallel(encoder, devices)(x, src_key_padding_mask=padding), expected)
