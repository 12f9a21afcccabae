"""Wherever dp_patch runs the code of one model, another thread can use another model meanwhile."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from exact_kit import no_sync
from helpers import FEATURES, WIDTH, assert_equal, gradients, model_with, rows
from torch import nn
from torch.overrides import TorchFunctionMode

import dp_patch


def storing(model, x):
    model.features = model.layer(x)
    return model.features.tanh()


def train(model, call, x):
    """It passes everything that takes a lock."""
    for _ in range(2):
        with no_sync(call):
            call(x).sum().backward()
        model.zero_grad()
    with no_sync(call):
        call(x).sum().backward()
    call(x).sum().backward()
    dp_patch.per_device(model, "features")
    dp_patch.release(model)
    return gradients(model), model.features


class Bystander:
    """Calling it trains a model on another thread, and waits for that. Only the first call does."""

    def __init__(self, devices):
        self._model = model_with(storing)
        self._x = rows()
        self._expected = train(self._model, self._model, self._x)
        self._results = []
        call = nn.DataParallel(self._model, devices)
        self._thread = threading.Thread(target=lambda: self._results.append(train(self._model, call, self._x)))
        self._was_in_time = None

    def __call__(self):
        if self._was_in_time is None:
            self._was_in_time = False
            self._thread.start()
            self._thread.join(30)
            self._was_in_time = bool(self._results)

    def assert_not_held_up(self):
        self._thread.join()
        assert self._was_in_time, "the other thread was held up"
        assert_equal(self._results[0], self._expected)


class Calling(TorchFunctionMode):
    """Stands for anything slow inside an operator, such as a wait for a device."""

    def __init__(self, action):
        super().__init__()
        self._action = action

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.copy_, torch.Tensor.to):
            self._action()
        return func(*args, **(kwargs or {}))


@pytest.fixture(params=["replicas", "exact"])
def bystander(request, devices):
    with dp_patch.enabled(mode=request.param):
        other = Bystander(devices)
        yield other
        other.assert_not_held_up()


@pytest.mark.filterwarnings("ignore:.*stays on replicas")
def test_a_modules_own_replication_holds_up_no_other_model(bystander, devices):
    class Slow(nn.Linear):
        def _replicate_for_data_parallel(self):
            bystander()
            return super()._replicate_for_data_parallel()

    nn.parallel.replicate(Slow(FEATURES, WIDTH).cuda(), devices)


@pytest.mark.parametrize("deliver", [dp_patch.release, gradients], ids=["release", "read"])
def test_delivering_held_gradients_holds_up_no_other_model(deliver, bystander, devices):
    model = nn.Linear(FEATURES, WIDTH).cuda()
    call = nn.DataParallel(model, devices)
    with call.no_sync():
        call(rows()).sum().backward()
    with Calling(bystander):
        deliver(model)


def test_models_that_share_a_module_with_state_can_be_called_at_once(patched):
    common = model_with(storing)
    x = rows()

    def serve(_):
        with torch.no_grad():
            for _ in range(10):
                model = nn.Sequential(common, model_with(storing, layer=nn.Identity()))
                for _ in range(3):
                    output = nn.DataParallel(model, patched)(x)
                dp_patch.release(model)
        return output

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            outputs = list(threads.map(serve, range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert_equal(outputs, [common(x).tanh()] * 3)
