"""Lightning's Trainer, as ``pytorch_lightning`` or ``lightning.pytorch``."""

import importlib
from types import ModuleType

from dp_patch._integrations import lightning_devices
from dp_patch._integrations.lightning import copies, log, version_1, version_2
from dp_patch._patching import Patches
from dp_patch._replicas.state.declarations import provide_rules
from dp_patch._replicas.state.rules import RULES
from dp_patch._verify.copies import completers, shared_names

# These belong to the run and not to the model, even where they hold its parameters or the ids of its modules.
_RUN_STATE = (
    "_trainer",
    "_fabric",
    "_fabric_optimizers",
    "_current_fx_name",
    "_metric_attributes",
    "_param_requires_grad_state",
    "_compiler_ctx",
    "_example_input_array",
)


def apply(package: ModuleType, patches: Patches) -> None:
    module = package.LightningModule
    patches.on_undo(provide_rules(module, lambda _: dict.fromkeys(_RUN_STATE, RULES["stock"])))
    completers[module] = copies.complete
    shared_names.add("_trainer")  # which Lightning 1.x would copy
    patches.wrap(module, "log", log.log)
    patches.wrap(module, "log_dict", log.log_dict)
    connectors = importlib.import_module(f"{package.__name__}.trainer.connectors.accelerator_connector")
    if hasattr(package.strategies, "DataParallelStrategy"):
        lightning_devices.apply(connectors.AcceleratorConnector, patches)
        version_1.apply(package, patches)
    else:
        lightning_devices.apply(connectors._AcceleratorConnector, patches)
        version_2.apply(package, patches)
