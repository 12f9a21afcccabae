"""Hooks, `autograd.grad`, functions, checkpoints and TorchScript keep their meaning on spread tensors."""

import contextlib
import ctypes
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step, own_gradients, with_head
from helpers import ROWS, WIDTH, assert_equal, recorded_warnings, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "CompilationUnit"), reason="no TorchScript")

BEFORE_THE_HOOK = {
    "nothing": lambda h: None,
    "a check": lambda h: h.isfinite().all().item() and repr(h),
    "a view": lambda h: h.view(-1),
    "an edit": lambda h: h.relu_(),
}


@pytest.mark.parametrize("before", BEFORE_THE_HOOK)
def test_a_hook_changes_the_whole_gradient(before, devices):
    def forward(self, x):
        h = self.layer(x)
        BEFORE_THE_HOOK[before](h)
        h.register_hook(lambda gradient: gradient / gradient.norm())
        return self.head(h) * h

    assert_exact(one_step(forward), devices)


def _keeps(self, x):
    self.kept = self.layer(x)
    self.columns = self.kept[:, 1:]
    return self.head(self.kept) * self.columns.sum(1, keepdim=True)


LATER = {
    "still spread": lambda model: 0,
    "made whole, and used again": lambda model: model.columns[3].sum() + model.kept.square().sum(),
}


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("name", ["kept", "columns"])
def test_the_gradient_of_a_tensor_that_has_been_used(name, later, devices):
    def script(wrap):
        model, seen = with_head(_keeps), []
        loss = wrap(model)(rows()).sum() + LATER[later](model)
        tensor = getattr(model, name)
        (asked,) = torch.autograd.grad(loss, tensor, retain_graph=True)
        tensor.retain_grad()
        loss.backward(retain_graph=True)
        with tensor.register_hook(seen.append):
            loss.backward(retain_graph=True)
        loss.backward()
        return asked, seen, tensor.grad, tensor.is_leaf

    assert_exact(script, devices)


def test_a_late_hook_that_changes_the_gradient_is_refused(exact):
    model = with_head(_keeps)
    loss = nn.DataParallel(model, exact)(rows()).sum()
    model.kept.register_hook(lambda gradient: -gradient)
    with pytest.raises(RuntimeError, match="Register it before"):
        loss.backward()


def test_a_spread_leaf_is_optimized(devices):
    def script(wrap):
        model = with_head(lambda self, x: self.layer(x))
        latent = wrap(model)(rows()).detach().requires_grad_()
        optimizer = torch.optim.Adam([latent], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            wrap(model.head)(latent).square().sum().backward()
            latent.grad[0].zero_()
            optimizer.step()
        return latent, latent.grad, latent.is_leaf

    assert_exact(script, devices)


def test_gradient_penalty_inside_the_forward(devices):
    def forward(self, x):
        h = self.layer(x)
        slope, unused = torch.autograd.grad(self.head(h).tanh(), (h, h * 2), torch.ones_like(h), True, True, True, True)
        assert unused is None
        return slope

    assert_exact(one_step(forward), devices)


def test_backward_limited_to_inputs_is_right_every_time(devices):
    """torch's threads race here, unless there is only one."""

    def forward(self, x):
        h = self.layer(x)
        for column in range(6):
            h[:, column].mul_(2)
        return h.sum()

    def script(wrap):
        model, x = with_head(forward), rows()
        return [torch.autograd.grad(wrap(model)(x), model.layer.bias) for _ in range(30)]

    assert_exact(script, devices)


def test_hooks_of_weights_and_modules(devices):
    def script(wrap):
        model, seen = with_head(lambda self, x: self.head(self.layer(x)), spare=nn.Linear(2, 2)), []
        model.head.weight.register_hook(lambda gradient: gradient / gradient.norm())
        model.spare.weight.register_hook(seen.append)
        model.head.register_full_backward_hook(lambda module, inputs, outputs: seen.append((inputs, outputs)))
        wrap(model)(rows()).square().sum().backward()
        return seen, own_gradients(model)

    assert_exact(script, devices)


def test_the_old_kind_of_module_hook_runs_on_one_device_and_says_so(devices):
    def script(wrap):
        model, seen = with_head(lambda self, x: self.act(self.layer(x)), act=nn.ReLU()), []
        model.act.register_backward_hook(lambda module, inputs, outputs: seen.append(outputs) or (inputs[0].relu(),))
        wrap(model)(rows()).sum().backward()
        return seen, own_gradients(model)

    with pytest.warns(dp_patch.DataParallelWarning, match="register_full_backward_hook"):
        assert_exact(script, devices, shared=False)


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, scale, label):
        ctx.save_for_backward(h, scale)
        ranks = h.argsort(0)
        ctx.mark_non_differentiable(ranks)
        ctx.factor = len(label)
        return (h - h.mean(0)) * scale, ranks, h.sum(), label

    @staticmethod
    def backward(ctx, gradient, _, of_sum, __):
        h, _ = ctx.saved_tensors
        assert ctx.needs_input_grad == (True, True, False)
        return gradient.flip(0) * ctx.factor + of_sum, (gradient * h).sum(0), None


