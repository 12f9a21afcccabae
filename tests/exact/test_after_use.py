"""Hooks on a spread tensor that has been used, edits of one, and the operators that compile their branches."""

import pytest
import torch
from exact_kit import assert_exact, one_step, own_gradients, with_head
from helpers import FEATURES, WIDTH, assert_like_one_device, model_with, rows
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

import dp_patch

SIDE_USES = {
    "detached copy": lambda hidden: hidden.clone().detach(),
    "logged number": lambda hidden: hidden.abs().mean().item(),
    "graph that no backward takes": lambda hidden: hidden.tanh(),
}


@pytest.mark.parametrize("view", [False, True], ids=["tensor", "view"])
@pytest.mark.parametrize("use", SIDE_USES)
def test_a_hook_replaces_the_gradient_if_no_earlier_use_has_a_share_in_it(use, view, devices):
    def forward(model, x):
        hidden = model.layer(x)
        hidden = hidden.unsqueeze(1) if view else hidden
        model.kept = SIDE_USES[use](hidden)
        hidden.register_hook(lambda gradient: gradient.flip(0))
        hidden.register_hook(lambda gradient: gradient / gradient.norm())
        return model.head(hidden)

    assert_exact(one_step(forward), devices)


def test_each_backward_decides_anew_whether_a_late_hook_has_the_whole_gradient(devices):
    def script(wrap):
        seen = []
        hidden = wrap(nn.Linear(FEATURES, WIDTH).cuda())(rows())
        earlier = hidden.sin().sum()
        hidden.register_hook(seen.append)
        later = hidden.square().sum()
        for loss in (later, earlier, earlier + later, later):
            loss.backward(retain_graph=True)
        return seen

    assert_exact(script, devices)


@pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning")
def test_hooks_as_deeplift_sets_them_work_by_default(devices):
    def script(wrap):
        def rescale(layer, inputs):
            reference = inputs[0].clone().detach()
            inputs[0].register_hook(lambda gradient: gradient * (reference - reference.flip(0)))
            return inputs[0].clone()

        model = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2)).cuda()
        model[1].register_forward_pre_hook(rescale)
        wrapper = wrap(model)
        x = rows().requires_grad_()
        return [torch.autograd.grad(wrapper(x)[:, 0].sum(), x) for _ in range(2)]

    assert_like_one_device(script, devices, mode="auto")


def test_an_accumulation_hook_on_a_used_leaf_is_refused_with_its_remedy(exact):
    wrapper = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda())
    seen = []
    early = wrapper(rows()).detach().requires_grad_()
    early.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.sum().item()))
    early.sum().backward()
    assert seen == [early.numel()]
    late = wrapper(rows()).detach().requires_grad_()
    late.sum()
    with pytest.raises(RuntimeError, match=r"dp_patch.*before the tensor's first use"):
        late.register_post_accumulate_grad_hook(seen.append)


PRODUCTS = {
    "matmul": lambda weight, batch: weight @ batch,
    "linear": lambda weight, batch: F.linear(batch.mT, weight),
    "einsum": lambda weight, batch: torch.einsum("ij,bjk->bik", weight, batch),
}


@pytest.mark.parametrize("is_spread", [False, True], ids=["plain", "spread"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_an_operand_with_one_row_for_each_device_can_be_edited_after_a_product(product, is_spread, devices):
    def forward(model, x):
        batch = model.layer(x) if is_spread else x + 1
        return PRODUCTS[product](model.mixer, batch).sin().sum() + batch.tanh_().sum()

    def script(wrap):
        model = model_with(forward, mixer=nn.Parameter(torch.randn(5, 5)))
        wrap(model)(rows(len(devices), 5, FEATURES)).backward()
        return own_gradients(model)

    assert_exact(script, devices)


@pytest.mark.parametrize("edit", [torch.Tensor.t_, lambda tensor: tensor.unsqueeze_(0)])
def test_a_retained_gradient_outlasts_an_edit_of_the_shape_or_that_is_refused(edit, devices):
    def script(wrap, is_used=False):
        output = wrap(nn.Linear(FEATURES, WIDTH).cuda())(rows())
        output.retain_grad()
        earlier = output.sum() if is_used else 0
        (edit(output).square().sum() + earlier).backward()
        return output.grad

    assert_exact(script, devices)
    with dp_patch.enabled(mode="exact"), pytest.raises(RuntimeError, match=r"dp_patch.*without the underscore"):
        script(nn.DataParallel, is_used=True)


def branching(x, scale):
    return torch.cond(x.square().sum() > 0, lambda x: x * scale, lambda x: x + scale, (x,))


def looping(x, scale):
    return torch.while_loop(lambda turn, x: turn < 2, lambda turn, x: (turn + 1, x * scale), (torch.zeros(()), x))[1]


@pytest.mark.parametrize("operator", [branching, looping])
def test_control_flow_operators_lead_back_to_what_their_functions_close_over(operator, devices):
    """Simulated devices turn the compiler off, and know none of these operators. Their backward cannot run there."""
    if operator is looping and torch.__version__ < (2, 9):
        pytest.skip("this torch cannot differentiate a loop")

    def forward(model, x):
        inputs = model.layer(x).cpu(), model.head.bias.cpu()
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.compiler.set_stance("default"):
            result = operator(*inputs)
        return result, sum(node is not None for node, _ in result.grad_fn.next_functions)

    report = assert_exact(lambda wrap: wrap(with_head(forward))(rows()), devices, shared=False)  # without a mode
    assert report.shares == (0.5, 0.5)
