"""Automatic optimization, evaluation and prediction under ``strategy="dp"``."""

import dataclasses
import gc
import importlib
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from exact_kit import devices_seen_by, is_plain, is_spread
from helpers import assert_equal
from lightning_kit import (
    BFLOAT16,
    FLOAT16,
    IS_1_9,
    QUIET,
    AutomaticGan,
    Regression,
    assert_like_one_device,
    fitted,
    in_both_ways,
    loader,
    on_replicas,
    only_1_9,
    only_2,
    pl,
    run,
    trainer_for,
)
from torch import nn
from torch.utils.data import DataLoader

import dp_patch

pytestmark = pytest.mark.distinct_devices


class Stateful(Regression):
    validates = True

    def __init__(self):
        super().__init__()
        self.steps, self._table = 0, None
        self.layer.bias.ptype = True

    @property
    def table(self):
        if self._table is None:
            self._table = torch.linspace(1, 2, 9, device=self.device)
        return self._table

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return F.mse_loss(self(batch[0]) * self.table, batch[1]) / self.steps

    def validation_step(self, batch, batch_idx):
        self.log("flagged", float(sum(hasattr(p, "ptype") for p in self.parameters())))
        self.log("loss", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


@pytest.mark.devices(3)
def test_fit_validate_test_and_predict_match_one_device(devices):
    def script(make_trainer):
        module, trainer = Stateful(), make_trainer(max_epochs=2, num_sanity_val_steps=1)
        seen = devices_seen_by(module.layer)
        results = [fitted(module, trainer), module.steps, trainer.predict(module, loader())]
        scores = [stage(module, loader(), verbose=False)[0] for stage in (trainer.validate, trainer.test)]
        assert seen == set(range(trainer.num_devices))
        return results, [torch.tensor(list(score.values())) for score in scores]

    assert_like_one_device(script, devices)


@only_1_9
def test_stock_does_not_match_one_device(devices):
    def script(make_trainer):
        module = Stateful()
        return fitted(module, make_trainer())[1]["flagged"].item(), module.steps

    flagged, steps = run(script, 2, dp_patch.disabled)
    assert flagged < 1 and steps == 0


@only_2
def test_the_strategy_exists_in_both_packages_only_while_enabled(devices):
    unified = pytest.importorskip("lightning.pytorch")

    class Unified(unified.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(5, 9)

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := F.mse_loss(self.layer(batch[0]), batch[1]), on_epoch=True)
            return loss

        configure_optimizers = Regression.configure_optimizers

    assert_like_one_device(lambda make_trainer: fitted(Unified(), make_trainer(package=unified)), devices)
    for package in (pl, unified):
        with pytest.raises(ValueError, match="invalid strategy"):
            trainer_for(2, package)


@only_2
def test_the_strategy_works_in_a_notebook(by_default, monkeypatch):
    connector = importlib.import_module("pytorch_lightning.trainer.connectors.accelerator_connector")
    monkeypatch.setattr(connector, "_IS_INTERACTIVE", True)
    assert fitted(Regression(), trainer_for(2))[2] == 3


@only_2
def test_a_trainer_that_outlives_the_patch_says_so(devices):
    with dp_patch.enabled():
        trainer = trainer_for(2)
    with pytest.raises(RuntimeError, match=r"dp_patch\.enable\(\)"):
        trainer.fit(Regression(), loader())


def test_the_strategy_with_one_device_is_plain_training(devices):
    def script(make_trainer, **options):
        return fitted(Stateful(), make_trainer(**options))

    with_strategy = run(lambda make_trainer: script(make_trainer, strategy="dp"), 1)
    assert_equal(with_strategy, run(script, 1, dp_patch.disabled), exact=True)


@only_1_9
def test_two_optimizers_share_the_fake_batch(devices):
    assert_like_one_device(lambda make_trainer: fitted(AutomaticGan(), make_trainer()), devices)


@pytest.mark.parametrize(
    "result",
    [
        lambda loss, index: {"loss": loss, "index": index, "tag": "a", "nothing": None, "number": loss.item()},
        lambda loss, index: None if index == 1 else loss,
        lambda loss, index: loss.reshape(1),
    ],
    ids=["dict", "skipped", "one element"],
)
def test_training_step_may_return_what_it_may_on_one_device(devices, result):
    class Module(Regression):
        def training_step(self, batch, batch_idx):
            return result(self.loss(batch), batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            outputs = outputs or {}
            number = torch.tensor(outputs.get("number", 0.0))
            self.received.append((outputs.get("loss", torch.zeros(())).sum(), outputs.get("index"), number))

    def script(make_trainer):
        module = Module()
        module.received = []
        return fitted(module, make_trainer()), module.received

    assert_like_one_device(script, devices)


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    names: list


def predictions(step, make_trainer, data=None):
    module = type("Module", (Regression,), {"predict_step": lambda self, batch, batch_idx: step(self, batch)})()
    return make_trainer().predict(module, data or loader())


def test_predictions_are_joined_whatever_holds_them(devices):
    def step(self, batch):
        y = self(batch["x"]) * batch["scale"]
        return {
            "named": list(zip(batch["names"], y.argmax(1).tolist(), strict=True)),
            "array": y.cpu().numpy(),
            "host": (y.cpu(), y.t()),
            "flat": y.flatten(),
            "weight": self.layer.bias * 1,
            "sample": Sample(y.cpu(), batch["names"]),
        }

    def collate(rows):
        return {"x": torch.stack([x for x, _ in rows]), "names": [f"{y[0]}" for _, y in rows], "scale": torch.tensor(2)}

    def script(make_trainer):
        results = predictions(step, make_trainer, DataLoader(loader().dataset, 7, collate_fn=collate))
        return [{**own, "array": torch.from_numpy(own["array"]), "sample": vars(own["sample"])} for own in results]

    assert_like_one_device(script, devices)


def test_counts_are_the_whole_batchs(devices):
    def script(make_trainer):
        return predictions(lambda self, batch: (len(batch[0]), (self(batch[0]) > 0).sum()), make_trainer)

    assert_like_one_device(script, devices)


def test_a_result_may_be_any_object(by_default):
    odd = object()
    assert predictions(lambda self, batch: {"odd": odd}, lambda: trainer_for(2)) == [{"odd": odd}] * 3


def test_a_batch_without_common_rows_is_shared_out_too(devices):
    def step(self, batch):
        seen.append(is_spread(nodes := self(batch[0])))
        return nodes[batch[1]]

    def script(make_trainer):
        graphs = [(torch.randn(6, 5), torch.randint(6, (2, 10))) for _ in range(2)]
        return predictions(step, make_trainer, DataLoader(graphs, None))

    seen = []
    assert_like_one_device(script, devices)
    assert seen == [True, True, False, False]


class Everything(Regression):
    """A summed loss over pairs of rows, batch norm, and a step with side effects."""

    validates = True

    def __init__(self):
        super().__init__()
        self.layer, self.kept = nn.Sequential(nn.Linear(5, 9), nn.BatchNorm1d(9)), {"outputs": [], "gradients": []}

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        self.log("loss", loss := (output @ batch[1].T).logsumexp(1).sum() / 10)
        return loss

    def validation_step(self, batch, batch_idx):
        self.kept["outputs"].append(self.all_gather(self(batch[0])).T)
        self.log_dict({"rows": float(len(batch[0])), "spread": batch[0].std()})

    def on_after_backward(self):
        self.kept["gradients"].append(self.layer[0].weight.grad.clone())


def test_a_step_sees_the_whole_batch(devices):
    def script(make_trainer):
        module, trainer = Everything(), make_trainer(sync_batchnorm=True, accumulate_grad_batches=2)
        seen = devices_seen_by(module.layer)
        result = fitted(module, trainer, loader(19))
        assert len(seen) == trainer.num_devices
        return result, module.kept

    assert_like_one_device(script, devices)


def test_on_replicas_each_scalar_has_an_entry_per_device_and_the_loss_is_their_mean(devices):
    def script(make_trainer):
        return fitted(Regression(), make_trainer(), loader(16, 8))

    assert_like_one_device(script, devices, on_replicas)
    rows = run(lambda make_trainer: predictions(lambda self, batch: len(batch[0]), make_trainer), 2, on_replicas)
    assert [own.tolist() for own in rows] == [[4, 3], [4, 3], [1]]


@only_2
@pytest.mark.parametrize(("scope", "is_parallel"), [(dp_patch.enabled, True), (dp_patch.disabled, False)])
def test_a_pickled_trainer_loads_with_and_without_the_patch(devices, scope, is_parallel):
    stored = run(lambda make_trainer: pickle.dumps(make_trainer()), 2)
    assert b"dp_patch" not in stored

    def script(make_trainer):
        module = Regression()
        seen = devices_seen_by(module.layer)
        return fitted(module, pickle.loads(stored)), len(seen) > 1

    assert_equal(run(script, 2, scope), (run(lambda make: fitted(Regression(), make()), 1), is_parallel))


def test_lists_of_step_results_keep_the_order_of_the_rows(devices):
    class Module(Regression):
        def __init__(self):
            super().__init__()
            self.outputs, self.labels, self.epochs = [], [], []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self(batch[0]))
            self.labels += batch[1][:, 0].tolist()

        def on_validation_epoch_end(self):
            self.epochs.append((torch.cat(self.outputs), self.labels))
            self.outputs.clear()
            self.labels = []

    def script(make_trainer):
        module, trainer = Module(), make_trainer()
        for _ in range(2):
            trainer.validate(module, loader(), verbose=False)
        return module.epochs

    assert_like_one_device(script, devices)


@only_1_9
@pytest.mark.parametrize(
    "step_end",
    [
        lambda self, parts: parts["loss"].mean(),
        lambda self, parts: parts,
        lambda self, parts: self.log("loss", parts["loss"]),
        lambda self, parts: (parts["output"] @ parts["output"].t()).mean(),
    ],
    ids=["mean", "unchanged", "logged", "across shards"],
)
def test_step_end_hooks_match_one_device_for_even_shards(devices, step_end):
    class Module(Regression):
        validates = True

        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "output": self(batch[0])}

        def validation_step_end(self, parts):
            self.log("validation", parts["loss"].mean() + parts["output"].std())

        validation_step, training_step_end = training_step, step_end

    assert_like_one_device(lambda make_trainer: fitted(Module(), make_trainer(), loader(17, 8)), devices)


