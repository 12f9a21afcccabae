"""`python -m dp_patch --verify` compares each first call, and the program then runs as it would have."""

import importlib.util
import textwrap

import pytest

PLAIN = """
    import torch
    from torch import nn

    class OwnForward(nn.DataParallel):
        def forward(self, x):
            shards = self.scatter([x], {}, self.device_ids)[0]
            return self.gather(self.parallel_apply(self.replicate(self.module, self.device_ids), shards, None), 0)

    torch.manual_seed(0)
    for model in (
        nn.DataParallel(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)).cuda()),
        OwnForward(nn.Linear(3, 5).cuda()),
    ):
        for _ in range(2):
            model(torch.randn(8, 3).cuda()).square().sum().backward()
        print([own.tolist() for own in (*model.state_dict().values(), *(p.grad for p in model.parameters()))])
"""
KINDS = """
    import torch
    from torch import nn
    from torch.nn.parallel import data_parallel
    from torch.utils.checkpoint import checkpoint

    import dp_patch

    class OwnForward(nn.DataParallel):
        def forward(self, x):
            shards = self.scatter([x], {}, self.device_ids)[0]
            return self.gather(self.parallel_apply(self.replicate(self.module, self.device_ids), shards, None), 0)

    torch.manual_seed(0)
    x, ways = torch.randn(8, 3).cuda(), [
        lambda net, x: nn.DataParallel(net)(x),
        lambda net, x: data_parallel(net, x),
        lambda net, x: OwnForward(net)(x),
        lambda net, x: checkpoint(nn.DataParallel(net), x, use_reentrant=False),
    ]
    dp_patch.disable()
    print("__call__" in vars(nn.DataParallel))
    dp_patch.enable(mode="replicas")
    for call in ways:
        net = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)).cuda()
        for _ in range(2):
            with torch.no_grad():
                call(net.eval(), x)
            (call(net.train(), x) ** 3).sum().backward()
        print([weight.grad.tolist() for weight in net.parameters()])
"""
LIGHTNING = """
    import pytorch_lightning as pl
    import torch
    from torch import nn

    class Net(pl.LightningModule):
        def __init__(self, is_manual):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
            self.automatic_optimization = not is_manual

        def training_step(self, x, index):
            loss = self.layers(x + torch.randn_like(x)).tanh().mean() * (1 + self.current_epoch)
            self.log("loss", loss, on_epoch=True, reduce_fx="sum")
            if not self.automatic_optimization:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
                self.lr_schedulers().step()
                self.trainer.lr_scheduler_configs[0].scheduler.step()
                self.optimizers().optimizer.param_groups[0]["lr"] *= 50
            return loss

        def validation_step(self, x, index):
            self.log("error", self.layers(x).mean())

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), weight_decay=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    for is_manual in (False, True):
        torch.manual_seed(0)
        data = torch.utils.data.DataLoader(torch.randn(16, 3), 8)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = pl.Trainer(accelerator="gpu", devices=2, strategy="dp", max_epochs=2, **quiet)
        trainer.fit(net := Net(is_manual), data, data)
        print(trainer.global_step, trainer.callback_metrics, [own.tolist() for own in net.state_dict().values()])
"""
HUGGING_FACE = """
    import torch, transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    net = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
    data = [{"input_ids": torch.randint(32, (4,)), "labels": row % 2} for row in range(16)]
    options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=2, report_to=[])
    quiet = dict(save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False, optim="adamw_torch")
    arguments = transformers.TrainingArguments("out", **options, **quiet)
    trainer = transformers.Trainer(net, arguments, train_dataset=data, eval_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    print(trainer.train().training_loss, [trainer.evaluate()["eval_loss"] for _ in range(2)])
"""


@pytest.fixture
def reports(installed, write, tmp_path):
    """The first line of each report. What the program prints must not depend on the flag."""

    def run(program, *flags):
        script = write("train.py", textwrap.dedent(program))
        command = "-m", "dp_patch", "--simulate", "2", *flags
        verified = installed.run(*command, "--verify", script, cwd=tmp_path)
        assert verified.stdout == installed.run(*command, script, cwd=tmp_path).stdout
        return [line.partition(", ")[2] for line in verified.stderr.splitlines() if "dp_patch.verify, " in line]

    return run


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def test_each_wrapper_is_reported_once(reports):
    assert reports(PLAIN, "--mode", "replicas") == [
        "Sequential.forward: the result on 2 devices (replicas) is not one device's.",
        "Linear.forward: the outputs, gradients and state on 2 devices (replicas) agree with one device's.",
    ]


def test_training_is_reported_after_an_evaluation_however_the_model_is_called(reports):
    evaluation_and_training = [
        "Sequential.forward: the outputs and state on 2 devices (replicas) agree with one device's.",
        "Sequential.forward: the result on 2 devices (replicas) is not one device's.",
    ]
    assert reports(KINDS, "--mode", "replicas") == evaluation_and_training * 4


def test_a_slice_that_is_taken_at_every_step_is_reported_once(reports):
    program = """
    import torch
    from torch import nn

    import dp_patch

    dp_patch.enable(devices="all")
    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).cuda()
    for _ in range(3):
        print(net[1:](net[:1](torch.ones(8, 3).cuda())).shape)
    """
    assert len(reports(program)) == 2


@needs("pytorch_lightning")
def test_what_a_step_logs_is_compared(reports):
    centred = "dp_patch.rowwise(lambda h: h - h.mean(0))(self.layers(x)).square().mean()"
    program = LIGHTNING.replace("self.layers(x).mean()", centred).replace("(False, True)", "[False]")
    first = reports("\n    import dp_patch" + program)[0]
    assert first == "Net.validation_step: the result on 2 devices (an exact call) is not one device's."


@needs("pytorch_lightning")
def test_lightning_s_steps_are_reported_once_each(reports):
    steps = [
        "Net.validation_step: the outputs and state on 2 devices (an exact call) agree with one device's.",
        "Net.training_step: the outputs, gradients and state on 2 devices (an exact call) agree with one device's.",
    ]
    assert reports(LIGHTNING) == steps * 2


@needs("transformers")
def test_the_trainer_s_calls_are_reported_once_for_training_and_once_for_evaluation(reports):
    assert [report.partition(": ")[2] for report in reports(HUGGING_FACE)] == [
        f"the {compared} on 2 devices (an exact call) agree with one device's."
        for compared in ("outputs, gradients and state", "outputs and state")
    ]


def test_a_program_without_a_wrapper_is_told_that_nothing_was_verified(installed, write, tmp_path):
    assert "nothing was verified" in installed.run("-m", "dp_patch", "--verify", write("idle.py", "")).stderr
