"""Everything that is patched in torch, and when. ``docs/patches.md`` says why, and a test holds it to this table."""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Sized
from types import ModuleType
from typing import Any, NamedTuple

import wrapt
from torch import nn

from dp_patch import _integrations, _python, _record, _torch
from dp_patch._choice import signs
from dp_patch._common import warnings
from dp_patch._exact import backward, checkpoints, encoders, entries, functions, recurrent, rowwise
from dp_patch._exact.scope import current_mode, first_exact_call, inside_exact_call
from dp_patch._patching import AnyFunction, Patches, Span, without_our_wrapper
from dp_patch._replicas import by_steps, gather, parameter, pool
from dp_patch._replicas.run import workers
from dp_patch._replicas.running import current_replica
from dp_patch._replicas.state.materialize import join_stored_shards
from dp_patch._replicas.write_back import handles
from dp_patch._sharded import gradients, native
from dp_patch._verify import first_calls
from dp_patch._wrapper import attributes, construction, conversion, forward, no_sync, scripting, without_wrapper
from dp_patch._wrapper.checkpoints import load_state_dict


class When(enum.Enum):
    """Most programs under ``DP_PATCH=1`` never use two devices, so each name is patched as late as it can be."""

    ENABLE = "At `enable()`"
    DEVICES = "While the option `devices` is set"
    FIRST_SCRIPT = "When a wrapper is first scripted"
    FIRST_CALL = "At the first call on several devices"
    FIRST_EXACT_CALL = "At the first exact call"
    INSIDE_EXACT_CALL = "Only inside an exact call"
    VERIFY = "Under `--verify`"


# The ways to put a replacement in, beside `Patches.wrap` and `Patches.set`, whose parameters they have.


def _set_made_for(patches: Patches, owner: Any, name: str, replacement_for: Any) -> None:
    patches.set(owner, name, replacement_for(owner))


def _divert(patches: Patches, owner: Any, name: str, replacement: Any) -> None:
    """For a function that torch has bound to other names too."""
    function = inspect.unwrap(getattr(owner, name))
    original = patches.divert_function(function, replacement)
    patches.set(function, "__wrapped__", original)  # where `inspect` finds the signature and the source


def _set_code(patches: Patches, owner: Any, name: str, stand_in: Any) -> None:
    """For a function that the compiler may have seen, and whose parameters it remembers. The stand-in has the same."""
    module = sys.modules[owner.__module__]
    function = inspect.unwrap(getattr(owner, name))
    if getattr(function, "__globals__", None) is not vars(module):  # the program has replaced it, and may call torch's
        torchs = (own for own in _python.functions_of(module) if own.__qualname__ == f"{owner.__name__}.{name}")
        # Copies that an earlier `enable()` has made bear the same name.
        function = next((own for own in torchs if not hasattr(own, "is_copy")), None)
        if function is None:
            return
    if list(inspect.signature(function).parameters) != list(inspect.signature(stand_in).parameters):
        raise RuntimeError(f"dp_patch does not know this torch's {function.__qualname__}. Upgrade dp_patch.")
    original = stand_in.original = _python.copy_of_function(function)
    vars(original)["is_copy"] = True
    patches.set(function, "__wrapped__", original)
    patches.on_undo(functools.partial(setattr, function, "__code__", function.__code__))
    function.__code__ = stand_in.__code__


def _add(patches: Patches, owner: Any, name: str, method: Any) -> None:
    """For a name that stock's wrapper lacks."""
    if name not in vars(owner):  # or the program has its own
        patches.on_undo(functools.partial(_python.forget_subclass_checks, Sized))
        patches.set(owner, name, method)
        _python.forget_subclass_checks(Sized)


def _add_for_good(patches: Patches, owner: Any, name: str, method: Any) -> None:
    if not hasattr(owner, name):
        setattr(owner, name, method)


def _wrap_forward(patches: Patches, owner: Any, name: str, replacement: Any) -> None:
    if _torch.is_stock(without_our_wrapper(owner.forward)):
        patches.wrap(owner, name, replacement)
    else:  # we do not call what we replace, so on top we would cut the other library off
        patches.divert(_torch.parallel_module("data_parallel"), name, replacement)


def _wrap_everywhere(patches: Patches, origin: Any, name: str, replacement: Any) -> None:
    """For a function of ``torch.nn.parallel``, in every module that has imported it."""
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    bindings = {own for own in (origin, _torch.parallel_module("data_parallel"), nn.parallel) if name in vars(own)}
    # Unlike `vars`, this does not wake a module that loads lazily.
    bindings.update(own for own in modules if object.__getattribute__(own, "__dict__").get(name) is vars(origin)[name])
    if all(_torch.is_stock(without_our_wrapper(getattr(module, name))) for module in bindings):
        for module in bindings:
            patches.wrap(module, name, replacement)
    else:
        patches.divert(origin, name, replacement)


