"""Each sample of torch's `op_db`, split along each axis, gives the plain result and gradient."""

import dataclasses
import itertools

import pytest
import torch
from sample_kit import assert_same, is_dense, observe, on_device, splits_of, tensors_in
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only

from dp_patch._sharded import table

pytestmark = pytest.mark.devices(3)

OPERATORS = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
UNDEFINED_VALUES = ("empty", "new_empty", "resize", "linalg.lstsq")
RANDOM = (
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "uniform"),
    *("rand_like", "randint_like", "randn_like", "dropout", "rrelu", "fractional_max_pool"),
)
MUST_BE_SHARED = {name for name in OPERATORS if name.startswith("nn.functional.")} | {
    *("add", "addmm", "bmm", "cat", "einsum", "expand", "gather", "index_select", "matmul", "mean", "permute"),
    *("repeat", "reshape", "roll", "softmax", "split", "stack", "sum", "var", "where", "__getitem__"),
}
MUST_BE_SHARED -= {f"nn.functional.{name}" for name in ("pdist", "pixel_shuffle", "pixel_unshuffle")}  # one sample each
# Too rare, or with too small operands, to be worth a rule.
WITHOUT_RULE = ("fractional_max_pool2d", "fractional_max_pool3d", "multilabel_soft_margin_loss", "rrelu")
MUST_BE_SHARED -= {f"nn.functional.{name}" for name in WITHOUT_RULE}
# An operator without a rule takes the same way whatever its arguments are.
SAMPLES_WITHOUT_RULE = 2


def variants_of(op):
    return {"function": op.op, **({"in place": op.inplace_variant} if op.inplace_variant else {})}


def has_rule(op):
    names = {op.name.rpartition(".")[2], op.aten_name, op.name.strip("_")}
    return not names.isdisjoint(getattr(function, "__name__", "") for function in table.RULES) or op.name in ("T", "mT")


def samples_of(op):
    supported = op.supported_dtypes("cpu")
    dtype = next((own for own in (torch.float64, torch.float32, torch.int64, torch.cdouble) if own in supported), None)
    if dtype is None:
        return
    torch.manual_seed(0)
    with_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = op.sample_inputs("cpu", dtype, requires_grad=with_grad)
    for sample in samples if has_rule(op) else itertools.islice(samples, SAMPLES_WITHOUT_RULE):
        arguments = (sample.input, *sample.args), sample.kwargs
        if all(map(is_dense, tensors_in(arguments))):
            yield arguments


def draws(name, arguments):
    args, kwargs = arguments
    return any(part in name for part in RANDOM if "normalize" not in name) or (
        kwargs.get("dropout_p") or ("multi_head" in name and args[10])
    )


def check(name, devices):
    """Returns how many runs were compared, and how many of them gathered nothing."""
    op, compared, shared = OPERATORS[name], 0, 0
    for arguments in samples_of(op):
        arguments = on_device(arguments)
        for variant, function in variants_of(op).items():
            try:
                expected, _ = observe(function, arguments)
            except Exception:  # the sample does not suit this variant, or these devices
                continue
            for split in splits_of(arguments):
                got, was_shared = observe(function, arguments, split, devices)
                where = (
                    f"{name} ({variant}) of {tree_map_only(torch.Tensor, torch.Tensor.size, arguments)}, split {split}"
                )
                assert_same(
                    got, expected, where, values=not (name.startswith(UNDEFINED_VALUES) or draws(name, arguments))
                )
                compared, shared = compared + 1, shared + was_shared
    return compared, shared


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_gives_the_plain_result_and_gradient(name, exact):
    compared, shared = check(name, exact)
    if not compared:
        pytest.skip("no sample has an axis to split, or runs on these devices")
    assert shared or name not in MUST_BE_SHARED, f"each of {compared} runs gathered the batch"


def plant(monkeypatch, function, **fields):
    monkeypatch.setitem(table.RULES, function, dataclasses.replace(table.RULES[function], **fields))


@pytest.mark.parametrize("function", [torch.softmax, torch.roll], ids=["softmax", "roll"])
def test_a_rule_that_trusts_the_axis_is_found(function, exact, monkeypatch):
    plant(monkeypatch, function, apply=table.RULES[torch.sin].apply)
    with pytest.raises(AssertionError, match="results"):
        check(function.__name__, exact)


def test_a_view_that_is_taken_for_a_copy_is_found(exact, monkeypatch):
    plant(monkeypatch, torch.select, is_view=False)
    with pytest.raises(AssertionError, match="after an edit"):
        check("select", exact)


def test_an_edit_of_a_gathered_copy_is_found(exact, monkeypatch):
    plant(monkeypatch, torch.Tensor.cumsum_, writes=())
    with pytest.raises(AssertionError, match="operands"):
        check("cumsum", exact)
