"""Running replicas side by side, and reporting their failures as stock does."""

import functools
import threading
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from dp_patch import _python, _torch
from dp_patch._replicas import running
from dp_patch._replicas.run import workers
from dp_patch._replicas.running import RunningReplica
from dp_patch._replicas.state.batch import Shard

# For `verify`: it is given (rank, number of replicas, function, *args, **kwargs) on each replica's thread.
observer: ContextVar[Callable[..., Any] | None] = ContextVar("observer", default=None)


@dataclass
class Outcome:
    """What one replica's forward came to."""

    output: Any = None
    error: BaseException | None = None


def run_jobs(
    modules: Sequence[Callable[..., Any]],
    shards: Sequence[Shard],
    devices: Sequence[torch.device],
    replicas: Sequence[RunningReplica | None],
    first_runs_here: bool,
) -> list[Outcome]:
    state = workers.CallerState(devices)
    outcomes = [Outcome() for _ in modules]
    modules = observed(modules)
    here = int(first_runs_here)  # how many run on this thread
    modules = [*modules[:here], *(functools.partial(_python.watched_like_a_new_thread, own) for own in modules[here:])]
    rows = zip(outcomes, modules, shards, devices, replicas, strict=True)
    jobs: list[workers.Job] = [functools.partial(_run_one, state, number, *row) for number, row in enumerate(rows)]
    own_job = functools.partial(_run_here, jobs.pop(0), devices[0]) if here else workers.nothing
    if jobs:
        workers.run_all(jobs, devices[here:], own_job)
    else:
        own_job()
    return outcomes


def _run_here(job: workers.Job, device: torch.device) -> None:
    with getattr(torch, device.type).device(device.index):
        job()


def observed(modules: Sequence[Callable[..., Any]]) -> Sequence[Callable[..., Any]]:
    if (through := observer.get()) is None or len(modules) < 2:
        return modules
    return [functools.partial(through, rank, len(modules), module) for rank, module in enumerate(modules)]


def _run_one(
    state: workers.CallerState,
    number: int,
    outcome: Outcome,
    module: Callable[..., Any],
    shard: Shard,
    device: torch.device,
    replica: RunningReplica | None,
) -> None:
    if replica:
        replica.thread = threading.get_ident()
    outer, running.current.replica = running.current.replica, replica
    try:
        outcome.output = state.run(device, functools.partial(module, *shard[0], **shard[1]))
    except Exception as error:
        outcome.error = _as_stock_reports(error, f"in replica {number} on device {device.index}")
    except BaseException as error:  # stock loses these, and raises a KeyError instead
        traceback.clear_frames(error.__traceback__)
        outcome.error = error
    finally:
        running.current.replica = outer
        del outcome, module, shard, replica  # a traceback may keep this frame


def _as_stock_reports(error: Exception, where: str) -> BaseException:
    """A new exception of the same type with the traceback as text, so that the failed call's tensors are freed."""
    try:
        _torch.capture_exception(where)()
    except Exception as report:
        traceback.clear_frames(report.__traceback__)
        report.__context__ = None
        return report.with_traceback(None)
    return error
