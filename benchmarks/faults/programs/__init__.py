"""Faults that lie in a program rather than in a kernel. Each program is a generator, and has three variants.

`golden` is the trusted run, `faulty` has the fault, and `twin` is as near to the faulty one as a healthy run can be.
What comes before the first `yield` is not recorded, and that `yield` may give the number of the first step. Each
later one ends a step.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from probe import PrecisionDebugger

_END = object()


@dataclass(frozen=True)
class Program:
    run: Callable
    blame: tuple[dict[str, str], ...]  # the first suspect must match one; each maps attributes to regular expressions

    @property
    def name(self):
        return self.run.__name__

    def is_blamed_by(self, suspect):
        return any(all(re.search(text, str(suspect[key])) for key, text in one.items()) for one in self.blame)

    def record(self, variant, path, *, seed=0, **config):
        torch.manual_seed(seed)
        steps = self.run(variant)
        first = next(steps) or 0
        debugger = PrecisionDebugger(dump_path=path, **config)
        debugger.set_init_step(first)
        while True:
            with debugger.record():
                if next(steps, _END) is _END:
                    return path


def program(*blame):
    """Without anything to blame, there is no faulty variant."""
    return lambda run: Program(run, blame)


def programs_of(module):
    return [value for value in vars(module).values() if isinstance(value, Program)]
