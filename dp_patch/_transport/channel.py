"""How each call of one module sends its weights and gets its gradients back, whichever way the call is run.

See Note [A weight's way out and back] in ``_exact.weights``, and Note [Held gradients].
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from operator import attrgetter

import torch
from torch import Tensor

from dp_patch import _python, _torch
from dp_patch._common import options
from dp_patch._common.cache import Cache
from dp_patch._common.call_log import CallLog
from dp_patch._common.warnings import add_note
from dp_patch._transport import packing
from dp_patch._transport.accumulation import Accumulation
from dp_patch._transport.copies import bytes_in, offsets_in_stock, send_aligned
from dp_patch._transport.faults import transfer
from dp_patch._transport.fingerprint import can_fingerprint
from dp_patch._transport.held import HeldGradients
from dp_patch._transport.kept import Kept, KeptCopies
from dp_patch._transport.link import Route, link
from dp_patch._transport.packing import ByDevice, Devices
from dp_patch._transport.reduction import Reduction
from dp_patch._transport.streams import is_capturing

# Fewer bytes are sent in about the time that it takes to start the kernels of a check and wait for them.
LEAST_BYTES_KEPT = 1 << 24
_CALLS_BETWEEN_RETRIES = 100

_requires_grad = attrgetter("requires_grad")
_dtype = attrgetter("dtype")
_nbytes = attrgetter("nbytes")
_is_nested = attrgetter("is_nested")


class _Restless:
    """The weights that need no gradient and change all the same, as an averaged teacher's do, by their ids."""

    def __init__(self) -> None:
        self.resting: set[int] = set()  # they are sent without a check
        self._suspects: set[int] = set()  # they had changed at their last check
        self._calls = 0

    def note_call(self) -> None:
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_RETRIES == 0:  # one more change is enough to put them back
            self._suspects |= self.resting
            self.resting = set()

    def note_check(self, unchanged: Collection[int], changed: Collection[int]) -> None:
        self.resting = self.resting | self._suspects.intersection(changed)
        self._suspects = self._suspects.difference(unchanged).union(changed)


