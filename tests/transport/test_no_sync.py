"""Inside `no_sync`, gradients stay on their devices. None is lost or counted twice."""

import copy
import gc

import pytest
import torch
from helpers import FEATURES, ROWS, WIDTH, assert_like_one_device, gradients, model_with, rows
from scripts import STYLES, each, no_sync, on_devices, put
from torch import nn
from torch.utils.checkpoint import checkpoint

import dp_patch


def branching():
    return model_with(lambda self, x, name="layer": getattr(self, name)(x).tanh(), other=nn.Linear(FEATURES, WIDTH))


def backward(model, size=ROWS, *arguments):
    loss = model(rows(size), *arguments).square().sum()
    loss.backward()
    return loss


def held(model, size=ROWS, *arguments):
    with no_sync(model):
        return backward(model, size, *arguments)


def bytes_of(simulation, function):
    before = simulation.bytes_moved
    function()
    return simulation.bytes_moved - before


@pytest.mark.parametrize("frozen", [False, True])
def test_window_moves_the_weights_and_the_gradients_once(simulation, frozen):
    net = nn.Sequential(nn.Linear(FEATURES, 64), nn.Linear(64, 64), nn.Linear(64, 1)).cuda()
    net[1].requires_grad_(not frozen)
    model, optimizer = nn.DataParallel(net), torch.optim.SGD(net.parameters(), lr=0.01)
    weights = 3 * sum(p.nbytes for p in net.parameters())
    trainable = 3 * sum(p.nbytes for p in net.parameters() if p.requires_grad)
    stock = bytes_of(simulation, lambda: backward(model, 4))
    assert stock >= 2 * weights
    with dp_patch.enabled(mode="replicas"):
        assert bytes_of(simulation, lambda: backward(model, 4)) == stock - weights + trainable
        for _ in range(2):
            moved = [bytes_of(simulation, lambda step=step: step(model, 4)) for step in (held, held, held, backward)]
            assert moved == pytest.approx([weights, 0, 0, trainable], abs=400)
            optimizer.step()
            optimizer.zero_grad()
        assert bytes_of(simulation, lambda: backward(model, 4)) == stock - weights + trainable


def test_buffers_are_sent_inside_a_window(devices):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x) * put(self, "gain", self.gain * 2))
        net.register_buffer("gain", torch.ones(1).cuda())
        model = wrap(net)
        for step in (held, held, backward):
            step(model)
            net.gain.data.add_(1)
        return gradients(net)

    assert_like_one_device(script, devices)


def forward_inside_backward_outside(model):
    with no_sync(model):
        out = model(rows())
    out.sum().backward()
    backward(model)


def forward_outside_backward_inside(model):
    held(model)
    out = model(rows())
    with no_sync(model):
        out.sum().backward()


def one_backward_for_both(model):
    held(model)
    with no_sync(model):
        inside = model(rows())
    (inside * model(rows())).sum().backward()


def one_backward_for_both_in_reverse(model):
    outside = model(rows())
    with no_sync(model):
        inside = model(rows())
    (inside * outside).sum().backward()


def two_closing_forwards(model):
    held(model)
    (model(rows()) * model(rows(), "other")).sum().backward()


def closing_forward_made_first(model):
    out = model(rows(), "other")
    held(model)
    out.sum().backward()


def graph_used_twice(model):
    with no_sync(model):
        loss = model(rows()).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    loss = model(rows()).sum()
    loss.backward(retain_graph=True)
    loss.backward()


def evaluation_in_between(model):
    held(model)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model(rows())
    model(rows())
    backward(model)


def nested(model):
    with no_sync(model):
        held(model)
        backward(model)
    backward(model)


def direct_call_in_between(model):
    held(model)
    backward(getattr(model, "module", model))
    backward(model)


def closed_by_another_wrapper(model):
    held(model)
    backward(nn.DataParallel(model.module, model.device_ids[:2]) if isinstance(model, nn.DataParallel) else model)


def closed_after_freezing(model):
    held(model)
    getattr(model, "module", model).layer.requires_grad_(False)
    backward(model, ROWS, "other")


def closed_with_everything_frozen(model):
    held(model)
    model.requires_grad_(False)
    model(rows().requires_grad_()).sum().backward()


def closed_for_chosen_inputs(model):
    held(model)
    model(rows()).sum().backward(inputs=[next(model.parameters())])


def gradient_penalty(model):
    for scope in (no_sync(model), torch.enable_grad()):
        with scope:
            x = rows().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()