class Exponential(torch.autograd.Function):
    @staticmethod
    def forward(h):
        return h.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.mark_dirty(h)
        return h.mul_(2)

    backward = staticmethod(lambda ctx, gradient: gradient * 5)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: h.view_as(h))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Same(Reversed):
    forward = staticmethod(lambda ctx, h: h)


class ByPointer(Reversed):
    """As a Triton kernel is launched."""

    @staticmethod
    def forward(ctx, h):
        result = torch.empty_like(h)
        ctypes.memmove(result.data_ptr(), h.data_ptr(), h.nbytes)
        return result


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


def _second_derivative(self, h):
    return torch.autograd.grad(Exponential.apply(h).sum(), h, create_graph=True)[0]


def _edited_view(self, h):
    DoubledInPlace.apply(h[:, :4])
    return h


bound_before_enable, out_of_reach = Reversed.apply, [Reversed.apply, Same.apply]

FUNCTIONS = {
    "several outputs": lambda self, h: Centred.apply(h, self.head.bias, "abc")[0],
    "second derivative": _second_derivative,
    "in place": lambda self, h: DoubledInPlace.apply(h) + h,
    "in place on a view": _edited_view,
    "a view of its input": lambda self, h: bound_before_enable(h) + h.square(),
    "its input": lambda self, h: Same.apply(h)[2] + h.square(),
    "a product": lambda self, h: Product.apply(h, self.head.weight),
    "a product of plain tensors": lambda self, h: Product.apply(torch.ones(ROWS, WIDTH).cuda(), self.head.weight) * h,
}


@pytest.mark.parametrize("apply", out_of_reach, ids=["a view", "its input"])
def test_a_function_that_was_bound_early_and_put_away_is_right_or_refused(apply, devices):
    is_native = isinstance(apply, types.BuiltinMethodType)  # as in newer releases of torch
    with pytest.raises(RuntimeError, match="dp_patch: ") if is_native else contextlib.nullcontext():
        assert_exact(one_step(lambda self, x: self.head(apply(self.layer(x)))), devices)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_autograd_function(function, devices):
    assert_exact(one_step(lambda self, x: self.head(FUNCTIONS[function](self, self.layer(x)))), devices)


@pytest.mark.parametrize("materializes", [True, False])
def test_an_output_of_a_function_that_goes_unused_gets_zeros_or_none(materializes, devices):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.set_materialize_grads(materializes)
            return h * 2, h * 3

        @staticmethod
        def backward(ctx, used, unused):
            assert (unused is not None) == materializes
            return used + unused.cos() if materializes else used

    assert_exact(one_step(lambda self, x: Pair.apply(self.layer(x))[0][:5]), devices)


def test_autograd_function_gathers_nothing(devices):
    report = assert_exact(one_step(lambda self, x: Exponential.apply(Reversed.apply(self.layer(x)))), devices)
    assert report.gathers == ()


def test_a_kernel_that_is_given_pointers_gets_real_ones(simulation):
    assert_exact(one_step(lambda self, x: self.head(ByPointer.apply(self.layer(x)))), [0, 1])


@pytest.mark.parametrize("enabled", [True, False])
def test_autograd_function_on_an_output(enabled, devices):
    def script(wrap):
        model = with_head(lambda self, x: self.layer(x))
        output = wrap(model)(rows())
        with dp_patch.enabled() if enabled else dp_patch.disabled():
            Exponential.apply(output).sum().backward()
        return own_gradients(model)

    assert_exact(script, devices)


