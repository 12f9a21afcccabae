"""A run on one device, and the further runs that are compared with it."""

import contextlib
from collections.abc import Sequence

import torch

from dp_patch import _torch
from dp_patch._common.values import is_tensor
from dp_patch._verify.arithmetic import Arithmetic, Nudge
from dp_patch._verify.calls import Call, Run, for_the_functional
from dp_patch._verify.judge import Difference, Judge
from dp_patch._verify.noise import Generators, Noise
from dp_patch._verify.trace import Culprit, Trace
from dp_patch._verify.trial import CallFailed, Trial, run_trial
from dp_patch._verify.values import OPAQUE, has_no_numbers


class Comparison:
    """Runs the call on one device when it is made. With ``is_wide``, all its runs compute in float64.

    Attributes:
        expected: the run on one device.
        precision: the coarsest dtype in it.
        had_same_noise: the run on all devices got all of its draws.
    """

    def __init__(self, call: Call, generators: Generators, *, is_wide: bool = False) -> None:
        self.call, self._generators, self._is_wide = call, generators, is_wide
        self._noise, self.had_same_noise = Noise(generators), True
        self._uses_tf32 = _torch.may_use_tf32(_torch.modules_of(call.model), call.devices[0])
        arithmetic = self._arithmetic()
        generators.restore()
        self.expected = run_trial(call, call.on_one_device, self._noise, arithmetic)
        if devices := self.expected.visits.devices_of_the_functional:
            self.call = for_the_functional(call, devices)
        # Float64's purpose is to be rid of rounding, and not to be stricter than float32.
        self.precision = torch.float32 if is_wide and arithmetic.precision is torch.float64 else arithmetic.precision
        self.judge = Judge(self.expected, self.precision)

    def on_all_devices(self) -> Trial:
        self._generators.restore()
        replay = self._noise.replay()
        trial = self._run(self.call.on_all_devices, replay)
        self.had_same_noise = replay.is_complete
        if trial.backward_error:
            raise CallFailed(trial.backward_error, trial)
        return trial

    def beyond_rounding(
        self, differences: Sequence[Difference], strengths: Sequence[float], *, is_capped: bool = False
    ) -> list[Difference]:
        """The differences that are far larger than what nudges of these strengths do on one device.

        Each nudge is also made in reverse, so that a decision on the brink, such as a ReLU's at zero, goes both ways.
        """
        nudges = (Nudge(seed, sign * strength) for seed, strength in enumerate(strengths) for sign in (1, -1))
        while differences and (nudge := next(nudges, None)):
            if again := self._again(nudge):
                differences = self.judge.beyond_spread(differences, again, is_capped=is_capped)
        return list(differences)

    def unrepeatable(self, differences: Sequence[Difference]) -> list[Difference]:
        """Those at whose places two plain runs on one device differ too."""
        again = self._again(None) if differences else None
        places = {item[:2] for item in self.judge.differences(again) if not item.is_near_zero} if again else set()
        return [item for item in differences if item[:2] in places]

    def without_numbers(self) -> list[tuple[str, str]]:
        """The kinds and places of the results on one device in which there is nothing to compare."""
        outputs = self.expected.outputs.items()
        opaque = [("outputs", place) for place, value in outputs if value is OPAQUE]
        lost = [(kind, place) for kind, place, value in self.expected.results() if has_no_numbers(value)]
        # A placeholder, such as a best loss of infinity, is no result.
        return opaque + (self._made_by_the_call(lost) if lost else [])

    def has_results(self) -> bool:
        """Whether the call returns or changes anything."""
        outputs = (value for place, value in self.expected.outputs.items() if not place.startswith("len("))
        if any(value.numel() if is_tensor(value) else value is not None for value in outputs):
            return True
        return any(item.kind != "outputs" for item in self.judge.differences(self._without_the_call()))

    def first_difference(self) -> Culprit | None:
        """Find the first module that differs, by repeating both runs with a hook on every module."""
        traces = Trace(), Trace()
        with contextlib.suppress(CallFailed):  # the hooks may be to blame
            for run, trace in zip((self.call.on_one_device, self.call.on_all_devices), traces, strict=True):
                self._generators.restore()
                run_trial(self.call, run, self._noise.replay(), self._arithmetic(), trace, differentiates=False)
            return traces[1].first_difference(traces[0], self.judge.describe)
        return None

    def _made_by_the_call(self, places: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        changed = {item[:2] for item in self.judge.differences(self._without_the_call())}
        return [place for place in places if place in changed]

    def _without_the_call(self) -> Trial:
        return self._run(lambda model, args, kwargs: None, self._noise.replay())

    def _again(self, nudge: Nudge | None) -> Trial | None:
        """Another run on one device. The generators go on, so that a draw which was not recorded shows as noise."""
        with contextlib.suppress(CallFailed):  # the nudge may be to blame
            again = self._run(self.call.on_one_device, self._noise.replay(), nudge)
            return None if again.backward_error else again
        return None

    def _run(self, run: Run, noise: Noise, nudge: Nudge | None = None) -> Trial:
        differentiates = self.expected.is_differentiated
        return run_trial(self.call, run, noise, self._arithmetic(nudge), differentiates=differentiates)

    def _arithmetic(self, nudge: Nudge | None = None) -> Arithmetic:
        return Arithmetic(is_wide=self._is_wide, uses_tf32=self._uses_tf32, nudge=nudge)
