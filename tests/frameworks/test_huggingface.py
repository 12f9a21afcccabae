"""The Hugging Face ``Trainer`` on several GPUs gives the results of one GPU with the same total batch size."""

import contextlib
import functools
import runpy
import types
from pathlib import Path

import pytest
import torch
from exact_kit import Work, devices_seen_by, is_spread
from helpers import assert_equal, assert_like_one_device, recorded_warnings
from torch import nn

import dp_patch

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
pytestmark = [pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning"), pytest.mark.distinct_devices]

VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
SIZES = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(kind="LlamaForCausalLM", **sizes):
    return getattr(transformers, kind)(transformers.LlamaConfig(**SIZES | sizes))


def bert(kind, **options):
    config = transformers.BertConfig(
        **SIZES,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        max_position_embeddings=8,
        num_labels=3,
        **options,
    )
    return getattr(transformers, kind)(config)


def texts(count, vocabulary=20):
    """Each has another number of labels, and the last three of the first batch of six have none."""
    tokens = torch.randint(vocabulary, (count, 5), generator=torch.Generator().manual_seed(1))
    labels = tokens.masked_fill(torch.arange(5) < torch.arange(count)[:, None] % 4, -100)
    labels[3:6] = -100
    return [{"input_ids": own, "labels": label} for own, label in zip(tokens, labels, strict=True)]


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # version 4 leaves an earlier trainer's there

    def make(model, data, gpus, kind=transformers.Trainer, trainer_options=None, visible=None, **options):
        arguments = transformers.Seq2SeqTrainingArguments(
            tmp_path,
            per_device_train_batch_size=6 // gpus,
            per_device_eval_batch_size=6 // gpus,
            **{"optim": "sgd", "learning_rate": 0.5, "num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no"}
            | options,
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        arguments._n_gpu = visible or gpus  # as if CUDA_VISIBLE_DEVICES had hidden the others
        trainer = kind(model=model, args=arguments, train_dataset=data, eval_dataset=data, **trainer_options or {})
        trainer._get_train_sampler = lambda *args: torch.utils.data.SequentialSampler(data)
        return trainer

    yield make
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture
def gpus(devices, monkeypatch):
    """The trainer takes every device that it sees."""
    monkeypatch.setattr(nn.DataParallel.__init__, "__defaults__", (devices, None, 0))
    return len(devices)


@pytest.fixture
def results(make_trainer):
    def run(make_model, data, gpus, scope=dp_patch.enabled, **options):
        torch.manual_seed(0)
        with scope():
            trainer = make_trainer(make_model(), data, gpus, **options)
            seen = devices_seen_by(trainer.model.get_input_embeddings())
            trainer.train()
            prediction = trainer.predict(data)
            losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
            losses += [trainer.evaluate()["eval_loss"], prediction.metrics["test_loss"]]
        assert len(seen) == gpus
        return dict(trainer.model.state_dict()), torch.tensor(losses), torch.tensor(prediction.predictions)

    return run


@pytest.fixture
def assert_like_one_gpu(results, gpus):
    def check(make_model, data, **options):
        assert_equal(
            results(make_model, data, gpus, **options), results(make_model, data, 1, dp_patch.disabled, **options)
        )

    return check


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"average_tokens_across_devices": False} if VERSION >= (4, 47) else {},
        {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1, "num_train_epochs": 2},
        {"label_smoothing_factor": 0.1},
    ],
    ids=["plain", "tokens not averaged", "accumulation and clipping", "label smoothing"],
)
@pytest.mark.slow
def test_a_language_model_with_uneven_labels_and_a_last_batch_of_one(assert_like_one_gpu, options):
    assert_like_one_gpu(llama, texts(13), **options)


@pytest.mark.devices(3)
@pytest.mark.slow
def test_models_that_take_their_own_mean(assert_like_one_gpu):
    sentences = [{"input_ids": text["input_ids"], "labels": index % 3} for index, text in enumerate(texts(11))]
    assert_like_one_gpu(lambda: bert("BertForSequenceClassification"), sentences)
    assert_like_one_gpu(lambda: bert("BertForTokenClassification"), texts(9, vocabulary=3))


