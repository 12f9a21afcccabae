"""Everything that is patched in torch, and when. ``docs/patches.md`` says why, and a test holds it to this table."""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sized
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import wrapt
from torch import nn

from dp_patch import _integrations, _python, _record, _torch
from dp_patch._choice import signs
from dp_patch._common import warnings
from dp_patch._exact import backward, checkpoints, encoders, entries, functions, recurrent, rowwise
from dp_patch._exact.scope import current_mode, first_exact_call, inside_exact_call
from dp_patch._patching import Patches, without_our_wrapper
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


# The ways to put a replacement in. Each gets the patches to add to, a name as `_torch.locate` takes it, and the value.


def _wrap(patches: Patches, name: str, replacement: Any) -> None:
    """``replacement`` gets the original as its first argument."""
    patches.wrap(*_torch.locate(name), replacement)


def _set(patches: Patches, name: str, value: Any) -> None:
    patches.set(*_torch.locate(name), value)


def _set_made_for(patches: Patches, name: str, replacement_for: Any) -> None:
    owner, attribute = _torch.locate(name)
    patches.set(owner, attribute, replacement_for(owner))


def _divert(patches: Patches, name: str, replacement: Any) -> None:
    """For a function that torch has bound to other names too."""
    function = inspect.unwrap(getattr(*_torch.locate(name)))
    original = patches.divert_function(function, replacement)
    patches.set(function, "__wrapped__", original)  # where `inspect` finds the signature and the source


def _set_code(patches: Patches, name: str, stand_in: Any) -> None:
    """For a function that the compiler may have seen, and whose parameters it remembers. The stand-in has the same."""
    function = inspect.unwrap(getattr(*_torch.locate(name)))
    if list(inspect.signature(function).parameters) != list(inspect.signature(stand_in).parameters):
        raise RuntimeError(f"dp_patch does not know the parameters that {name} has in this torch. Upgrade dp_patch.")
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    stand_in.original = functools.update_wrapper(original, function)
    del vars(original)["__wrapped__"]
    patches.set(function, "__wrapped__", original)
    patches.on_undo(functools.partial(setattr, function, "__code__", function.__code__))
    function.__code__ = stand_in.__code__


def _add_to_wrapper(patches: Patches, name: str, method: Any) -> None:
    if (attribute := name.rpartition(".")[2]) not in vars(_torch.DataParallel):  # or the program has its own
        patches.on_undo(functools.partial(_python.forget_subclass_checks, Sized))
        patches.set(_torch.DataParallel, attribute, method)
        _python.forget_subclass_checks(Sized)


def _add_for_good(patches: Patches, name: str, method: Any) -> None:
    if not hasattr(_torch.DataParallel, attribute := name.rpartition(".")[2]):
        setattr(_torch.DataParallel, attribute, method)


def _wrap_method(patches: Patches, name: str, replacement: Any) -> None:
    """On torch's own class, though the program may have rebound its name to a subclass."""
    patches.wrap(_torch.DataParallel, name.rpartition(".")[2], replacement)


def _wrap_forward(patches: Patches, name: str, replacement: Any) -> None:
    if _torch.is_stock(without_our_wrapper(_torch.DataParallel.forward)):
        _wrap_method(patches, name, replacement)
    else:  # we do not call what we replace, so on top we would cut the other library off
        patches.divert(_torch.parallel_module("data_parallel"), "forward", replacement)


def _wrap_everywhere(patches: Patches, name: str, replacement: Any) -> None:
    """For a function of ``torch.nn.parallel``, in every module that has imported it."""
    module_name, _, name = name.partition(":")
    origin = sys.modules[module_name]
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType)]
    in_torch = [own for own in (origin, _torch.parallel_module("data_parallel"), nn.parallel) if name in vars(own)]
    others = [module for module in modules if _namespace(module).get(name) is getattr(origin, name)]
    bindings = {id(module): module for module in (*in_torch, *others)}.values()
    if all(_torch.is_stock(without_our_wrapper(getattr(module, name))) for module in bindings):
        for module in bindings:
            patches.wrap(module, name, replacement)
    else:
        patches.divert(origin, name, replacement)


