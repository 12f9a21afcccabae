"""Fabric with ``strategy="dp"``."""

import pytest
import torch
from exact_kit import devices_seen_by
from helpers import assert_equal
from lightning_kit import BFLOAT16, FLOAT16, IS_1_9, Regression, forget_device_count, loader, on_replicas, only_2, pl
from torch import nn

import dp_patch

pytestmark = pytest.mark.distinct_devices
can_mark = pytest.mark.skipif(pl.__version__.startswith(("1.", "2.0.", "2.1.", "2.2.")), reason="it came with 2.3")


@pytest.fixture(params=["lightning_fabric", pytest.param("lightning.fabric", marks=only_2)])
def package(request):
    return pytest.importorskip(request.param)


def run(script, package, count, scope=dp_patch.enabled, **options):
    torch.manual_seed(0)
    forget_device_count()
    with scope():
        return script(
            package.Fabric(accelerator="cuda", devices=count, **options, **({"strategy": "dp"} if count > 1 else {}))
        )


def assert_like_one_device(script, package):
    assert_equal(run(script, package, 2), run(script, package, 1, dp_patch.disabled))


class Model(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layers, self.calls = nn.Sequential(nn.Linear(5, width), nn.Linear(width, 9)), 0

    def forward(self, x):
        self.calls += 1
        return self.layers(x) / self.calls

    def score(self, x, target):
        output = self(x)
        return {"loss": (output - target).square().mean(), "output": output}


def train(fabric, window=1, marked=False, skip=(), rows=29, width=4):
    source = Model(width)
    seen = devices_seen_by(source.layers)
    model, optimizer = fabric.setup(source, torch.optim.SGD(source.parameters(), lr=0.1))
    if marked:
        model.mark_forward_method("score")
    data = loader(rows)
    for index, (x, target) in enumerate(fabric.to_device(list(data))):
        steps = (index + 1) % window == 0
        with fabric.no_backward_sync(model, enabled=not steps):
            if index not in skip:
                fabric.backward(
                    model.score(x, target=target)["loss"] if marked else (model(x) - target).square().mean()
                )
        if steps or index == len(data) - 1:
            if not IS_1_9:
                fabric.clip_gradients(model, optimizer, max_norm=0.2, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
    assert len(seen) == len(getattr(fabric.strategy, "parallel_devices", [0]))
    return dict(source.state_dict()), source.calls


@pytest.mark.parametrize("marked", [False, pytest.param(True, marks=can_mark)])
@pytest.mark.parametrize("options", [{}, {"window": 3, "rows": 33}, {"window": 3, "skip": [2]}], ids=str)
def test_training_matches_one_device(devices, package, marked, options):
    assert_like_one_device(lambda fabric: train(fabric, marked=marked, **options), package)


@can_mark
def test_stock_fails_on_a_marked_method(devices, package):
    with pytest.raises(RuntimeError, match="device"):
        run(lambda fabric: train(fabric, marked=True), package, 2, dp_patch.disabled)


@pytest.mark.parametrize("precision", [FLOAT16, BFLOAT16])
def test_accumulation_in_mixed_precision_matches_one_device(devices, package, precision):
    def script(fabric):
        return train(fabric, window=3, skip=[2])[0]

    expected = run(script, package, 1, dp_patch.disabled, precision=precision)
    torch.testing.assert_close(run(script, package, 2, precision=precision), expected, rtol=0, atol=2e-3)


@can_mark
def test_a_marked_method_runs_in_fabrics_precision(devices, package):
    def script(fabric):
        model, dtypes = fabric.setup(Model()), []
        model.layers.register_forward_hook(lambda layers, inputs, output: dtypes.append(output.dtype))
        model.mark_forward_method("score")
        return model.score(*fabric.to_device(next(iter(loader()))))["output"].dtype, dtypes

    assert run(script, package, 2, on_replicas, precision=BFLOAT16) == (torch.float32, [torch.bfloat16] * 2)
    assert run(script, package, 2, precision=BFLOAT16) == (torch.float32, [torch.bfloat16])


@pytest.mark.parametrize("marked", [False, pytest.param(True, marks=can_mark)])
def test_no_backward_sync_sends_weights_and_gradients_once(simulation, package, marked):
    def bytes_moved(window):
        before = simulation.bytes_moved
        run(lambda fabric: train(fabric, window, marked, rows=28, width=512), package, 2)
        return simulation.bytes_moved - before

    assert bytes_moved(window=4) < 0.3 * bytes_moved(window=1)


@only_2
def test_a_lightning_modules_steps_are_split_and_log_once(devices):
    import lightning_fabric

    class Module(Regression):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch))
            self.log_dict({"mean": batch[0].mean()})
            return loss

    def script(fabric):
        records = []
        fabric.log_dict = lambda metrics, step=None: records.append(metrics)
        return fabric.setup(Module()).training_step(fabric.to_device(next(iter(loader()))), 0), records

    assert_like_one_device(script, lightning_fabric)


def test_a_forward_sees_the_whole_batch_unless_replicas_are_asked_for(devices, package):
    class Contrastive(Model):
        def forward(self, x):
            return (self.layers(x) @ self.layers(x).T).logsumexp(1).mean()

    def script(fabric):
        return fabric.setup(Contrastive())(fabric.to_device(next(iter(loader()))[0]))

    assert_like_one_device(script, package)
    assert_equal(run(script, package, 2, on_replicas), run(script, package, 2, dp_patch.disabled))
