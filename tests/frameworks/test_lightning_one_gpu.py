"""Under the option `devices`, a Lightning run with `devices=1` gives its usual result, and all devices do the work."""

import functools

import pytest
import torch
from exact_kit import Work
from helpers import assert_equal
from lightning_kit import Regression, fitted, loader, run
from torch import nn

import dp_patch

torchmetrics = pytest.importorskip("torchmetrics")


class Measured(Regression):
    validates = True

    def __init__(self, *, is_automatic):
        super().__init__()
        self.automatic_optimization = is_automatic
        self.layer = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 9))
        self.error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, batch_idx):
        self.error(self.layer(batch[0]), batch[1])
        self.log("error", self.error)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


@pytest.mark.distinct_devices
@pytest.mark.parametrize("is_automatic", [True, False], ids=["automatic", "manual"])
def test_a_run_that_logs_saves_and_resumes_is_one_devices_and_shared_out(devices, tmp_path, is_automatic):
    def script(make_trainer):
        data, path, trainer = loader(16, 8), tmp_path / "last.ckpt", make_trainer()
        first = fitted(Measured(is_automatic=is_automatic), trainer, data)
        trainer.save_checkpoint(path)
        assert b"dp_patch" not in path.read_bytes()
        module, trainer = Measured(is_automatic=is_automatic), make_trainer(max_epochs=2)
        return first, fitted(module, trainer, data, ckpt_path=path), torch.cat(trainer.predict(module, data))

    with Work() as work:
        got = run(script, 1, functools.partial(dp_patch.enabled, devices=devices))
    assert_equal(got, run(script, 1, dp_patch.disabled))
    work.assert_shared_by(devices)
