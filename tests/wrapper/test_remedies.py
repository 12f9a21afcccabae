"""Each message that names a remedy: the remedy is applied, and the problem goes."""

import copy
import re

import pytest
import torch
from exact_kit import is_spread, own_gradients
from helpers import ROWS, WIDTH, assert_equal, model_with, recorded_warnings, rows
from torch import Tensor, nn
from torch.nn import parallel

import dp_patch

pytestmark = [pytest.mark.distinct_devices, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
EXACT = 'mode="exact" with a plain DataParallel'


def advice_from(run, mode):
    """All that dp_patch says while `run` runs: its warnings, and an error with its notes."""
    errors = []
    with dp_patch.enabled(mode=mode), recorded_warnings() as messages:
        try:
            run()
        except Exception as error:
            errors = [str(error), *getattr(error, "__notes__", ())]
    return "\n".join([*messages, *errors])


def stores(value):
    """A forward that keeps `value(self, h)` as the attribute `kept`."""

    def forward(self, x):
        self.kept = value(self, h := self.layer(x))
        return h

    return forward


def runs(action):
    def forward(self, x):
        action(self, h := self.layer(x))
        return h

    return forward


def with_buffer(forward, value):
    model = model_with(forward)
    model.register_buffer("kept", value)
    return model


def declared(model, **rules):
    dp_patch.declare(model, **rules)
    return model


def with_collector():
    model = model_with(runs(lambda self, h: self.kept.append(len(h))))
    model.kept = [model.layer]
    return model


def nested(depth):
    return [nested(depth - 1)] if depth else [rows(1)]


def renormalizes():
    table = nn.Embedding(ROWS, WIDTH, max_norm=0.1)
    return model_with(lambda self, x: self.table((x[:, 0] * 5).abs().long()), table=table)


def batch():
    return (rows(),)


def train(call, arguments):
    with torch.no_grad():
        return [call(*arguments()) for _ in range(2)]


# By the words of the message: a model that gets it on replicas, and its arguments.
ON_REPLICAS = {
    "only device 0's value": (lambda: model_with(stores(lambda self, h: self.kept + h.sum().item()), kept=0), batch),
    "mean weighted": (lambda: model_with(stores(lambda self, h: h.max())), batch),
    "is the same on every device": (lambda: model_with(stores(lambda self, h: h.new_ones(len(h)))), batch),
    "are as long as a shard": (lambda: model_with(stores(lambda self, h: (h @ h.T)[None])), batch),
    "is a buffer whose axis": (lambda: with_buffer(stores(lambda self, h: h.detach()), None), batch),
    "was made on each device": (lambda: model_with(stores(lambda self, h: h.new_ones(2).requires_grad_())), batch),
    "overwrite each other's": (lambda: model_with(runs(lambda self, h: self.kept.update(h=h)), kept={}), batch),
    "written in place": (lambda: model_with(runs(lambda self, h: self.kept.add_(h.sum())), kept=rows(1)), batch),
    "moves to every device": (lambda: model_with(runs(lambda self, h: None), kept=torch.ones(5 << 20).cuda()), batch),
    "a write to that copy was lost": (with_collector, batch),
    "is nested deeper": (lambda: model_with(stores(lambda self, h: nested(70))), batch),
    "with different results": (renormalizes, batch),
    "Choose another rule": (lambda: declared(model_with(stores(lambda self, h: "text")), kept="max"), batch),
    "none of them could be split": (lambda: model_with(lambda self, n: self.layer.weight * n), lambda: (2,)),
    "cannot be joined": (lambda: model_with(lambda self, x: (x, x.sum().item())), batch),
    "only a shard of each": (lambda: model_with(lambda self, x: self.mix @ x, mix=rows(2, ROWS)), batch),
    "a device of its own": (lambda: model_with(lambda self, x: x + torch.ones(1, device="cuda:0")), batch),
}


class WithOwnGather(nn.DataParallel):
    def gather(self, *args):
        return super().gather(*args)


def by_hand(model, devices):
    def call(*args):
        shards = parallel.scatter(args, devices)
        return parallel.gather(parallel.parallel_apply(parallel.replicate(model, devices), shards), devices[0])

    return call


def assert_exact_mode_helps(words, make, arguments, devices, **options):
    def run(wrap):
        torch.manual_seed(0)
        return train(wrap(make()), arguments)

    def wrap(model):
        return nn.DataParallel(model, devices, **options)

    advice = advice_from(lambda: run(wrap), "replicas")
    assert words in advice and EXACT in advice
    assert advice_from(lambda: assert_equal(run(wrap), run(lambda model: model)), "exact") == ""


@pytest.mark.parametrize("words", ON_REPLICAS)
def test_exact_mode_removes_the_problem_that_names_it(words, devices):
    assert_exact_mode_helps(words, *ON_REPLICAS[words], devices)


def adds(self, x, other):
    return x + other.sum()


def test_exact_mode_takes_an_argument_that_lacks_the_axis(devices):
    arguments = lambda: (rows(2, ROWS), rows()[:, 0])  # noqa: E731
    assert_exact_mode_helps("cannot be split along", lambda: model_with(adds), arguments, devices, dim=1)


@pytest.mark.devices(3)
def test_each_remedy_for_uneven_numbers_of_shards(devices):
    assert_exact_mode_helps("numbers of shards", lambda: model_with(adds), lambda: (rows(), rows(2)), devices)
    x, table = rows(), rows(2)
    with dp_patch.enabled(mode="replicas"):
        assert_equal(nn.DataParallel(model_with(adds), devices)(x, table.unsqueeze(0)), x + table.sum())
        model = with_buffer(lambda self, x: x + self.kept.sum(), table)
        assert_equal(nn.DataParallel(model, devices)(x), x + table.sum())


def test_each_remedy_for_repeated_draws(devices):
    def draw(own_seeds=False):
        torch.manual_seed(0)
        if own_seeds:
            with torch.cuda.device(devices[1]):
                torch.cuda.manual_seed(1)
        noise = nn.DataParallel(model_with(lambda self, x: torch.rand_like(x)), devices)(rows())
        assert not torch.equal(*noise.chunk(2)), "repeated"

    assert all(words in advice_from(draw, "replicas") for words in (EXACT, "a seed of its own", "repeated"))
    assert advice_from(draw, "exact") == advice_from(lambda: draw(own_seeds=True), "replicas") == ""


def test_the_function_is_told_to_use_exact_mode_too(devices):
    def run():
        parallel.data_parallel(ON_REPLICAS["only a shard of each"][0](), rows(), devices)

    assert EXACT in advice_from(run, "replicas") and advice_from(run, "exact") == ""


def test_an_error_of_a_lone_replica_is_not_blamed_on_shards(devices):
    model = model_with(lambda self, x: x.view(7, -1))
    assert "exact" not in advice_from(lambda: nn.DataParallel(model, devices)(rows(1)), "replicas")


@pytest.mark.parametrize("wrap", [WithOwnGather, by_hand])
@pytest.mark.parametrize("words", [words for words in ON_REPLICAS if words != "none of them could be split"])
def test_code_written_for_replicas_is_told_what_would_work(words, wrap, devices):
    make, arguments = ON_REPLICAS[words]
    for mode in ("auto", "exact"):
        advice = advice_from(lambda: train(wrap(make(), devices), arguments), mode)
        assert words in advice and EXACT in advice and "stay on replicas in every mode" in advice


@pytest.mark.parametrize("wrap", [WithOwnGather, by_hand])
def test_code_written_for_replicas_says_once_that_it_stays_there(wrap, devices):
    model = model_with(lambda self, x: x - x.mean(0))
    assert advice_from(lambda: train(wrap(model, devices), batch), "auto") == ""
    assert advice_from(lambda: train(wrap(model, devices), batch), "exact").count("stays on replicas") == 1
    with dp_patch.enabled(mode="exact"):
        assert_equal(nn.DataParallel(model, devices)(x := rows()), model(x))


WITH_A_LINE = (
    "is the same on every device",
    "are as long as a shard",
    "is a buffer whose axis",
    "overwrite each other's",
    "moves to every device",
    "a write to that copy was lost",
    "is nested deeper",
)


@pytest.mark.parametrize("words", WITH_A_LINE)
def test_the_line_to_paste_ends_the_warning(words, devices):
    make, arguments = ON_REPLICAS[words]
    advice = advice_from(lambda: train(nn.DataParallel(make(), devices), arguments), "replicas")
    model = make()
    exec(re.search(r"dp_patch\.declare\(.*\)", advice).group(), {"dp_patch": dp_patch, "Model": type(model)})
    assert advice_from(lambda: train(nn.DataParallel(model, devices), arguments), "replicas") == ""


@pytest.mark.parametrize(
    ("words", "rule"),
    [("only device 0's value", "auto"), ("is the same on every device", "auto"), ("written in place", "sum")],
)
def test_the_rule_that_is_named_ends_the_warning(words, rule, devices):
    make, arguments = ON_REPLICAS[words]
    assert f'declare it "{rule}"' in advice_from(lambda: train(nn.DataParallel(make(), devices), arguments), "replicas")
    assert (
        advice_from(lambda: train(nn.DataParallel(declared(make(), kept=rule), devices), arguments), "replicas") == ""
    )


def test_a_placeholder_that_could_not_be_split_is_named_with_the_line(devices):
    def run(start, **rules):
        model = declared(with_buffer(stores(lambda self, h: h.detach()), start), **rules)
        return advice_from(lambda: train(nn.DataParallel(model, devices), batch), "replicas")

    assert "starts as None or with a whole batch: dp_patch.declare(Model, kept=dp_patch.Split(dim=0))" in run(rows(1))
    assert run(None, kept=dp_patch.Split(0)) == run(rows(ROWS, WIDTH), kept=dp_patch.Split(0)) == ""


def meets_a_shared_tensor():
    model = model_with(lambda self, x: self.kept(self.shared[0]).to(x.device).expand(len(x), -1), shared=[rows(1)])
    model.kept = model.layer.forward
    return model


LINES_IN_NOTES = {
    '"local"': lambda: model_with(lambda self, x: x + self.kept[0], kept=[rows(1)]),
    "dp_patch.Split(dim)": lambda: model_with(lambda self, x: x + self.kept, kept=rows()),
    '"stock"': meets_a_shared_tensor,
}


@pytest.mark.parametrize("rule", LINES_IN_NOTES)
def test_the_line_in_a_note_ends_the_error(rule, devices):
    model, x = LINES_IN_NOTES[rule](), rows()
    line, expected = f"dp_patch.declare(net, name={rule})", model(x)
    assert line in advice_from(lambda: nn.DataParallel(model, devices)(x), "replicas")
    exec(line.replace("name", "kept"), {"dp_patch": dp_patch, "net": model, "dim": 0})
    assert advice_from(lambda: assert_equal(nn.DataParallel(model, devices)(x), expected), "replicas") == ""


def creates_a_layer(device_of):
    def forward(self, x):
        if not hasattr(self, "late"):
            self.late = nn.Linear(2, 2).to(device_of(x))
        return x

    return model_with(forward)


def called_once(model):
    model(rows())
    return model


def on_some_replicas(ranks):
    def run(devices):
        replicas = parallel.replicate(model_with(stores(lambda self, h: h)), devices)
        parallel.parallel_apply([replicas[r] for r in ranks], [(rows().to(devices[r]),) for r in ranks])

    return run


def replicated_by(replicate):
    kind = type("Own", (nn.DataParallel,), {"replicate": lambda self, module, ids: replicate(module, ids)})
    return lambda devices: kind(model_with(lambda self, x: x), devices)(rows())


def calling(make):
    return lambda devices: nn.DataParallel(make(), devices)(rows())


def with_layers(container):
    return calling(lambda: model_with(lambda self, x: self.kept[0](x), kept=container([nn.Linear(3, 3).cuda()])))


def with_state(reset):
    def run(devices):
        call = nn.DataParallel(model_with(stores(lambda self, h: h + self.kept), kept=0), devices)
        call(rows())
        if reset:
            call.module.kept = 0
        call(rows(14))

    return run


def split_along(dim):
    return calling(lambda: declared(model_with(stores(lambda self, h: h)), kept=dp_patch.Split(dim)))


def with_a_weight(is_registered):
    def forward(self, x):
        if not hasattr(self, "kept"):
            self.kept = x.new_ones(2).requires_grad_()
        return x

    return calling(lambda: model_with(forward, **{"kept": nn.Parameter(torch.ones(2))} if is_registered else {}))


# By the words of the remedy: a program that gets it, and the same program with the remedy applied.
EDITS = {
    "nn.ModuleList": (with_layers(list), with_layers(nn.ModuleList)),
    "reset it when the batch size changes": (with_state(False), with_state(True)),
    "Declare its batch axis": (split_along(5), split_along(0)),
    "register it as a parameter": (with_a_weight(False), with_a_weight(True)),
    "Create it on the input's device": (
        calling(lambda: creates_a_layer(lambda x: "cpu")),
        calling(lambda: called_once(creates_a_layer(lambda x: x.device))),
    ),
    "call the module once before wrapping it": (
        calling(lambda: creates_a_layer(lambda x: x.device)),
        calling(lambda: called_once(creates_a_layer(lambda x: x.device))),
    ),
    "the first replicas of a set": (on_some_replicas([1]), on_some_replicas([0])),
    "Let that function make them": (
        replicated_by(lambda module, ids: [copy.deepcopy(module).to(id) for id in ids]),
        replicated_by(lambda module, ids: parallel.replicate(module, ids)),
    ),
}


@pytest.mark.parametrize("words", EDITS)
def test_the_edit_that_is_named_ends_the_problem_on_replicas(words, devices):
    before, after = EDITS[words]
    assert words in advice_from(lambda: before(devices), "replicas")
    assert advice_from(lambda: after(devices), "replicas") == ""


def reads_memory(h):
    if is_spread(h):
        with torch._C.DisableTorchFunction():
            Tensor.data_ptr(h)
    return h


def swaps(prepare):
    def use(h):
        torch.utils.swap_tensors(other := torch.zeros(ROWS, WIDTH, device=h.device), prepare(h.detach() * 1))
        return h * other

    return use


def hooks(register, is_early):
    def use(h):
        if is_early:
            register(h)
        result = h.sin()
        if not is_early:
            register(h)
        return result

    return use


def edits_data(prepare):
    def use(h):
        h = h * 1
        result = h.cumprod(0)
        prepare(h).data.mul_(2)
        return result

    return use


def whole(h):
    return h.as_subclass(Tensor)


def natively(h):
    return Tensor(h) if is_spread(h) else h


def replace_gradient(h):
    h.register_hook(lambda gradient: gradient * 2)


def watch_node(h):
    h.grad_fn.register_hook(lambda *_: None)


def counts(is_inside):
    def use(h):
        total = torch.zeros(WIDTH).cuda()
        if is_inside:
            return dp_patch.rowwise(lambda own, total: total.add_(own.detach().sum(0)) * own)(h, total)
        return dp_patch.rowwise(torch.mul)(h, total.add_(h.detach().sum(0)))

    return use


# By the words of the refusal: a use of a spread tensor, and the same use with each remedy applied.
REFUSED = {
    "asked for the memory": (reads_memory, dp_patch.rowwise(reads_memory), lambda h: reads_memory(whole(h))),
    "the gradient cannot return": (natively, dp_patch.rowwise(natively), lambda h: natively(whole(h))),
    "swap_tensors": (swaps(lambda h: h), swaps(lambda h: whole(h).clone())),
    "Register it before": (hooks(replace_gradient, False), hooks(replace_gradient, True)),
    "grad_fn before its first use": (hooks(watch_node, False), hooks(watch_node, True)),
    "on a clone()": (edits_data(lambda h: h), edits_data(torch.clone)),
    "Do that outside it": (counts(is_inside=True), counts(is_inside=False)),
    "reduce it outside": (dp_patch.rowwise(torch.sum), lambda h: dp_patch.rowwise(lambda own: own.sum(1))(h).sum()),
}


def step_with(use, wrap):
    torch.manual_seed(0)
    model = model_with(lambda self, x: use(self.layer(x)))
    output = wrap(model)(rows())
    output.square().sum().backward()
    return output, own_gradients(model)


@pytest.mark.parametrize("words", REFUSED)
def test_each_remedy_for_a_refusal_gives_one_devices_result(words, devices):
    refused, *remedied = REFUSED[words]
    advice = advice_from(lambda: step_with(refused, nn.DataParallel), "exact")
    assert words in advice and 'mode="replicas"' not in advice
    for use in remedied:
        expected = step_with(use, lambda model: model)
        with dp_patch.enabled(mode="exact"):
            assert_equal(step_with(use, nn.DataParallel), expected)


def reshaped(prepare):
    def use(h):
        edited = prepare((h.detach() * 1).t_())
        with torch._C.DisableTorchFunctionSubclass():
            return edited.narrow(0, -1, 1)

    return use


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, source, anchor):
        return source() if callable(source) else 2 * source

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient, None


