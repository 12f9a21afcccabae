"""Running one Lightning script on one device, and with ``strategy="dp"``."""

import functools
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dp_patch

numpy = pytest.importorskip("numpy")
vars(numpy).setdefault("Inf", numpy.inf)  # for Lightning 1.8
pl = pytest.importorskip("pytorch_lightning")
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)

IS_1_9 = pl.__version__.startswith("1.")
only_1_9 = pytest.mark.skipif(not IS_1_9, reason="Lightning 2 has removed this")
only_2 = pytest.mark.skipif(IS_1_9, reason="Lightning 1.9 lacks this")
FLOAT16, BFLOAT16 = (16, "bf16") if IS_1_9 else ("16-mixed", "bf16-mixed")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def loader(rows=15, batch_size=7):
    """By default two batches that split unevenly, and one of a single row."""
    generator = torch.Generator().manual_seed(1)
    return DataLoader(TensorDataset(*(torch.randn(rows, n, generator=generator) for n in (5, 9))), batch_size)


def forget_device_count():
    """Older releases count the devices once, and tests simulate different numbers."""
    getattr(pl.accelerators.cuda.num_cuda_devices, "cache_clear", list)()


def trainer_for(count, package=pl, **options):
    forget_device_count()
    strategy = {"strategy": "dp"} if count > 1 else {}
    options = {**QUIET, "max_epochs": 1, "num_sanity_val_steps": 0, **strategy, **options}
    return package.Trainer(accelerator="gpu", devices=count, **options)


def run(script, count, scope=dp_patch.enabled):
    """`script(make_trainer)` on `count` devices. A warning from dp_patch is an error."""
    torch.manual_seed(0)
    with scope(), warnings.catch_warnings():
        warnings.simplefilter("error", dp_patch.DataParallelWarning)
        return script(lambda **options: trainer_for(count, **options))


on_replicas = functools.partial(dp_patch.enabled, mode="replicas")
in_both_ways = pytest.mark.parametrize("scope", [dp_patch.enabled, on_replicas], ids=["exact", "replicas"])


def assert_like_one_device(script, devices, scope=dp_patch.enabled):
    assert_equal(run(script, len(devices), scope), run(script, 1, dp_patch.disabled))


def fitted(module, trainer, data=None, **options):
    data = data or loader()
    trainer.fit(module, data, data if hasattr(module, "validates") else None, **options)
    return dict(module.state_dict()), logged(trainer), trainer.global_step


def logged(trainer):
    return {name: value.cpu() for name, value in sorted(trainer.callback_metrics.items())}


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 9)

    def forward(self, x):
        return self.layer(x)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = nn.Linear(5, 9), nn.Linear(9, 1)

    def forward(self, z):
        return self.generator(z)

    def loss(self, batch, phase):
        if phase == 0:
            self.fake = self(batch[0])
            return F.l1_loss(self.fake, batch[1]) - self.critic(self.fake).mean()
        return (self.critic(self.fake.detach()) - self.critic(batch[1])).tanh().mean()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.generator, self.critic)]


class AutomaticGan(Gan):
    def training_step(self, batch, batch_idx, optimizer_idx):
        return self.loss(batch, optimizer_idx)
