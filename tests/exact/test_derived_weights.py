"""Views of weights, and tensors computed from weights, are not sent. Their gradients are one device's all the same."""

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step, own_gradients, with_head
from helpers import ROWS, WIDTH, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch

pytestmark = pytest.mark.devices(3)

DERIVATIONS = {
    "transposed": lambda weight: weight.t(),
    "one plus": lambda weight: 1.0 + weight.float(),
    "standardized": lambda weight: (weight - weight.mean(1, keepdim=True)) / weight.std(1, keepdim=True),
    "pieces": lambda weight: torch.cat(weight.chunk(3)[::-1]),
    "low rank": lambda weight: weight[:, :1] @ weight[:1],
    "moved to where it is": lambda weight: weight.to(device=weight.device, dtype=torch.float64).float(),
    "partly detached": lambda weight: weight + (weight.sign() - weight).detach(),
}


def looping(derive, times):
    def forward(self, x):
        h = self.layer(x)
        for _ in range(times):
            h = (h @ derive(self.head.weight)).tanh()
        return h

    return forward


@pytest.mark.parametrize("name", DERIVATIONS)
def test_result_and_gradients(name, devices):
    assert assert_exact(one_step(looping(DERIVATIONS[name], 3)), devices).gathers == ()


def traffic_of(forward, simulation, with_backward=True):
    with dp_patch.enabled(mode="exact"):
        model, x = nn.DataParallel(with_head(forward)), rows()
        model(x).sum().backward()
        before, loss = simulation.bytes_moved, model(x).sum()
        if with_backward:
            loss.backward()
        return simulation.bytes_moved - before


@pytest.mark.parametrize("name", DERIVATIONS)
def test_more_uses_move_no_more_bytes(name, simulation):
    # A step that autograd has saved might be looked at, so in backward its gradients add up on device 0.
    with_backward = name not in ("standardized", "low rank")
    few, many = (traffic_of(looping(DERIVATIONS[name], times), simulation, with_backward) for times in (1, 6))
    assert few == many


@pytest.mark.parametrize("with_gradient", [False, True])
def test_each_layers_view_of_another_tensor_is_not_sent_again(with_gradient, simulation):
    def layers(count):
        def forward(self, x):
            h, mask = self.layer(x), x.new_ones(ROWS, WIDTH)
            table = x.new_ones(WIDTH).requires_grad_(with_gradient) * 2
            for _ in range(count):
                h = h * table.unsqueeze(0) * mask[:, :WIDTH]
            return h

        return forward

    assert traffic_of(layers(6), simulation) == traffic_of(layers(1), simulation)


def _edited(self, weight):
    return weight.mul_(3)


def _edited_unseen(self, weight):
    weight.data.mul_(3)
    return weight


def _edited_through_a_view(self, weight):
    weight[0].zero_()
    return weight


def _source_edited(self, weight):
    self.head.weight.data.mul_(3)
    return weight


def _hooked(self, weight):
    weight.register_hook(lambda gradient: gradient / gradient.norm())
    return weight


def _hooked_node(self, weight):
    weight.grad_fn.register_prehook(lambda gradients: (gradients[0] / gradients[0].norm(),))
    return weight


def _made_a_leaf(self, weight):
    return weight.detach().requires_grad_()


@pytest.mark.parametrize("then", [lambda weight: weight, torch.neg, torch.t], ids=["itself", "computed", "viewed"])
@pytest.mark.parametrize(
    "meddle", [_edited, _edited_unseen, _edited_through_a_view, _source_edited, _hooked, _hooked_node, _made_a_leaf]
)
def test_what_is_done_to_it_before_its_use_counts(meddle, then, devices):
    assert_exact(one_step(lambda self, x: self.layer(x) @ then(meddle(self, self.head.weight + 1))), devices)


@pytest.mark.parametrize("meddle", [_hooked, _hooked_node, _edited_unseen])
def test_what_is_done_to_it_after_its_use_counts(meddle, devices):
    def forward(self, x):
        weight = self.head.weight + 1
        output = self.layer(x) @ weight.t()
        meddle(self, weight)
        return output

    assert_exact(one_step(forward), devices)


def test_one_that_outlives_the_call_gets_its_whole_gradient(devices):
    def forward(self, x):
        self.effective = self.head.weight * 2
        return self.layer(x) @ self.effective.t()

    def script(wrap):
        net, seen = with_head(forward), []
        loss = wrap(net)(rows()).sin().sum()
        seen += torch.autograd.grad(loss, net.effective, retain_graph=True)
        net.effective.register_hook(seen.append)
        del net.effective
        loss.backward()
        return seen, own_gradients(net)

    assert_exact(script, devices)