@only_1_9
def test_in_exact_mode_a_step_end_hook_is_named_as_what_keeps_replicas(devices):
    def fit(**hooks):
        module = type("Module", (Regression,), hooks)
        run(lambda make_trainer: fitted(module(), make_trainer()), 2, lambda: dp_patch.enabled(mode="exact"))

    with pytest.raises(dp_patch.DataParallelWarning, match="because of the hook training_step_end"):
        fit(training_step_end=lambda self, losses: losses.mean())
    fit()


@only_1_9
def test_step_end_gets_one_value_per_device_as_in_stock(devices):
    class Module(Regression):
        def training_step_end(self, losses):
            return (losses[0] + losses[1]) / 2

    def script(make_trainer):
        return fitted(Module(), make_trainer(), loader(16, 8))

    assert_equal(run(script, 2), run(script, 2, dp_patch.disabled), exact=True)


@pytest.mark.parametrize(
    ("precision", "dtype"), [(FLOAT16, torch.float16), (BFLOAT16, torch.bfloat16), (64, torch.float64)]
)
@in_both_ways
def test_precision_reaches_every_device(devices, precision, dtype, scope):
    def script(make_trainer):
        module, dtypes = Regression(), set()
        module.layer.register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
        weights = fitted(module, make_trainer(precision=precision), loader(17, 8))[0]
        assert dtypes == {dtype}
        return weights

    torch.testing.assert_close(run(script, 2, scope), run(script, 1, dp_patch.disabled), rtol=0, atol=5e-3)


