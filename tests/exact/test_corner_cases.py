"""Places where the parts, left to themselves, would give another result than the whole."""

import dataclasses
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from exact_kit import assert_exact, one_step, own_gradients, with_head
from helpers import FEATURES, ROWS, WIDTH, model_with, rows
from torch import nn
from torch.autograd.graph import register_multi_grad_hook

import dp_patch

pytestmark = pytest.mark.devices(3)


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    scores: torch.Tensor | None = None


def test_edits_of_containers_of_cpu_tensors_reach_the_caller(devices):
    def forward(self, batch, history, sample):
        batch["inner"]["scores"] = self.layer(batch["x"].cuda())
        del batch["unused"]
        history.append(history.pop(0).cuda().sum())
        sample.scores = self.head(batch["inner"]["scores"])
        sample.x.cuda().mul_(2)
        return sample.scores.sum()

    def script(wrap):
        x = torch.randn(ROWS, FEATURES)
        batch = {"x": x, "unused": x + 1, "inner": OrderedDict(kept=x + 2)}
        history, sample = [x + 3, x + 4], Sample(x + 5)
        wrap(with_head(forward))(batch, history, sample=sample)
        return batch, batch["x"] is x, history, vars(sample)

    assert_exact(script, devices)


def test_edit_of_a_container_before_an_error_reaches_the_caller(exact):
    batch = {"x": torch.randn(ROWS, FEATURES)}
    with pytest.raises(ZeroDivisionError):
        nn.DataParallel(model_with(lambda self, batch: (batch.update(seen=True), 1 / 0)), exact)(batch)
    assert batch["seen"] and batch["x"].is_cpu


@pytest.mark.parametrize("spread_of", [torch.std, torch.var, lambda h, dim: torch.std_mean(h, dim)[0]])
def test_a_constant_has_no_variance_at_all(spread_of, devices):
    def forward(self, x):
        h = self.layer(x) * 0 + torch.linspace(0.1, 7, WIDTH).cuda()
        return (spread_of(h, 0) == 0) + self.head(h)

    assert_exact(one_step(forward), devices)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_class_number_of_eight_bits_is_not_taken_for_the_ignored_one(weighted, devices):
    def forward(self, x):
        weight = torch.linspace(1, 2, 200).cuda() if weighted else None
        return F.cross_entropy(self.wide(x), torch.arange(150, 150 + ROWS).byte().cuda(), weight)

    assert_exact(lambda wrap: wrap(model_with(forward, wide=nn.Linear(FEATURES, 200)))(rows()), devices)


@pytest.mark.parametrize("reduce", [torch.norm, torch.std], ids=["norm", "std"])
def test_hidden_edit_of_a_result_reaches_the_gradient_that_is_computed_from_it(reduce, devices):
    def forward(self, x):
        result = reduce(self.layer(x), dim=0)
        result.data.mul_(0.5)
        return result

    assert_exact(one_step(forward), devices)


@pytest.mark.parametrize("made_whole", [False, True])
def test_hidden_edit_of_a_tensor_whose_gathered_copy_is_saved_is_refused(made_whole, exact):
    def forward(self, x):
        h = self.layer(x)
        similarities = h @ h.T
        if made_whole:
            h.data_ptr()
        h.data.mul_(0.5)
        return similarities

    with pytest.raises(RuntimeError, match=r"dp_patch.*\.data.*clone"):
        nn.DataParallel(with_head(forward), exact)(rows())


def test_hidden_edit_of_a_clone_or_after_a_gather_that_nothing_saved_is_fine(devices):
    def forward(self, x):
        h = self.layer(x)
        similarities, copy = h @ h.T, h.clone()
        copy.data.mul_(0.5)
        other = self.head(h)
        flipped = other.flip(0)
        other.data.mul_(0.5)
        return similarities.sum() + copy + flipped + other

    assert_exact(one_step(forward), devices)


@pytest.mark.parametrize("mode", ["all", "any"])
def test_multi_gradient_hook_on_a_tensor_that_was_used_before(mode, devices):
    def script(wrap):
        h, seen = wrap(with_head(lambda self, x: self.layer(x)))(rows()), []
        loss, unused = h.sin().sum(), h.cos()
        register_multi_grad_hook([h, unused], seen.append, mode=mode)
        loss.backward()
        return seen

    assert_exact(script, devices)


NODE_USERS = {
    "hook": lambda h: h.grad_fn.register_hook(print),
    "prehook": lambda h: h.grad_fn.register_prehook(print),
    "edge": lambda h: torch.autograd.graph.GradientEdge(h.grad_fn, h.output_nr),
}


@pytest.mark.parametrize("use", NODE_USERS)
def test_node_that_earlier_uses_go_past_is_refused(use, exact):
    h = nn.DataParallel(with_head(lambda self, x: self.layer(x)), exact)(rows())
    loss = h.sin().sum()
    assert h.grad_fn is h.grad_fn and loss.requires_grad
    with pytest.raises(RuntimeError, match=r"dp_patch.*before its first use"):
        NODE_USERS[use](h)


def test_node_that_is_read_before_the_first_use_sees_the_whole_gradient(devices):
    def script(wrap):
        h, seen = wrap(with_head(lambda self, x: self.layer(x)))(rows()), []
        h.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0]))
        h.sin().sum().backward()
        return seen

    assert_exact(script, devices)


def test_hooks_that_come_after_the_forward_run_only_for_weights_that_it_used(devices):
    def script(wrap):
        net, called = with_head(lambda self, x, both: self.head(self.layer(x)) if both else self.layer(x)), []
        model = wrap(net)
        model(rows(), True)
        output = model(rows(), False)
        for name, weight in net.named_parameters():
            weight.register_hook(lambda gradient, name=name: (called.append(name), gradient * 2)[1])
            weight.register_post_accumulate_grad_hook(lambda _, name=name: called.append(f"after {name}"))
        output.sum().backward()
        return sorted(called), own_gradients(net)

    assert_exact(script, devices)


@pytest.mark.parametrize("end", [lambda h: h * 1, lambda h: h.detach().cummax(0)[0], lambda h: h.flatten()])
def test_thousands_of_views_of_views(end, devices):
    def forward(self, x):
        h = self.layer(x)
        for _ in range(1500):
            h = h[:, :]
            h = h.unsqueeze(1)[:, 0]
        h.data_ptr()
        return end(h) + self.head.bias.sum()

    assert_exact(one_step(forward), devices)


def test_every_part_keeps_channels_last(devices):
    formats = []
    note = dp_patch.rowwise(lambda h: formats.append(h.is_contiguous(memory_format=torch.channels_last)))

    def script(wrap):
        net = model_with(lambda self, x: (h := self.conv(x), note(h))[0], conv=nn.Conv2d(4, 8, 3))
        return wrap(net.to(memory_format=torch.channels_last))(rows(ROWS, 4, 6, 6))

    assert_exact(script, devices)
    assert formats == [True] * (1 + len(devices))
