"""A model as written: statements and expressions whose names are not resolved yet."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from numpyro.distributions import Distribution

from proppa_jax.formats.source import Place


@dataclass(frozen=True)
class Node:
    place: Place


@dataclass(frozen=True)
class Number(Node):
    value: float


@dataclass(frozen=True)
class Name(Node):
    name: str


@dataclass(frozen=True)
class Call(Node):
    function: str
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class Sum(Node):
    """Each term follows its sign. Sums and products are flat, so their length costs no recursion."""

    terms: tuple[tuple[str, Node], ...]


@dataclass(frozen=True)
class Product(Node):
    """Each factor follows its `*` or `/`."""

    factors: tuple[tuple[str, Node], ...]


@dataclass(frozen=True)
class Power(Node):
    base: Node
    exponent: Node


@dataclass(frozen=True)
class Truncation(Node):
    prior: Node
    low: Node
    high: Node


@dataclass(frozen=True)
class Given(Node):
    """A distribution that was passed from Python."""

    distribution: Distribution


@dataclass(frozen=True)
class Comparison(Node):
    left: Node
    operator: str
    right: Node


@dataclass(frozen=True)
class Logic(Node):
    """Conditions joined by `&` or `|`, or one after `!`."""

    operator: str
    operands: tuple[Node, ...]


@dataclass(frozen=True)
class Table(Node):
    """The value of an input. Its times increase."""

    times: tuple[float, ...]
    levels: tuple[float, ...]
    is_linear: bool


@dataclass(frozen=True)
class TableCall(Node):
    """`linear(...)` or `step(...)`, before its path or its rows are read."""

    function: str
    argument: str


class Role(Enum):
    REACTANT = "<<"
    PRODUCT = ">>"
    ACTIVATOR = "(+)"
    INHIBITOR = "(-)"
    MODIFIER = "(.)"


@dataclass(frozen=True)
class Behaviour(Node):
    reaction: str
    role: Role
    stoichiometry: Node
    # Where it applies, if not wherever the species is. For a transport, its source and its target.
    locations: tuple[str, ...] = ()
    arrow: str | None = None  # a transport's "->" or "<->"
    site: str | None = None  # which copy it joins of a reaction that runs in several locations


@dataclass(frozen=True)
class Population(Node):
    """`A[20]` in the initial state."""

    species: str
    count: Node


@dataclass(frozen=True)
class Cooperation(Node):
    """Components joined from the left, each on its listed reactions, or with None on all shared ones."""

    first: Node
    others: tuple[tuple[tuple[Name, ...] | None, Node], ...]


@dataclass(frozen=True)
class Definition(Node):
    name: str
    value: Node
    observable: bool = False
    # Whether results list it among the species.
    is_amount: bool = False


@dataclass(frozen=True)
class Location(Node):
    name: str
    parent: Name | None
    size: Node


@dataclass(frozen=True)
class Bounds(Node):
    name: str
    lower: Node | None
    upper: Node | None


@dataclass(frozen=True)
class Event(Node):
    """`keyword` is `at`, whose trigger is a time, or `when`, whose trigger is a condition."""

    keyword: str
    trigger: Node
    assignments: tuple[tuple[Name, Node], ...]
    initially: bool = False


@dataclass(frozen=True)
class Species(Node):
    name: str
    behaviours: tuple[Behaviour, ...]


@dataclass(frozen=True)
class Law(Node):
    name: str
    value: Node


@dataclass(frozen=True)
class Part(Node):
    name: str
    component: Node


@dataclass(frozen=True)
class System(Node):
    component: Node


@dataclass(frozen=True)
class Measurement(Node):
    columns: tuple[Name, ...]
    noise: Node


@dataclass(frozen=True)
class Directive(Node):
    """A keyword with one argument, such as `observe(...)` or `start(...)`."""

    keyword: str
    argument: str
    molecules_per_unit: float | None = None
