"""The replicas' threads outlive the call, and still pass for new ones that took on the caller's settings."""

import sys
import threading

import pytest
import torch
from helpers import assert_like_one_device, assert_like_stock, model_with, rows
from scripts import each

WATCHERS = {
    "tracer": (threading.settrace, threading.gettrace, sys.settrace, sys.gettrace),
    "profiler": (threading.setprofile, threading.getprofile, sys.setprofile, sys.getprofile),
}


@pytest.fixture(params=WATCHERS.values(), ids=list(WATCHERS))
def watcher(request):
    """The functions that set one for new threads, set one for this thread, and get this thread's."""
    set_for_threads, get_for_threads, set_here, get_here = request.param
    before = get_for_threads()
    set_for_threads(None)
    yield set_for_threads, set_here, get_here
    set_for_threads(before)


def test_watcher_that_is_set_changed_or_removed_sees_what_it_sees_under_stock(devices, watcher):
    def watched(self, x):
        return self.layer(x)

    def watching(name, seen):
        return lambda frame, event, _: (
            seen.append(name) if (frame.f_code, event) == (watched.__code__, "call") else None
        )

    def script(wrap):
        model, seen = wrap(model_with(watched)), []
        for name in (None, "first", "second", None):
            watcher[0](name and watching(name, seen))
            model(rows())
        assert seen == ["first"] * len(devices) + ["second"] * len(devices)
        return seen

    assert_like_stock(script, devices)


def test_watcher_that_a_forward_sets_is_gone_in_the_next_call(devices, watcher):
    _, set_here, get_here = watcher

    def forward(self, x):
        found = get_here()
        set_here(lambda *_: None)
        return x.new_tensor([found is None])

    def script(wrap):
        model = wrap(model_with(forward))
        return model(rows()), model(rows())

    assert_like_stock(script, devices)


def test_watcher_that_raises_fails_that_call_alone(patched, watcher):
    def quit_debugging(*_):
        raise LookupError("quit")

    model = torch.nn.DataParallel(model_with(lambda self, x: self.layer(x)), patched)
    expected = model(x := rows())
    watcher[0](quit_debugging)
    with pytest.raises(LookupError, match="quit"):
        model(x)
    watcher[0](None)
    assert torch.equal(model(x), expected)


def under_bare_autocast(self, x):
    with torch.autocast("cuda"):
        return self.layer(x).new_tensor([torch.is_autocast_cache_enabled()]).expand(len(x))


@each("settings", {"dtype": {"dtype": torch.bfloat16}, "cache": {"cache_enabled": False}})
def test_autocast_settings_arrive_while_it_is_off_and_do_not_linger(devices, settings):
    def script(wrap):
        model = wrap(model_with(under_bare_autocast))
        before = model(rows())
        with torch.autocast("cuda", enabled=False, **settings):
            inside = model(rows())
        return before, inside, model(rows())

    assert_like_one_device(script, devices)


def test_stock_loses_the_autocast_dtype_while_it_is_off(devices):
    with torch.autocast("cuda", torch.bfloat16, enabled=False):
        assert torch.nn.DataParallel(model_with(under_bare_autocast), devices)(rows()).dtype == torch.float16


def test_autocast_dtype_that_a_forward_sets_is_gone_in_the_next_call(devices):
    def forward(self, x):
        out = under_bare_autocast(self, x)
        torch.autocast("cuda", torch.bfloat16, enabled=False).__enter__()
        torch.autocast_decrement_nesting()
        return out

    def script(wrap):
        model = wrap(model_with(forward))
        return model(rows()), model(rows())

    assert_like_stock(script, devices)


def test_default_device_that_a_forward_sets_is_gone_in_the_next_call(patched):
    seen = []

    def forward(self, x):
        seen.append(torch.ones(1).device.type)
        torch.set_default_device("meta")
        return x

    model = torch.nn.DataParallel(model_with(forward), patched)
    try:
        for _ in range(3):
            model(rows())
    finally:
        torch.utils._device.CURRENT_DEVICE = None  # torch also keeps it in a global
    assert seen == ["cpu"] * 3 * len(patched)
