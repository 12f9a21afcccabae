"""A buffer that a forward assigns becomes an in-place update of the source's."""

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
from scripts import assert_like_one_device_in, each, main_styles, on_devices, put, shard_sizes, train, warns_once
from torch import nn


def with_buffer(forward, value=None, **attributes):
    net = model_with(forward, **attributes)
    net.register_buffer("u", rows(1, WIDTH)[0] if value is None else value.cuda())
    return net


WRITES = {
    "assignment": lambda self: setattr(self, "u", self.u.roll(1) * 2),
    "register_buffer": lambda self: self.register_buffer("u", self.u.roll(1) * 2),
    "table": lambda self: self._buffers.update(u=self.u.roll(1) * 2),
    "data": lambda self: setattr(self.u, "data", self.u.roll(1) * 2),
    "in place": lambda self: self.u.mul_(2),
    "in place through data": lambda self: self.u.data.mul_(2),
    "new shape": lambda self: setattr(self, "u", torch.cat([self.u, self.u[:2]])),
    "view of itself": lambda self: setattr(self, "u", self.u[1:]),
    "new dtype": lambda self: setattr(self, "u", self.u.double() * 2),
    "integers": lambda self: setattr(self, "u", (self.u * 3).long()),
    "resize_": lambda self: self.u.resize_(len(self.u) + 2).fill_(len(self.u)),
    "unsqueeze_": lambda self: self.u.unsqueeze_(0),
}


