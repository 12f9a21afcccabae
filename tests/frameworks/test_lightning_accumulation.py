"""Accumulated gradients stay on their devices, and the weights are those of one device."""

import pytest
import torch
from lightning_kit import (
    FLOAT16,
    AutomaticGan,
    Gan,
    Regression,
    assert_like_one_device,
    fitted,
    in_both_ways,
    loader,
    only_1_9,
    run,
)
from torch import nn

import dp_patch

pytestmark = pytest.mark.distinct_devices


class Skipping(Regression):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 2 else self.loss(batch)  # the one that should deliver


class Validating(Regression):
    validates = True

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))


class AccumulatingGan(Gan):
    window = 4

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        steps = (batch_idx + 1) % self.window == 0
        for phase, optimizer in enumerate(self.optimizers()):
            with optimizer.toggle_model(sync_grad=steps):
                self.manual_backward(self.loss(batch, phase))
                if steps:
                    optimizer.step()
                    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("module", "options"),
    [
        pytest.param(Regression, {}, id="plain"),
        pytest.param(Regression, {"gradient_clip_val": 0.05}, id="clipping"),
        pytest.param(Skipping, {"gradient_clip_val": 0.05}, id="skipped step"),
        pytest.param(Validating, {"val_check_interval": 2, "limit_val_batches": 1}, id="validation in mid-window"),
        pytest.param(AutomaticGan, {"gradient_clip_val": 0.05}, id="two optimizers", marks=only_1_9),
        pytest.param(AccumulatingGan, {"accumulate_grad_batches": 1}, id="two manual optimizers"),
    ],
)
def test_weights_match_one_device(devices, module, options):
    options = {"accumulate_grad_batches": 3, "max_epochs": 2, **options}
    assert_like_one_device(lambda make_trainer: fitted(module(), make_trainer(**options), loader(29)), devices)


def test_the_scaler_sees_every_devices_gradients(devices):
    class Overflowing(Regression):
        def training_step(self, batch, batch_idx):
            scale = torch.ones(7, 1, device=self.device)[: len(batch[0])]
            if batch_idx == 0:  # in the last row only, so on the last device only
                scale = torch.where(batch[0][:, :1] == marked, torch.inf, scale)
            return ((self(batch[0]) - batch[1]).square() * scale).mean()

    marked = loader(29).dataset[6][0][0].item()

    def script(make_trainer):
        trainer = make_trainer(precision=FLOAT16, accumulate_grad_batches=3, gradient_clip_val=0.5)
        return fitted(Overflowing(), trainer, loader(29))[0], trainer.precision_plugin.scaler.get_scale()

    (weights, scale), (expected, expected_scale) = run(script, 2), run(script, 1, dp_patch.disabled)
    assert scale == expected_scale == 2.0**15
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", [Regression, AccumulatingGan, pytest.param(AutomaticGan, marks=only_1_9)])
@in_both_ways
def test_a_window_sends_weights_and_gradients_once(simulation, kind, scope):
    def wide(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 256), nn.Linear(256, outputs))

    def bytes_moved(window):
        module, before = kind(), simulation.bytes_moved
        module.window = window
        if kind is Regression:
            module.layer = wide(5, 9)
        else:
            module.generator, module.critic = wide(5, 9), wide(9, 1)
        options = {"accumulate_grad_batches": window} if module.automatic_optimization else {}
        run(lambda make_trainer: fitted(module, make_trainer(**options), loader(16, 4)), 2, scope)
        return simulation.bytes_moved - before

    assert bytes_moved(window=4) < 0.35 * bytes_moved(window=1)
