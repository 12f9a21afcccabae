"""Each sample of torch's `module_db`, split along each axis, gives the plain result, gradients and buffers."""

import copy

import pytest
import torch
from sample_kit import assert_same, is_dense, observe, on_device, splits_of, tensors_in
from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.devices(3)

MODULES = {info.module_cls.__name__: info for info in module_db}
# No sample of theirs has two rows. tests/exact/test_layers.py gives them some.
WITHOUT_A_BATCH = ("RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell", "MultiheadAttention")
WITHOUT_A_BATCH += ("LocalResponseNorm",)
# Too rare, or with too small operands, to be worth a rule. The Gaussian loss has one for a variance for each element.
WITHOUT_RULE = ("FractionalMaxPool2d", "FractionalMaxPool3d", "MultiLabelSoftMarginLoss", "GaussianNLLLoss", "RReLU")


def draws(module):
    kinds = [type(own).__name__ for own in module.modules()]
    dropouts = [
        getattr(own, name, 0) for own in module.modules() for name in ("dropout", "p") if "Loss" not in kinds[0]
    ]
    drops = any(type(rate) is float and rate for rate in dropouts)
    return module.training and (drops or kinds[0].startswith(("RReLU", "Fractional")))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", MODULES)
def test_module_gives_the_plain_result_and_gradients(name, training, exact):
    info, compared, shared = MODULES[name], 0, 0
    if not training and not info.train_and_eval_differ:
        pytest.skip("the same as in training")
    torch.manual_seed(0)
    for sample in info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=training):
        made, given = sample.constructor_input, sample.forward_input
        if given is None or not all(map(is_dense, tensors_in((given.args, given.kwargs)))):
            continue
        module = info.module_cls(*made.args, **made.kwargs).double().cuda().train(training)
        arguments = on_device((given.args, given.kwargs))
        try:
            twin = copy.deepcopy(module)
            expected, _ = observe(twin, arguments, module=twin)
        except Exception:  # the sample does not suit these devices
            continue
        for split in splits_of(arguments):
            twin = copy.deepcopy(module)
            got, was_shared = observe(twin, arguments, split, exact, twin)
            assert_same(got, expected, f"{module} ({sample.desc}), split {split}", values=not draws(module))
            compared, shared = compared + 1, shared + was_shared
    assert shared or name in WITHOUT_A_BATCH + WITHOUT_RULE, f"each of {compared} runs gathered the batch"
