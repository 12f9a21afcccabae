"""What CUDA's kernels ask of a part beyond its values: its layout, the current device, and groups with rows."""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, is_plain, is_spread, own_gradients, spread
from helpers import ROWS, WIDTH, assert_equal, model_with, rows
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import dp_patch
from dp_patch._sharded import dispatch

pytestmark = pytest.mark.devices(3)


@pytest.mark.parametrize("options", [{"num_layers": 2}, {"bidirectional": True}], ids=["stacked", "bidirectional"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_rnn_with_several_states_is_shared_out(devices, kind, options):
    def script(wrap):
        model = model_with(lambda self, x: self.rnn(x, self.rnn(x)[1]), rnn=kind(3, 5, batch_first=True, **options))
        output = wrap(model)(rows(21, 4, 3))
        output[0].square().sum().backward()
        return output, own_gradients(model)

    report = assert_exact(script, devices, shared=False)
    assert report.shares == pytest.approx([1 / 3] * 3)


class Calls(TorchFunctionMode):
    """Notes the arguments and the current device of each call of one function that the parts get."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is self.function and is_plain(args[0]):
            self.seen.append((args, torch.cuda.current_device()))
        return func(*args, **(kwargs or {}))


OPERATORS = {
    "attention": (F.scaled_dot_product_attention, lambda h: F.scaled_dot_product_attention(h, h, h)),
    "attention that draws": (
        F.scaled_dot_product_attention,
        lambda h: F.scaled_dot_product_attention(h, h, h, None, 0.5),
    ),
    "topk": (torch.topk, lambda h: torch.topk(h, 2)),
    "sum of all rows": (torch.sum, torch.sum),
    "variance of all rows": (torch.var_mean, torch.var),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_each_part_runs_with_its_device_current(exact, name):
    function, use = OPERATORS[name]
    model = nn.DataParallel(model_with(lambda self, x: (use(self.layer(x)), torch.cuda.current_device())), exact)
    with Calls(function) as calls:
        _, afterwards = model(rows(ROWS, 2, 4, 3))
    assert [(args[0].device.index, current) for args, current in calls.seen] == [(own, own) for own in exact]
    assert afterwards == exact[0]


def test_what_is_computed_from_weights_is_repeated_with_each_device_current(exact):
    model = nn.DataParallel(model_with(lambda self, x: F.linear(x, torch.tanh(self.layer.weight))), exact)
    with Calls(torch.tanh) as calls:
        model(rows())
    assert [(args[0].device.index, current) for args, current in calls.seen] == [(own, own) for own in exact]


def test_an_operator_outside_a_call_leaves_the_current_device_as_it_was(exact):
    tensor = spread(rows(), 0, exact)
    with torch.cuda.device(exact[1]):
        assert is_spread(tensor.sin())
        assert torch.cuda.current_device() == exact[1]


@pytest.mark.distinct_devices
@pytest.mark.parametrize("mode", ["exact", "replicas"])
def test_backward_enters_no_device_that_is_not_listed(devices, monkeypatch, mode):
    """On a GPU that would make a context, which takes memory from whoever works there."""
    net = model_with(lambda self, x: checkpoint(self.layer, x, use_reentrant=False)).to(1)
    entered, enter = set(), torch.cuda.device.__enter__
    with dp_patch.enabled(mode=mode):
        loss = nn.DataParallel(net, [1, 2])(rows().to(1).requires_grad_()).sum()
        monkeypatch.setattr(torch.cuda.device, "__enter__", lambda guard: entered.add(guard.idx) or enter(guard))
        loss.backward()
    assert entered and entered <= {1, 2}


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped product")
@pytest.mark.parametrize(
    "ends", [(4, 8, 12, 16, 20, 24), (1, 2, 3, 21, 23, 24), (0, 8, 8, 16, 24, 24), (3, 5, 7, 9, 10, 11)]
)
def test_a_part_of_a_grouped_product_gets_no_group_without_rows(devices, ends):
    def forward(self, x):
        return F.grouped_mm(x, self.experts.mT, offs=torch.tensor(ends, dtype=torch.int32).cuda())

    def script(wrap):
        model = model_with(forward, experts=nn.Parameter(torch.randn(len(ends), 8, 4)))
        calls.seen.clear()
        output = wrap(model)(rows(24, 4))[: ends[-1]]  # the rest is undefined
        output.square().sum().backward()
        return output, model.experts.grad

    with Calls(torch._grouped_mm) as calls:
        report = assert_exact(script, devices, shared=False)
    assert all(report.shares) and len(calls.seen) > 1
    for (_, experts, part_ends), _ in calls.seen:
        counts = part_ends.cpu().diff(prepend=torch.zeros(1, dtype=torch.int32))
        assert len(counts) == len(experts) and counts.min() > 0


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_has_one_mask_however_its_rows_lie(exact, monkeypatch, inplace):
    """On a GPU, dropout out of place is another kernel than in place, with other masks. Here it is made one too."""
    monkeypatch.setattr(torch, "dropout", lambda x, p, train: x * (torch.rand_like(x) < 1 - p).flip(-1) / (1 - p))
    monkeypatch.setattr(dispatch, "_decisions", {})  # plans keep the function that they were made with
    masks = []
    for axis in 0, 1:
        ones = spread(torch.ones(ROWS, WIDTH).cuda(), axis, exact)
        torch.manual_seed(0)
        model = nn.DataParallel(model_with(lambda self, x: F.dropout(x, 0.5, inplace=inplace)), exact)
        masks.append(model(ones))
    assert all(map(is_spread, masks))
    assert_equal(*masks, exact=True)
