"""What one model, thread or stream does with spread tensors changes nothing for another, and nothing piles up."""

import gc
import threading
import weakref

import pytest
import torch
from exact_kit import assert_exact, is_spread, own_gradients, with_head
from helpers import FEATURES, WIDTH, model_with, python_calls, rows
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

import dp_patch


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(60)
    assert results, "the other thread is held up"
    return results[0]


def recomputing(action):
    """A model whose checkpoint calls `action` when it is recomputed."""
    runs = []

    def block(model, x):
        if runs:
            action()
        runs.append(None)
        return model.layer(x).tanh()

    return model_with(lambda model, x: checkpoint(block, model, x, use_reentrant=False))


@pytest.mark.parametrize("run", [on_another_thread, lambda function: function()], ids=["other thread", "same thread"])
def test_a_recomputation_neither_hides_nor_loses_edits_of_another_models_output(run, devices):
    def script(wrap):
        seen = []
        loss = wrap(recomputing(lambda: seen.append(run(lambda: output.detach().mul_(3).sum()))))(rows()).sum()
        output = wrap(nn.Linear(FEATURES, WIDTH).cuda())(rows())
        shifted = output + 1
        output.data_ptr()
        output.detach().add_(50)
        loss.backward()
        return seen, output, shifted

    assert_exact(script, devices)


def test_a_view_that_a_recomputation_keeps_shows_later_edits(devices):
    def script(wrap):
        views = []

        def forward(model, x):
            hidden = model.layer(x)

            def block():
                views.append(hidden[:, :2])
                return model.head(hidden).tanh()

            result = checkpoint(block, use_reentrant=False)
            hidden.data_ptr()
            return result, hidden

        model = with_head(forward)
        result, hidden = wrap(model)(rows())
        result.sum().backward()
        hidden.detach().add_(1)
        return views, own_gradients(model)

    assert_exact(script, devices)


def test_a_recomputation_holds_up_no_other_threads_checkpoint(exact):
    other = nn.DataParallel(recomputing(lambda: None))

    def train():
        with torch.autograd.set_multithreading_enabled(False):  # the devices' own threads are in the first backward
            other(rows()).sum().backward()
        return True

    nn.DataParallel(recomputing(lambda: on_another_thread(train)))(rows()).sum().backward()
    assert other.layer.weight.grad is not None and dp_patch.explain(other).shares == (0.5, 0.5)


def test_a_checkpoint_takes_as_many_steps_beside_ten_times_the_tensors(exact):
    output = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda())(rows())

    def step():
        with torch.autograd.set_multithreading_enabled(False):  # so that all of it is counted
            checkpoint(torch.sin, output, use_reentrant=False).sum().backward(retain_graph=True)

    def steps_beside(count):
        held = [output + 1 for _ in range(count)]
        for tensor in held[::2]:
            tensor.neg()
            tensor.data_ptr()
        gc.collect()
        return python_calls(step)

    step()
    assert is_spread(output) and steps_beside(200) <= steps_beside(20) + 10


@pytest.mark.parametrize("inside", [False, True], ids=["after the call", "in the forward"])
def test_one_operator_that_a_subclass_answers_itself_leaves_the_others_shared(inside, devices):
    class Labelled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.sign:
                return "a label"
            return super().__torch_function__(func, types, args, kwargs)

    def forward(model, x):
        hidden = model.layer(x)
        return hidden.sign() if inside else None, model.head(hidden)

    def script(wrap):
        results = [wrap(with_head(forward))(rows().as_subclass(Labelled)) for _ in range(2)]
        labels = [output.sign() for _, output in results]
        results.append(wrap(with_head(forward))(rows().as_subclass(Labelled)))
        return labels, [(label, type(output) == Labelled, output.tolist()[0][0] > 0) for label, output in results]  # noqa: E721

    assert_exact(script, devices)


def test_a_spread_tensors_type_equals_the_plain_one(devices):
    def forward(model, x):
        hidden = model.layer(x)
        buffer = x.new_zeros(len(x), WIDTH)
        buffer[:] = hidden
        kinds = map(type, (hidden, buffer))
        return [(kind == torch.Tensor, torch.Tensor != kind, kind in (list, nn.Parameter)) for kind in kinds]

    assert_exact(lambda wrap: wrap(model_with(forward))(rows()), devices)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


NODES = {
    "batch norm": lambda model, hidden: model.norm(hidden),
    "function": lambda model, hidden: Cubed.apply(hidden),
    "checkpoint": lambda model, hidden: checkpoint(model.norm, hidden, use_reentrant=False),
    "reentrant checkpoint": lambda model, hidden: checkpoint(model.head, hidden, use_reentrant=True),
    "derived weight": lambda model, hidden: hidden @ model.head.weight.tanh(),
    "norm": lambda model, hidden: hidden / hidden.norm(),
    "gathered": lambda model, hidden: model.head(hidden.cumsum(0)),
}


@pytest.mark.parametrize("node", NODES)
@pytest.mark.slow
def test_a_loss_that_is_kept_after_its_backward_holds_no_memory(node, simulation):
    model = with_head(lambda model, x: NODES[node](model, model.layer(x)), norm=nn.BatchNorm1d(WIDTH))
    wrapper = nn.DataParallel(model)
    total = 0
    held = []
    with dp_patch.enabled(mode="exact"):
        for _ in range(2):
            for _ in range(3):
                loss = wrapper(rows()).square().mean()
                loss.backward()
                total = total + loss
            gc.collect()
            held.append([torch.cuda.memory_allocated(index) for index in range(4)])
    assert held[1] == held[0] and all(dp_patch.explain(wrapper).shares)


def test_batch_norm_keeps_its_statistics_for_a_second_backward(devices):
    def script(wrap):
        model = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH)).cuda()
        loss = wrap(model)(rows()).sin().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return own_gradients(model)

    assert_exact(script, devices)


def test_compiled_code_that_has_had_a_spread_tensor_is_not_discarded_at_exit(exact):
    """It is discarded by a finalizer, which fails where the namespace is cleared first, as IPython does."""
    output = nn.DataParallel(nn.Linear(FEATURES, WIDTH).cuda())(rows())
    output.data_ptr()
    graphs = []
    doubled = torch.compile(lambda x: x * 2, backend=lambda graph, inputs: graphs.append(graph) or graph)
    # Simulated devices turn the compiler off.
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.compiler.set_stance("default"):
        doubled(output)
    watched = [finalizer.peek() for finalizer in list(weakref.finalize._registry)]
    assert graphs and not any(entry and entry[0] is type(output) for entry in watched)