def test_stock_differs(results, gpus):
    def model():
        return bert("BertForTokenClassification")

    stock, one = (results(model, texts(12, vocabulary=3), count, dp_patch.disabled) for count in (gpus, 1))
    assert not torch.allclose(stock[1], one[1], atol=0.01)


@pytest.mark.skipif(VERSION < (4, 57), reason="earlier releases count nothing in evaluation")
def test_a_loss_function_gets_the_whole_batch_and_its_count(assert_like_one_gpu):
    def loss(outputs, labels, num_items_in_batch):
        return outputs.logits[labels >= 0].square().sum() / num_items_in_batch

    assert_like_one_gpu(llama, texts(9), trainer_options={"compute_loss_func": loss})


def test_a_per_sample_loss_is_averaged_as_in_stock(make_trainer, gpus):
    class PerSample(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return model(input_ids=inputs["input_ids"], use_cache=False).logits.square().mean((1, 2))

    def trained(scope):
        torch.manual_seed(0)
        with scope():
            trainer = make_trainer(llama(), texts(12), gpus, PerSample)
            trainer.train()
        return trainer.model.state_dict()

    assert_equal(trained(dp_patch.enabled), trained(dp_patch.disabled))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow
def test_lora_with_gradient_checkpointing(assert_like_one_gpu, reentrant):
    peft = pytest.importorskip("peft")

    def model():
        net = llama()
        net.enable_input_require_grads()  # which version 4 leaves to the user
        return peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False))

    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_like_one_gpu(model, texts(15), gradient_accumulation_steps=2, **checkpointing)


def test_a_step_that_skips_the_model_still_gets_the_held_gradients(assert_like_one_gpu):
    class Skipping(transformers.Trainer):
        def training_step(self, model, inputs, *count):
            if self.accelerator.sync_gradients:
                return torch.zeros((), device=self.args.device)
            return super().training_step(model, inputs, *count)

    assert_like_one_gpu(llama, texts(18), kind=Skipping, gradient_accumulation_steps=3, max_grad_norm=0.1)


def test_mixed_precision_with_a_scaler(results, gpus):
    dtypes = set()

    def model():
        net = llama()
        net.lm_head.register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
        return net

    options = {"fp16": True, "gradient_accumulation_steps": 2}
    expected = results(model, texts(13), 1, dp_patch.disabled, **options)
    torch.testing.assert_close(results(model, texts(13), gpus, **options), expected, rtol=0, atol=5e-3)
    assert dtypes == {torch.float16}


@pytest.mark.parametrize("mode", ["auto", "replicas"])
@pytest.mark.slow
def test_accumulation_sends_weights_and_gradients_once(simulation, make_trainer, monkeypatch, mode):
    monkeypatch.setattr(nn.DataParallel.__init__, "__defaults__", ([0, 1], None, 0))

    def bytes_moved(scope):
        before = simulation.bytes_moved
        with scope():
            make_trainer(llama(hidden_size=64, use_cache=False), texts(24), 2, gradient_accumulation_steps=4).train()
        return simulation.bytes_moved - before

    assert bytes_moved(functools.partial(dp_patch.enabled, mode=mode)) < 0.3 * bytes_moved(dp_patch.disabled)


class Pairs(nn.Module):
    """Its loss is a sum over pairs of rows, and it takes a list that has nothing to do with the batch."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 4)

    def get_input_embeddings(self):
        return self.table

    def forward(self, input_ids, labels, size):
        z = self.table(input_ids).mean(1) * size[0] / size[-1]
        return {"loss": (z @ z.T).logsumexp(1).sum(), "logits": z}


def test_a_loss_may_look_across_the_batch(assert_like_one_gpu):
    def collate(rows):
        return {**transformers.default_data_collator(rows), "size": [2, 3]}

    assert_like_one_gpu(Pairs, texts(14), trainer_options={"data_collator": collate})


class Strict(transformers.Trainer):
    """As TRL's trainers are. It is defined before dp_patch is enabled."""

    def __init__(self, args, **options):
        before = args.n_gpu
        super().__init__(args=args, **options)
        if max(before, self.args.n_gpu) > 1:
            raise ValueError("one GPU in each process")


