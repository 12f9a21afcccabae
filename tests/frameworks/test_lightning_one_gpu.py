"""Under the option `devices`, a Lightning run for one GPU gives its usual result, and all devices do the work."""

import functools

import pytest
import torch
from exact_kit import Work
from helpers import assert_equal
from lightning_kit import QUIET, Regression, fitted, forget_device_count, loader, pl, run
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


@pytest.mark.distinct_devices
@pytest.mark.parametrize("named", [{}, {"devices": "auto"}, {"devices": -1}], ids=str)
def test_a_trainer_that_names_no_devices_takes_one_and_shares_its_work_out(devices, named):
    def make():
        forget_device_count()
        return pl.Trainer(accelerator="gpu", max_epochs=1, **QUIET, **named)

    def script(make_trainer):
        return fitted(Regression(), make_trainer(), loader(16, 8))

    assert make().num_devices > 1
    with dp_patch.enabled(devices=devices), Work() as work:
        torch.manual_seed(0)
        assert isinstance(make().strategy, pl.strategies.SingleDeviceStrategy)
        got = script(make)
    assert_equal(got, run(script, 1, dp_patch.disabled))
    work.assert_shared_by(devices)


@pytest.fixture(params=["Trainer", "Fabric"])
def strategy_for(request, devices):
    forget_device_count()
    if request.param == "Fabric":
        make = pytest.importorskip("lightning_fabric").Fabric
    else:
        make = functools.partial(pl.Trainer, **QUIET)
    return lambda **options: make(**{"accelerator": "cuda", **options}).strategy


@pytest.mark.devices(3)
@pytest.mark.distinct_devices
def test_the_one_gpu_is_the_first_listed_that_the_machine_has(strategy_for):
    assert len(strategy_for().parallel_devices) >= 3
    with dp_patch.enabled(devices=[99, 2, 1]):
        assert strategy_for().root_device == torch.device("cuda:2")
        assert not hasattr(strategy_for(), "parallel_devices")


@pytest.mark.distinct_devices
def test_named_devices_the_cpu_and_a_launchers_job_are_left_alone(strategy_for, monkeypatch):
    with dp_patch.enabled(devices="all"):
        assert len(strategy_for(devices=2).parallel_devices) == 2
        assert strategy_for(accelerator="cpu").root_device.type == "cpu"
        count = torch.cuda.device_count()
        job = {"TORCHELASTIC_RUN_ID": 1, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        for name, value in {**job, "RANK": 0, "GROUP_RANK": 0, "LOCAL_RANK": 0}.items():
            monkeypatch.setenv(name, str(value))
        assert len(strategy_for().parallel_devices) == count
