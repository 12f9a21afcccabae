"""Giving two runs the same noise, however each divides the batch."""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from numbers import Integral
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dp_patch import _python, _torch
from dp_patch._common.arguments import tensors_among
from dp_patch._common.values import is_array
from dp_patch._patching import Patches
from dp_patch._sharded.randomness import advance

Kind = tuple[Any, ...]  # of draw: its function, and what else two draws must have in common

_SCALAR_COINS = ("bernoulli_.float", "bernoulli.p")
_NOT_THE_MODELS = ("dp_patch", "torch")
_PYTHON_DRAWS = "random uniform gauss normalvariate betavariate expovariate randint randrange"
_NUMPY_DRAWS = (
    "random random_sample rand randn uniform normal standard_normal beta binomial exponential poisson randint"
)
# These choose among rows or shuffle them, so on a shard they do something else.
_PYTHON_CHOICES, _NUMPY_CHOICES = "choice choices sample shuffle", "choice permutation shuffle"


class _Draw(NamedTuple):
    """One operator's draw on one device. Its parameters, such as probabilities, are on the host."""

    results: list[Tensor]
    parameters: dict[str, Tensor]


class Generators:
    """The states of torch's, Python's and NumPy's global generators at one moment."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        generators = [torch.default_generator, *map(_torch.generator_of, devices)]
        self._torch = [(generator, generator.get_state()) for generator in generators]
        numpy = sys.modules.get("numpy.random")
        self._python, self._numpy = random.getstate(), numpy and numpy.get_state()

    def fingerprints(self) -> set[tuple[int, int]]:
        """The position and the present state of each of torch's."""
        return {(number, hash(_torch.state_bytes(generator))) for number, (generator, _) in enumerate(self._torch)}

    def restore(self) -> None:
        for generator, state in self._torch:
            generator.set_state(state)
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)


class Noise:
    """The random draws of one run. Dropout keeps everything. Other draws are recorded, or taken from a record.

    Attributes:
        is_complete: every draw was recorded, or found in the record.
        given: the parameters that this run has given to the recorded draws, for the whole batch.
        repeats: what each draw was replaced with, by its kind and its generator's state.
    """

    def __init__(self, generators: Generators, record: dict[Kind, list[Any]] | None = None) -> None:
        self.generators, self.is_recording, self.is_complete = generators, record is None, True
        self.record = {} if record is None else record
        self.given: dict[int, Tensor] = {}  # by the id of the recorded parameter
        self.repeats: dict[Any, list[Tensor]] = {}
        self.users_generators: dict[int, tuple[torch.Generator, Tensor]] = {}  # with their first states

    def replay(self) -> "Noise":
        return Noise(self.generators, self.record)

    def parameters(self) -> dict[str, Tensor]:
        draws = [(kind[0], draw) for kind, draws in self.record.items() for draw in draws if type(draw) is _Draw]
        return {
            f"{name} of {operator.__name__.partition('.')[0]} (draw {number})": self.given.get(id(tensor), tensor)
            for number, (operator, draw) in enumerate(draws)
            for name, tensor in draw.parameters.items()
        }

    @contextlib.contextmanager
    def in_process(self) -> Iterator[None]:
        """Intercept Python's and NumPy's draws for the whole run. Threads outside :meth:`in_thread` draw as always."""
        patches, numpy = Patches(), sys.modules.get("numpy.random")
        try:
            for module, names, replacement in (
                (random, _PYTHON_DRAWS, _draw_on_host),
                (random, _PYTHON_CHOICES, _choose_on_host),
                (numpy, _NUMPY_DRAWS, _draw_on_host),
                (numpy, _NUMPY_CHOICES, _choose_on_host),
            ):
                for name in names.split() if module else ():
                    patches.wrap(module, name, replacement)
            yield
        finally:
            patches.undo()
            for generator, state in self.users_generators.values():
                generator.set_state(state)

    @contextlib.contextmanager
    def in_thread(self, rank: int = 0, replicas: int = 0, *, is_backward: bool = False) -> Iterator[None]:
        """Record or replay this thread's draws. It is the calling thread, or that of one of several ``replicas``."""
        outer, cursor = _thread.cursor, None if is_backward else _Cursor(self, rank, replicas)
        try:
            _thread.cursor = cursor
            with _Operators(self, cursor):
                yield
        finally:
            _thread.cursor = outer


