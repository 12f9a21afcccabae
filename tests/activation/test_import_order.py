"""Every order of importing torch, importing dp_patch, enabling, disabling and wrapping."""

import textwrap

# `works(model)` tells whether the patch is in effect: stock drops the counter's writes.
PRELUDE = """
import sys

def wrap():
    import torch

    class Counter(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    return torch.nn.DataParallel(Counter())

def works(model):
    import torch

    before = model.module.calls
    model(torch.zeros(4, 1).cuda())
    return model.module.calls == before + 1

def functions():
    import torch

    modules = [module for name, module in sorted(sys.modules.items()) if name.startswith("torch.nn.parallel")]
    owners = [*modules, torch.nn.DataParallel, torch.nn.Module, torch.nn.Parameter]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items() if name != "no_sync"}

def is_stock():
    import torch

    return not hasattr(torch.nn.DataParallel.forward, "__wrapped__")
"""


def run(installed, script):
    assert installed.execute(PRELUDE + textwrap.dedent(script)).stderr == ""


def test_enabling_before_torch_is_imported_patches_it_when_it_is(installed):
    script = """
        finders = list(sys.meta_path)
        import dp_patch
        assert not dp_patch.is_enabled() and not {"torch", "wrapt"} & set(sys.modules) and sys.meta_path == finders
        dp_patch.enable(), dp_patch.disable(), dp_patch.enable(), dp_patch.enable()
        assert dp_patch.is_enabled() and "torch" not in sys.modules

        from torch.nn.parallel import replicate
        assert not is_stock() and hasattr(replicate, "__wrapped__")
        dp_patch.disable()
        assert is_stock()
        assert replicate(wrap().module, []) == []  # imported while patched, and still good
        dp_patch.enable()
        assert not is_stock()
    """
    run(installed, script)


def test_disabling_before_torch_is_imported_leaves_it_stock(installed):
    script = """
        import dp_patch
        with dp_patch.enabled():
            assert dp_patch.is_enabled()
        import torch
        assert is_stock() and not dp_patch.is_enabled() and not hasattr(torch.nn.DataParallel, "no_sync")
        dp_patch.enable()
        assert not is_stock()
    """
    run(installed, script)


def test_enabling_after_torch_is_imported_reaches_wrapped_models_and_is_undone_exactly(installed):
    script = """
        import torch
        original = functions()
        import dp_patch
        assert functions() == original and not hasattr(torch.nn.DataParallel, "no_sync")
        dp_patch.disable(), dp_patch.enable(), dp_patch.enable()
        assert functions() != original
        dp_patch.disable()
        assert functions() == original

        with dp_patch.testing.simulated_devices(2):
            early = wrap()
            assert not works(early)
            dp_patch.enable()
            late = wrap()
            assert works(early) and works(late)
            dp_patch.disable()
            assert not works(early) and not works(late)
    """
    run(installed, script)


def test_a_public_name_may_be_what_imports_torch(installed):
    script = """
        import dp_patch
        dp_patch.enable()
        from dp_patch import Split
        assert dp_patch.is_enabled() and not is_stock()
    """
    run(installed, script)


def test_enabling_works_when_the_name_was_rebound_to_a_subclass(installed):
    script = """
        import torch
        class Own(torch.nn.DataParallel):
            __class_getitem__ = None
        stock, torch.nn.DataParallel, torch.nn.parallel.DataParallel = torch.nn.DataParallel, Own, Own
        import dp_patch
        dp_patch.enable()
        with dp_patch.testing.simulated_devices(2):
            assert works(model := wrap()) and type(model) is Own
            assert works(other := stock(model.module)) and dp_patch.explain(other).calls == 2
    """
    run(installed, script)


def test_a_wrapt_that_is_too_old_is_refused_before_anything_is_patched(installed):
    script = """
        import torch, wrapt
        original = functions()
        del wrapt.unwrap_object
        import dp_patch
        try:
            dp_patch.enable()
        except RuntimeError as error:
            assert "wrapt 2.4" in str(error)
        assert functions() == original and not dp_patch.is_enabled()
    """
    run(installed, script)
