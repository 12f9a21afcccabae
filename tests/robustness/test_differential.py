"""Random models under random actions stay equal to a twin on one device, and stateless ones to stock.

The examples are the same on every run. For a longer, random search:

    pytest tests/robustness/test_differential.py --hypothesis-profile=long
"""

import contextlib
import copy
import io
import sys
from typing import NamedTuple

import pytest

pytest.importorskip("hypothesis")

import generated_models as models
import torch
from exact_kit import is_plain
from generated_models import MOST_ROWS, REPRODUCIBLE, STATEFUL, STATELESS, WIDTH, Dense, Root, build, plans
from helpers import assert_equal, assert_like_stock, gradients
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only

import dp_patch

pytestmark = [
    pytest.mark.devices(3),
    pytest.mark.distinct_devices,
    pytest.mark.filterwarnings("ignore::dp_patch.DataParallelWarning"),
]

NUMBERS = ("training", "scale", "calls", "odd", "rows")
TENSORS = ("table", "features", "named", "penalty", "hidden")
LAYOUTS = {"wrapper": [0, 1, 2], "second wrapper": [0, 1], "reordered": [0, 2, 1]}

# Sizes repeat often, because recurrent state lasts only while the size does.
sizes = st.just(7) | st.integers(1, MOST_ROWS)
wrappers = st.sampled_from(["wrapper", *LAYOUTS])
routes = st.sampled_from(["wrapper", "wrapper", *LAYOUTS, "by hand", "subtree", "direct"])
picks = st.integers(0, 11)


@pytest.fixture
def search(request):
    """Settings with these limits, unless a profile was chosen."""

    def with_limits(**limits):
        chosen = request.config.getoption("--hypothesis-profile", None)
        limits = {} if chosen else {**limits, "derandomize": True}
        return settings(**limits, deadline=None, suppress_health_check=list(HealthCheck), report_multiple_bugs=False)

    return with_limits