def test_inner_step_of_meta_learning(devices):
    def forward(self, x):
        h, fast = self.layer(x), self.head.weight.clone()
        for _ in range(2):
            fast = fast - 0.1 * torch.autograd.grad(F.linear(h, fast).sin().mean(), fast, create_graph=True)[0]
        return F.linear(h, fast)

    assert_exact(one_step(forward), devices)


@pytest.mark.parametrize("reentrant", [True, False])
def test_one_that_is_made_outside_a_checkpoint_and_used_inside(reentrant, devices):
    def forward(self, x):
        weight = self.head.weight.sin()
        return checkpoint(lambda h, weight: h @ weight.cos(), self.layer(x), weight, use_reentrant=reentrant)

    assert_exact(one_step(forward), devices)


def test_noise_on_a_weight_is_the_same_for_all_rows(exact):
    def forward(self, x):
        return torch.ones_like(self.layer(x)) @ (F.dropout(self.head.weight) + torch.randn_like(self.head.weight))

    output = nn.DataParallel(with_head(forward), exact)(rows()).cpu()
    torch.testing.assert_close(output, output[:1].expand_as(output))


@pytest.mark.parametrize("norm", [nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_parametrizations(norm, devices):
    def script(wrap):
        net = with_head(lambda self, x: self.head(self.layer(x)))
        norm(net.head)
        output = wrap(net)(rows())
        output.sin().sum().backward()
        return output, own_gradients(net), dict(net.state_dict())

    assert assert_exact(script, devices).gathers == ()


def _doubled_with_a_graph(tensor):
    with torch.enable_grad():
        return tensor * 2


@pytest.mark.parametrize("make", [lambda own: own.view_as(own), torch.t, _doubled_with_a_graph])
def test_one_that_a_function_returns_gets_that_functions_backward(make, devices):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: make(tensor))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def forward(self, x):
        h = self.layer(x)
        return h @ Reversed.apply(self.head.weight) + h * Reversed.apply(h.mean(0))

    assert_exact(one_step(forward), devices)


def test_view_that_a_reentrant_checkpoint_returns(devices):
    assert_exact(
        one_step(lambda self, x: self.layer(x) @ checkpoint(torch.t, self.head.weight, use_reentrant=True)), devices
    )


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like, torch.clone, lambda own: own.new_empty(WIDTH)])
def test_blank_that_a_native_kernel_fills(make, devices):
    def forward(self, x):
        scale = make(self.head.bias.detach())
        with torch._C.DisableTorchFunction():  # as an extension writes: no mode sees it, and no version counts it
            scale.data.fill_(3)
        return self.layer(x) * scale

    assert_exact(one_step(forward), devices)


@pytest.mark.parametrize("device", ["cuda", 0])
def test_step_that_names_its_device(device, devices):
    def forward(self, x):
        return self.layer(x) @ (self.head.weight.to(device, torch.float64) + self.head.bias).float()

    assert assert_exact(one_step(forward), devices).gathers == ()


def test_backward_sees_a_source_that_was_given_other_memory(devices):
    def forward(self, x):
        output = self.layer(x) @ (self.head.weight * self.head.bias)
        self.head.bias.data = self.head.bias.data * 2
        return output

    assert_exact(one_step(forward), devices)


def test_a_source_that_was_given_other_memory_before_and_after_is_not_used_again(devices):
    def forward(self, x):
        h, weight = self.layer(x), self.head.weight
        weight.data = weight.data + 1
        doubled = weight * 2
        weight.data = weight.data + 1
        return h @ doubled

    assert_exact(one_step(forward), devices)


def test_edit_shows_in_a_view_while_an_older_one_has_the_former_memory(devices):
    def forward(self, x):
        h, table = self.layer(x), x.new_ones(2, WIDTH)
        older, table.data = table[0], table * 2
        h = h + older + table[1]
        table.data.add_(1)
        return h + table[1]

    assert_exact(one_step(forward), devices)


def test_no_turn_of_a_loop_makes_a_device_wait_for_the_others_gradients(exact):
    """A node that takes gradients from several devices holds the early ones, each as large as the weight."""

    def meeting_points(times):
        loss = nn.DataParallel(with_head(looping(torch.t, times)), exact)(rows()).sum()
        nodes, pending = set(), [loss.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [following for following, _ in node.next_functions]
        return sum(len(node._input_metadata) > 1 for node in nodes)

    assert 0 < meeting_points(1) == meeting_points(6)


def test_view_that_the_caller_holds_gets_its_whole_gradient(devices):
    def script(wrap):
        def forward(self, x):
            self.view = self.head.weight.t()
            return (self.layer(x) @ self.view).tanh()

        model = with_head(forward)
        return torch.autograd.grad(wrap(model)(rows()).square().sum(), [model.view, model.head.weight])

    assert_exact(script, devices)