def test_a_subclass_that_refuses_several_gpus_trains_as_on_one(assert_like_one_gpu, make_trainer, gpus):
    assert_like_one_gpu(llama, texts(13), kind=Strict)
    for scope in (dp_patch.disabled(), dp_patch.enabled(mode="replicas")):
        with scope, pytest.raises(ValueError, match="one GPU in each process"):
            make_trainer(llama(), texts(6), gpus, Strict)


def test_a_subclass_reads_one_gpu_only_while_it_is_made_and_computes_a_loss(gpus, make_trainer):
    def note(when, arguments):
        seen[when] = arguments.n_gpu, arguments.train_batch_size, arguments.eval_batch_size

    class Mixin:
        def __init__(self, args, **options):
            note("made", args)
            super().__init__(args=args, **options)

        def compute_loss(self, model, inputs, *args, **options):
            note("loss", self.args)
            assert type(model) is nn.DataParallel and model.config.vocab_size == 20
            return super().compute_loss(model, inputs, *args, **options)

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, *others, **options):
            note("callback", args)

    seen = {}
    with dp_patch.enabled():
        kind = type("Late", (Mixin, transformers.Trainer), {})
        make_trainer(llama(), texts(6), gpus, kind, {"callbacks": [Callback()]}).train()
    assert seen == {"made": (1, 6, 6), "loss": (1, 6, 6), "callback": (gpus, 6, 6)}
    assert "__init_subclass__" not in vars(transformers.Trainer) and not hasattr(Mixin.__init__, "__wrapped__")


def scaled_loss(trainer, model, inputs, return_outputs=False, num_items_in_batch=None):
    """It makes up for the mean that the trainer takes over the devices' losses."""
    outputs = model(**inputs, **({"num_items_in_batch": num_items_in_batch} if VERSION >= (4, 46) else {}))
    loss = outputs.loss * trainer.args.n_gpu
    return (loss, outputs) if return_outputs else loss


class Scaling(transformers.Trainer):
    compute_loss = scaled_loss


def scaling_instance(**options):
    trainer = transformers.Trainer(**options)
    trainer.compute_loss = types.MethodType(scaled_loss, trainer)
    return trainer


@pytest.mark.parametrize("kind", [Scaling, scaling_instance])
@pytest.mark.slow
def test_a_loss_that_is_multiplied_by_the_number_of_gpus_keeps_its_scale(assert_like_one_gpu, kind):
    assert_like_one_gpu(llama, texts(13), kind=kind, gradient_accumulation_steps=2)


def test_a_generation_batch_that_was_sized_for_one_gpu_is_fitted_to_the_loader(gpus, make_trainer):
    class Generating(Strict):
        def __init__(self, args, **options):
            args.steps_per_generation = 4
            args.generation_batch_size = 4 * args.per_device_train_batch_size
            super().__init__(args, **options)

    on_one = make_trainer(llama(), texts(6), 1, Generating).args.generation_batch_size
    with dp_patch.enabled():
        assert make_trainer(llama(), texts(6), gpus, Generating).args.generation_batch_size == on_one


@pytest.mark.parametrize("kind", [transformers.Trainer, Strict])
@pytest.mark.parametrize("mode", ["auto", "replicas"])
@pytest.mark.slow
def test_under_the_option_devices_a_trainer_sees_one_gpu_and_keeps_its_batch(devices, make_trainer, kind, mode):
    def script(visible):
        torch.manual_seed(0)
        trainer = make_trainer(model := llama(), texts(24), 1, kind, visible=visible)
        trainer.train()
        facts = trainer.args.n_gpu, trainer.state.global_step, trainer.model_wrapped is model
        return facts, dict(model.state_dict()), torch.tensor(trainer.evaluate()["eval_loss"])

    with dp_patch.enabled(devices=devices, mode=mode), Work() as work:
        got = script(len(devices))
    assert_equal(got, script(1))
    work.assert_shared_by(devices)


