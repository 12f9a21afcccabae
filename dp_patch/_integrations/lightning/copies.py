"""A copy of a ``LightningModule`` for ``verify``. It sees the trainer, but logs nothing and steps no optimizer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from dp_patch._integrations.proxy import With
from dp_patch._verify.calls import ComparedCall

_WITHOUT_EFFECT = (
    "log",
    "log_dict",
    "print",
    "toggle_optimizer",
    "untoggle_optimizer",
    "toggled_optimizer",
    "clip_gradients",
)


def complete(module: Any, copy: Any, call: ComparedCall) -> None:
    trainer = vars(module).get("_trainer")
    if trainer is None:
        return
    vars(copy).update(dict.fromkeys(_WITHOUT_EFFECT, _nothing))
    if call.way == "exact":  # what it logs is compared as its state. On replicas, each would log its own shard's.
        logged: list[dict[str, Any]] = []
        vars(copy).update(
            logged_values=logged,
            log=lambda name, value, *args, **kwargs: logged.append({name: value}),
            log_dict=lambda dictionary, *args, **kwargs: logged.append(dict(dictionary)),
        )
    configs = [With(config, scheduler=With(config.scheduler, step=_nothing)) for config in trainer.lr_scheduler_configs]
    loggers = [_Deaf() for _ in trainer.loggers]
    vars(copy).update(
        _trainer=With(
            trainer,
            optimizers=list(map(_idle_optimizer, trainer.optimizers)),
            lr_scheduler_configs=configs,
            loggers=loggers,
            logger=next(iter(loggers), None),
        ),
        manual_backward=lambda loss, *args, **kwargs: loss.backward(*args, **kwargs),
        optimizers=functools.partial(_idle_optimizers, module),
    )


class _Deaf:
    """Stands for a logger, and for all that can be reached from one."""

    def __getattr__(self, name: str) -> "_Deaf":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Deaf":
        return self


def _idle_optimizers(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for ``optimizers()``, which returns one or a list. ``lr_schedulers()`` asks the copy's own trainer."""
    found = module.optimizers(*args, **kwargs)
    return list(map(_idle_optimizer, found)) if isinstance(found, list) else found and _idle_optimizer(found)


def _idle_optimizer(optimizer: Any) -> Any:
    """It has its settings, but no weights. The gradients of all backward passes add up, and are compared at the end."""
    groups = [{**group, "params": []} for group in optimizer.param_groups]
    inner = {"optimizer": _idle_optimizer(optimizer.optimizer)} if hasattr(optimizer, "optimizer") else {}
    return With(optimizer, step=_run_closure, zero_grad=_nothing, toggle_model=_nothing, param_groups=groups, **inner)


def _run_closure(closure: Callable[[], Any] | None = None, **options: Any) -> Any:
    return closure() if closure else None


def _nothing(*args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
    """Stands for a method, also for one whose result is used in ``with``."""
    return contextlib.nullcontext()