def _namespace(module: ModuleType) -> dict[str, Any]:
    """Its attributes, without waking a module that loads lazily."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def _wrap_compiler(patches: Patches, name: str, replacement: Any) -> None:
    """Once the program has imported the compiler, which takes seconds."""
    is_wanted = [True]

    def patch(compiler: ModuleType) -> None:
        if is_wanted:
            _torch.require([name])  # `enable()` could not, if it came before the import
            _wrap(patches, name, replacement)

    patches.on_undo(is_wanted.clear)
    wrapt.register_post_import_hook(patch, _torch.COMPILER)


def _wrap_make_subclass(patches: Patches, name: str, replacement: Any) -> None:
    patches.on_undo(_torch.reintroduce_make_subclass)  # which runs after the wrapper is taken off
    _wrap(patches, name, replacement)


def _enter_compiled_code(wrapped: Callable[..., Any], callback: Any, /, *args: Any) -> Any:
    if callback and current_replica() is None and current_mode() is None:
        join_stored_shards()  # the compiler cannot trace a spread tensor
    return entries.switch_compiler(wrapped, callback, *args)


def _run_backward(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Two patches in one, since a second wrapper of a name at the same time would take the place of the first."""
    return signs.before_backward(functools.partial(backward.on_one_thread_if_partial, wrapped), *args, **kwargs)


class Patch(NamedTuple):
    """A name that torch must have, or ``enable()`` refuses: without its patch, a result could be silently wrong.

    ``is_needed`` is false in a release that works in another way. It tells that by something else than the name, so
    that a name which has only moved is missed.
    """

    when: When
    name: str
    replacement: Any
    put: Callable[[Patches, str, Any], None] = _wrap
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

TABLE = (
    Patch(When.ENABLE, f"{_WRAPPER}.forward", forward.forward, _wrap_forward),
    Patch(When.ENABLE, f"{_WRAPPER}.__init__", construction.initialize, _wrap_method),
    Patch(When.ENABLE, f"{_WRAPPER}.scatter", forward.scatter, _wrap_method),
    Patch(When.ENABLE, f"{_WRAPPER}.replicate", forward.replicate, _wrap_method),
    Patch(When.ENABLE, f"{_WRAPPER}.__prepare_scriptable__", scripting.prepare, _add_to_wrapper),
    *(Patch(When.ENABLE, f"{_WRAPPER}.{name}", method, _add_to_wrapper) for name, method in attributes.METHODS.items()),
    Patch(When.ENABLE, f"{_PARALLEL}.data_parallel:data_parallel", forward.data_parallel, _wrap_everywhere),
    Patch(When.ENABLE, f"{_PARALLEL}.replicate:replicate", by_steps.replicate, _wrap_everywhere),
    Patch(When.ENABLE, f"{_PARALLEL}.parallel_apply:parallel_apply", by_steps.parallel_apply, _wrap_everywhere),
    Patch(When.ENABLE, f"{_PARALLEL}.scatter_gather:scatter", by_steps.scatter, _wrap_everywhere),
    Patch(When.ENABLE, f"{_PARALLEL}.scatter_gather:scatter_kwargs", by_steps.scatter_kwargs, _wrap_everywhere),
    Patch(When.ENABLE, f"{_PARALLEL}.scatter_gather:gather", gather.join, _wrap_everywhere),
    Patch(When.ENABLE, "torch.nn:Module.load_state_dict", load_state_dict),
    # Programs bind this one to names of their own as they are imported, which a later patch would miss.
    Patch(When.ENABLE, _APPLY, functions.replacement_for, _set_made_for, _torch.APPLY_IS_NATIVE),
    Patch(When.ENABLE, f"{_WRAPPER}.no_sync", no_sync.no_sync, _add_for_good),  # Lightning caches that it exists
    Patch(When.DEVICES, "torch.nn:Module.__call__", without_wrapper.replacement_for, _set_made_for),
    Patch(When.FIRST_SCRIPT, _torch.SCRIPT_MODULE_BUILDER, scripting.create_script_module, is_needed=_SCRIPTS),
    # For replicas.
    Patch(When.FIRST_CALL, _torch.CONVERT, conversion.apply),
    Patch(When.FIRST_CALL, "torch.nn:Module.register_parameter", parameter.register_parameter),
    Patch(When.FIRST_CALL, "torch.nn:Parameter.__new__", parameter.new_parameter),
    Patch(When.FIRST_CALL, "torch.utils.hooks:RemovableHandle.__init__", handles.create),
    Patch(When.FIRST_CALL, "torch.utils.hooks:RemovableHandle.remove", handles.remove),
    Patch(When.FIRST_CALL, _torch.THREAD_LOCAL_READER, _torch.read_thread_local),
    # For spread tensors. Replicas make them too, to show what they have stored.
    Patch(When.FIRST_CALL, "torch:Tensor.__setattr__", native.set_attribute, _set),
    Patch(When.FIRST_CALL, _torch.INNER_APPLY, functions.replacement_for, _set_made_for, not _torch.APPLY_IS_NATIVE),
    Patch(When.FIRST_CALL, "torch.autograd:backward", backward.start, _divert, not _torch.backward_asks_subclasses()),
    Patch(When.FIRST_CALL, _torch.NODE_OF_TENSOR, gradients.node_to_wait_for),
    Patch(When.FIRST_CALL, _torch.CHECKPOINT_HOOKS, checkpoints.make_hooks),
    Patch(When.FIRST_CALL, _torch.CHECKPOINT_INPUTS, checkpoints.save_inputs, is_needed=_SAVES_INPUTS),
    *(Patch(When.FIRST_CALL, name, entries.enter_script, is_needed=_SCRIPTS) for name in _torch.SCRIPT_ENTRIES),
    *(Patch(When.FIRST_CALL, name, entries.enter_native, is_needed=_SCRIPTS) for name in _torch.SCRIPT_BUILDERS),
    *(Patch(When.FIRST_CALL, name, entries.enter_transform) for name in _torch.TRANSFORM_ENTRIES),
    Patch(When.FIRST_CALL, _torch.COMPILER_SWITCH, _enter_compiled_code, _wrap_compiler),
    Patch(When.FIRST_CALL, _torch.COMPILER_INPUT, entries.build_compiler_input, _wrap_compiler),
    *(Patch(When.FIRST_CALL, name, entries.enter_native) for name in _TAKE_MEMORY),
    Patch(When.FIRST_CALL, _torch.MAKE_SUBCLASS, native.make_subclass, _wrap_make_subclass),
    Patch(When.FIRST_CALL, "torch.utils:swap_tensors", entries.swap_tensors),
    Patch(When.FIRST_CALL, _torch.BACKWARD_ENTRY, native.check_backward),
    # TorchScript compiles a layer's forward from its source and its globals, so the function itself has to stay.
    Patch(When.FIRST_CALL, "torch.nn:TransformerEncoder.forward", encoders.diverted, _set_code),
    Patch(When.FIRST_EXACT_CALL, _torch.BACKWARD_ENTRY, _run_backward),
    Patch(When.FIRST_EXACT_CALL, _torch.OPERATOR_COMPILATION, entries.compile_operator, _divert),
    Patch(When.INSIDE_EXACT_CALL, "torch.nn:RNNBase.flatten_parameters", recurrent.flatten_parameters),
    Patch(When.VERIFY, f"{_WRAPPER}.__call__", first_calls.call_wrapper, _add_to_wrapper),
)

