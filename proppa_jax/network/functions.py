"""The functions of the language that SymPy lacks. A condition is a number: 1 where it holds, else 0."""

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import sympy


class Computed(sympy.Function):
    """SymPy leaves a call as it stands, and `compute` gives its value in the array library `xp`."""

    is_real = True

    @classmethod
    def compute(cls, xp: ModuleType, *arguments: Any) -> Any:
        raise NotImplementedError


class Condition(Computed):
    @classmethod
    def compute(cls, xp: ModuleType, *arguments: Any) -> Any:
        return xp.where(cls.holds(xp, *arguments), 1.0, 0.0)

    @staticmethod
    def holds(xp: ModuleType, *arguments: Any) -> Any:
        raise NotImplementedError

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        return sympy.S.Zero


class Above(Condition):
    holds = staticmethod(lambda xp, a, b: xp.greater(a, b))


class AtLeast(Condition):
    holds = staticmethod(lambda xp, a, b: xp.greater_equal(a, b))


class Equals(Condition):
    holds = staticmethod(lambda xp, a, b: xp.equal(a, b))


class Both(Condition):
    holds = staticmethod(lambda xp, a, b: xp.logical_and(a != 0, b != 0))


class Either(Condition):
    holds = staticmethod(lambda xp, a, b: xp.logical_or(a != 0, b != 0))


class Not(Condition):
    holds = staticmethod(lambda xp, a: xp.equal(a, 0))


class If(Computed):
    """`If(condition, then, otherwise)`. The branch that is not taken may be undefined."""

    @classmethod
    def compute(cls, xp: ModuleType, *arguments: Any) -> Any:
        condition, then, otherwise = arguments
        return xp.where(condition != 0, then, otherwise)

    def fdiff(self, argindex: int = 1) -> sympy.Expr:
        return sympy.S.Zero if argindex == 1 else If(self.args[0], int(argindex == 2), int(argindex == 3))


class Initially(Computed):
    """The value that a named number has before any event changes it."""

    @classmethod
    def compute(cls, xp: ModuleType, *arguments: Any) -> Any:
        return arguments[0]


class Table(Computed):
    """An input, as a function of time. Each table is a subclass; see `table`."""

    label: ClassVar[str]
    times: ClassVar[np.ndarray]  # increasing, and two or more
    levels: ClassVar[np.ndarray]
    is_linear: ClassVar[bool]  # or else each level holds until the next time

    @classmethod
    def row_at(cls, xp: ModuleType, time: Any) -> Any:
        """The last row that starts by `time`, by a binary search that a step rule can run."""
        n_halvings = (len(cls.times) - 1).bit_length()
        starts = xp.asarray(np.pad(cls.times, (0, 2**n_halvings - len(cls.times)), constant_values=np.inf))
        row = xp.zeros_like(time, dtype=int)
        for bit in reversed(range(n_halvings)):
            row = xp.where(starts[row + 2**bit] <= time, row + 2**bit, row)
        return xp.minimum(row, len(cls.times) - 1)

    @classmethod
    def compute(cls, xp: ModuleType, *arguments: Any) -> Any:
        """Beyond its ends a table holds its level. The host refuses outputs there."""
        time = xp.maximum(arguments[0], cls.times[0])
        row = cls.row_at(xp, time)
        level = xp.asarray(cls.levels)[row]
        if not cls.is_linear:
            return level
        following, spans = np.append(cls.levels[1:], cls.levels[-1]), np.append(np.diff(cls.times), np.inf)
        share = (time - xp.asarray(cls.times)[row]) / xp.asarray(spans)[row]
        return (1 - share) * level + share * xp.asarray(following)[row]


def table(label: str, times: Sequence[float], levels: Sequence[float], is_linear: bool) -> type[Table]:
    """Equal tables are one class. `label` is the input's name, for messages."""
    return _table(label, tuple(map(float, times)), tuple(map(float, levels)), is_linear)


@cache
def _table(label: str, times: tuple[float, ...], levels: tuple[float, ...], is_linear: bool) -> type[Table]:
    members = {"label": label, "times": np.array(times), "levels": np.array(levels), "is_linear": is_linear}
    # SymPy orders and hashes functions by the name of their class.
    return type(f"Table{_table.cache_info().currsize}", (Table,), members)