def weight_changed_in_between(model):
    held(model)
    next(model.parameters()).data.mul_(2)
    held(model)
    next(model.parameters()).data.add_(1)
    backward(model)


def structure_changed_in_between(model):
    held(model)
    getattr(model, "module", model).other = nn.Linear(FEATURES, 2).cuda()
    backward(model, ROWS, "other")


def failure_in_between(model):
    held(model)
    with pytest.raises(AttributeError):
        held(model, ROWS, "missing")
    with pytest.raises(AttributeError):
        backward(model, ROWS, "missing")
    backward(model)


def converted_in_between(model):
    held(model)
    model.double().float()
    backward(model)


def copied_in_between(model):
    held(model)
    backward(copy.deepcopy(model))
    backward(model)


WINDOWS = {
    "plain": lambda model: (held(model), held(model), backward(model)),
    "short batches": lambda model: (held(model, 1), held(model), held(model, 2), backward(model, 2)),
    "closed by one row on another branch": lambda model: (held(model), backward(model, 1, "other")),
    "two windows": lambda model: [step(model) for step in (held, backward, held, backward, backward)],
    "released": lambda model: (held(model), dp_patch.release(model), dp_patch.release(model)),
    "released and continued": lambda model: (held(model), dp_patch.release(model), held(model), backward(model)),
    "disabled": lambda model: (held(model), dp_patch.disable()),
} | {
    window.__name__: window
    for window in (
        forward_inside_backward_outside,
        forward_outside_backward_inside,
        one_backward_for_both,
        one_backward_for_both_in_reverse,
        two_closing_forwards,
        closing_forward_made_first,
        graph_used_twice,
        evaluation_in_between,
        nested,
        direct_call_in_between,
        closed_by_another_wrapper,
        closed_after_freezing,
        closed_with_everything_frozen,
        closed_for_chosen_inputs,
        gradient_penalty,
        weight_changed_in_between,
        structure_changed_in_between,
        failure_in_between,
        converted_in_between,
        copied_in_between,
    )
}


@each("window", WINDOWS)
def test_window_delivers_every_gradient_once(devices, window):
    def script(wrap):
        net = branching()
        window(wrap(net))
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        return gradients(net)

    assert_like_one_device(script, devices)


@each("style", {name: style for name, style in STYLES.items() if isinstance(style, type)})
def test_subclasses_hold_and_deliver(patched, style):
    net = model_with(lambda self, x: self.layer(x))
    model = style(net, patched)
    with model.no_sync():
        model(rows()).sum().backward()
    assert torch.Tensor.grad.__get__(net.layer.bias)[0] < ROWS  # what native code finds there
    model(rows()).sum().backward()
    assert net.layer.bias.grad.tolist() == [2 * ROWS] * WIDTH


def stored_loss(self, x):
    self.penalty = self.layer(x).square().mean(1)
    return x


@each(
    "case",
    {
        "reentrant checkpoint": (lambda self, x: checkpoint(self.inner, self.layer(x), use_reentrant=True), None),
        "checkpoint": (lambda self, x: checkpoint(self.inner, self.layer(x), use_reentrant=False), None),
        "two reentrant checkpoints": (
            lambda self, x: checkpoint(
                self.inner, checkpoint(self.inner, self.layer(x), use_reentrant=True), use_reentrant=True
            ),
            None,
        ),
        "loss read from the source": (stored_loss, lambda net, out: net.penalty.sum()),
        "weight decay outside": (lambda self, x: self.layer(x), lambda net, out: out.sum() + net.layer.weight.norm()),
        "sparse embedding": (lambda self, x: self.table(x.argmax(1)), None),
        "rows for one device only": (lambda self, x: self.layer(x) * (x[:, :1] > 1.5), None),
    },
)
def test_models_accumulate_as_on_one_device(devices, case):
    forward, loss = case

    def script(wrap):
        net = model_with(forward, inner=nn.Linear(WIDTH, WIDTH))
        if "table" in forward.__code__.co_names:
            net.table = nn.Embedding(FEATURES, 2, sparse=True).cuda()
        model = wrap(net)
        for scope in (no_sync(model), torch.enable_grad()):
            with scope:
                out = model(rows())
                (loss(net, out) if loss else out.square().sum()).backward()
        return {name: gradient.to_dense() for name, gradient in gradients(net).items()}

    assert_like_one_device(script, devices)