@contextlib.contextmanager
def unchecked():
    """For our own bookkeeping, on which the simulator's checks would spend most of the time."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def assert_same(got, expected):
    """`assert_equal`, with one comparison for all tensors unless there is a difference to describe."""

    def digest(value):
        leaves, structure = tree_flatten(value)
        leaves = [leaf.detach().cpu() if torch.is_tensor(leaf) and not is_plain(leaf) else leaf for leaf in leaves]
        with unchecked():
            tensors = [leaf.reshape(-1) for leaf in leaves if isinstance(leaf, torch.Tensor)]
            facts = [(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            return structure, facts, torch.cat(tensors)

    (*facts, numbers), (*expected_facts, expected_numbers) = digest(got), digest(expected)
    if facts != expected_facts or not torch.allclose(numbers, expected_numbers):
        assert_equal(got, expected)


def pick(net, number, kind=Dense):
    found = [module for module in net.modules() if isinstance(module, kind)]
    return found[number % len(found)] if found else None


# Edits of the source. Each is applied to the model and to its twin, with the same number.


def set_scale(net, number):
    pick(net, number).scale = 0.5 + number / 10


def reset_state(net, number):
    for module in net.modules():
        for name, value in {"table": None, "hidden": None, "calls": number, "rows": number}.items():
            if hasattr(module, name):
                setattr(module, name, value)


def delete_state(net, number):
    for module in net.modules():
        for name in vars(module).keys() & {"features", "odd", "table", "calls"}:
            delattr(module, name)


def edit_state_in_place(net, number):
    for module in net.modules():
        for name in ("hidden", "table"):
            if (value := getattr(module, name, None)) is not None:
                (value.data if number % 2 else value).mul_(0.5)


def assign_hidden(net, number):
    if (layer := pick(net, number, models.Recurrent)) and layer.hidden is not None:
        layer.hidden = layer.hidden.flip(0)


def edit_buffers(net, number):
    for module in net.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer / 2 if number % 2 else buffer.div_(2))


def write_through_data(net, number):
    weight = pick(net, number).weight
    weight.data.copy_(weight.data.flip(0))


def replace_parameter(net, number):
    layer = pick(net, number)
    layer.bias = nn.Parameter(layer.bias.detach() + 0.1)


def flag_parameter(net, number):
    (pick(net, number, models.Flagged) or pick(net, number)).weight.gain = 1 + number / 10


def toggle_frozen(net, number):
    weight = pick(net, number).weight
    weight.requires_grad_(not weight.requires_grad)


def toggle_hook(net, number):
    layer = pick(net, number)
    if "handle" in vars(layer):
        vars(layer).pop("handle").remove()
    else:
        layer.handle = layer.register_forward_hook(models.shift_output)


def swap_child(net, number):
    torch.manual_seed(number)
    container = pick(net, number, nn.Sequential)
    container[number % len(container)] = STATEFUL[number % len(STATEFUL)]().to("cuda:0", torch.float64)


def reorder_children(net, number):
    container = pick(net, number, nn.Sequential)
    container[0], container[-1] = container[-1], container[0]


def load_weights(net, number):
    net.load_state_dict({name: value * 0.9 for name, value in net.state_dict().items()})


def convert_and_back(net, number):
    net.float().double() if number % 2 else net.cpu().cuda()


EDITS = [
    set_scale,
    reset_state,
    delete_state,
    edit_state_in_place,
    assign_hidden,
    edit_buffers,
    write_through_data,
    replace_parameter,
    flag_parameter,
    toggle_frozen,
    toggle_hook,
    swap_child,
    reorder_children,
    load_weights,
    convert_and_back,
]


class Pending(NamedTuple):
    """A forward whose backward has not run."""

    loss: torch.Tensor
    twins_loss: torch.Tensor
    holds: bool
    delivers: bool


class ModelAndTwin(RuleBasedStateMachine):
    net = None

    @initialize(
        plan=plans(STATEFUL, STATELESS),
        broadcast=st.sampled_from(["always", "changed"]),
        reads=st.sampled_from([True, True, False]),
    )
    def start(self, plan, broadcast, reads):
        self.broadcast, self.random = broadcast, torch.Generator().manual_seed(0)
        self.reads = reads  # reading merges, so some runs leave stored tensors alone until their end
        dp_patch.enable(mode="replicas", broadcast=broadcast)
        self.take(Root(build(plan)), Root(build(plan)))
        models.declare_tallies(self.net)

    def take(self, net, twin):
        self.net, self.twin, self.wrapper = net, twin, nn.DataParallel(net, LAYOUTS["wrapper"])
        self.pending, self.held, self.size = [], False, None
        self.taught, self.stored_elsewhere = set(), True

    def teardown(self):
        try:
            if self.net is not None and sys.exc_info()[0] is None:  # an action that failed is only half done
                self.reads = True
                self.compare()
                self.release()
                self.compare()
        finally:
            dp_patch.disable()

    @invariant()
    def compare(self):
        assert_same(self.state_of(self.net), self.state_of(self.twin))

    def state_of(self, net):
        names = NUMBERS + TENSORS if self.reads else NUMBERS
        with unchecked():
            flags = [(weight.requires_grad, dict(vars(weight))) for weight in net.parameters()]
            delivered = None if self.held else gradients(net)
        return {
            "attributes": {
                path: {name: getattr(module, name) for name in names if hasattr(module, name)}
                for path, module in net.named_modules()
            },
            "weights": dict(net.state_dict(keep_vars=True)),
            "flags": flags,
            "gradients": delivered,
        }

    def batch(self, size):
        if size != self.size:
            self.size = size
            for module in (*self.net.modules(), *self.twin.modules()):
                if isinstance(module, models.Recurrent):
                    module.hidden = None
        return torch.randn(size, WIDTH, dtype=torch.float64, generator=self.random).cuda()

    def callables(self, route):
        """What to call, on the model's side and on the twin's."""
        if route == "direct" or not dp_patch.is_enabled():
            self.stored_elsewhere = True
            return self.net, self.twin
        self.avoid_chance_matches()
        if route == "subtree":
            return nn.DataParallel(self.net.body[0], [0, 1]), self.twin.body[0]
        if route == "by hand":
            return self.by_hand, self.twin
        return self.wrapper if route == "wrapper" else nn.DataParallel(self.net, LAYOUTS[route]), self.twin

    def avoid_chance_matches(self):
        """Until a name is known to have a batch axis, a shard shaped like the user's value is taken to have none."""
        for module, twin in zip(self.net.modules(), self.twin.modules(), strict=True):
            if self.stored_elsewhere and module not in self.taught:
                for name in vars(twin).keys() & {"features", "named"}:
                    delattr(module, name)
                    delattr(twin, name)
        self.stored_elsewhere = False

    def by_hand(self, x):
        shards = nn.parallel.scatter(x, [0, 1, 2])
        replicas = nn.parallel.replicate(self.net, [0, 1, 2][: len(shards)], not torch.is_grad_enabled())
        return nn.parallel.gather(nn.parallel.parallel_apply(replicas, shards), 0)

    def run_forward(self, size, route, no_sync=False):
        x, (call, twins_call) = self.batch(size).requires_grad_(), self.callables(route)
        wraps_all = isinstance(call, nn.DataParallel) and call.module is self.net
        with call.no_sync() if no_sync and wraps_all else contextlib.nullcontext():
            output = call(x)
        expected = twins_call(x)
        assert_same(output, expected)
        if wraps_all and size > 1:
            self.taught.update(self.net.modules())
        losses = [result.square().sum() for result in (output, expected)]
        if self.reads and route != "subtree":
            for side, net in enumerate((self.net, self.twin)):
                for layer in (module for module in net.modules() if isinstance(module, models.Stores)):
                    losses[side] = losses[side] + layer.features[-1].sum() + layer.penalty
        self.pending.append(Pending(*losses, no_sync and wraps_all, self.held and wraps_all and not no_sync))

    def run_backward(self, chosen):
        if chosen:
            sum(entry.loss for entry in chosen).backward()
            sum(entry.twins_loss for entry in chosen).backward()
            if any(entry.holds for entry in chosen):
                self.held = dp_patch.is_enabled()
            elif any(entry.delivers for entry in chosen):
                self.held = False

    @rule(size=sizes, route=routes, no_sync=st.booleans())
    def forward(self, size, route, no_sync):
        self.run_forward(size, route, no_sync)

    @rule(oldest_only=st.booleans())
    def backward(self, oldest_only):
        count = 1 if oldest_only else len(self.pending)
        chosen, self.pending = self.pending[:count], self.pending[count:]
        self.run_backward(chosen)

    @rule(calls=st.lists(st.tuples(sizes, routes), min_size=1, max_size=2))
    def forwards_then_backward(self, calls):
        for size, route in calls:
            self.run_forward(size, route)
        self.backward(oldest_only=False)

    @rule(size=sizes, route=wrappers, then=st.sampled_from(["zero", "clear", "step", "off and on", "close", "wait"]))
    def accumulate(self, size, route, then):
        self.run_forward(size, route, no_sync=True)
        self.run_backward([self.pending.pop()])
        if then in ("zero", "clear", "step"):
            self.step_and_zero_grad(set_to_none=then == "clear", step=then == "step")
        elif then == "off and on":
            self.interrupt(then)
        if then != "wait":
            self.run_forward(size % 3 + 1, "wrapper")  # perhaps on fewer devices than hold gradients
            self.run_backward([self.pending.pop()])

    @rule(size=sizes, route=routes, inference=st.booleans())
    def evaluate(self, size, route, inference):
        x, (call, twins_call) = self.batch(size), self.callables(route)
        # On one device, a tensor cached under inference mode would break later training.
        with torch.inference_mode() if inference and call is not self.net else torch.no_grad():
            output = call(x)
        with torch.no_grad():
            assert_same(output, twins_call(x))

    @rule(size=st.sampled_from([7, 9]), device=st.integers(0, 2))
    def fail(self, size, device):
        if dp_patch.is_enabled():
            with pytest.raises(ArithmeticError, match="planned"):
                self.wrapper(self.batch(size), fail_on=device)
            for layer, twin in zip(self.net.modules(), self.twin.modules(), strict=True):
                if isinstance(layer, models.StepBuffer):  # in-place writes from before a failure remain
                    twin.steps.copy_(layer.steps)

    @rule(set_to_none=st.booleans(), step=st.booleans())
    def step_and_zero_grad(self, set_to_none, step):
        if step:
            self.pending = []
            if self.held:
                self.release()
        for net in (self.net, self.twin):
            optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
            if step:
                optimizer.step()
            optimizer.zero_grad(set_to_none)
        self.held = False

    @rule(edit=st.sampled_from(EDITS), number=picks, then=st.none() | st.tuples(sizes, wrappers))
    def edit(self, edit, number, then):
        self.pending = []  # their backward would not be valid on one device either
        for net in (self.net, self.twin):
            edit(net, number)
        if then:
            self.forwards_then_backward([then])

    @rule(changes=st.lists(st.tuples(st.sampled_from(EDITS), picks), min_size=1, max_size=3), size=sizes)
    def edit_between_two_calls(self, changes, size):
        self.evaluate(size, "wrapper", inference=False)
        for edit, number in changes:
            self.edit(edit, number, None)
        self.evaluate(size, "wrapper", inference=False)

    @rule(size=sizes, number=picks)
    def edit_merged_state_between_two_calls(self, size, number):
        self.edit_between_two_calls([(edit_state_in_place, number)], size)

    @rule(number=picks, training=st.booleans())
    def switch_mode(self, number, training):
        for net in (self.net, self.twin):
            pick(net, number, nn.Module).train(training)

    @rule(pickled=st.booleans())
    def continue_with_a_copy(self, pickled):
        def duplicate(net):
            for module in net.modules():  # torch copies no tensor with a graph; merged ones are detached for us
                stored = {name: value for name, value in vars(module).items() if name in TENSORS}
                vars(module).update(tree_map_only(torch.Tensor, torch.Tensor.detach, stored))
            if not pickled:
                return copy.deepcopy(net)
            torch.save(net, file := io.BytesIO())
            assert b"dp_patch" not in file.getvalue()
            return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

        size = self.size
        self.take(duplicate(self.net), duplicate(self.twin))
        self.size = size
        if pickled:
            models.declare_tallies(self.net)
        self.evaluate(size or 7, "wrapper", inference=False)

    @rule(action=st.sampled_from(["release", "off and on", "toggle"]))
    def interrupt(self, action):
        if action == "release":
            return self.release()
        was_on, self.held = dp_patch.is_enabled(), False
        dp_patch.disable()
        if action == "off and on" or not was_on:
            dp_patch.enable(mode="replicas", broadcast=self.broadcast)

    def release(self):
        dp_patch.release(self.net)
        self.held = False


