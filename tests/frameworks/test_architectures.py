"""Real architectures give one device's numbers in an exact call, share out their work, and gather nothing large."""

import pytest
import torch
from exact_kit import assert_exact, own_gradients
from torch import nn

pytest.importorskip("transformers")
pytest.importorskip("diffusers")

from architectures import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("error::dp_patch.DataParallelWarning")


@pytest.mark.parametrize("name", ARCHITECTURES)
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