@dataclass(eq=False)
class Transport:
    """How one call moves weights and gradients.

    Attributes:
        closes: its backward delivers the gradients that are waiting.
        overlaps: it may use side streams.
        kept: where copies are kept, unless the call neither finds nor leaves any.
        usable: the parameters whose kept copies it may use, by their ids.
        staying: the ids of those whose copies are kept after it.
        restless: given where copies are kept only because their weights are not expected to change.
        shares_links: calls that wait for one backward use the same nodes, so their gradients add up on each device.
    """

    differentiable: bool
    route: Route
    closes: bool
    overlaps: bool
    channel: "Channel"
    kept: KeptCopies | None = None
    usable: dict[int, Tensor] = field(default_factory=dict)
    staying: set[int] = field(default_factory=set)
    restless: _Restless | None = None
    shares_links: bool = False

    def check_kept(self) -> dict[int, Kept]:
        """The copies that this call need not send, by the id of their weight. It waits for the devices: ask once."""
        if self.kept is None:
            return {}
        found, changed = self.kept.check(self.usable)
        self.usable = {}
        if self.restless is not None:
            self.restless.note_check(found, changed)
            self.staying -= self.restless.resting
        self.kept.keep_only(self.staying)
        return found

    def note_gradients(self, keys: Collection[int]) -> None:
        """Take note that the call needs these weights' gradients. It may have begun under ``no_grad``."""
        if self.kept is not None and self.restless is not None:
            self.staying.difference_update(keys)
            self.kept.forget(keys)

    @transfer
    def send_parameters(self, sources: Sequence[Tensor], devices: Devices) -> list[list[Tensor]]:
        """For replicas: copies of all parameters for each device after the first, aligned as stock's would be."""
        if self.kept is None or len(devices) == 1:
            return self.send_buffers(sources, devices)
        self.kept.expose()
        found = self.check_kept()
        others = len(devices) - 1
        offsets = dict(zip(map(id, sources), offsets_in_stock(sources), strict=True))
        columns: dict[int, Sequence[Tensor]] = {}  # each source's copies, by its id
        # Weights that may change at other times get separate buckets, or some would pin outdated copies of others.
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for source in sources:
            key = id(source)
            kept = found.get(key)
            if kept is not None and kept.layout == offsets[key] and len(kept.copies) >= others:
                columns[key] = kept.copies[:others]
                self.channel.log.bytes_skipped += source.nbytes * others
            else:
                stays = key in self.staying and can_fingerprint(source)
                groups.setdefault((stays, source.requires_grad), []).append(source)
        del found  # so that a copy that does not fit is freed before its successor is made
        for (stays, _), group in groups.items():
            keys = list(map(id, group))
            layouts = [offsets[key] for key in keys]
            self.kept.forget(keys)
            rows = self.send_buffers(group, devices, layouts)
            if stays:
                self.kept.keep(group, layouts, rows)
            columns.update(zip(keys, zip(*rows, strict=True), strict=True))
        by_device = zip(*(columns[id(source)] for source in sources), strict=True)
        # New tensor objects, because each call gives them a graph of their own.
        with _torch.outside_inference_mode(grad=False):
            return [list(map(Tensor.detach, row)) for row in by_device]

    @transfer
    def send_buffers(
        self, sources: Sequence[Tensor], devices: Devices, offsets: Sequence[int] = ()
    ) -> list[list[Tensor]]:
        """For replicas: copies without a graph, for each device after the first. They are always sent."""
        self.channel.log.bytes_sent += bytes_in(sources) * (len(devices) - 1)
        return send_aligned(sources, devices, offsets, overlaps=self.overlaps)

    def link_parameters(self, sources: Sequence[Tensor], rows: ByDevice) -> ByDevice:
        """For replicas: connect each device's copies to leaves."""
        like_stock = options.is_like_stock()
        is_large = len(rows) > 1 and bytes_in(sources) > packing.ONE_BUCKET_BYTES
        if not (self.overlaps and is_large and all(map(can_fingerprint, sources))):
            return link(sources, rows, self.route, like_stock=like_stock)
        reduction = Reduction(sources, [row[0].device for row in rows], self.route, zeros_if_unused=like_stock)
        linked = list(map(list, rows))
        for columns in packing.buckets_of(tuple(map(_dtype, sources)), tuple(map(_nbytes, sources))):
            bucket = reduction.link(columns, [[row[column] for column in columns] for row in rows])
            for row, copies in zip(linked, bucket, strict=True):
                for column, copy in zip(columns, copies, strict=True):
                    row[column] = copy
        return linked

    def close_after(self, outputs: Iterable[Tensor]) -> None:
        """If this call ends a ``no_sync`` window, let a backward through any of these deliver what is held."""
        if self.closes:
            self.channel.held.close_after(outputs)


