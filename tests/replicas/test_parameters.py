"""Parameters behave on a replica as they do on the source."""

import copy

import pytest
import torch
from helpers import (
    FEATURES,
    ROWS,
    WIDTH,
    assert_equal,
    assert_like_one_device,
    assert_like_stock,
    gradients,
    model_with,
    rows,
)
from scripts import each, put, train
from torch import nn
from torch.nn import functional as F

import dp_patch

modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])


@modes
def test_replica_lists_its_parameters_like_the_source(patched, mode):
    def describe(module):
        named = [(name, isinstance(p, nn.Parameter), p.requires_grad) for name, p in module.named_parameters()]
        kept = [name for name, p in module.state_dict(keep_vars=True).items() if isinstance(p, nn.Parameter)]
        return named, kept, list(module.state_dict()), len(list(module.parameters()))

    def forward(self, x):
        assert {p.device for p in (*self.parameters(), *self.state_dict().values())} == {x.device}
        seen.append(describe(self))
        return x

    seen, net = [], model_with(forward, tied=nn.Linear(FEATURES, WIDTH, bias=False), norm=nn.BatchNorm1d(2))
    net.tied.weight = net.layer.weight
    net.norm.bias.requires_grad = False
    with mode():
        nn.DataParallel(net, patched)(rows())
    assert seen == [describe(net)] * len(patched)


def test_stock_replica_has_no_parameters(devices):
    net = model_with(lambda self, x: x.new_tensor([len(list(self.parameters()))]))
    assert not nn.DataParallel(net, devices)(rows()).any()


def frozen_for_a_moment(self, x):
    self.layer.requires_grad_(False)
    frozen = self.layer(x)
    self.layer.requires_grad_(True)
    return frozen * self.layer(x)


def frozen_after_use(self, x):
    out = self.layer(x)
    self.other.weight.requires_grad = False
    return out + self.other(x)


def unfrozen(self, x):
    self.other.bias.requires_grad = True
    return self.layer(x) + self.other(x)


def aliased(self, x):
    self.alias = self.layer.weight
    return F.linear(x, self.alias)


def tied(self, x):
    self.other.weight = self.layer.weight
    return self.layer(x) * self.other(x)


def clamped_in_place(self, x):
    with torch.no_grad():
        self.layer.weight.clamp_(-0.2, 0.2)
    return self.layer(x)


def clamped_through_data(self, x):
    self.layer.weight.data.clamp_(-0.2, 0.2)
    return self.layer(x)


def data_assigned(self, x):
    self.layer.weight.data = torch.renorm(self.layer.weight.data, 2, 0, 0.3)
    return self.layer(x)


def binarised_and_restored(self, x):
    weight = self.layer.weight
    if not hasattr(weight, "full"):
        weight.full = weight.data.clone()
    weight.data = weight.full.sign()
    return self.layer(x)


def initialised_on_first_use(self, x):
    if not getattr(self, "ready", False):
        self.ready = nn.init.constant_(self.layer.bias, 0.5) is not None
    return self.layer(x)


def momentum_update(self, x):
    for online, target in zip(self.layer.parameters(), self.other.parameters(), strict=True):
        target.data = target.data * 0.5 + online.data * 0.5
    return self.layer(x) * self.other(x).detach()


def target_loaded(self, x):
    self.other.load_state_dict(self.layer.state_dict())
    return self.layer(x) * self.other(x).detach()


def copied(self, x):
    return self.layer(x) * copy.deepcopy(self.layer)(x).detach()


def regularised(self, x):
    return self.layer(x) + nn.utils.parameters_to_vector(self.parameters()).square().sum()


def called_functionally(self, x):
    doubled = {name: p * 2 for name, p in self.layer.named_parameters()}
    return torch.func.functional_call(self.layer, doubled, (x,)) + self.layer(x)


def differentiated(self, x):
    (slope,) = torch.autograd.grad(self.layer(x).mean(), self.layer.bias, create_graph=True)
    return F.linear(x, self.layer.weight, self.layer.bias - slope)


def cast_in_place(self, x):
    return self.layer.double()(x.double())


