"""`rowwise` of a module or its class, and of compiled code."""

import copy
import functools
import io
import pickle
import threading

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from exact_kit import assert_exact, is_plain, is_simulated, no_sync, own_gradients
from helpers import ROWS, WIDTH, assert_equal, assert_like_one_device, model_with, rows
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import dp_patch


def kernel(h, weight):
    """As an extension would, it takes only real tensors of one device, and no mode sees it look."""
    assert is_plain(h) and is_plain(weight) and h.device == weight.device
    return F.linear(h, weight).tanh()


class Native(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("mask", torch.rand(WIDTH, WIDTH))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, h):
        return kernel(h, self.weight) + kernel(h, self.mask) + self.bias


def new_class(forward=None, base=Native):
    """A declaration on a class lasts, so each test has its own."""
    return type("Own", (base,), {"forward": forward} if forward else {})


def steps(make, forward=lambda self, x: self.part(self.layer(x)), report=lambda part: None):
    """A script of two steps, with `make()` as the model's `part`."""

    def script(wrap):
        model = model_with(forward, part=make())
        call, outputs = wrap(model), []
        for _ in range(2):
            outputs.append(call(rows()))
            outputs[-1].square().sum().backward()
        return outputs, own_gradients(model), dict(model.state_dict()), report(model.part)

    return script


def with_own_forward():
    part = Native()
    part.forward = functools.partial(lambda self, h: kernel(h, self.weight) * 2, part)
    return dp_patch.rowwise(part)


def with_references():
    part = new_class(lambda self, h: self.method(self.layers[0](h)) + kernel(h, self.tables[0]))()
    part.inner = Native()
    part.method, part.layers, part.tables = part.inner.forward, [part.inner], (torch.rand(WIDTH, WIDTH).cuda(),)
    return dp_patch.rowwise(part)


def with_other_declarations():
    part = dp_patch.rowwise(Native())
    dp_patch.declare(part, mask="first")
    return copy.deepcopy(part)


def centred_subclass():
    base = dp_patch.rowwise(new_class())
    return new_class(lambda self, h: base.forward(self, h - h.mean(0)), base)()


PARTS = {
    "an instance": lambda: dp_patch.rowwise(Native()),
    "a class": lambda: dp_patch.rowwise(new_class())(),
    "a subclass": lambda: new_class(base=dp_patch.rowwise(new_class()))(),
    "only the declared forward of a subclass": centred_subclass,
    "a deep copy": lambda: copy.deepcopy(dp_patch.rowwise(Native())),
    "a deep copy with other declarations": with_other_declarations,
    "children": lambda: dp_patch.rowwise(nn.Sequential(Native(), dp_patch.rowwise(Native()))),
    "a forward of its own": with_own_forward,
    "references": with_references,
    "a parametrization": lambda: parametrizations.weight_norm(dp_patch.rowwise(Native())),
    "a weight that a hook computes": lambda: nn.utils.spectral_norm(dp_patch.rowwise(Native())),
}


@pytest.mark.parametrize("make", PARTS)
def test_each_part_meets_its_devices_weights(make, devices):
    assert assert_exact(steps(PARTS[make]), devices).gathers == ()


def test_other_instances_of_its_class_still_get_the_whole_batch(devices):
    kind = new_class(lambda self, h: F.linear(h - h.mean(0), self.weight))
    dp_patch.rowwise(kind())
    assert_exact(steps(kind), devices)


CALLS = {
    "by its forward": lambda self, x: self.part.forward(self.layer(x)),
    "with a plain tensor": lambda self, x: self.part(x.repeat(1, 3)),
    "in a checkpoint": lambda self, x: checkpoint(self.part, self.layer(x), use_reentrant=False),
    "in a reentrant checkpoint": lambda self, x: checkpoint(self.part, self.layer(x), use_reentrant=True),
}


@pytest.mark.parametrize("call", CALLS)
def test_however_it_is_called(call, devices):
    assert_exact(steps(PARTS["an instance"], CALLS[call]), devices)


@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cuda")], ids="abc")
def test_without_gradients_and_under_autocast(scope, exact):
    model, x = model_with(lambda self, x: self.part(self.layer(x)), part=dp_patch.rowwise(Native())), rows()
    with scope():
        torch.testing.assert_close(nn.DataParallel(model, exact)(x).cpu(), model(x).cpu(), atol=0.01, rtol=0.01)


