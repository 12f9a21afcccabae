"""``self.log`` counts the whole batch, in exact calls and on replicas."""

import pytest
import torch
from lightning_kit import (
    Regression,
    assert_like_one_device,
    fitted,
    in_both_ways,
    loader,
    logged,
    only_1_9,
    pl,
    trainer_for,
)

torchmetrics = pytest.importorskip("torchmetrics")

pytestmark = pytest.mark.distinct_devices


class History(pl.Callback):
    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, *args):
        self.steps.append(logged(trainer))


def logging_script(step, data=None, **attributes):
    """Trains a module that calls `step(self, output, target)`, and returns what it logged at each step and epoch."""

    class Module(Regression):
        def training_step(self, batch, batch_idx):
            step(self, self(batch[0]).detach(), batch[1])
            return self.loss(batch) * 0  # replicas give the plain mean of uneven shards, which would move the weights

    def script(make_trainer):
        module, history = Module(), History()
        for name, make in attributes.items():
            setattr(module, name, make())
        return fitted(module, make_trainer(callbacks=[history], max_epochs=2), data)[1], history.steps

    return script


@pytest.mark.devices(3)
@in_both_ways
def test_values_are_those_of_the_whole_batch(devices, scope):
    def step(self, output, target):
        both = {"on_step": True, "on_epoch": True}
        self.log("mean", output.mean(), **both)
        self.log("number", output.mean().item(), **both)
        self.log_dict({"twice": output.mean()}, **both)
        self.log(name="twice", value=target.mean(), **both)
        self.log("rows", float(len(output)), reduce_fx="sum", **both)
        self.log("largest", output.max(), reduce_fx=torch.max, **both)
        self.log("smallest", output.min(), reduce_fx="min", **both)
        self.log("counted", output.mean(), batch_size=len(output), **both)
        self.log("fixed", output.mean(), batch_size=7, **both)
        self.log("alike", output.mean(), batch_size=1, **both)
        if len(chosen := output[target > 1]):
            self.log("masked", chosen.mean(), batch_size=len(chosen), **both)
        value = output.mean()
        self.log("edited later", value, **both)
        value += 100

    assert_like_one_device(logging_script(step), devices, scope)


@in_both_ways
def test_metrics_and_their_results_can_be_logged(devices, scope):
    def step(self, output, target):
        self.log("first", output.mean())
        self.error(output, target)
        self.log("error", self.error, on_step=True, on_epoch=True)
        self.log("so far", self.error.compute())
        self.log("r2", self.r2(output[:, 0], target[:, 0]))
        self.log_dict({f"step {name}": value for name, value in self.both(output, target).items()})
        self.log_dict(self.both, on_step=False, on_epoch=True)

    script = logging_script(
        step,
        loader(10, 7),  # the last shard is too short for an R2 score of its own
        error=lambda: torchmetrics.MeanSquaredError(squared=False),
        r2=torchmetrics.R2Score,
        both=lambda: torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError(), torchmetrics.CosineSimilarity()]),
    )
    assert_like_one_device(script, devices, scope)


@only_1_9
@in_both_ways
def test_a_dict_can_be_logged(devices, scope):
    class Module(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("both", {"loss": self.loss(batch), "mean": batch[0].mean()})

    def script(make_trainer):
        return torch.tensor(list(make_trainer().validate(Module(), loader(), verbose=False)[0]["both"].values()))

    assert_like_one_device(script, devices, scope)


@pytest.mark.parametrize(("value", "message"), [("text", "cannot be logged"), (torch.ones(2), "single element")])
def test_a_bad_value_gets_lightnings_error(by_default, value, message):
    with pytest.raises(ValueError, match=message):
        logging_script(lambda self, output, target: self.log("bad", value))(lambda **options: trainer_for(2, **options))
