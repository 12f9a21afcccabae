"""A copy of a ``LightningModule`` for ``verify``. It sees the trainer, but logs nothing and steps no optimizer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from dp_patch import _torch
from dp_patch._integrations.proxy import With
from dp_patch._verify.trial import count_as_output

_WITHOUT_EFFECT = ("print", "toggle_optimizer", "untoggle_optimizer", "clip_gradients")


def complete(module: Any, twin: Any) -> None:
    trainer = vars(module).get("_trainer")
    if trainer is None:
        return
    vars(twin).update(dict.fromkeys(_WITHOUT_EFFECT, _nothing), log=_log, log_dict=_log_dict)
    copies = dict(zip(map(id, _torch.parameters_of(module)), _torch.parameters_of(twin), strict=False))
    idle = functools.partial(_idle_optimizer, copies)
    configs = [With(config, scheduler=_idle_scheduler(config.scheduler)) for config in trainer.lr_scheduler_configs]
    loggers = [_Deaf() for _ in trainer.loggers]
    vars(twin).update(
        _trainer=With(
            trainer,
            optimizers=list(map(idle, trainer.optimizers)),
            lr_scheduler_configs=configs,
            loggers=loggers,
            logger=next(iter(loggers), None),
        ),
        manual_backward=lambda loss, *args, **kwargs: loss.backward(*args, **kwargs),
        toggled_optimizer=_no_context,
        optimizers=_Each(module.optimizers, idle),
        lr_schedulers=_Each(module.lr_schedulers, _idle_scheduler),
    )


class _Deaf:
    """Stands for a logger, and for all that can be reached from one."""

    def __getattr__(self, name: str) -> "_Deaf":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Deaf":
        return self


class _Each:
    """Stands for a method that returns one thing, a list of them, or None."""

    def __init__(self, method: Callable[..., Any], convert: Callable[[Any], Any]) -> None:
        self._method, self._convert = method, convert

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found = self._method(*args, **kwargs)
        return list(map(self._convert, found)) if isinstance(found, list) else found and self._convert(found)


def _idle_optimizer(copies: dict[int, Any], optimizer: Any) -> Any:
    """The gradients of all backward passes add up, and are compared at the end."""
    groups = [
        {**group, "params": [copies[id(weight)] for weight in group["params"] if id(weight) in copies]}
        for group in optimizer.param_groups
    ]
    inner = {"optimizer": _idle_optimizer(copies, optimizer.optimizer)} if hasattr(optimizer, "optimizer") else {}
    return With(
        optimizer, step=_run_closure, zero_grad=_nothing, toggle_model=_no_context, param_groups=groups, **inner
    )


def _idle_scheduler(scheduler: Any) -> Any:
    return With(scheduler, step=_nothing)


def _log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    count_as_output(name, value)


def _log_dict(dictionary: Any, *args: Any, **kwargs: Any) -> None:
    for name, value in dictionary.items():
        count_as_output(name, value)


def _run_closure(closure: Callable[[], Any] | None = None, **options: Any) -> Any:
    return closure() if closure else None


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _no_context(*args: Any, **kwargs: Any) -> Any:
    return contextlib.nullcontext()
