"""What the core offers to integrations and to the command line, beyond the public API."""

from dp_patch._common.options import value_of as option
from dp_patch._common.values import weighted_mean
from dp_patch._common.warnings import Site, warn_once
from dp_patch._replicas.pool import keep_logs
from dp_patch._replicas.running import RunningReplica, current_replica
from dp_patch._replicas.state.batch import Batch
from dp_patch._replicas.state.declarations import provide_rules
from dp_patch._replicas.state.rules import RULES, Rule
from dp_patch._torch import BUFFERS, CHILDREN, REPLICATE, DataParallel
from dp_patch._wrapper.forward import call_method, drivers, is_written_for_replicas, run_forward, steps_are_exact
from dp_patch._wrapper.no_sync import is_inside as is_inside_no_sync
from dp_patch._wrapper.no_sync import no_sync
from dp_patch._wrapper.report import report_of

__all__ = [
    "BUFFERS",
    "CHILDREN",
    "REPLICATE",
    "RULES",
    "Batch",
    "DataParallel",
    "Rule",
    "RunningReplica",
    "Site",
    "call_method",
    "current_replica",
    "drivers",
    "is_inside_no_sync",
    "is_written_for_replicas",
    "keep_logs",
    "no_sync",
    "option",
    "provide_rules",
    "report_of",
    "run_forward",
    "steps_are_exact",
    "warn_once",
    "weighted_mean",
]
