"""The Hugging Face ``Trainer`` on several GPUs gives the results of one GPU with the same total batch size."""

import contextlib
import functools
import runpy
import types
from pathlib import Path

import pytest
import torch
from exact_kit import devices_seen_by, is_spread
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


def bert(kind):
    config = transformers.BertConfig(
        **SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0, max_position_embeddings=8, num_labels=3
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

    def make(model, data, gpus, kind=transformers.Trainer, trainer_options=None, **options):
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
        arguments._n_gpu = gpus  # as if CUDA_VISIBLE_DEVICES had hidden the others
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
def test_a_language_model_with_uneven_labels_and_a_last_batch_of_one(assert_like_one_gpu, options):
    assert_like_one_gpu(llama, texts(13), **options)


@pytest.mark.devices(3)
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


def test_a_subclass_sees_the_trainer_as_in_stock_and_the_model_through_its_wrapper(gpus, make_trainer):
    class Looking(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **options):
            seen.add((type(model), self.args.n_gpu, self.args.train_batch_size, model.config.vocab_size))
            return super().compute_loss(model, inputs, *args, **options)

    seen, model = set(), llama()
    model.register_forward_hook(lambda *_: seen.add(trainer.args.n_gpu))
    with dp_patch.enabled():
        (trainer := make_trainer(model, texts(6), gpus, Looking)).train()
    assert seen == {(nn.DataParallel, gpus, 6, 20), gpus}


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


@pytest.mark.parametrize("reason", ["mode", "kernels"])
def test_on_replicas_it_trains_as_under_stock(gpus, make_trainer, reason):
    def trained(scope):
        torch.manual_seed(0)
        model = llama(use_cache=False)
        if reason == "kernels":  # on a part that never runs, since they need a real GPU
            model.tower = nn.Identity()
            model.tower.config = types.SimpleNamespace(_attn_implementation="flash_attention_2")
        with scope:
            make_trainer(model, texts(18)[6:], gpus, gradient_accumulation_steps=2).train()
            return dict(model.state_dict()), dp_patch.explain(model).shares

    patched = trained(dp_patch.enabled(mode="replicas" if reason == "mode" else "auto"))
    assert_equal(patched, trained(dp_patch.disabled()))


def read_memory(h):
    """As an extension does, which asks neither the tensor's class nor a mode."""
    if is_spread(h):
        with torch._C.DisableTorchFunction():
            torch._C._to_dlpack(h)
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


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, *count):
        model.train()
        loss = model(labels=inputs.pop("labels"), **inputs).loss.mean()
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2}, {"kind": OwnStep}, {"eval_on_start": True, "eval_strategy": "epoch"}],
    ids=["plain", "accumulation", "a step of its own", "evaluation first"],
)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_step_that_meets_an_undeclared_kernel_is_repeated_on_replicas(gpus, make_trainer, kernel, options):
    def trained(mode):
        torch.manual_seed(0)
        model = llama_with(counts := Counts(), Kernel(KERNELS[kernel]))
        model.__class__ = type("Own", (type(model),), {})  # a warning comes once for each class
        with dp_patch.enabled(mode=mode), recorded_warnings() as messages:
            trainer = make_trainer(model, texts(30)[6:], gpus, **options)
            trainer.train()
            hits = dp_patch.explain(model).cache_hits
            trainer.evaluate()
            assert dp_patch.explain(model).cache_hits > hits
        return (dict(model.state_dict()), counts.calls), messages

    got, messages = trained("auto")
    if "eval_on_start" not in options or kernel == "in the forward":  # or that evaluation was exact
        assert_equal(got, trained("replicas")[0])
    assert sum("repeated its step" in message for message in messages) == 1
    assert not any('mode="exact"' in message for message in messages)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_advice_to_declare_the_kernel_gives_one_gpus_result(assert_like_one_gpu, kernel):
    assert_like_one_gpu(lambda: llama_with(dp_patch.rowwise(Kernel(KERNELS[kernel]))), texts(12))


def test_a_librarys_layers_may_be_declared_by_their_class(assert_like_one_gpu):
    def model():
        net = llama()
        mlp = net.model.layers[0].mlp
        mlp.__class__, mlp.act_fn = dp_patch.rowwise(type("Own", (type(mlp),), {})), Kernel(read_memory)
        return net

    assert_like_one_gpu(model, texts(13), gradient_checkpointing=True, gradient_accumulation_steps=2)


def test_a_wrapped_model_falls_back_too(gpus, make_trainer):
    def trained(mode):
        torch.manual_seed(0)
        model = nn.DataParallel(llama_with(Counts(), Kernel(read_memory)).cuda())
        with dp_patch.enabled(mode=mode), recorded_warnings():
            make_trainer(model, texts(18)[6:], gpus).train()
        return dict(model.state_dict())

    assert_equal(trained("auto"), trained("replicas"))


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
        with pytest.warns(UserWarning, match="gather along dimension 0"):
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

    assert_like_one_device(script, devices, mode="auto")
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