def test_generation_is_shared_out(gpus, make_trainer):
    def predictions(count, scope):
        torch.manual_seed(0)
        config = transformers.T5Config(
            vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
        model, options = transformers.T5ForConditionalGeneration(config), {"generation_max_length": 5}
        seen, data = devices_seen_by(model.lm_head), [{"input_ids": text["input_ids"]} for text in texts(9)]
        with scope():
            trainer = make_trainer(
                model, data, count, transformers.Seq2SeqTrainer, predict_with_generate=True, **options
            )
            return trainer.predict(data).predictions.tolist(), len(seen)

    assert predictions(gpus, dp_patch.enabled) == (predictions(1, dp_patch.disabled)[0], gpus)


def test_on_replicas_it_trains_as_under_stock(gpus, make_trainer):
    def trained(scope):
        torch.manual_seed(0)
        model = llama(use_cache=False)
        with scope:
            make_trainer(model, texts(18)[6:], gpus, gradient_accumulation_steps=2).train()
            return dict(model.state_dict()), dp_patch.explain(model).shares

    assert_equal(trained(dp_patch.enabled(mode="replicas")), trained(dp_patch.disabled()))


def read_memory(h):
    """As an extension does, which asks neither the tensor's class nor a mode."""
    if is_spread(h):
        with torch._C.DisableTorchFunction():
            torch._C.TensorBase.data_ptr(h)
    return h


class ReadsItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: h.clone())
    backward = staticmethod(lambda ctx, gradient: read_memory(gradient))


KERNELS = {
    "in the forward": read_memory,
    "in the backward": ReadsItsGradient.apply,
    "that would lose the gradient": lambda h: torch.Tensor(h) if is_spread(h) else h,
}


class Kernel(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h)


class Counts(nn.BatchNorm1d):
    """It keeps state in each of the usual ways, and draws."""

    def __init__(self):
        super().__init__(5)
        self.register_buffer("rebound", torch.zeros(()))
        self.calls = 0

    def forward(self, h):
        self.rebound, self.calls = self.rebound + 1, self.calls + 1
        return nn.functional.dropout(super().forward(h), 0.2, self.training)


def llama_with(*layers):
    model = llama(use_cache=False)
    model.model.norm = nn.Sequential(model.model.norm, *layers)
    return model


def of_its_own_class(model):
    """A warning comes once for each class. The name stays, since transformers picks the loss by it."""
    model.__class__ = type(type(model).__name__, (type(model),), {})
    return model


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, *count):
        model.train()
        loss = model(labels=inputs.pop("labels"), **inputs).loss.mean()
        self.accelerator.backward(loss)
        return loss.detach()


def all_labelled(count):
    return [{"input_ids": text["input_ids"], "labels": text["input_ids"]} for text in texts(count)]


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2}, {"kind": OwnStep}, {"eval_on_start": True, "eval_strategy": "epoch"}],
    ids=["plain", "accumulation", "a step of its own", "evaluation first"],
)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_a_step_that_meets_an_undeclared_kernel_is_repeated_on_replicas(gpus, make_trainer, kernel, options):
    def trained(*, from_the_start):
        torch.manual_seed(0)
        model = of_its_own_class(llama_with(counts := Counts(), Kernel(KERNELS[kernel])))
        if from_the_start:
            pretend_to_use_liger(model)
        with dp_patch.enabled(), recorded_warnings() as messages:
            trainer = make_trainer(model, texts(30)[6:], gpus, **options)
            trainer.train()
            hits = dp_patch.explain(model).cache_hits
            trainer.evaluate()
            assert dp_patch.explain(model).cache_hits > hits
        return (dict(model.state_dict()), counts.calls), messages

    got, messages = trained(from_the_start=False)
    if "eval_on_start" not in options or kernel == "in the forward":  # or that evaluation was exact
        assert_equal(got, trained(from_the_start=True)[0])
    assert sum("repeated its step" in message for message in messages) == 1
    assert not any('mode="exact"' in message for message in messages)