@each("write", WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_buffer_stays_the_same_object_and_all_devices_get_its_value(patched, write, mode):
    def forward(self, x):
        write(self)
        return x + self.u.sum()

    net = with_buffer(forward)
    twin, held, x = with_buffer(forward, net.u.clone()), net.u, rows(ROWS * 2)
    for _ in range(2):
        with mode():
            out = nn.DataParallel(net, patched)(x)
        assert_equal(out, twin(x))
        assert net.u is held and not held.is_inference()
        assert_equal(held, twin.u)


def test_stock_loses_an_assigned_buffer(devices):
    net = with_buffer(lambda self, x: put(self, "u", self.u + 1), torch.zeros(1))
    nn.DataParallel(net, devices)(rows())
    assert net.u.item() == 0


@on_devices(3)
def test_all_devices_continue_from_the_value_of_device_0(patched):
    def forward(self, x):
        earlier, self.u = self.u, x.mean()
        return earlier[None]

    net, x = with_buffer(forward, torch.zeros(())), rows()
    model = nn.DataParallel(net, patched)
    model(x)
    assert_equal(model(rows()), x[: shard_sizes(patched)[0]].mean().expand(3))


@main_styles
@pytest.mark.parametrize("before_use", [False, True])
def test_backward_sees_the_value_that_its_forward_used(devices, style, before_use):
    def forward(self, x):
        earlier, self.u = self.u, self.u.roll(1) * 2
        return self.layer(x) * (self.u if before_use else earlier)

    def script(wrap):
        net = with_buffer(forward)
        critic = wrap(net)
        (critic(rows()).mean() - critic(rows()).mean() + critic(rows(1)).mean()).backward()
        return gradients(net), net.u

    assert_like_one_device_in(style, script, devices)


@each(
    "use",
    {
        "direct call": lambda net: net(rows()),
        "outside the model": lambda net: net.layer(rows()) * net.u,
    },
)
def test_backward_of_a_graph_made_on_the_source_sees_the_old_value(devices, use):
    def forward(self, x):
        self.u = self.u.roll(1) * 2
        return self.layer(x) * self.u

    def script(wrap):
        net = with_buffer(forward)
        (use(net).mean() - wrap(net)(rows()).mean()).backward()
        return gradients(net)

    assert_like_one_device(script, devices)


def test_buffer_may_become_none_and_change_its_persistence(devices):
    def forward(self, x, value, persistent):
        self.register_buffer("u", value and x.new_full((value,), value), persistent=persistent)
        return x

    def script(wrap):
        net, seen = with_buffer(forward), []
        for step in ((2, False), (None, True), (4, True), (4, False), (None, False), (5, True)):
            wrap(net)(rows(), *step)
            seen.append((net.u if net.u is None else net.u.clone(), list(net.state_dict()), list(net._buffers)))
        return seen

    assert_like_one_device(script, devices)


HOLDERS = {
    "attribute": (lambda net: setattr(net, "old", net.u), lambda net: net.old),
    "tuple": (lambda net: setattr(net, "old", (net.u,)), lambda net: net.old[0]),
    "attribute of a child": (lambda net: setattr(net.layer, "old", net.u), lambda net: net.layer.old),
    "second buffer": (lambda net: net.register_buffer("old", net.u), lambda net: net.old),
    "buffer of a child": (lambda net: net.layer.register_buffer("old", net.u), lambda net: net.layer.old),
    "view": (lambda net: setattr(net, "old", net.u[:]), lambda net: net.old),
}


@each("holder", HOLDERS)
@pytest.mark.parametrize("in_forward", [False, True])
def test_other_holder_of_the_old_tensor_keeps_the_old_value(devices, holder, in_forward):
    hold, held = holder

    def forward(self, x):
        if in_forward:
            hold(self)
        self.u = self.u + 1
        return self.layer(x) * held(self) + self.u

    def script(wrap):
        net = with_buffer(forward)
        hold(net)
        return train(wrap(net), net), held(net), net.u

    assert_like_one_device(script, devices)


def test_buffers_can_be_exchanged(devices):
    def forward(self, x):
        self.u, self.v = self.v, self.u + 1
        return self.layer(x) * self.u - self.v

    def script(wrap):
        net = with_buffer(forward)
        net.register_buffer("v", rows(1, WIDTH)[0])
        return train(wrap(net), net)

    assert_like_one_device(script, devices)


def test_buffer_assigned_from_the_weights_does_not_follow_the_optimizer_differently(devices):
    def forward(self, x):
        out = self.layer(x) * self.u
        self.u = self.layer.bias.detach().clone()
        return out

    assert_like_one_device(lambda wrap: train(wrap(net := with_buffer(forward)), net), devices)


def test_buffer_with_a_graph_carries_gradients_into_the_next_call(devices):
    def forward(self, x):
        self.u = self.u * self.layer.bias
        return self.layer(x) * self.u

    def script(wrap):
        net = with_buffer(forward)
        model = wrap(net)
        (model(rows()) + model(rows())).sum().backward()
        net.u = net.u.detach()
        model(rows()).sum().backward()
        return gradients(net), net.u

    assert_like_one_device(script, devices)


def test_running_average_with_a_graph_that_is_never_used_again_trains(devices):
    def forward(self, x):
        self.u = self.u * 0.9 + self.layer.bias * 0.1
        return self.layer(x)

    assert_like_one_device(lambda wrap: train(wrap(net := with_buffer(forward)), net), devices)


def test_buffer_on_the_host_that_a_forward_registers_does_not_break_the_next_call(devices):
    def forward(self, x):
        self.u = torch.tensor(float(self.u) + 1)
        return self.layer(x) * self.u

    def script(wrap):
        net = with_buffer(forward, torch.zeros(()))
        return train(wrap(net), net)[0], net.u.item()

    assert_like_one_device(script, devices)


GROWTH = {
    "assigned": lambda self, table: setattr(self, "u", table),
    "resized": lambda self, table: self.u.resize_(len(table)).copy_(table),
    "data assigned": lambda self, table: setattr(self.u, "data", table),
    "filled": lambda self, table: self.u[: len(table)].copy_(table),
    "filled through data": lambda self, table: self.u.data[: len(table)].copy_(table),
}


@on_devices(3)
@each("grow", GROWTH)
def test_bookkeeping_moves_with_the_buffer(devices, grow):
    def forward(self, lengths):
        if lengths.max() > self.filled:
            self.filled = int(lengths.max())
            grow(self, torch.arange(self.filled, device=lengths.device).cos())
        return put(self, "found", self.u[lengths - 1])

    def script(wrap):
        net = with_buffer(forward, torch.zeros(99), filled=0)
        model, lengths = wrap(net), torch.arange(30, 30 + ROWS).cuda()
        only_the_last = torch.cat([lengths[:-1], lengths[-1:] + 20])
        batches = (lengths, lengths, lengths.flip(0), only_the_last, only_the_last, only_the_last.flip(0))
        return [(model(batch), net.found) for batch in batches]

    assert_like_one_device(script, devices)


@pytest.mark.distinct_devices
def test_only_the_module_that_owns_the_buffer_follows_device_0(patched):
    def forward(self, x):
        earlier = x.new_tensor([[self.own, self.layer.own]])
        self.u = self.u + 1
        self.own = self.layer.own = x.device.index
        return earlier

    net = with_buffer(forward, own=0)
    net.layer.own = 0
    model = nn.DataParallel(net, patched)
    with warns_once("layer.own"):
        model(rows())
    assert model(rows()).tolist() == [[0, 0], [0, 1]]


@on_devices(3)
@pytest.mark.parametrize("broadcast", ["always", "changed"])
def test_resize_never_touches_another_tensor(devices, broadcast):
    def forward(self, x):
        self.u.resize_(FEATURES).fill_(-1)
        self.empty.resize_(FEATURES).fill_(-2)
        self.layer.small.resize_(FEATURES).fill_(-3)
        return self.layer(x + self.u + self.empty + self.layer.small) * self.next * self.layer.last

    def script(wrap):
        net = with_buffer(forward, torch.zeros(1))
        for module, name, size in ((net, "empty", 0), (net, "next", WIDTH), (net.layer, "small", 1)):
            module.register_buffer(name, torch.rand(size).cuda())
        net.layer.register_buffer("last", torch.rand(WIDTH).cuda())
        return train(wrap(net), net)

    assert_like_one_device(script, devices, broadcast=broadcast)


@pytest.mark.distinct_devices
def test_two_forwards_through_batch_norm_before_backward_are_as_under_stock(devices):
    def script(wrap):
        net = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.BatchNorm1d(WIDTH, momentum=None)).cuda()
        model = wrap(net)
        (model(rows()).square().mean() - model(rows()).abs().mean()).backward()
        return gradients(net), net.state_dict()

    assert_like_stock(script, devices)


def test_buffer_that_requires_a_gradient_gets_it(devices):
    def script(wrap):
        net = with_buffer(lambda self, x: self.layer(x) * self.u)
        net.u.requires_grad_()
        wrap(net)(rows()).sum().backward()
        return net.u.grad

    assert_like_one_device(script, devices)


def test_state_dict_taken_before_a_call_keeps_the_assigned_buffer_s_old_value(devices):
    def script(wrap):
        net = with_buffer(lambda self, x: self.layer(x) * put(self, "u", self.u + 1))
        saved = net.state_dict()
        wrap(net)(rows())
        return saved["u"], net.u

    assert_like_one_device(script, devices)
