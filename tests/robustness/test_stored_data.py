"""Files made under the patch load where dp_patch is not installed, and the other way round."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from helpers import assert_equal, model_with, rows
from robustness_kit import finish, start_python
from stored_models import Stored, summary
from torch import nn

import dp_patch

WITHOUT_DP_PATCH = f"""
import sys
sys.modules["dp_patch"] = None  # importing it now fails
sys.path.insert(0, {str(Path(__file__).parent)!r})
import torch
from stored_models import Stored, summary

def load(name):
    return torch.load(name, map_location="cpu", weights_only=False)

x, results = load("x.pt"), {{}}
for name, net in [("model", load("model.pt")), ("wrapper", load("wrapper.pt").module), ("copy", load("copy.pt"))]:
    torch.save(summary(net), name + ".loaded.pt")
    torch.save([net(x), summary(net)], name + ".continued.pt")

net = Stored()
net(x)
net.load_state_dict(torch.load("state.pt", map_location="cpu", weights_only=True))
torch.save(net.state_dict(), "their_state.pt")
torch.save(net, "their_model.pt")
"""


def load(path):
    return torch.load(path, map_location="cuda:0", weights_only=False)


def trained_pair(devices):
    """A wrapper and a twin on one device, after the same steps. The wrapper is in the middle of accumulating."""
    twin = Stored().cuda()
    net = copy.deepcopy(twin)
    net.layer.weight.group = twin.layer.weight.group
    dp_patch.declare(net, rows="sum", features=dp_patch.Split(0))
    model = nn.DataParallel(net, devices)
    for x in (rows(), rows(15)):
        twin(x)
        with model.no_sync():
            model(x).sum().backward()
    return model, twin


def test_files_go_to_a_process_without_dp_patch_and_come_back(patched, tmp_path):
    model, twin = trained_pair(patched)
    net, x = model.module, rows()
    duplicate = copy.deepcopy(net)
    vars(duplicate.layer.weight).update(vars(net.layer.weight))  # torch's deepcopy drops them
    vars(duplicate.layer.bias).update(vars(net.layer.bias))
    for name, thing in {"x": x, "state": net.state_dict(), "model": net, "wrapper": model, "copy": duplicate}.items():
        torch.save(thing, tmp_path / f"{name}.pt")

    result = finish(start_python(WITHOUT_DP_PATCH, cwd=tmp_path))
    assert result.returncode == 0, result.stderr

    saved = copy.deepcopy(summary(twin))
    continued = [twin(x), summary(twin)]
    model(x)
    for name in ("model", "wrapper", "copy"):
        assert_equal(load(tmp_path / f"{name}.loaded.pt"), saved, where=name)
        assert_equal(load(tmp_path / f"{name}.continued.pt"), continued, where=name)

    theirs, their_twin = load(tmp_path / "their_model.pt"), load(tmp_path / "their_model.pt")
    dp_patch.declare(theirs, rows="sum")
    assert_equal([nn.DataParallel(theirs, patched)(x), summary(theirs)], [their_twin(x), summary(their_twin)])

    for target in (net, twin):
        target.load_state_dict(load(tmp_path / "their_state.pt"))
    assert_equal(model(x), twin(x))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_pickles_name_nothing_of_dp_patch(patched, protocol):
    model, _ = trained_pair(patched)
    net = model.module
    for thing in (model, copy.copy(net), copy.deepcopy(net), vars(net), model.state_dict(keep_vars=True)):
        assert b"dp_patch" not in pickle.dumps(thing, protocol)


def test_what_a_replica_saves_names_nothing_of_dp_patch(patched):
    def forward(self, x):
        self.files.append(file := io.BytesIO())
        torch.save([self.state_dict(), dict(self.named_parameters()), copy.deepcopy(self.layer.state_dict())], file)
        return x

    net = model_with(forward, files=[])
    nn.DataParallel(net, patched)(rows())
    assert len(net.files) == 2
    for file in net.files:
        assert b"dp_patch" not in file.getvalue()
        file.seek(0)
        assert_equal([dict(state) for state in load(file)[:2]], [dict(net.state_dict())] * 2)


def test_saving_changes_nothing(patched):
    model, twin = trained_pair(patched)
    torch.save(model, io.BytesIO())
    x = rows()
    assert_equal([model(x), summary(model.module)], [twin(x), summary(twin)])