def _wrap_make_subclass(patches: Patches, owner: Any, name: str, replacement: Any) -> None:
    patches.on_undo(_torch.reintroduce_make_subclass)  # which runs after the wrapper is taken off
    patches.wrap(owner, name, replacement)


def _enter_compiled_code(wrapped: AnyFunction, callback: Any, /, *args: Any) -> Any:
    if callback and current_replica() is None and current_mode() is None:
        join_stored_shards()  # the compiler cannot trace a spread tensor
    return entries.switch_compiler(wrapped, callback, *args)


def _run_backward(wrapped: AnyFunction, /, *args: Any, **kwargs: Any) -> Any:
    """Two patches in one, since a second wrapper of a name at the same time would take the place of the first."""
    return signs.before_backward(functools.partial(backward.on_one_thread_if_partial, wrapped), *args, **kwargs)


class Patch(NamedTuple):
    """A name that torch must have, or ``enable()`` refuses: without its patch, a result could be silently wrong.

    ``is_needed`` is false in a release that works in another way. It tells that by something else than the name, so
    that a name which has only moved is missed.
    """

    name: str
    replacement: Any
    put: Callable[[Patches, Any, str, Any], None] = Patches.wrap
    is_needed: bool = True


_WRAPPER = "torch.nn:DataParallel"
_PARALLEL = "torch.nn.parallel"
_APPLY = "torch.autograd:Function.apply"
_SCRIPTS = _torch.HAS_TORCHSCRIPT
_SAVES_INPUTS = not _torch.FUNCTION_SAVES_CHECKPOINT_INPUTS
_TAKE_MEMORY = (
    _torch.FAKE_CONVERTER,
    *(f"{module}:to_dlpack" for module in ("torch", "torch.utils.dlpack")),
    *(f"{module}.comm:{name}" for module in (_PARALLEL, "torch.cuda") for name in ("broadcast", "reduce_add")),
)

BY_TIME = {
    When.ENABLE: [
        Patch(f"{_WRAPPER}.forward", forward.forward, _wrap_forward),
        Patch(f"{_WRAPPER}.__init__", construction.initialize),
        Patch(f"{_WRAPPER}.scatter", forward.scatter),
        Patch(f"{_WRAPPER}.replicate", forward.replicate),
        Patch(f"{_WRAPPER}.__prepare_scriptable__", scripting.prepare, _add),
        *(Patch(f"{_WRAPPER}.{name}", method, _add) for name, method in attributes.METHODS.items()),
        Patch(f"{_PARALLEL}.data_parallel:data_parallel", forward.data_parallel, _wrap_everywhere),
        Patch(f"{_PARALLEL}.replicate:replicate", by_steps.replicate, _wrap_everywhere),
        Patch(f"{_PARALLEL}.parallel_apply:parallel_apply", by_steps.parallel_apply, _wrap_everywhere),
        Patch(f"{_PARALLEL}.scatter_gather:scatter", by_steps.scatter, _wrap_everywhere),
        Patch(f"{_PARALLEL}.scatter_gather:scatter_kwargs", by_steps.scatter_kwargs, _wrap_everywhere),
        Patch(f"{_PARALLEL}.scatter_gather:gather", gather.join, _wrap_everywhere),
        Patch("torch.nn:Module.load_state_dict", load_state_dict),
        # Programs bind this one to names of their own as they are imported, which a later patch would miss.
        Patch(_APPLY, functions.replacement_for, _set_made_for, _torch.APPLY_IS_NATIVE),
        Patch(f"{_WRAPPER}.no_sync", no_sync.no_sync, _add_for_good),  # Lightning caches that it exists
    ],
    When.DEVICES: [Patch("torch.nn:Module.__call__", without_wrapper.replacement_for, _set_made_for)],
    When.FIRST_SCRIPT: [Patch(_torch.SCRIPT_MODULE_BUILDER, scripting.create_script_module, is_needed=_SCRIPTS)],
    When.FIRST_CALL: [
        # For replicas.
        Patch(_torch.CONVERT, conversion.apply),
        Patch("torch.nn:Module.register_parameter", parameter.register_parameter),
        Patch("torch.nn:Parameter.__new__", parameter.new_parameter),
        Patch("torch.utils.hooks:RemovableHandle.__init__", handles.create),
        Patch("torch.utils.hooks:RemovableHandle.remove", handles.remove),
        Patch(_torch.THREAD_LOCAL_READER, _torch.read_thread_local),
        # For spread tensors. Replicas make them too, to show what they have stored.
        Patch("torch:Tensor.__setattr__", native.set_attribute, Patches.set),
        Patch(_torch.INNER_APPLY, functions.replacement_for, _set_made_for, not _torch.APPLY_IS_NATIVE),
        Patch("torch.autograd:backward", backward.start, _divert, not _torch.backward_asks_subclasses()),
        Patch(_torch.NODE_OF_TENSOR, gradients.node_to_wait_for),
        Patch(_torch.CHECKPOINT_HOOKS, checkpoints.make_hooks),
        Patch(_torch.CHECKPOINT_INPUTS, checkpoints.save_inputs, is_needed=_SAVES_INPUTS),
        *(Patch(name, entries.enter_script, is_needed=_SCRIPTS) for name in _torch.SCRIPT_ENTRIES),
        *(Patch(name, entries.enter_native, is_needed=_SCRIPTS) for name in _torch.SCRIPT_BUILDERS),
        *(Patch(name, entries.enter_transform) for name in _torch.TRANSFORM_ENTRIES),
        Patch(_torch.COMPILER_SWITCH, _enter_compiled_code),
        Patch(_torch.COMPILER_INPUT, entries.build_compiler_input),
        *(Patch(name, entries.enter_native) for name in _TAKE_MEMORY),
        Patch(_torch.MAKE_SUBCLASS, native.make_subclass, _wrap_make_subclass),
        Patch("torch.utils:swap_tensors", entries.swap_tensors),
        Patch(_torch.BACKWARD_ENTRY, native.check_backward),
        # TorchScript compiles a layer's forward from its source and its globals, so the function itself has to stay.
        Patch("torch.nn:TransformerEncoder.forward", encoders.diverted, _set_code),
    ],
    When.FIRST_EXACT_CALL: [
        Patch(_torch.BACKWARD_ENTRY, _run_backward),
        Patch(_torch.OPERATOR_COMPILATION, entries.compile_operator, _divert),
    ],
    When.INSIDE_EXACT_CALL: [Patch("torch.nn:RNNBase.flatten_parameters", recurrent.flatten_parameters)],
    When.VERIFY: [Patch(f"{_WRAPPER}.__call__", first_calls.call_wrapper, _add)],
}
TABLE = [patch for patches in BY_TIME.values() for patch in patches]