_TRIGGERS = {
    When.FIRST_SCRIPT: scripting.first_script,
    When.FIRST_CALL: _record.first_call,
    When.FIRST_EXACT_CALL: first_exact_call,
    When.VERIFY: first_calls.started,
}
_patches = {when: Patches() for when in (When.ENABLE, When.DEVICES, *_TRIGGERS)}


def _required_names() -> list[str]:
    """Those of later patches too, so that no program is refused in the middle of its run."""
    left_out: list[object] = [_add_to_wrapper, _add_for_good]  # which make new names
    if _torch.COMPILER not in sys.modules:  # it takes seconds to import
        left_out.append(_wrap_compiler)
    return [patch.name for patch in TABLE if patch.is_needed and patch.put not in left_out]


def apply() -> None:
    _torch.require(_required_names())
    _put_in(When.ENABLE, _patches[When.ENABLE])
    for when, trigger in _TRIGGERS.items():
        trigger.arm(functools.partial(_put_in, when, _patches[when]))
    inside_exact_call.arm(_put_in_for_exact_call)
    if first_calls.patches:
        first_calls.started.fire()
    workers.start()


def follow(options: Mapping[str, Any]) -> None:
    """Put in or take out the patches that depend on an option."""
    patches = _patches[When.DEVICES]
    if options["devices"] is None:
        patches.undo()
    elif not patches:
        _put_in(When.DEVICES, patches)


def undo() -> None:
    with warnings.Postponed():
        try:
            pool.release_all()
            native.make_all_real()
        finally:
            inside_exact_call.arm(None)
            for trigger in _TRIGGERS.values():
                trigger.arm(None)
            for patches in reversed(_patches.values()):
                patches.undo()
            workers.stop()


def _put_in_for_exact_call(patches: Patches) -> None:
    _put_in(When.INSIDE_EXACT_CALL, patches)
    rowwise.watch_modules(patches)
    for put_in in _integrations.for_exact_calls:
        put_in(patches)


def _put_in(when: When, patches: Patches) -> None:
    """Apply all the patches of one time, or none."""
    try:
        for patch in TABLE:
            if patch.when is when and patch.is_needed:
                patch.put(patches, patch.name, patch.replacement)
    except BaseException:
        patches.undo()
        raise