def anchor():
    return torch.ones(()).cuda().requires_grad_()


def doubled_in_a_closure(h):
    doubled = 2 * h.detach()
    return Doubles.apply(lambda: doubled, anchor())


REFUSED_AFTERWARDS = {
    "changed in place": (reshaped(lambda h: h), reshaped(whole)),
    "to apply() as an argument": (doubled_in_a_closure, lambda h: Doubles.apply(h, anchor())),
}


@pytest.mark.parametrize("words", REFUSED_AFTERWARDS)
def test_the_remedy_for_a_refusal_after_the_call_gives_one_devices_result(words, devices):
    refused, remedied = REFUSED_AFTERWARDS[words]
    model, x = nn.Linear(3, WIDTH).cuda(), rows()
    assert words in advice_from(lambda: refused(nn.DataParallel(model, devices)(x)), "exact")
    with dp_patch.enabled(mode="exact"):
        assert_equal(remedied(nn.DataParallel(model, devices)(x)), remedied(model(x)))


def compiled():
    return torch.compile(lambda h: h.sin(), backend="eager")


def with_activation(activation):
    return model_with(lambda self, x: activation(self.layer(x)))


def with_backward_hook(register):
    model = with_activation(torch.sin)
    getattr(model.layer, register)(lambda *_: None)
    return model