def test_gradients_wait_in_no_sync(devices):
    def script(wrap):
        model = model_with(lambda self, x: self.part(self.layer(x)), part=dp_patch.rowwise(Native()))
        with no_sync(call := wrap(model)):
            call(rows()).square().sum().backward()
        call(rows()).square().sum().backward()
        return own_gradients(model)

    assert_exact(script, devices)


def test_it_may_be_declared_in_the_forward(devices):
    assert_exact(steps(new_class(), lambda self, x: dp_patch.rowwise(self.part)(self.layer(x))), devices)


def test_the_model_itself_may_be_declared_through_its_wrapper(devices):
    assert_exact(lambda wrap: dp_patch.rowwise(wrap(Native().cuda()))(rows(ROWS, WIDTH)), devices)


def test_a_recurrent_layer_and_a_lazy_one_inside(devices):
    def make():
        part = new_class(lambda self, h: self.lazy(self.rnn(h[:, None])[0]))()
        part.rnn, part.lazy = nn.GRU(WIDTH, 4, batch_first=True), nn.LazyLinear(2)
        return dp_patch.rowwise(part)

    assert_like_one_device(steps(make), devices, mode="exact")


@pytest.mark.parametrize("make", ["an instance", "a forward of its own"])
def test_its_own_hooks_run_once_on_the_whole_batch(make, devices):
    def hooked():
        part = PARTS[make]()
        part.seen = []
        part.register_forward_pre_hook(lambda module, args: module.seen.append(module is part))
        part.register_forward_hook(lambda module, args, out: out - out.mean(0))
        return part

    assert_exact(steps(hooked, report=lambda part: part.seen), devices)


def test_what_it_stores_is_one_devices(devices):
    def forward(self, h):
        self.calls += 1
        self.count += 1
        if self.table is None:
            self.table = torch.arange(WIDTH, device=h.device).sin()
        self.state = kernel(h + self.state, self.weight).detach()
        return kernel(self.state * self.table * self.count.item(), self.weight)

    def make():
        part = dp_patch.rowwise(new_class(forward)())
        part.calls, part.table, part.state = 0, None, 0
        part.register_buffer("count", torch.zeros(()))
        return part

    assert_exact(steps(make, report=lambda part: (part.calls, part.table, part.state)), devices)