def moved_to_the_input(self, x):
    return self.layer.to(x.device)(x)


def gradient_hooked(self, x):
    if not getattr(self, "ready", False):
        self.ready = self.layer.weight.register_hook(lambda gradient: gradient * 2) is not None
    return self.layer(x)


def gradients_cleared(self, x):
    self.zero_grad()
    return self.layer(x)


def stored_in_a_list(self, x):
    self.weights = [self.layer.weight, self.other.weight]
    return sum(F.linear(x, weight) for weight in self.weights)


def view_stored_once(self, x):
    if not hasattr(self, "row"):
        self.row = self.layer.weight.data[:, 0]
    return self.layer(x) * self.row


USES = [
    frozen_for_a_moment,
    frozen_after_use,
    unfrozen,
    aliased,
    tied,
    clamped_in_place,
    clamped_through_data,
    data_assigned,
    binarised_and_restored,
    initialised_on_first_use,
    momentum_update,
    target_loaded,
    copied,
    regularised,
    called_functionally,
    differentiated,
    cast_in_place,
    moved_to_the_input,
    gradient_hooked,
    gradients_cleared,
    stored_in_a_list,
    view_stored_once,
]


@pytest.mark.parametrize("forward", USES)
def test_forward_that_handles_its_parameters_trains_as_on_one_device(devices, forward):
    def script(wrap):
        net = model_with(forward, other=nn.Linear(FEATURES, WIDTH))
        net.other.bias.requires_grad = False
        return train(wrap(net), net), {name: (type(p), p.requires_grad) for name, p in net.named_parameters()}

    assert_like_one_device(script, devices)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("forward", [frozen_for_a_moment, unfrozen, aliased, clamped_in_place, momentum_update])
def test_forward_that_handles_its_parameters_evaluates_and_then_trains(devices, forward, mode):
    def script(wrap):
        net = model_with(forward, other=nn.Linear(FEATURES, WIDTH))
        net.other.bias.requires_grad = False
        model = wrap(net)
        # One device would be left with inference tensors for weights.
        with mode() if model is not net else torch.no_grad():
            out = model(rows())
        return out, train(model, net, sizes=(ROWS,))

    assert_like_one_device(script, devices)


@each("assign", {"product": lambda weight: weight * 2, "dropout": lambda weight: F.dropout(weight, 0.0) + 1})
def test_tensor_assigned_over_a_parameter_is_used_and_spares_the_source(devices, assign):
    def forward(self, x):
        self.layer.weight = assign(self.layer.weight)
        return self.layer(x)

    def script(wrap):
        net = model_with(forward)
        return train(wrap(net), net), type(net.layer.weight)

    assert_like_stock(script, devices)


@each("view", {"weight": lambda self: self.layer.weight.detach(), "buffer": lambda self: self.table[1:]})
@pytest.mark.parametrize("size", [ROWS, 2 * WIDTH])
def test_cached_view_of_a_member_follows_it(devices, view, size):
    def forward(self, x):
        if self.view is None:
            self.view = view(self)
        return x @ self.view.t()

    def script(wrap):
        net = model_with(forward, view=None)
        net.register_buffer("table", rows(WIDTH + 1))
        dp_patch.declare(net, view="auto")
        model = wrap(net)
        model(rows(size))
        for tensor in net.state_dict().values():
            tensor.mul_(2)
        return model(rows(size))

    assert_like_one_device(script, devices)


def test_parameter_made_from_a_parameter_in_every_forward_runs_as_under_stock(devices):
    def forward(self, x):
        return F.linear(x, nn.Parameter(self.layer.weight)) * self.layer(x)

    assert_like_stock(lambda wrap: train(wrap(net := model_with(forward)), net), devices)


def test_embedding_with_max_norm_renormalises_the_source(devices):
    def script(wrap):
        net = nn.Embedding(5, WIDTH, max_norm=1.0).cuda()
        out = wrap(net)(torch.arange(ROWS).cuda() % 5)
        out.sum().backward()
        return out, net.weight, gradients(net)

    assert_like_one_device(script, devices)


