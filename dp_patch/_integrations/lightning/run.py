"""What ``strategy="dp"`` does in Lightning 1.9 and 2.x alike."""

import weakref
from typing import Any

import dp_patch
from dp_patch._integrations.common.shards import Arguments
from dp_patch._integrations.common.steps import Steps
from dp_patch._integrations.common.submodules import Submodules

# Each step, with the precision plugin's context for it.
STEPS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}

# Not on the strategy, which Lightning 1.9 pickles along with the module.
_runs: weakref.WeakKeyDictionary[Any, tuple[Steps, Submodules]] = weakref.WeakKeyDictionary()


def has_several_gpus(strategy: Any) -> bool:
    return len(strategy.parallel_devices or ()) > 1 and strategy.root_device.type == "cuda"


def steps_of(strategy: Any) -> Steps:
    if strategy not in _runs:
        steps = Steps(list(strategy.parallel_devices))
        _runs[strategy] = steps, Submodules(steps)
    return _runs[strategy][0]


def is_manual(strategy: Any, method: str) -> bool:
    return method == "training_step" and not strategy.lightning_module.automatic_optimization


def run_step(strategy: Any, method: str, arguments: Arguments, spread: bool = False) -> Any:
    module, steps = strategy.lightning_module, steps_of(strategy)
    with getattr(strategy.precision_plugin, STEPS[method])():
        if not is_manual(strategy, method):
            return steps.run(module, method, arguments, spread)
        groups = [group for optimizer in strategy.optimizers for group in optimizer.param_groups]
        with _runs[strategy][1].in_parallel(module, arguments, (p for group in groups for p in group["params"])):
            return module.training_step(*arguments.args, **arguments.kwargs)


def finish(strategy: Any) -> None:
    """After Lightning's own teardown, which has moved the module to the host."""
    _runs.pop(strategy, None)
    if strategy.lightning_module is not None:
        dp_patch.release(strategy.lightning_module)