class Channel:
    """What the devices keep of one module between its calls: gradients that wait, and copies of weights."""

    def __init__(self, log: CallLog) -> None:
        self.lock = _python.fork_safe_lock()  # see Note [The order of locks]
        self.held = HeldGradients()
        self.log = log
        self.needs = Cache(16)  # of the last exact call, for each way in which one has begun
        self.accumulation = Accumulation()
        self._kept: KeptCopies | None = None
        self._restless = _Restless()
        self._in_window = False
        self._first_route: Callable[[], Route | None] = lambda: None  # of the calls that wait. It dies with its graph.
        self._is_following = False
        self._shapes: dict[int, torch.Size] = {}  # of the parameters at the last call with gradients, by their ids

    def open(
        self,
        parameters: Collection[Tensor],
        devices: Devices,
        differentiable: bool,
        no_sync: bool,
    ) -> Transport:
        """The transport of the next call."""
        # A graph replays kernels, not our decisions, and a check would wait for devices that are not running.
        is_captured = is_capturing(devices[0])
        if differentiable:
            self.follow_resized(parameters)
            # DDP around a wrapper reads gradients in C++, which would not deliver what was held in vain.
            if not (options.is_like_stock() or is_captured or _torch.is_distributed()):
                no_sync |= self.accumulation.goes_on_after(list(filter(_requires_grad, parameters)))
        # A window lasts until a call outside `no_sync` whose backward can deliver. An evaluation does not close it.
        in_window = no_sync or self._in_window or bool(self.held)
        self._in_window = no_sync or (in_window and not differentiable and bool(self.held))
        route = Route(weakref.ref(self.held), hold=no_sync)
        overlaps = options.value_of("overlap") == "on" and not is_captured
        transport = Transport(differentiable, route, in_window and not no_sync, overlaps, self)
        if is_captured:
            return transport

        # Whose copies stay on the devices after this call?
        policy = options.value_of("broadcast")
        if policy == "changed" or self._in_window:
            staying = parameters
        elif policy == "auto":
            staying = self._worth_keeping(parameters, differentiable and torch.is_grad_enabled())
            transport.restless = self._restless
        else:
            staying = ()
        if differentiable and policy != "always" and self._shares_with_other_calls(route):
            route.lasting = set(map(id, staying))  # all others stay only until the backward
            staying = parameters
            transport.restless = None
            transport.shares_links = True

        # The call that closes a window still uses all copies, though it keeps only those above.
        usable = parameters if in_window else staying
        if usable:
            is_fit = self._kept is not None and self._kept.serves(devices)
            transport.kept = self._kept if is_fit else KeptCopies(devices)
            transport.usable = dict(zip(map(id, usable), usable, strict=True))
            transport.staying = set(map(id, staying))
        elif self._kept is not None:
            self._kept.keep_only(())
        self._kept = transport.kept if staying else None
        if self._kept is not None and transport.shares_links:
            route.kept = weakref.ref(self._kept)
        return transport

    def _shares_with_other_calls(self, route: Route) -> bool:
        """Whether an earlier call is still waiting for its backward, or this is likely to be the first of several."""
        first = self._first_route()
        was_following = self._is_following
        self._is_following = first is not None and not first.was_taken
        if not self._is_following:
            self._first_route = weakref.ref(route)
        return self._is_following or was_following

    def follow_resized(self, parameters: Collection[Tensor]) -> None:
        """Give each parameter whose shape has changed a new place in the graph.

        A weight that has only travelled with others is in an earlier call's graph too. While the program holds that, as
        it does last step's loss, torch would expect a gradient of the old shape.
        """
        dense = list(filterfalse(_is_nested, parameters))
        earlier = self._shapes
        self._shapes = dict(zip(map(id, dense), map(Tensor.size, dense), strict=True))
        if earlier != self._shapes:
            for weight in filter(_requires_grad, dense):
                if earlier.get(id(weight)) not in (None, weight.size()):
                    _torch.renew_accumulator(weight)

    def _worth_keeping(self, parameters: Collection[Tensor], with_grad: bool) -> Collection[Tensor]:
        """The parameters that need no gradient in this call and do not keep changing, if they are large enough."""
        steady = list(filterfalse(_requires_grad, parameters) if with_grad else parameters)
        if not steady:
            return ()
        self._restless.note_call()
        steady = [weight for weight in steady if id(weight) not in self._restless.resting]
        return steady if bytes_in(steady) >= LEAST_BYTES_KEPT else ()

    def free_copies(self) -> None:
        if self._kept is not None:
            self._kept.keep_only(())  # a graph may hold on to its call's transport
        self._kept = None
        self._in_window = False

    def explain_failure(self, error: BaseException) -> None:
        """If a call has run out of memory while ``broadcast="auto"`` keeps copies, say how to do without them."""
        is_by_default = options.value_of("broadcast") == "auto" and not self._in_window
        if is_by_default and self._kept is not None and not self._kept.is_empty and _torch.is_out_of_memory(error):
            add_note(
                error,
                "dp_patch keeps copies of the weights that need no gradient on the other devices between calls. "
                'dp_patch.release(model) frees them, and under broadcast="always" none are kept.',
            )