def each_gradient(action):
    return lambda net, optimizer: [action(p) for p in net.parameters() if p.grad is not None]


CLEARS = {
    "module": lambda net, optimizer: net.zero_grad(),
    "module, to zero": lambda net, optimizer: net.zero_grad(set_to_none=False),
    "optimizer": lambda net, optimizer: optimizer.zero_grad(),
    "optimizer, to zero": lambda net, optimizer: optimizer.zero_grad(set_to_none=False),
    "None": each_gradient(lambda p: setattr(p, "grad", None)),
    "del": each_gradient(lambda p: delattr(p, "grad")),
    "zero_": each_gradient(lambda p: p.grad.zero_()),
    "data.zero_": each_gradient(lambda p: p.grad.data.zero_()),
    "new zeros": each_gradient(lambda p: setattr(p, "grad", torch.zeros_like(p))),
    "one parameter": lambda net, optimizer: setattr(net.layer.bias, "grad", None),
    "one child, to zero": lambda net, optimizer: net.layer.zero_grad(set_to_none=False),
    "one child, through data": lambda net, optimizer: [p.grad.data.zero_() for p in net.layer.parameters()],
}


@pytest.mark.parametrize(
    ("clear", "then"),
    [pytest.param(clear, backward, id=name) for name, clear in CLEARS.items()]
    + [
        pytest.param(CLEARS[name], then, id=f"{name}, {then.__name__}")
        for name in ("module", "data.zero_", "one child, to zero")
        for then in (WINDOWS["nested"], dp_patch.release)
    ],
)
def test_clearing_gradients_discards_the_held_ones(devices, clear, then):
    def script(wrap):
        net = branching()
        model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1, foreach=True)
        held(model)
        held(model, ROWS, "other")
        clear(net, optimizer)
        then(model)
        return gradients(net)

    assert_like_one_device(script, devices)


@each("clear", {name: CLEARS[name] for name in ("module", "optimizer, to zero", "data.zero_")})
def test_clearing_discards_held_gradients_that_device_0_had_no_part_in(devices, clear):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x) * (x[:, :1] > 0))
        model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1)
        with no_sync(model):
            model(rows().sort(0).values - 0.5).sum().backward()
        clear(net, optimizer)
        backward(model)
        return gradients(net)

    assert_like_one_device(script, devices)


def test_clearing_between_the_closing_forward_and_its_backward_discards_them(devices):
    def script(wrap):
        net = branching()
        model = wrap(net)
        held(model)
        loss = model(rows()).sum()
        net.zero_grad()
        loss.backward()
        return gradients(net)

    assert_like_one_device(script, devices)


@pytest.mark.parametrize("inside", [False, True])
def test_autograd_grad_is_never_held_and_takes_nothing_that_is(devices, inside):
    def script(wrap):
        net = branching()
        model = wrap(net)
        held(model)
        with no_sync(model) if inside else torch.enable_grad():
            own = torch.autograd.grad(model(rows()).sum(), list(net.layer.parameters()))
        backward(model)
        return own, gradients(net)

    assert_like_one_device(script, devices)


def test_gradient_hooks_see_whole_gradients(devices):
    def script(wrap):
        net = branching()
        net.layer.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        WINDOWS["plain"](wrap(net))
        return gradients(net)

    assert_like_one_device(script, devices)


@each(
    "step",
    {
        "plain": lambda optimizer, model: optimizer.step(),
        "closure that holds": lambda optimizer, model: optimizer.step(lambda: held(model)),
        "closure by keyword": lambda optimizer, model: optimizer.step(closure=lambda: None),
        "scaler": lambda optimizer, model: (s := torch.cuda.amp.GradScaler(1.0), s.scale(rows()), s.step(optimizer)),
    },
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_step_in_mid_window_gets_whole_gradients(devices, step):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x).tanh())
        model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1, foreach=True)
        held(model)
        step(optimizer, model)
        return dict(net.state_dict())

    assert_like_one_device(script, devices)


READS = {
    "grad": lambda net: net.layer.weight.grad.clone(),
    "clipping": lambda net: nn.utils.clip_grad_norm_(net.layer.parameters(), 0.1),
    "scaling": lambda net: net.layer.bias.grad.data.div_(2).clone(),
}


