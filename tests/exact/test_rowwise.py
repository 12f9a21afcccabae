"""`rowwise` runs a function on each device's part."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, is_spread, one_step, own_gradients, with_head
from helpers import ROWS, WIDTH, assert_equal, assert_like_one_device, model_with, rows
from torch import nn

import dp_patch


def kernel(h, scale=1.0):
    """Has no rule."""
    return torch.special.bessel_j0(h.detach()) * h * scale


@dp_patch.rowwise
def decorated(h):
    return kernel(h)


@pytest.mark.distinct_devices
def test_each_device_gets_its_part_as_a_plain_tensor(exact):
    seen = []
    look = dp_patch.rowwise(lambda h: seen.append((type(h), h.device.index, torch.cuda.current_device(), len(h))) or h)
    assert is_spread(nn.DataParallel(model_with(lambda self, x: look(self.layer(x))), exact)(rows(5)))
    assert seen == [(torch.Tensor, 0, 0, 3), (torch.Tensor, 1, 1, 2)]


@dp_patch.rowwise
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return kernel(h) * weight

    @staticmethod
    def backward(ctx, gradient):
        h, weight = ctx.saved_tensors
        return gradient * weight, (gradient * h).sum(0)


def _into_a_plain_tensor(self, h):
    result = torch.zeros(ROWS, WIDTH).cuda()
    dp_patch.rowwise(lambda h, out: out.data.copy_(h * 2) is None)(h, result)
    return h * result


def _from_a_filled_tensor(self, h):
    padded = torch.zeros(ROWS, 2 * WIDTH, device=h.device)
    padded[:, :WIDTH] = h
    return decorated(padded)


USES = {
    "a tensor that the forward has filled": _from_a_filled_tensor,
    "a function": lambda self, h: decorated(h),
    "a plain tensor with rows": lambda self, h: dp_patch.rowwise(kernel)(h, scale=torch.arange(ROWS).cuda()[:, None]),
    "a weight": lambda self, h: dp_patch.rowwise(kernel)(h, self.head.bias),
    "a weight in a closure": lambda self, h: dp_patch.rowwise(lambda own: kernel(self.head(own)))(h),
    "a weight as long as the batch": lambda self, h: dp_patch.rowwise(lambda own, w: own * w.sum())(h, self.long),
    "an autograd function": lambda self, h: Scaled.apply(h, self.head.bias),
    "an autograd function inside": lambda self, h: dp_patch.rowwise(lambda own: Scaled.apply(own, self.head.bias))(h),
    "several results": lambda self, h: dp_patch.rowwise(lambda own: {"h": (kernel(own), 3)})(h)["h"][0],
    "fewer rows": lambda self, h: dp_patch.rowwise(lambda own: own[own[:, 0] > own[:, 1]])(h),
    "an edit": lambda self, h: dp_patch.rowwise(torch.Tensor.relu_)(h) + h,
    "an edit of a plain tensor": _into_a_plain_tensor,
}


@pytest.mark.parametrize("use", USES)
def test_is_right_and_gathers_nothing(use, devices):
    def script(wrap):
        return one_step(lambda self, x: USES[use](self, self.layer(x)), long=nn.Parameter(torch.randn(ROWS)))(wrap)

    assert assert_exact(script, devices).gathers == ()


def test_without_it_the_kernel_gathers(devices):
    assert assert_exact(one_step(lambda self, x: kernel(self.layer(x))), devices).gathers


@pytest.mark.distinct_devices
def test_it_splits_an_argument_that_is_still_plain(devices):
    assert_exact(one_step(lambda self, x: dp_patch.rowwise(F.linear)(x, self.layer.weight)), devices)


def test_where_a_tensor_is_split_does_not_decide_what_a_row_is(devices):
    assert_exact(one_step(lambda self, x: dp_patch.rowwise(lambda own: own.softmax(1))(self.layer(x).T)), devices)


def test_rows_get_different_draws(exact):
    model = model_with(lambda self, x: dp_patch.rowwise(torch.rand_like)(self.layer(x)))
    torch.manual_seed(0)
    assert len(nn.DataParallel(model, exact)(rows()).cpu().unique(dim=0)) == ROWS


@pytest.mark.parametrize("function", [torch.sum, lambda h: h[0, 0].item(), lambda h: h.T], ids="abc")
def test_a_result_that_is_no_rows_is_refused(function, exact):
    with pytest.raises(RuntimeError, match=r"declared rowwise.*remove the declaration"):
        nn.DataParallel(model_with(lambda self, x: dp_patch.rowwise(function)(self.layer(x))), exact)(rows(5))


def test_an_edit_of_what_all_rows_share_is_refused(exact):
    count = dp_patch.rowwise(lambda h, total: total.add_(h.detach().sum(0)) * h)
    with pytest.raises(RuntimeError, match="edited an argument that all rows share"):
        nn.DataParallel(model_with(lambda self, x: count(self.layer(x), torch.zeros(WIDTH).cuda())), exact)(rows())


def test_takes_only_what_can_be_called():
    with pytest.raises(TypeError, match="takes a function"):
        dp_patch.rowwise(3)


class WithMethod(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)
        self.stored = dp_patch.rowwise(self.plain)

    def plain(self, x):
        return super().forward(x)

    @dp_patch.rowwise
    def forward(self, x):
        """Its own words."""
        return self.stored(x)


@pytest.mark.parametrize("mode", ["replicas", "exact"])
def test_serves_methods_in_either_mode(mode, devices):
    def script(wrap):
        model = copy.deepcopy(WithMethod().cuda())
        wrap(model)(rows()).square().sum().backward()
        return own_gradients(model)

    assert_like_one_device(script, devices, mode=mode)


def test_elsewhere_it_changes_nothing():
    h = torch.randn(4, 3)
    assert_equal(decorated(h), kernel(h))
    assert WithMethod.forward.__doc__ == "Its own words." and decorated.__name__ == "decorated"
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert b"dp_patch" not in pickle.dumps([dp_patch.rowwise(kernel), WithMethod()])
    assert pickle.loads(pickle.dumps(dp_patch.rowwise(kernel))) is kernel


def test_serves_a_loss_outside_the_call(devices):
    def script(wrap):
        model = with_head(lambda self, x: self.layer(x))
        result = decorated(wrap(model)(rows()))
        assert is_spread(result) or wrap(model) is model
        return result

    assert_exact(script, devices)