# By the words of the warning: a model that an exact call does not share out, and one with the remedy applied.
UNSHARED = {
    "rowwise() of it": (lambda: with_activation(compiled()), lambda: with_activation(dp_patch.rowwise(compiled()))),
    "that it was made from": (
        lambda: torch.jit.trace(type("Own", (nn.Linear,), {})(3, 2).cuda(), rows()),
        lambda: nn.Linear(3, 2).cuda(),
    ),
    "register_full_backward_hook": (
        lambda: with_backward_hook("register_backward_hook"),
        lambda: with_backward_hook("register_full_backward_hook"),
    ),
    "torch.func transform": (lambda: with_activation(torch.vmap(lambda row: row.expand(2, -1) @ row)), None),
}


@pytest.mark.parametrize("words", UNSHARED)
def test_each_remedy_for_unshared_work_ends_the_warning(words, devices):
    make, remedied = UNSHARED[words]
    advice = advice_from(lambda: calling(make)(devices), "exact")
    assert words in advice and 'no row depends on another, use mode="replicas"' in advice
    model, x = make(), rows()
    assert advice_from(lambda: assert_equal(nn.DataParallel(model, devices)(x), model(x)), "replicas") == ""
    assert remedied is None or advice_from(lambda: calling(remedied)(devices), "exact") == ""
