"""Little is patched, and late. The manual, the table of patches and what really changes in torch all agree."""

import inspect
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import model_with, rows
from torch import nn

import dp_patch
from dp_patch import _torch
from dp_patch._activation.patch_table import BY_TIME, When

MANUAL = (Path(__file__).parents[2] / "docs/patches.md").read_text()


def names_in_table(when):
    return {patch.name.replace(":", ".") for patch in BY_TIME[when]}


@pytest.mark.parametrize("when", When, ids=lambda when: when.name)
def test_the_manual_lists_every_patched_name_under_its_time(when):
    section = MANUAL.split(f"## {when.value}\n")[1].split("\n## ")[0]
    first_cells = " ".join(line.split("|")[1] for line in section.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(.+?)`", first_cells)) == names_in_table(when)


def test_no_patch_takes_the_place_of_another():
    places = [(when, patch.name) for when in When for patch in BY_TIME[when]]
    assert len(set(places)) == len(places)


@pytest.mark.parametrize("is_partial", [True, False])
def test_after_an_exact_call_a_backward_towards_chosen_inputs_runs_on_one_thread(devices, is_partial):
    net, seen = nn.Linear(3, 3).cuda(), []
    net.weight.register_hook(lambda _: seen.append(torch.autograd.is_multithreading_enabled()))
    with dp_patch.enabled(mode="exact"):
        nn.DataParallel(net, devices)(rows()).sum().backward(inputs=[net.weight] if is_partial else None)
    assert seen == [not is_partial]


REMOVABLE = [
    "torch.autograd:_engine_run_backward",
    "torch.autograd.graph:_get_grad_fn_or_grad_acc",
    "torch.utils.checkpoint:_checkpoint_hook",
    "torch._functorch.vmap:_add_batch_dim",
    "torch._subclasses.fake_tensor:FakeTensorConverter.from_real_tensor",
    "torch._dynamo.eval_frame:_callback_from_stance",
    "torch.nn:RNNBase.flatten_parameters",
]


@pytest.mark.parametrize("name", REMOVABLE)
def test_enable_refuses_a_torch_that_lacks_the_name_of_a_later_patch(name, monkeypatch):
    before = nn.DataParallel.forward, nn.Module.load_state_dict
    monkeypatch.delattr(*_torch.locate(name))
    with pytest.raises(RuntimeError, match=re.escape(name.replace(":", "."))):
        dp_patch.enable()
    assert not dp_patch.is_enabled() and (nn.DataParallel.forward, nn.Module.load_state_dict) == before


def bindings():
    """Every function of torch's modules and classes outside `torch.nn.parallel`, by its owner and name."""
    files = [own for name, own in sys.modules.items() if name.split(".")[0] == "torch" and type(own) is type(sys)]
    classes = {value for file in files for value in list(vars(file).values()) if issubclass(type(value), type)}
    return {
        (owner, name): value
        for owner in (*files, *classes)
        if ".parallel" not in (owner.__name__ if owner in files else str(owner.__module__))
        for name, value in list(vars(owner).items())
        if callable(value) or type(value) in (classmethod, staticmethod)
    }


def changed_since(before):
    owners = {owner for owner, _ in before}
    now = bindings()
    return {name for (owner, name), value in now.items() if owner in owners and before.get((owner, name)) is not value}


def test_torch_changes_only_as_the_table_says(devices):
    model, x, inside = model_with(lambda self, x: (inside.append(bindings()), self.layer(x))[1]), rows(), []
    model(x).sum().backward()
    before, allowed = inside[0], set()

    def check(when, changed):
        newest = {name.rpartition(".")[2] for name in names_in_table(when)}
        allowed.update(newest)
        assert changed <= allowed and changed & newest

    with dp_patch.enabled(mode="replicas"):
        model(x).sum().backward()
        nn.DataParallel(model, devices[:1])(x)
        check(When.ENABLE, changed_since(before))
        assert changed_since(before) <= {"load_state_dict", "apply"}
        nn.DataParallel(model, devices)(x)
        check(When.FIRST_CALL, changed_since(before))
        with dp_patch.enabled(mode="exact"):
            nn.DataParallel(model, devices)(x)
        assert changed_since(before) <= allowed | {"_engine_run_backward"}
        key = nn.RNNBase, "flatten_parameters"
        assert inside[-1][key] is not before[key] is bindings()[key]
    assert changed_since(before) == set()


def test_patched_names_keep_their_signature_and_source(devices):
    def looks():
        functions = (
            nn.Module.load_state_dict,
            nn.Module.register_parameter,
            nn.Parameter.__new__,
            nn.DataParallel.forward,
        )
        return [(inspect.signature(own), inspect.getsource(own)) for own in functions], inspect.signature(nn.Parameter)

    before = looks()
    with dp_patch.enabled():
        nn.DataParallel(nn.Linear(3, 3).cuda(), devices)(torch.ones(4, 3).cuda())
        assert looks() == before