class _Cursor:
    """One thread's place in the record."""

    def __init__(self, noise: Noise, rank: int, replicas: int) -> None:
        self._noise, self._rank, self._replicas = noise, rank, replicas
        self._places: dict[Kind, tuple[int, int]] = {}  # the next draw, and how much of it is used up

    def pass_over(self) -> None:
        """Note a draw that cannot be replayed. One thread repeats it anyway, from the same generator."""
        if self._replicas:
            self._noise.is_complete = False

    def number(self, kind: Kind, drawn: Any) -> Any:
        draws, (place, _) = self._noise.record.get(kind, ()), self._places.get(kind, (0, 0))
        if self._noise.is_recording:
            self._noise.record.setdefault(kind, []).append(drawn)
        elif place < len(draws):
            self._places[kind] = place + 1, 0
            return draws[place]
        else:
            self._noise.is_complete = False
        return drawn

    def replacements(self, kind: Kind, results: list[Tensor], parameters: dict[str, Tensor]) -> list[Tensor]:
        """Record a draw, or give what is to be written over its results."""
        if self._noise.is_recording:
            self._noise.record.setdefault(kind, []).append(_Draw([result.clone() for result in results], parameters))
            return []
        if (found := self._next(kind, results[0].shape)) is None:
            self._noise.is_complete = False
            return []
        draw, start = found
        for name in draw.parameters.keys() & parameters.keys():
            recorded = draw.parameters[name]
            rows = _rows_like(self._noise.given.setdefault(id(recorded), recorded.clone()), parameters[name], start)
            if rows is not None:
                rows.copy_(parameters[name])
        wanted = [_rows_like(recorded, result, start) for recorded, result in zip(draw.results, results, strict=True)]
        return [result if rows is None else rows for rows, result in zip(wanted, results, strict=True)]

    def _next(self, kind: Kind, part: torch.Size) -> tuple[_Draw, int] | None:
        """The recorded draw, and the first of its rows that belongs to a part of this shape."""
        draws, (place, used) = self._noise.record.get(kind, ()), self._places.get(kind, (0, 0))
        if place >= len(draws):
            return None
        shape, self._places[kind] = draws[place].results[0].shape, (place + 1, 0)
        if shape == part:
            return draws[place], 0
        if (axis := _axis_of_rows(shape, part)) is None:
            return None
        size, total = part[axis], shape[axis]
        # All shards but the last are equally long. An exact call draws for its parts in turn.
        start = used if not self._replicas else total - size if self._rank == self._replicas - 1 else self._rank * size
        if not 0 <= start <= total - size:
            return None
        if not self._replicas and start + size < total:
            self._places[kind] = place, start + size
        return draws[place], start


def _axis_of_rows(whole: torch.Size, part: torch.Size) -> int | None:
    axes = [axis for axis in range(len(part)) if part[axis] != whole[axis]] if len(part) == len(whole) else []
    return axes[0] if len(axes) == 1 else None


def _rows_like(whole: Tensor, part: Tensor, start: int) -> Tensor | None:
    if whole.shape == part.shape:
        return whole
    axis = _axis_of_rows(whole.shape, part.shape)
    if axis is None or start + part.shape[axis] > whole.shape[axis]:
        return None
    return whole.narrow(axis, start, part.shape[axis])


class _Thread(threading.local):
    cursor: _Cursor | None = None


_thread, _one_draw_at_a_time = _Thread(), _python.fork_safe_lock()