@each("held", {"parameter": lambda net: net.layer.weight, "buffer": lambda net: net.table})
@modes
def test_attributes_on_tensors_travel_both_ways(patched, held, mode):
    def forward(self, x):
        tensor = held(self)
        tensor.uses += 1
        tensor.last_device = x.device.index
        if hasattr(tensor, "once"):
            del tensor.once
        return x * tensor.uses * tensor.mask * hasattr(tensor, "flag")

    net = model_with(forward)
    net.register_buffer("table", rows(1))
    tensor, model, x = held(net), nn.DataParallel(net, patched), rows()
    tensor.uses, tensor.once, tensor.flag, tensor.mask = 0, None, None, rows(1)
    with mode():
        assert_equal([model(x), model(x)], [x * tensor.mask, x * 2 * tensor.mask])
        del tensor.flag
        assert not model(x).any()
    assert vars(tensor).keys() == {"uses", "mask", "last_device"}
    assert (tensor.uses, tensor.last_device) == (3, 0)


def test_parameter_subclass_keeps_its_class_and_methods(devices):
    class Bounded(nn.Parameter):
        def value(self):
            return self.clamp(-self.bound, self.bound)

    def forward(self, x):
        assert isinstance(self.gain, Bounded)
        return self.layer(x) * self.gain.value()

    def script(wrap):
        net = model_with(forward, gain=Bounded(rows(1, WIDTH)))
        net.gain.bound = 0.5
        return train(wrap(net), net)

    assert_like_one_device(script, devices)


def test_parameter_lists_and_dicts_work(devices):
    def forward(self, x):
        return self.layer(x) * sum(self.gains) + sum(self.gains[1:]) + sum(self.shifts.values())

    def script(wrap):
        gains = nn.ParameterList([rows(1, WIDTH), rows(1, WIDTH)])
        net = model_with(forward, gains=gains, shifts=nn.ParameterDict({"a": rows(1, WIDTH)}))
        return train(wrap(net), net)

    assert_like_one_device(script, devices)


def test_returned_parameter_is_gathered_as_under_stock(devices):
    def script(wrap):
        net = model_with(lambda self, x: (self.layer(x), self.layer.bias))
        out, biases = wrap(net)(rows())
        (out.sum() + biases.square().sum()).backward()
        return biases, type(biases), gradients(net)

    assert_like_stock(script, devices)


def test_hooks_on_source_parameters_see_the_whole_gradient_once(devices):
    def script(wrap):
        net, seen = model_with(lambda self, x: self.layer(x)), []
        net.layer.weight.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient.clamp(-1, 1))
        net.layer.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        wrap(net)(rows()).sum().backward()
        return sorted(seen, key=torch.numel), gradients(net)

    assert_like_one_device(script, devices)


def test_functional_call_of_a_model_that_holds_the_wrapper_uses_the_given_weights(devices):
    def script(wrap):
        net = model_with(lambda self, x: put(self, "out", self.layer(x)).tanh())
        model, x = nn.Sequential(wrap(net)), rows()
        model(x)
        out = torch.func.functional_call(model, {name: p * 2 for name, p in model.named_parameters()}, (x,))
        out.square().sum().backward()
        return out, gradients(net), model(x), [type(p) for p in net.parameters()]

    assert_like_one_device(script, devices)


def test_parameter_new_stays_a_static_method(patched):
    net = model_with(lambda self, x: self.layer(x))
    nn.DataParallel(net, patched)(rows())
    assert isinstance(vars(nn.Parameter)["__new__"], staticmethod)
    for owner in (nn.Parameter, net.layer.weight):
        made = owner.__new__(nn.Parameter, torch.ones(2), False)
        assert type(made) is nn.Parameter and made.tolist() == [1, 1] and not made.requires_grad


def test_freezing_a_parameter_in_the_forward_leaks_nothing(simulation):
    net = model_with(frozen_after_use, other=nn.Linear(FEATURES, WIDTH))
    with dp_patch.enabled(mode="replicas"):
        nn.DataParallel(net)(rows()).sum().backward()
    assert not net.other.weight.requires_grad and torch.cuda.memory_allocated(1) == 0