def pretend_to_use_liger(model):
    """On a part that never runs, since its kernels need a real GPU."""

    def forward():
        raise NotImplementedError

    forward.__module__ = "liger_kernel.transformers"
    model.tower = nn.Identity()
    model.tower.forward = forward


def add_a_kernel(model):
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: read_memory(output))


def classified(count):
    return [{"input_ids": text["input_ids"], "labels": index % 3} for index, text in enumerate(texts(count))]


# Before 5.0 an evaluation has no count, and a causal model's mean leaves out labels that the weights include.
LOSSES = {
    "a sum over the count": (lambda: llama(use_cache=False), texts(13) if VERSION >= (5, 0) else all_labelled(13)),
    "a mean over labels": (lambda: bert("BertForTokenClassification"), texts(13, vocabulary=3)),
    "a mean over rows": (lambda: bert("BertForSequenceClassification"), classified(11)),
    "first in a tuple": (lambda: bert("BertForSequenceClassification", return_dict=False), classified(11)),
}


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}], ids=["plain", "accumulation"])
@pytest.mark.parametrize("cause", [pretend_to_use_liger, add_a_kernel])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.slow
def test_on_replicas_for_its_kernels_the_loss_and_gradients_are_one_gpus(assert_like_one_gpu, loss, cause, options):
    def model():
        models.append(of_its_own_class(make()))
        cause(models[-1])
        return models[-1]

    (make, data), models = LOSSES[loss], []
    with recorded_warnings() as messages:
        assert_like_one_gpu(model, data, max_grad_norm=0, **options)
    assert dp_patch.explain(models[0]).cache_hits
    assert len(messages) == 1 and "on replicas" in messages[0]


def test_on_replicas_for_its_kernels_a_scaled_loss_keeps_its_scale(assert_like_one_gpu):
    with recorded_warnings():
        assert_like_one_gpu(lambda: llama_with(Kernel(read_memory)), all_labelled(13), kind=Scaling, max_grad_norm=0)


def test_if_replicas_fail_too_the_exact_calls_error_is_raised(gpus, make_trainer):
    def fail(h):
        read_memory(h)
        raise ValueError("the user's own")

    with dp_patch.enabled(), pytest.raises(RuntimeError) as caught:
        make_trainer(llama_with(Kernel(fail)), texts(6), gpus).train()
    # On a CUDA build of torch the advice is in the message itself.
    shown = " ".join([str(caught.value), *caught.value.__notes__])
    assert "rowwise" in shown and "the user's own" in shown


def attend(module, query, key, value, attention_mask, scaling=None, **options):
    """Stands for FlashAttention: it takes no spread tensor."""
    scores = read_memory(query) @ read_memory(key).mT * scaling
    return (scores.softmax(-1) @ read_memory(value)).transpose(1, 2).contiguous(), None


@pytest.fixture
def registry(monkeypatch):
    found = getattr(transformers.modeling_utils, "ALL_ATTENTION_FUNCTIONS", None)
    if found is None:
        pytest.skip("it came with 4.48")
    monkeypatch.setitem(getattr(found, "_global_mapping", found), "own_kernel", attend)
    return found


def llama_attending_by(name):
    model = llama(use_cache=False)
    model.config._attn_implementation = name
    return model


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"])
@pytest.mark.slow
def test_a_registered_attention_function_runs_on_each_part_of_exact_calls(assert_like_one_gpu, registry, reentrant):
    def model():
        models.append(llama_attending_by("own_kernel"))
        return models[-1]

    models = []
    checkpointing = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_like_one_gpu(model, texts(18)[6:], **({} if reentrant is None else checkpointing))
    report = dp_patch.explain(models[0])
    assert report.shares == pytest.approx((0.5, 0.5), abs=0.03) and not report.cache_hits
    assert not any("self_attn" in gather.module for gather in report.gathers)