def _draw_on_host(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result, cursor = wrapped(*args, **kwargs), _thread.cursor
    if cursor is None:
        return result
    if isinstance(result, Integral):
        return cursor.number((wrapped, repr(args), repr(kwargs)), result)
    if type(result) is not float and not (is_array(result) and result.ndim and result.dtype.kind in "if"):
        cursor.pass_over()
        return result
    given = {**{f"argument {number}": value for number, value in enumerate(args)}, **kwargs}
    # Other whole numbers may be sizes.
    names = ("argument 0", "argument 1", "low", "high") if wrapped.__name__ == "randint" else ()
    kind = wrapped, getattr(result, "dtype", None), repr(list(map(given.get, names)))
    with _torch.natively(), _torch.outside_dispatch_modes():
        parameters = {
            name: torch.tensor(value.tolist() if is_array(value) else value, dtype=torch.float32, device="cpu")
            for name, value in given.items()
            if isinstance(value, float) or (is_array(value) and value.dtype.kind == "f")
        }
        drawn = (
            torch.from_numpy(result) if is_array(result) else torch.tensor(result, dtype=torch.float64, device="cpu")
        )
        _overwrite([drawn], cursor.replacements(kind, [drawn], parameters))
        return result if is_array(result) else drawn.item()


def _choose_on_host(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    cursor = _thread.cursor
    if cursor and wrapped.__name__ == "choice" and len(args) == 1 and not kwargs and isinstance(args[0], list | tuple):
        if isinstance(getattr(wrapped, "__self__", None), random.Random):
            return args[0][cursor.number((wrapped, len(args[0])), wrapped(range(len(args[0]))))]
        return cursor.number((wrapped, repr(args)), wrapped(*args))
    if cursor:
        cursor.pass_over()
    return wrapped(*args, **kwargs)


def _overwrite(results: list[Tensor], replacements: list[Tensor]) -> None:
    for result, replacement in zip(results, replacements, strict=False):
        result.copy_(replacement)


class _Operators(_torch.DispatchMode):  # type: ignore[misc]
    def __init__(self, noise: Noise, cursor: _Cursor | None) -> None:
        super().__init__()
        self._noise, self._cursor = noise, cursor

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        names, kwargs = _torch.arguments_of(operator)[0], kwargs or {}
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        with _torch.natively():  # function modes have seen this call already, or must not see it
            if switch := _dropout_switch(operator.__name__, given):
                given |= switch
                return operator(*map(given.get, names[: len(args)]), **{name: given[name] for name in kwargs})
            if not _torch.is_random(operator) or "dropout" in operator.__name__ or {"dropout", "dropout_p"} & {*names}:
                return operator(*args, **kwargs)
            return self._draw(operator, args, kwargs, given)

    def _draw(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], given: dict[str, Any]) -> Any:
        noise, written = self._noise, _torch.arguments_of(operator)[1]
        if isinstance(generator := given.get("generator"), torch.Generator):
            noise.users_generators.setdefault(_torch.generator_key(generator), (generator, generator.get_state()))
        if any(frame.f_code is advance.__code__ for frame in _python.callers()):
            return operator(*args, **kwargs)  # an exact call's own draw, which only moves a generator on
        parameters = _parameters_of(operator.__name__, given, written) if self._cursor else {}
        with _one_draw_at_a_time:
            before = noise.generators.fingerprints()
            result = operator(*args, **kwargs)
            state = frozenset(before - noise.generators.fingerprints())  # of the generator that has drawn
        if operator.__name__ in _SCALAR_COINS and _is_dropouts():
            return result.fill_(1)
        results = tensors_among([result, *map(given.get, written)])
        if results and not results[0].is_meta:
            # Whole numbers are bounds and counts. Indices that were drawn for the batch must not go to a shard.
            bounds = [value for value in given.values() if type(value) is int]
            kind = (operator, *bounds, *((tensor.dtype, tensor.is_cpu) for tensor in results))
            # A checkpoint restores the generator to draw the same again.
            repeat = kind, results[0].shape, state
            if self._cursor:
                noise.repeats[repeat] = self._cursor.replacements(kind, results, parameters)
            _overwrite(results, noise.repeats.get(repeat, []))
        return result


def _parameters_of(operator: str, given: dict[str, Any], written: Sequence[str]) -> dict[str, Tensor]:
    """What decides a draw's distribution. Some operators take only the shape from their first operand."""
    unread = ["self"] if "_like" in operator or operator in _SCALAR_COINS else []
    unread += [name for name in written if not (name == "self" and "rrelu" in operator)]
    return {
        name: value.to("cpu", copy=True) if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
        for name, value in given.items()
        if (type(value) is float or (isinstance(value, Tensor) and not value.is_meta)) and name not in unread
    }


def _is_dropouts() -> bool:
    """Whether a coin is tossed for dropout, which comes to that on the CPU and for whole channels.

    The model's own coins are recorded: all ones could mask everything.
    """
    frames = (frame for frame in _python.callers() if _package_of(frame) not in _NOT_THE_MODELS)
    return not any("bernoulli" in name for frame in islice(frames, 1) for name in frame.f_code.co_names)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _dropout_switch(operator: str, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that turn dropout off in this operator."""
    if "dropout" in operator:
        return {"train": False} if "train" in given and "p" in given else {}
    return {name: 0.0 for name in ("dropout_p", "dropout") if given.get(name)}