@pytest.mark.parametrize(("first", "second"), [(2, 2), (2, 1), (1, 2)])
def test_training_resumes_from_a_checkpoint_with_and_without_the_patch(devices, tmp_path, first, second):
    path, scopes = tmp_path / "last.ckpt", {1: dp_patch.disabled, 2: dp_patch.enabled}

    def save(make_trainer):
        fitted(Regression(), trainer := make_trainer())
        trainer.save_checkpoint(path)

    run(save, first, scopes[first])
    assert b"dp_patch" not in path.read_bytes()
    resumed = run(lambda make: fitted(Regression(), make(max_epochs=2), ckpt_path=str(path)), second, scopes[second])
    assert_equal(resumed, run(lambda make: fitted(Regression(), make(max_epochs=2)), 1, dp_patch.disabled))


def test_no_replica_holds_memory_after_fit(devices):
    tensors = []

    class Keeping(nn.Linear):
        def forward(self, x):
            self.kept = super().forward(x)
            if x.device.index:
                tensors.extend(map(weakref.ref, (self.kept, self.weight)))
            return self.kept

    module = Regression()
    module.layer = Keeping(5, 9)
    with on_replicas(broadcast="changed"):
        trainer = trainer_for(2)
        trainer.fit(module, loader(14))
        gc.collect()
        assert tensors and not any(tensor() is not None for tensor in tensors)
        assert module.layer.kept.shape == (7, 9)


@pytest.mark.parametrize("manual", [False, True])
def test_a_stored_output_is_whole_after_fit(by_default, manual):
    class Module(Regression):
        def training_step(self, batch, batch_idx):
            self.kept = self(batch[0])
            assert is_spread(self.kept)
            return self.manual_backward(self.kept.sum()) if manual else self.kept.sum()

    module = Module()
    module.automatic_optimization = not manual
    trainer_for(2).fit(module, loader(14))
    assert is_plain(module.kept) and module.kept.shape == (7, 9)


@pytest.mark.skipif(IS_1_9, reason="Lightning 1.9 replaces the strategy on the CPU")
def test_the_strategy_on_the_cpu_is_plain_training():
    with dp_patch.enabled():
        assert fitted(Regression(), pl.Trainer(accelerator="cpu", strategy="dp", max_epochs=1, **QUIET))[2] == 3