def test_native_code_gets_no_pointer_to_missing_memory(exact):
    def forward(self, x):
        h = self.layer(x)
        with torch._C.DisableTorchFunction():  # as an extension sees it
            return torch.Tensor.data_ptr(h)

    with pytest.raises(RuntimeError) as caught:
        nn.DataParallel(with_head(forward), exact)(rows())
    assert "rowwise" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def test_native_code_gets_the_values_but_cannot_lose_a_gradient(exact):
    model, x = with_head(lambda self, x: self.layer(x)), rows()
    output = nn.DataParallel(model, exact)(x)
    with torch._C.DisableTorchFunction():
        doubled = torch.mul(output, 2)
    assert_equal(doubled, model(x) * 2)
    with pytest.raises(RuntimeError, match=r"aten\.mul.*rowwise"):
        doubled.sum().backward()


def _block(self, h):
    return self.head(h - h.mean(0)).tanh()


def _block_that_makes_its_input_whole(self, h):
    first = self.head(h).sigmoid()
    return self.head(h * h[0].exp()) * first


def _block_with_a_gradient(self, h):
    return torch.autograd.grad(self.head(h).tanh().sum(), h, create_graph=True)[0]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("block", [_block, _block_that_makes_its_input_whole])
@pytest.mark.devices(3)
def test_checkpoint(block, reentrant, devices):
    def forward(self, x):
        h = self.layer(x)
        for _ in range(2):
            h, earlier = checkpoint(block, self, h, use_reentrant=reentrant), h
        return h + earlier[1]

    assert_exact(lambda wrap: [one_step(forward)(wrap) for _ in range(3)], devices)


@pytest.mark.parametrize("inner", [True, False])
@pytest.mark.parametrize("outer", [True, False])
def test_checkpoints_inside_each_other(outer, inner, devices):
    def twice(self, h):
        return _block(self, checkpoint(functools.partial(_block, self), h.sin(), use_reentrant=inner))

    assert_exact(one_step(lambda self, x: checkpoint(twice, self, self.layer(x), use_reentrant=outer)), devices)


def test_checkpoint_that_takes_a_gradient_inside(devices):
    def forward(self, x):
        return checkpoint(_block_with_a_gradient, self, self.layer(x), use_reentrant=False)

    assert_exact(one_step(forward), devices)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_repeats_its_dropout(reentrant, exact):
    def forward(self, x):
        self.h = self.layer(x)
        self.h.retain_grad()
        return checkpoint(lambda h: F.dropout(h) * h, self.h, use_reentrant=reentrant)

    model = with_head(forward)
    output = nn.DataParallel(model, exact)(rows())
    output.sum().backward()
    assert_equal(model.h.grad, 2 * output / model.h)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_around_a_loss_outside_the_call(reentrant, devices):
    def script(wrap):
        model = with_head(lambda self, x: self.layer(x))
        checkpoint(_block, model, wrap(model)(rows()), use_reentrant=reentrant).square().sum().backward()
        return own_gradients(model)

    assert_exact(script, devices)


@needs_torchscript
def test_torchscript_in_the_middle(devices):
    unit = torch.jit.CompilationUnit("def mix(h):\n    h.mul_(2)\n    return h * h.softmax(0)\n")
    assert_exact(one_step(lambda self, x: self.head(unit.mix(h := self.layer(x)) + h)), devices)


@needs_torchscript
def test_torchscript_that_only_asks_for_a_size_gathers_nothing(devices):
    unit = torch.jit.CompilationUnit("def count(h):\n    return h.size(0)\n")
    assert (
        assert_exact(one_step(lambda self, x: self.head((h := self.layer(x)) / unit.count(h))), devices).gathers == ()
    )


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")
def test_a_scripted_model_is_right_and_says_that_it_is_not_shared_out(devices):
    def script(wrap):
        model = torch.jit.script(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).cuda())
        return wrap(model)(rows()), dict(model.state_dict())

    with pytest.warns(dp_patch.DataParallelWarning, match="TorchScript"):
        assert_exact(script, devices, shared=False)


