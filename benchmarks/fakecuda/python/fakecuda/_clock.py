"""How long a trace would take: its entries become a graph of tasks, which take turns on the resources."""

import collections
import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

from fakecuda._costs import MICROSECOND, QUEUE_DEPTH, WAKE_UP, Cost, Hardware, Resource, cost_of
from fakecuda._entries import Entry, Queue


@dataclass(eq=False)
class _Task:
    number: int  # in the order of the trace
    name: str
    seconds: float
    resources: tuple[Resource, ...]
    followers: list["_Task"] = field(default_factory=list)
    waiting_for: int = 0  # the number of tasks that have to end first
    ready: float = 0
    start: float = 0


@dataclass
class Timing:
    seconds: float
    busy: dict[Resource, float]  # in seconds
    _tasks: list[_Task] = field(repr=False)

    def chrome_trace(self) -> list[dict[str, object]]:
        """For ``json.dump``, and then any viewer of Chrome's trace format."""
        return [
            {
                "name": task.name,
                "ph": "X",
                "ts": task.start / MICROSECOND,
                "dur": task.seconds / MICROSECOND,
                "pid": 0,
                "tid": str(resource),
            }
            for task in self._tasks
            for resource in task.resources
        ]


def timing(entries: Iterable[Entry], hardware: Hardware, host_speed: float = 1.0) -> Timing:
    """The trace on this hardware, with a host that is ``host_speed`` times as fast as the one that made it."""
    graph = _Graph(host_speed)
    for entry in entries:
        if entry.thread >= 0:
            graph.add(entry, cost_of(entry, hardware))
    return _schedule(graph.tasks)


class _Graph:
    """An entry gives three tasks in a row: the host's code that led to it, its launch, and the devices' work."""

    def __init__(self, host_speed: float) -> None:
        self.tasks: list[_Task] = []
        self._host_speed = host_speed
        self._last_of_thread: dict[int, _Task] = {}
        self._last_launch: dict[Queue, _Task] = {}
        self._streams: dict[Queue, list[_Task]] = collections.defaultdict(list)
        self._events: dict[int, _Task] = {}

    def add(self, entry: Entry, cost: Cost) -> None:
        launch = self._add_launch(entry, cost, after=self._add_host_code(entry))
        work = self._add_work(entry, cost, launch)
        self._last_of_thread[entry.thread] = self._task("wake up", WAKE_UP, (), [work]) if cost.host_waits else launch

    def _add_host_code(self, entry: Entry) -> _Task:
        # Thread 0 hands over to the others, and waits for them.
        threads = list(self._last_of_thread) if entry.thread == 0 else [0, entry.thread]
        after = [self._last_of_thread.get(thread) for thread in threads]
        # Among those, a stream's order stands for cause and effect.
        after += [self._last_launch.get(queue) for queue in entry.queues]
        thread = ("thread", entry.thread)
        resources = (thread, "GIL") if entry.in_python else (thread,)
        return self._task("host", entry.host_seconds / self._host_speed, resources, after)

    def _add_launch(self, entry: Entry, cost: Cost, after: _Task) -> _Task:
        streams = [self._streams[queue] for queue in entry.queues]
        backlog = [stream[-QUEUE_DEPTH] for stream in streams if len(stream) >= QUEUE_DEPTH]
        return self._task(entry.name or entry.kind, cost.host_seconds, (("thread", entry.thread),), [after, *backlog])

    def _add_work(self, entry: Entry, cost: Cost, launch: _Task) -> _Task:
        """Work on several streams waits for them all, as torch makes a copy between two devices do."""
        queues = entry.queues
        if entry.kind == "synchronize" and entry.name == "device":
            queues = [queue for queue in self._streams if queue[0] == entry.number]
        after: list[_Task | None] = [launch]
        after += [self._streams[queue][-1] for queue in queues if self._streams[queue]]
        if entry.kind == "wait" or entry.name == "event":
            after.append(self._events.get(entry.number))
        work = self._task(entry.name or entry.kind, cost.device_seconds, cost.resources, after)
        if entry.kind == "record":
            self._events[entry.number] = work
        if entry.kind != "synchronize":
            for queue in queues:
                self._streams[queue].append(work)
                self._last_launch[queue] = launch
        return work

    def _task(self, name: str, seconds: float, resources: tuple[Resource, ...], after: Iterable[_Task | None]) -> _Task:
        task = _Task(len(self.tasks), name, seconds, resources)
        for earlier in set(after):
            if earlier is not None:
                earlier.followers.append(task)
                task.waiting_for += 1
        self.tasks.append(task)
        return task


def _schedule(tasks: list[_Task]) -> Timing:
    """Each task starts when what it follows has ended and its resources are free, the earliest first."""
    ready = [(0.0, task.number) for task in tasks if not task.waiting_for]
    free_at: dict[Resource, float] = collections.defaultdict(float)
    busy: dict[Resource, float] = collections.defaultdict(float)
    while ready:
        _, number = heapq.heappop(ready)
        task = tasks[number]
        task.start = max([task.ready, *(free_at[resource] for resource in task.resources)])
        end = task.start + task.seconds
        for resource in task.resources:
            free_at[resource] = end
            busy[resource] += task.seconds
        for follower in task.followers:
            follower.ready = max(follower.ready, end)
            follower.waiting_for -= 1
            if not follower.waiting_for:
                heapq.heappush(ready, (follower.ready, follower.number))
    return Timing(max(task.start + task.seconds for task in tasks), dict(busy), tasks)
