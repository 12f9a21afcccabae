"""A ``Trainer`` that is given a ``DataParallel``. Its own code sees the model, and the user's code the wrapper."""

import inspect
from typing import Any

from dp_patch._integrations.proxy import With
from dp_patch._patching import AnyFunction, Patches
from dp_patch._torch import DataParallel

# They ask for the model's class or signature, or name its weights. Which of them there are depends on the version.
_INSPECTING = (
    "_set_signature_columns_if_needed",
    "_save",
    "_load_from_checkpoint",
    "_load_best_model",
    "floating_point_ops",
)


def apply(trainer: type, patches: Patches) -> None:
    patches.wrap(trainer, "__init__", _initialize)
    for method in _INSPECTING:
        if hasattr(trainer, method):
            patches.wrap(trainer, method, _with_the_model)


def _initialize(wrapped: AnyFunction, trainer: Any, /, model: Any = None, *args: Any, **kwargs: Any) -> None:
    given = [model]

    def call_model_init(*args: Any, **kwargs: Any) -> Any:
        given.append(type(trainer).call_model_init(trainer, *args, **kwargs))
        return _model_in(given[-1])

    trainer.call_model_init = call_model_init
    try:
        wrapped(trainer, _model_in(model), *args, **kwargs)
    finally:
        del trainer.call_model_init
    if trainer.model is not given[-1] and trainer.model is _model_in(given[-1]):
        trainer.model = trainer.model_wrapped = trainer.callback_handler.model = given[-1]


def _with_the_model(wrapped: AnyFunction, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = _model_in(trainer.model)
    return wrapped(trainer if model is trainer.model else With(trainer, model=model), *args, **kwargs)


def _model_in(model: Any) -> Any:
    """A subclass whose forward names its arguments is a model in its own right."""
    if not isinstance(model, DataParallel):
        return model
    _, *parameters = inspect.signature(type(model).forward).parameters.values()
    passes_all_on = all(own.kind in (own.VAR_POSITIONAL, own.VAR_KEYWORD) for own in parameters)
    return model.module if passes_all_on else model