def test_so_it_does_without_a_trainer_and_the_registry_is_left_as_it_was(devices, registry):
    before = dict(registry)
    model, tokens = llama_attending_by("own_kernel").cuda(), torch.randint(20, (6, 5)).cuda()
    expected = model(tokens).logits
    with dp_patch.enabled(devices=devices), Work() as work:
        assert_equal(model(tokens).logits, expected)
        assert dict(registry) == before
    work.assert_shared_by(devices)


@pytest.mark.parametrize(
    "given",
    [{"attention_mask": object()}, {"attention_mask": None, "cu_seq_lens_q": torch.tensor([0, 7, 30])}],
    ids=["a block mask", "packed sequences"],
)
def test_attention_that_goes_by_positions_in_the_batch_gets_it_whole(devices, registry, given):
    class Attending(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return registry["own_kernel"](self, h, h, h, **given)[0]

    def by_position(module, query, *others, **options):
        return read_memory(query) * torch.arange(len(query), device=query.device).view(-1, 1, 1, 1), None

    getattr(registry, "_global_mapping", registry)["own_kernel"] = by_position
    assert_like_one_device(lambda wrap: wrap(Attending(4, 4).cuda())(torch.randn(6, 2, 5, 4).cuda()), devices, "exact")


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_the_advice_to_declare_the_kernel_gives_one_gpus_result(assert_like_one_gpu, kernel):
    assert_like_one_gpu(lambda: llama_with(dp_patch.rowwise(Kernel(KERNELS[kernel]))), texts(12))


def test_a_librarys_layers_may_be_declared_by_their_class(assert_like_one_gpu):
    def model():
        net = llama()
        mlp = net.model.layers[0].mlp
        mlp.__class__, mlp.act_fn = dp_patch.rowwise(type("Own", (type(mlp),), {})), Kernel(read_memory)
        return net

    assert_like_one_gpu(model, texts(13), gradient_checkpointing=True, gradient_accumulation_steps=2)


def test_a_wrapped_model_falls_back_too(results, gpus):
    def model():
        return llama_with(Kernel(read_memory)).cuda()

    with recorded_warnings():
        got = results(lambda: nn.DataParallel(model()), all_labelled(12), gpus)
    assert_equal(got[1:], results(model, all_labelled(12), 1, dp_patch.disabled)[1:])


def test_a_wrapped_model_trains_in_mixed_precision(results, gpus):
    expected = results(llama, texts(13), 1, dp_patch.disabled, fp16=True)
    got = results(lambda: nn.DataParallel(llama().cuda()), texts(13), gpus, fp16=True)
    torch.testing.assert_close(got[1:], expected[1:], rtol=0, atol=5e-3)


def test_in_exact_mode_an_undeclared_kernel_raises(gpus, make_trainer):
    with dp_patch.enabled(mode="exact"), pytest.raises(RuntimeError) as caught:
        make_trainer(llama_with(Kernel(read_memory)), texts(6), gpus).train()
    assert "rowwise" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def test_another_error_in_the_first_step_is_not_repeated(gpus, make_trainer):
    def fail(h):
        calls.append(h)
        raise RuntimeError("the user's own")

    calls = []
    with dp_patch.enabled(), pytest.raises(RuntimeError, match="the user's own"):
        make_trainer(llama_with(Kernel(fail)), texts(6), gpus).train()
    assert len(calls) == 1


class Tagger(nn.Module):
    """A plain module, whose label has an unusual name."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 20)

    def get_input_embeddings(self):
        return self.table

    def forward(self, input_ids, tag_labels):
        logits = self.table(input_ids)
        return {"loss": nn.functional.cross_entropy(logits.mT, tag_labels), "logits": logits}


def tagged(count):
    return [{"input_ids": text["input_ids"], "tag_labels": text["labels"], "spare": 1} for text in texts(count)]


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}], ids=["plain", "accumulation"])
@pytest.mark.parametrize("make", [llama, Tagger])
@pytest.mark.slow
def test_a_wrapped_model_trains_and_evaluates_as_the_model(results, gpus, make, options):
    data = texts(13) if make is llama else tagged(13)
    state, *got = results(lambda: nn.DataParallel(make().cuda()), data, gpus, **options)
    state = {key.removeprefix("module."): value for key, value in state.items()}
    assert_equal((state, *got), results(make, data, 1, dp_patch.disabled, **options))


def test_a_model_init_may_return_a_wrapper(gpus, make_trainer):
    with dp_patch.enabled():
        options = {"model_init": lambda: nn.DataParallel(Tagger().cuda())}
        trainer = make_trainer(None, tagged(6), gpus, trainer_options=options)
        trainer.train()
        assert "eval_loss" in trainer.evaluate() and type(trainer.model) is nn.DataParallel


def test_a_wrapped_model_is_saved_and_resumed_as_the_model(gpus, make_trainer, tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "load_best_model_at_end": True}
    with dp_patch.enabled():
        first, second = (nn.DataParallel(Tagger().cuda()) for _ in range(2))
        make_trainer(first, tagged(6), gpus, **options).train()
        assert list(load_file(tmp_path / "checkpoint-1/model.safetensors")) == ["table.weight"]
        make_trainer(second, tagged(6), gpus)._load_from_checkpoint(str(tmp_path / "checkpoint-1"))
    assert_equal(second.state_dict(), first.state_dict())


def test_a_wrapped_model_stays_the_users_wrapper(gpus, make_trainer):
    wrapper, (text,) = nn.DataParallel(Tagger().cuda()), tagged(1)
    with dp_patch.enabled():
        (trainer := make_trainer(wrapper, tagged(6), gpus)).train()
        assert trainer.model is wrapper
        with dp_patch.enabled(mode="replicas"), pytest.warns(UserWarning, match="gather along dimension 0"):
            output = wrapper(text["input_ids"].repeat(4, 1).cuda(), text["tag_labels"].repeat(4, 1).cuda())
    assert output["loss"].shape == (gpus,)


def test_disable_leaves_a_stock_wrapper(gpus, make_trainer):
    with dp_patch.enabled():
        trainer = make_trainer(llama(), texts(3), gpus)
        trainer.train()
    assert type(trainer.model_wrapped) is nn.DataParallel
    assert trainer.args.n_gpu == gpus


def test_hidden_states_and_dtype_on_every_call(devices):
    class Encoder(transformers.LlamaModel):
        def forward(self, tokens):
            states = super().forward(tokens, output_hidden_states=True, use_cache=False).hidden_states
            return [state.to(self.device, self.dtype) for state in states]

    def script(wrap):
        model = wrap(Encoder(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 2})).cuda())
        return [model(torch.randint(20, (6, 5)).cuda()) for _ in range(3)]

    assert_like_one_device(script, devices, mode="replicas")
    with pytest.raises(StopIteration) if VERSION >= (5, 0) else contextlib.nullcontext():
        script(nn.DataParallel)


def test_the_example_matches_one_gpu(gpus, make_trainer, monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    one, patched = runpy.run_path(str(examples / "huggingface_trainer.py"))["main"]()
    assert patched == pytest.approx(one, rel=1e-4)
    assert one[-1] < one[0]


def test_the_generation_example_gives_one_devices_text_and_shares_the_work(gpus, monkeypatch):
    class Tokenizer:
        """Stands in for the one on the hub: a token for each letter, padded on the left."""

        def __call__(self, prompts, **options):
            longest = max(map(len, prompts))
            ids = torch.tensor([[0] * (longest - len(text)) + [1 + ord(c) % 19 for c in text] for text in prompts])
            return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long()})

        def batch_decode(self, rows, **options):
            return [" ".join(map(str, row)) for row in rows.tolist()]

        pad_token_id = 0

    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    one, patched, shares = runpy.run_path(str(examples / "generate.py"))["compare"](llama().eval(), Tokenizer())
    assert patched == one and len(set(one)) > 1
    assert shares == pytest.approx([0.5, 0.5], abs=0.05)