EDITS = {
    "in place": lambda count: count.add_(1),
    "through data": lambda count: count.data.add_(1),
    "by new data": lambda count: setattr(count, "data", count + 1),
}
BATCHES = {
    "one batch": lambda h: h,
    "two parts on each device": lambda h: torch.cat([h, -h]),
    "no part on the first device": lambda h: h[ROWS // 2 :],
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_all_parts_make_counts_once(edit, batch, devices):
    def forward(self, h):
        EDITS[edit](self.count)
        return kernel(h, self.weight) + self.count

    def make():
        part = dp_patch.rowwise(new_class(forward)())
        part.register_buffer("count", torch.zeros(()))
        return part

    def twice(self, x):
        return self.part(self.part(BATCHES[batch](self.layer(x))))

    assert_exact(steps(make, twice), devices, shared=batch != "no part on the first device")


@pytest.mark.parametrize("batch", BATCHES)
def test_a_functions_edit_of_a_buffer_from_its_closure_counts_once(batch, devices):
    def forward(self, x):
        count = dp_patch.rowwise(lambda h: h + self.part.mask.add_(1)[0])
        return count(BATCHES[batch](self.layer(x))) + self.part.mask[0]

    assert_exact(steps(Native, forward), devices, shared=False)


def test_an_edit_of_a_parameter_that_two_parts_meet_is_refused(devices):
    def make():
        return dp_patch.rowwise(new_class(lambda self, h: h + self.bias.data.add_(1))())

    with pytest.raises(RuntimeError, match=r"declared rowwise.*remove the declaration"):
        assert_exact(steps(make, lambda self, x: self.part(torch.cat([self.layer(x)] * 2))), devices)


def test_resizing_a_buffer_is_refused_and_not_lost(devices):
    def make():
        return dp_patch.rowwise(new_class(lambda self, h: h + self.mask.resize_(2).fill_(1)[0])())

    with pytest.raises(RuntimeError, match=r"changed the shape.*Assign it a new tensor"):
        assert_exact(steps(make), devices)


def test_an_edit_of_memory_that_has_two_names_is_refused(devices):
    def make():
        part = dp_patch.rowwise(new_class(lambda self, h: h + self.row.add_(1) + self.mask[1])()).cuda()
        part.row = part.mask[1]
        return part

    with pytest.raises(RuntimeError, match=r"shares its memory.*remove the declaration"):
        assert_exact(steps(make), devices)


def test_a_stored_argument_or_result_is_that_very_tensor(exact):
    def forward(self, h):
        self.given, self.result = h, kernel(h, self.weight)
        return self.result

    def calls(self, x):
        assert self.part(h := self.layer(x)) is self.part.result and self.part.given is h

    nn.DataParallel(model_with(calls, part=dp_patch.rowwise(new_class(forward)())), exact)(rows())


def test_a_result_may_be_a_weight_or_hold_one_tensor_twice(devices):
    def forward(self, h):
        return [kernel(h, self.weight)] * 2, self.bias

    def calls(self, x):
        (first, second), bias = self.part(self.layer(x))
        assert bias is self.part.bias
        first = first.detach().mul_(2)
        return first + second.detach() + bias

    assert_exact(steps(lambda: dp_patch.rowwise(new_class(forward)()), calls), devices)


def test_stored_scores_between_rows_are_refused_if_the_parts_differ_in_size(exact):
    part = dp_patch.rowwise(new_class(lambda self, h: setattr(self, "scores", h @ h.T) or h)())
    with pytest.raises(RuntimeError, match=r"declared rowwise, but set `scores`"):
        nn.DataParallel(model_with(lambda self, x: self.part(self.layer(x)), part=part), exact)(rows(5))


LOOKS_ACROSS = {
    "an attribute": lambda: new_class(lambda self, h: setattr(self, "level", h.mean()) or h)(),
    "a buffer": lambda: new_class(lambda self, h: h + self.mask.add_(h.detach().mean())[0])(),
    "a buffer's data": lambda: new_class(lambda self, h: h + self.mask.data.copy_(h.max())[0])(),
    "a parameter's data": lambda: new_class(lambda self, h: h + self.bias.data[:1].copy_(h.max()))(),
    "new data": lambda: new_class(lambda self, h: setattr(self.bias, "data", h.detach().mean(0)) or h + self.bias)(),
}


@pytest.mark.parametrize("make", LOOKS_ACROSS)
def test_a_write_that_differs_between_parts_is_refused_and_works_undeclared(make, devices):
    with pytest.raises(RuntimeError, match=r"declared rowwise.*remove the declaration"):
        assert_exact(steps(lambda: dp_patch.rowwise(LOOKS_ACROSS[make]())), devices)
    assert_exact(steps(LOOKS_ACROSS[make]), devices)


def test_another_thread_sees_the_module_as_it_is(exact):
    def forward(self, h):
        thread = threading.Thread(target=lambda: seen.append(part.weight is weight))
        thread.start()
        thread.join()
        return h

    part, seen = dp_patch.rowwise(new_class(forward)()), []
    model = model_with(lambda self, x: self.part(self.layer(x)), part=part)
    weight = part.weight
    nn.DataParallel(model, exact)(rows())
    assert seen == [True, True]


def test_on_replicas_it_changes_nothing(devices):
    script = steps(lambda: dp_patch.rowwise(nn.Linear(WIDTH, 2)))
    assert_like_one_device(script, devices, mode="replicas")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_leaves_no_trace(exact):
    model, x = nn.Sequential(nn.Linear(3, WIDTH), nn.Linear(WIDTH, 2)).cuda(), rows()
    before, names = dict(vars(nn.Linear)), list(vars(model[1]))
    assert dp_patch.rowwise(model[1]) is model[1]
    model.register_forward_hook(lambda *_: saved.append(pickle.dumps(model[1])))
    saved = []
    output = nn.DataParallel(model, exact)(x)
    assert dict(vars(nn.Linear)) == before and list(vars(model[1])) == names
    torch.save(model[1], file := io.BytesIO())
    assert b"dp_patch" not in saved[0] + file.getvalue()
    assert_equal(torch.jit.script(model[1])(model[0](x)), output)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_refused_and_one_inside_is_right(devices):
    with pytest.raises(TypeError, match="that it was made from"):
        dp_patch.rowwise(torch.jit.script(nn.Linear(2, 2)))
    script = steps(lambda: dp_patch.rowwise(nn.Sequential(torch.jit.script(nn.Linear(WIDTH, 2).cuda()))))
    assert_like_one_device(script, devices, mode="exact")


def a_function(compile):
    function = dp_patch.rowwise(compile(lambda h, weight: (h @ weight).sin()))
    return new_class(lambda self, h: function(h, self.weight))()


def a_call_inside_a_function(compile):
    compiled = compile(lambda h, weight: (h @ weight).sin())
    return new_class(lambda self, h: dp_patch.rowwise(lambda *args: compiled(*args) * 2)(h, self.weight))()


def a_bound_method(compile):
    part = new_class(lambda self, h: self.method(h))().cuda()
    part.method = dp_patch.rowwise(compile(super(Native, part).forward))
    return part


def a_module_in_place(compile):
    part = dp_patch.rowwise(new_class(product)())
    part.compile(**compile.keywords)
    return part


def product(self, h):
    return (h @ self.weight).sin()


COMPILED = {
    "a function": a_function,
    "a call inside a function": a_call_inside_a_function,
    "a method": lambda compile: new_class(dp_patch.rowwise(compile(product)))(),
    "a bound method": a_bound_method,
    "a module": lambda compile: dp_patch.rowwise(compile(new_class(product)())),
    "one of torch's modules": lambda compile: dp_patch.rowwise(compile(nn.Linear(WIDTH, 2))),
    "a module in place": a_module_in_place,
    "a class's forward": lambda compile: dp_patch.rowwise(new_class(compile(product)))(),
}


@pytest.mark.distinct_devices
@pytest.mark.parametrize("make", COMPILED)
def test_compiled_code_runs_on_each_part(make, devices):
    def backend(graph, examples):
        compiled.append(graph)
        return lambda *inputs: ran.append(torch.cuda.current_device()) or graph(*inputs)

    torch._dynamo.reset_code_caches()
    if is_simulated(rows()):
        pytest.skip("nothing is compiled for simulated devices")
    compiled, ran, compile = [], [], functools.partial(torch.compile, backend=backend, fullgraph=True)
    assert_like_one_device(steps(lambda: COMPILED[make](compile)), devices, mode="exact")
    assert ran[2:] == devices * 2 and len(compiled) <= 1 + len(devices)


def test_compiled_code_that_closes_over_a_weight_is_right(devices):
    def make():
        part = new_class(lambda self, h: function(h))()
        function = dp_patch.rowwise(torch.compile(lambda h: (h.cos() @ part.weight).sin(), backend="aot_eager"))
        return part

    assert_like_one_device(steps(make), devices, mode="exact")


def test_its_table_stays_whole_though_it_is_the_argument_too(exact):
    memory = dp_patch.rowwise(model_with(lambda self, queries: queries @ self.keys.T, keys=rows()))
    assert_equal(nn.DataParallel(memory, exact)(memory.keys), memory.keys @ memory.keys.T)


def test_a_sparse_attribute_reaches_each_part(devices):
    if not (is_simulated(rows()) or torch.version.cuda):
        pytest.skip("fakecuda cannot copy a sparse tensor from one device to another")

    def make():
        part = new_class(lambda self, h: (self.links @ kernel(h, self.weight).T).T)()
        part.links = torch.eye(WIDTH).roll(1, 0).to_sparse().cuda()
        return dp_patch.rowwise(part)

    assert not assert_exact(steps(make), devices).gathers


@pytest.mark.parametrize("length", [WIDTH, ROWS])
def test_with_a_sparse_argument_it_runs_on_whole_tensors(length, devices):
    def forward(self, x):
        return self.part(self.layer(x), torch.eye(length, WIDTH).to_sparse().cuda())

    kind = dp_patch.rowwise(new_class(lambda self, h, links: h + links.to_dense().sum()))
    assert assert_exact(steps(kind, forward), devices).gathers
