"""What programs may rely on. A release may add to this, but never change it."""

import dataclasses
import inspect

import pytest
from torch import nn

import dp_patch
import dp_patch.testing

SIGNATURES = {
    "DataParallelWarning": None,
    "Split": "(dim=0)",
    "declare": "(module_or_class, /, **rules)",
    "disable": "()",
    "disabled": "()",
    "enable": "(**options)",
    "enabled": "(**options)",
    "explain": "(model)",
    "is_enabled": "()",
    "per_device": "(module, name)",
    "release": "(model)",
    "rowwise": "(function)",
    "verify": "(model, /, *args, **kwargs)",
}


def signature_of(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def test_public_names():
    assert sorted(dp_patch.__all__) == sorted(SIGNATURES)
    assert {name for name in dir(dp_patch) if not name.startswith("_")} == {*SIGNATURES, "testing"}
    assert dp_patch.testing.__all__ == ["simulated_devices"]


@pytest.mark.parametrize("name", [name for name, signature in SIGNATURES.items() if signature])
def test_signatures(name):
    assert signature_of(getattr(dp_patch, name)) == SIGNATURES[name]


def test_simulated_devices_signature_and_result():
    assert signature_of(dp_patch.testing.simulated_devices) == "(n)"
    with dp_patch.testing.simulated_devices(2) as simulation:
        assert [name for name in dir(simulation) if not name.startswith("_")] == ["bytes_moved"]


def test_warning_class():
    assert issubclass(dp_patch.DataParallelWarning, UserWarning)


@pytest.mark.parametrize("broadcast", ["always", "changed"])
def test_options_and_no_sync(broadcast):
    with dp_patch.enabled(broadcast=broadcast):
        assert signature_of(nn.DataParallel.no_sync) == "(self)"


def test_rule_names():
    with pytest.raises(ValueError, match="'auto', 'first', 'mean', 'min', 'max', 'sum', 'local', 'stock' or"):
        dp_patch.declare(nn.Identity(), value="unknown")


def test_report_fields(patched):
    class Counting(nn.Identity):
        def forward(self):
            self.calls = 1

    model = nn.DataParallel(Counting(), patched)
    model()
    report = dp_patch.explain(model)
    fields = {field.name for field in dataclasses.fields(report)}
    assert fields >= {"rows", "calls", "cache_hits", "bytes_sent", "bytes_skipped"}
    assert report.rows[0]._fields == ("module", "attribute", "rule", "reason")