TRANSFORMS = {
    "vmap": lambda self, h: torch.func.vmap(lambda row: self.head(row).softmax(0))(h),
    "grad": lambda self, h: torch.func.grad(lambda own: self.head(own).tanh().sum())(h),
    "jvp": lambda self, h: torch.func.jvp(lambda own: self.head(own).tanh(), (h,), (h.cos(),))[1],
    "a closure": lambda self, h: torch.func.vmap(lambda row: (h @ row).sum() * row)(self.head.weight).sum(0) + h,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_inside_the_forward_is_right_and_warns_once(transform, devices):
    def forward(self, x):
        return sum(TRANSFORMS[transform](self, self.layer(x)) for _ in range(2))

    with recorded_warnings() as messages:
        assert_exact(one_step(forward), devices, shared=False)
    assert len(messages) == 1 and "torch.func" in messages[0]


def test_a_transform_around_the_call_is_right_and_warns_once(devices):
    def script(wrap):
        call = wrap(with_head(lambda self, x: self.layer(x).softmax(0)))
        return [torch.func.grad(lambda x: call(x).square().sum())(rows()) for _ in range(2)]

    with recorded_warnings() as messages:
        assert_exact(script, devices, shared=False)
    assert len(messages) == 1 and "torch.func" in messages[0]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_is_right_and_warns_once(fullgraph, devices):
    def script(wrap):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        model = with_head(lambda self, x: self.body(x), body=model)
        call = wrap(torch.compile(model, backend="aot_eager", fullgraph=fullgraph))
        (call(rows()) * call(rows())).sum().backward()
        return own_gradients(model)

    with recorded_warnings() as messages:
        assert_exact(script, devices, shared=False)
    assert len(messages) <= 1 and all("torch.compile" in message for message in messages)


@pytest.mark.parametrize("compiled", ["the wrapper", "the loss", "both"])
def test_compiled_code_around_the_call(compiled, devices):
    def script(wrap):
        model = with_head(lambda self, x: self.layer(x).softmax(0))
        call, loss = wrap(model), lambda output: (output.relu() * output.mean(0)).sum()
        if compiled == "both":
            torch.compile(lambda x: loss(call(x)), backend="aot_eager")(rows()).backward()
        elif compiled == "the loss":
            torch.compile(loss, backend="aot_eager")(call(rows())).backward()
        else:
            loss(torch.compile(call, backend="aot_eager")(rows())).backward()
        return own_gradients(model)

    assert_exact(script, devices, shared=False)


def _non_reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


def _under_saved_tensor_hooks(self, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor):
        return _non_reentrant(lambda z: self.head(z.tanh()), h)


@pytest.mark.parametrize(
    "use",
    [lambda self, h: _non_reentrant(_non_reentrant, lambda z: self.head(z.tanh()), h), _under_saved_tensor_hooks],
    ids=["nested", "hooks"],
)
def test_a_checkpoints_input_comes_back_spread(use, devices):
    assert_exact(one_step(lambda self, x: use(self, self.layer(x))), devices)


def test_a_reentrant_checkpoint_around_the_wrapper(devices):
    def script(wrap):
        model = with_head(lambda self, x: self.head(self.layer(x).tanh()))
        checkpoint(wrap(model), x := rows().requires_grad_(), use_reentrant=True).square().sum().backward()
        return x.grad, own_gradients(model)

    assert_exact(script, devices)


def _hooked_if_possible(self, h):
    h = h * 2
    if h.requires_grad:
        h.register_hook(lambda gradient: None)
    return F.dropout(h)


def _loss_and_slope(block, devices):
    """The loss is quadratic in a scale, so the slope is twice the loss if the recomputation drew the same mask."""

    def forward(self, x):
        return checkpoint(lambda h, scale: block(self, h) * scale, self.layer(x), scale, use_reentrant=True)

    scale = torch.ones(()).cuda().requires_grad_()
    (loss := nn.DataParallel(with_head(forward), devices)(rows()).square().sum()).backward()
    return loss.item(), scale.grad.item()


@pytest.mark.parametrize(
    "block",
    [
        lambda self, h: F.dropout(h) + h[0],
        lambda self, h: F.dropout((self.head.bias * 2)[None].repeat(ROWS, 1)) + h,
        _hooked_if_possible,
    ],
    ids=["its input becomes whole", "repeated queries", "a hook only with gradients"],
)
def test_a_reentrant_checkpoint_draws_the_same_mask_again(block, exact):
    loss, slope = _loss_and_slope(block, exact)
    assert slope == pytest.approx(2 * loss, rel=1e-4)


def test_second_derivative_of_a_norm_with_a_device_of_zeros(devices):
    def forward(self, x):
        h = self.layer(x)
        return torch.autograd.grad((h * (torch.arange(ROWS).cuda() > 12)[:, None]).norm(), h, create_graph=True)[0] * h

    assert_exact(one_step(forward), devices)