@pytest.mark.slow
def test_after_any_actions_the_model_equals_its_twin_on_one_device(devices, search):
    run_state_machine_as_test(ModelAndTwin, settings=search(max_examples=14, stateful_step_count=20))


def test_stateless_models_equal_stock_bit_for_bit(devices, search):
    modes = st.sampled_from([torch.enable_grad, torch.enable_grad, torch.no_grad])

    @search(max_examples=20)
    @given(
        plan=plans([], REPRODUCIBLE),
        ids=st.sampled_from([[0, 1], [0, 1, 2], [0, 2, 1]]),
        steps=st.lists(st.tuples(st.integers(1, 40), modes), min_size=2, max_size=3),
        dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
        broadcast=st.sampled_from(["always", "changed"]),
    )
    def check(plan, ids, steps, dtype, broadcast):
        def script(wrap):
            if dp_patch.is_enabled():
                dp_patch.enable(mode="replicas", broadcast=broadcast)
            net, seen = build(plan, dtype), []
            model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.01)
            for size, mode in steps:
                x = torch.randn(size, WIDTH).to("cuda:0", dtype).requires_grad_()
                with mode():
                    output = model(x)
                if output.requires_grad:
                    optimizer.zero_grad()
                    output.square().sum().backward()
                    optimizer.step()
                    seen += [x.grad, *(weight.grad for weight in net.parameters() if weight.requires_grad)]
                seen.append(output)
            return torch.cat([tensor.flatten() for tensor in seen])

        assert_like_stock(script, ids)

    check()