@pytest.mark.parametrize("mode", ["replicas", "exact"])
@each("read", READS)
def test_a_gradient_is_whole_whenever_it_is_read(devices, read, mode):
    def script(wrap):
        net = branching()
        model, seen = wrap(net), []
        for step in (held, held, backward):
            step(model)
            seen.append(read(net))
        return seen, gradients(net)

    assert_like_one_device(script, devices, mode=mode)
    assert "grad" not in vars(nn.Parameter)


@pytest.mark.parametrize("alias", ["itself", "a view", "a flat buffer"])
def test_a_gradient_that_somebody_refers_to_is_never_held(devices, alias):
    def script(wrap):
        net, flat = branching(), torch.zeros(2 * WIDTH).cuda()
        net.layer.bias.grad = flat[:WIDTH] if alias == "a flat buffer" else torch.zeros(WIDTH).cuda()
        kept = {"itself": lambda own: own, "a view": lambda own: own[:2], "a flat buffer": lambda own: flat}[alias](
            net.layer.bias.grad
        )
        held(wrap(net))
        return kept.clone()

    assert_like_one_device(script, devices)


def test_held_gradients_outlive_the_module_that_was_wrapped(devices):
    def script(wrap):
        layer = nn.Linear(FEATURES, WIDTH).cuda()
        held(wrap(nn.Sequential(layer)))
        gc.collect()
        return gradients(layer)

    assert_like_one_device(script, devices)


def test_nothing_stays_on_the_parameter_class_once_the_model_is_gone(patched):
    held(model := nn.DataParallel(branching(), patched))
    assert "grad" in vars(nn.Parameter)
    del model
    gc.collect()
    assert "grad" not in vars(nn.Parameter)


def plain_step(model, optimizer, window):
    window()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


def closure_step(model, optimizer, window):
    optimizer.step(lambda: optimizer.zero_grad() or window())


@on_devices(3)
@each(
    "case",
    {
        "clipping": (lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9), plain_step),
        "closure": (lambda parameters: torch.optim.SGD(parameters, lr=0.01), closure_step),
        "L-BFGS": (lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=2), closure_step),
    },
)
def test_training_gives_the_weights_of_one_device(devices, case):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x).tanh())
        model, optimizer = wrap(net), case[0](net.parameters())
        for _ in range(2):
            case[1](model, optimizer, lambda: held(model).detach() + backward(model).detach())
            optimizer.zero_grad(set_to_none=False)
        return dict(net.state_dict())

    assert_like_one_device(script, devices)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("set_to_none", [False, True])
def test_grad_scaler_sees_an_overflow_on_another_device_and_skips_that_step(devices, set_to_none):
    def script(wrap):
        net = model_with(lambda self, x: self.layer(x))
        model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1)
        scaler, scales = torch.cuda.amp.GradScaler(init_scale=64.0), []
        for overflow in (1, float("inf"), 1):
            weights = torch.tensor([1] * (ROWS - 1) + [overflow]).cuda()
            with no_sync(model):
                scaler.scale((model(rows()).sum(1) * weights).mean()).backward()
            scaler.scale(model(rows()).square().mean()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none)
            scales.append(scaler.get_scale())
        assert scales == [64, 32, 32]
        return dict(net.state_dict())

    assert_like_one_device(script, devices)


def test_one_optimizer_steps_while_the_other_s_gradients_are_held(devices):
    def script(wrap):
        nets = nn.Linear(FEATURES, WIDTH).cuda(), nn.Linear(WIDTH, 1).cuda()
        generator, critic = map(wrap, nets)
        slow, fast = (torch.optim.SGD(net.parameters(), lr=0.05) for net in nets)
        for closes in (False, False, True, False, True):
            with torch.enable_grad() if closes else no_sync(generator):
                critic(generator(rows())).square().mean().backward()
            for optimizer in (fast, slow)[: 1 + closes]:
                optimizer.step()
                optimizer.zero_grad()
        return [dict(net.state_dict()) for net in nets]

    assert_like_one_device(script, devices)


def test_two_optimizers_take_turns_on_one_wrapper(devices):
    def script(wrap):
        net = branching()
        model = wrap(net)
        optimizers = {name: torch.optim.SGD(child.parameters(), lr=0.01) for name, child in net.named_children()}
        for closes in (False, True, False, True):
            for name, optimizer in optimizers.items():
                net.requires_grad_(False).get_submodule(name).requires_grad_(True)
                (backward if closes else held)(model, ROWS, name)
                if closes:
                    optimizer.step()
                    optimizer.zero_grad()
        return dict(net.state_dict())

    assert_like_one_device(script, devices)
