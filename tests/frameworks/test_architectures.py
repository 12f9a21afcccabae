"""Real architectures give one device's numbers in an exact call, share out their work, and gather nothing large."""

import pytest
import torch
from exact_kit import Work, assert_exact, own_gradients
from torch import nn

import dp_patch

pytest.importorskip("transformers")
pytest.importorskip("diffusers")

from architectures import ARCHITECTURES, GENERATORS, MIXTURES, mixture, text

pytestmark = pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning")


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow
def test_architecture(name, devices):
    sizes = []

    def measure(module, args, output):
        if isinstance(output, torch.Tensor):
            sizes.append(output.nbytes)

    def script(wrap):
        model, inputs = ARCHITECTURES[name]()
        model = model.double().cuda().eval()  # without dropout, but with the batch's statistics
        for module in model.modules():
            module.training = isinstance(module, nn.BatchNorm2d)
            module.register_forward_hook(measure)
        for key, value in inputs.items():
            if isinstance(value, torch.Tensor):
                inputs[key] = (value.double() if value.is_floating_point() else value).cuda()
        output = wrap(model)(**inputs)
        first = next(iter(output.values()))
        first.square().mean().backward()
        return first, own_gradients(model), dict(model.named_buffers())

    report = assert_exact(script, devices)
    assert sum(gather.bytes for gather in report.gathers) <= max(sizes) / 4, report


IMPLEMENTATIONS = ["eager", "batched_mm", "grouped_mm"]


def on_device(inputs):
    return {name: value.cuda() for name, value in inputs.items()}


def step_of_mixture(family, implementation, prepare=lambda model: None):
    def script(wrap):
        model, inputs = mixture(family, implementation)()
        prepare(model.cuda())
        output = wrap(model)(**on_device(inputs))
        output.loss.backward()
        with torch.no_grad():
            return output.logits, own_gradients(model), wrap(model)(**on_device(inputs)).logits

    return script


def assert_gathers_only_the_routing(report):
    assert {gather.operator for gather in report.gathers} <= {"sort", "histc", "where"}, report


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.slow
def test_mixture_of_experts_trains_and_infers(family, implementation, devices):
    assert_gathers_only_the_routing(assert_exact(step_of_mixture(family, implementation), devices))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_mixture_of_experts_can_be_recomputed(implementation, devices):
    script = step_of_mixture("mixtral", implementation, lambda model: model.gradient_checkpointing_enable())
    assert_gathers_only_the_routing(assert_exact(script, devices))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_mixture_of_experts_trains_under_autocast(implementation, devices):
    def step(wrap):
        torch.manual_seed(0)
        model, inputs = mixture("mixtral", implementation)()
        with torch.autocast("cuda", torch.bfloat16):
            output = wrap(model.cuda())(**on_device(inputs))
        output.loss.backward()
        return output.loss, own_gradients(model)

    expected = step(lambda model: model)
    with dp_patch.enabled(mode="exact"), Work() as work:
        got = step(lambda model: nn.DataParallel(model, devices))
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0.002)
    work.assert_shared_by(devices)


def test_mixture_of_experts_on_gpus_without_a_grouped_product(devices, monkeypatch):
    monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    report = assert_exact(step_of_mixture("mixtral", "grouped_mm"), devices)
    assert_gathers_only_the_routing(report)
    assert max(report.shares) < 1.15 / len(devices)


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.slow
def test_generation_gives_one_devices_tokens_and_leaves_its_cache_on_the_devices(name, devices):
    make, options = GENERATORS[name]

    def script(wrap):
        model = make()[0].double().cuda().eval()
        return wrap(model).generate(**on_device(text()), **options, min_new_tokens=4, max_new_tokens=4)

    report = assert_exact(script, devices)
    assert {gather.operator for gather in report.gathers} <= {"index_select", "where"}, report  # of row numbers


@pytest.mark.parametrize("name", ["static cache", "state space", "experts"])
def test_a_token_sends_neither_the_weights_nor_the_cache(name, simulation):
    make, options = GENERATORS[name]
    model, inputs, sent = make()[0].cuda().eval(), on_device(text()), []
    with dp_patch.enabled(mode="exact", broadcast="always"):
        for count in (2, 6):
            start = simulation.bytes_moved
            nn.DataParallel(model).generate(**inputs, **options, min_new_tokens=count, max_new_tokens=count)
            sent.append(simulation.bytes_moved - start)
    assert (sent[1] - sent[0]) / 4 < sum(weight.nbytes for weight in model.parameters()) / 20