_SPANS = {
    When.ENABLE: Span(),
    When.DEVICES: Span(),
    When.FIRST_SCRIPT: scripting.first_script,
    When.FIRST_CALL: _record.first_call,
    When.FIRST_EXACT_CALL: first_exact_call,
    When.INSIDE_EXACT_CALL: inside_exact_call,
    When.VERIFY: first_calls.started,
}


def apply() -> None:
    # The names of later patches too, so that no program is refused in the middle of its run.
    names = [patch.name for patch in TABLE if patch.is_needed and patch.put not in (_add, _add_for_good)]
    _torch.require(name for name in names if _torch.COMPILER in sys.modules or not name.startswith(_torch.COMPILER))
    for when, span in _SPANS.items():
        span.arm(functools.partial(_put_in, when))
    _SPANS[When.ENABLE].hold()
    if first_calls.patches:
        first_calls.started.hold()


def follow(devices: object) -> None:
    """Put in or take out the patch that depends on the option ``devices``."""
    if devices is None:
        _SPANS[When.DEVICES].let_go()
    else:
        _SPANS[When.DEVICES].hold()


def undo() -> None:
    with warnings.Postponed():
        try:
            pool.release_all()
            native.make_all_real()
        finally:
            for span in reversed(_SPANS.values()):
                span.arm(None)
            workers.stop()


def _put_in(when: When, patches: Patches) -> None:
    """Apply all the patches of one time, or none."""
    try:
        for patch in BY_TIME[when]:
            if patch.name.startswith(_torch.COMPILER):
                _wrap_once_imported(patches, patch)
            elif patch.is_needed:
                owner, name = _torch.locate(patch.name)
                if patch.name.startswith(_WRAPPER):  # the program may have rebound that name to a subclass
                    owner = _torch.DataParallel
                patch.put(patches, owner, name, patch.replacement)
        if when is When.INSIDE_EXACT_CALL:
            for put_in in rowwise.watch_modules, *_integrations.for_exact_calls:
                put_in(patches)
    except BaseException:
        patches.undo()
        raise


def _wrap_once_imported(patches: Patches, patch: Patch) -> None:
    """For a name of the compiler. Importing that takes seconds, and is left to the program."""
    is_wanted = [True]

    def wrap(compiler: ModuleType) -> None:
        if is_wanted:
            _torch.require([patch.name])  # `enable()` could not, if it came before the import
            patches.wrap(*_torch.locate(patch.name), patch.replacement)

    patches.on_undo(is_wanted.clear)
    wrapt.register_post_import_hook(wrap, _torch.COMPILER)
