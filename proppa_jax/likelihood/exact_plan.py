"""The state spaces of a filter, chosen on the host and packed into tables of one shape.

Each row has a window: the states that the process can pass through on its way there from the row before. A
link carries the mass that is left after a row into the next window. Equal windows and links are stored once.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from proppa_jax.likelihood.exact_points import Points, numbers_at
from proppa_jax.likelihood.exact_rows import RowReader
from proppa_jax.master_equation.lattice import Lattice
from proppa_jax.master_equation.starts import start_range, start_states
from proppa_jax.master_equation.states import OFF, Box, Space, at_rest, distinct, explore, refuse_size
from proppa_jax.master_equation.stationary import Chain, banded
from proppa_jax.network.observations import Observations

# In a link: a state that cannot lead to the next row, and one that only the truncation leaves out.
USELESS, DROPPED = -1, -2
# The link that leaves every state where it is, and the row of a step that scores nothing.
STAY, NO_ROW = 0, -1

_MAX_TABLE_ENTRIES = 10**8
_MOST_SIZES = 3


class Step(NamedTuple):
    """Time passes in a window, a row is scored, and a link is taken. In a plan, axes are (series, step)."""

    window: Any
    duration: Any
    time: Any
    row: Any
    link: Any
    is_truncated: Any  # whether the series has met a truncation so far


class Windows(NamedTuple):
    states: Any  # (window, state, entry)
    sources: Any  # (window, reaction, state)
    cuts: Any
    n_states: Any  # (window,)
    size: Any  # the first of `Plan.sizes` that holds it


class Origins(NamedTuple):
    """The states at time 0, and for a stationary start all that they lead to."""

    states: Any  # (origin, state, entry)
    edges: Any  # (origin, state): bits of the entries whose initial law goes on beyond this state
    n_states: Any
    chain: Chain | None


@dataclass(frozen=True)
class Plan:
    windows: Windows
    links: np.ndarray  # (link, state)
    origins: Origins
    origin: np.ndarray  # (series,)
    first_links: np.ndarray  # (series, origin's state)
    steps: Step
    n_steps: np.ndarray  # (series,)
    sizes: tuple[int, ...]
    width: int  # of the band, for a stationary start
    cut_entries: int  # the bits of the entries that are truncated anywhere


class _Origin(NamedTuple):
    space: Space
    edges: np.ndarray
    anchor: Box  # the counts that the truncation surrounds
    chain: Chain | None = None
    width: int = 1


class Planner:
    """Lays out one plan. It may rely on the cells in `rows`, and `growth` scales each entry's margins."""

    def __init__(
        self,
        lattice: Lattice,
        reader: RowReader,
        data: Observations,
        rows: np.ndarray,
        growth: np.ndarray,
        max_states: int,
    ) -> None:
        self._lattice, self._reader, self._data, self._rows = lattice, reader, data, rows
        self._growth, self._max_states = growth, max_states
        self._windows: dict[bytes, tuple[int, Space]] = {}
        self._links: dict[bytes, tuple[int, np.ndarray]] = {b"stay": (STAY, np.zeros(0, int))}
        self._origins: dict[bytes, tuple[int, _Origin]] = {}
        self._explored: dict[bytes, Space] = {}
        self._widest, self._cut_entries = 1, 0
        # Of the series in hand: its constants as a key, and the numbers that decide which reactions are on.
        self._setting = b""
        self._probes: Points = {}

    def plan(self, served: list[Points], typical: Points) -> Plan:
        """Starts come from the `served` points. A reaction is on if it is there or at a `typical` one."""
        network, data = self._lattice.network, self._data
        origins, first_links, schedules = [], [], []
        for series, n_rows in enumerate(data.n_rows):
            constants = {name: values[series] for name, values in data.constants.items()}
            self._setting = np.array(list(constants.values())).tobytes()
            self._probes = numbers_at(network, [*served, typical], constants)
            points, rows = numbers_at(network, served, constants), self._rows[series, :n_rows]
            hints = self._reader.hints({name: values[0] for name, values in points.items()}, rows)
            index, origin = self._origin(points, data.starts[series], hints, data.times[series, 0])
            schedule = self._cells if data.snapshots else self._course
            first_link, steps = schedule(origin, data.times[series, :n_rows], rows, hints)
            origins.append(index)
            first_links.append(first_link)
            schedules.append(steps)
        return self._packed(np.array(origins), first_links, schedules)

    def _origin(
        self, points: Points, given: np.ndarray, hints: np.ndarray, first_time: float
    ) -> tuple[int, _Origin]:
        lattice = self._lattice
        anchor = start_range(lattice, points, given)
        if lattice.network.stationary or self._data.snapshots:
            anchor = anchor.hull(Box(np.fmin.reduce(hints), np.fmax.reduce(hints)))
        elif first_time == 0:
            anchor = anchor.hull(Box(hints[0], hints[0]))
        key = self._setting + given.tobytes() + np.array(anchor).tobytes()
        if key not in self._origins:
            box = anchor.widened(lattice, self._growth)
            states, edges = start_states(lattice, points, given, box, self._max_states)
            origin = _Origin(at_rest(lattice, states), edges, anchor)
            if lattice.network.stationary and len(states):
                origin = self._settling(origin, box)
            self._cut_entries |= _cut_at(origin)
            self._origins[key] = (len(self._origins), origin)
        return self._origins[key]

    def _settling(self, origin: _Origin, box: Box) -> _Origin:
        """Nothing is counted while the process settles."""
        lattice, starts = self._lattice, origin.space.states
        space, chain, width = banded(explore(lattice.untallied, self._probes, starts, box, self._max_states))
        edges = np.zeros(len(space), np.int32)
        edges[space.locate(starts)] = origin.edges
        return _Origin(space, edges, origin.anchor, chain, width)

    def _course(
        self, origin: _Origin, times: np.ndarray, rows: np.ndarray, hints: np.ndarray
    ) -> tuple[np.ndarray, list[Step]]:
        """A step for each row of one run."""
        lattice, is_tally = self._lattice, self._lattice.is_tally
        ahead, goals = hints.copy(), self._reader.goals(rows)
        for row in reversed(range(len(rows) - 1)):
            ahead[row] = np.where(np.isnan(hints[row]) & ~is_tally, ahead[row + 1], hints[row])
        anchor, states, alive = origin.anchor, origin.space.states, _settled(origin)
        is_truncated, links, steps = bool(_cut_at(origin)), [], []
        for row, duration in enumerate(np.diff(times, prepend=0)):
            box = anchor.hull(Box(ahead[row], ahead[row])).widened(lattice, self._growth)
            useful = self._reader.leading_to(goals[row])
            alive = alive & useful(states)
            if duration > 0:
                window = self._explore(states[alive], box, useful, goals[row])
            else:
                alive &= self._reader.compatible(states, rows[row])
                window = at_rest(lattice, distinct(states[alive]))
            links.append(self._link(states, alive, window, box))
            is_truncated |= bool(window.cut_entries) or DROPPED in links[-1]
            steps.append(Step(self._stored(window), duration, times[row], row, STAY, is_truncated))

            states, alive = (
                np.where(is_tally, 0, window.states),
                self._reader.compatible(window.states, rows[row]),
            )
            known = np.where(is_tally, 0, hints[row])
            if alive.any():
                known = np.where(np.ptp(states[alive], axis=0) == 0, states[alive][0], known)
            anchor = Box(*(np.where(np.isnan(known), end, known) for end in anchor))
        for row, link in enumerate(links[1:]):
            steps[row] = steps[row]._replace(
                link=self._links.setdefault(link.tobytes(), (len(self._links), link))[0]
            )
        return links[0], steps

    def _cells(
        self, origin: _Origin, times: np.ndarray, rows: np.ndarray, hints: np.ndarray
    ) -> tuple[np.ndarray, list[Step]]:
        """A step for each time at which cells were seen, all in one window."""
        lattice, states, alive = self._lattice, origin.space.states, _settled(origin)
        times, box = np.unique(times), origin.anchor.widened(lattice, self._growth)
        durations = np.diff(times, prepend=0) * (lattice.is_tally.any() or not lattice.network.stationary)
        blank = np.full(rows.shape[1], np.nan)
        if durations.any():
            window = self._explore(states[alive], box, self._reader.leading_to(blank), blank)
        else:
            window = at_rest(lattice, states[alive])
        index, is_truncated = self._stored(window), bool(_cut_at(origin) | window.cut_entries)
        steps = [
            Step(index, *timing, NO_ROW, STAY, is_truncated) for timing in zip(durations, times, strict=True)
        ]
        return self._link(states, alive, window, box), steps

    def _explore(self, starts: np.ndarray, box: Box, useful: Callable, goal: np.ndarray) -> Space:
        key = b"".join([self._setting, np.array(box).tobytes(), goal.tobytes(), starts.tobytes()])
        if key not in self._explored:
            self._explored[key] = explore(self._lattice, self._probes, starts, box, self._max_states, useful)
        return self._explored[key]

    def _link(self, states: np.ndarray, alive: np.ndarray, window: Space, box: Box) -> np.ndarray:
        places = window.locate(states)
        self._cut_entries |= box.crossed(states[alive & (places < 0)], axis=None)
        return np.where(alive, np.where(places < 0, DROPPED, places), USELESS)

    def _stored(self, window: Space) -> int:
        self._widest, self._cut_entries = (
            max(self._widest, len(window)),
            self._cut_entries | window.cut_entries,
        )
        key = window.states.tobytes() + window.cuts.tobytes()
        index, _ = self._windows.setdefault(key, (len(self._windows), window))
        n_reactions, n_entries = self._lattice.changes.shape
        if len(self._windows) * self._widest * (n_entries + 2 * n_reactions) > _MAX_TABLE_ENTRIES:
            refuse_size(f"up to {self._widest:,} states for each of {len(self._windows):,} rows or more")
        return index

    def _packed(self, origin: np.ndarray, first_links: list[np.ndarray], schedules: list[list[Step]]) -> Plan:
        windows = [window for _, window in self._windows.values()]
        origins = [each for _, each in self._origins.values()]
        n_steps, counts = np.array(list(map(len, schedules))), np.array(list(map(len, windows)))
        n, n_origin = self._widest, max(1, *(len(each.space) for each in origins))
        sizes = _sizes(counts[[step.window for steps in schedules for step in steps]].clip(min=1))
        idle = [
            [steps[-1]._replace(duration=0.0, row=NO_ROW)] * (n_steps.max() - len(steps))
            for steps in schedules
        ]
        steps = [zip(*own, *padding, strict=True) for own, padding in zip(schedules, idle, strict=True)]
        links = _stacked([link for _, link in self._links.values()], n, USELESS)
        links[STAY] = np.arange(n)
        return Plan(
            windows=Windows(
                states=_states(windows, n),
                sources=_stacked([window.sources for window in windows], n, -1),
                cuts=_stacked([window.cuts for window in windows], n, OFF),
                n_states=counts,
                size=np.searchsorted(sizes, counts),
            ),
            links=links,
            origins=Origins(
                states=_states([each.space for each in origins], n_origin),
                edges=_stacked([each.edges for each in origins], n_origin, 0),
                n_states=np.array([len(each.space) for each in origins]),
                chain=_chains(origins, n_origin) if self._lattice.network.stationary else None,
            ),
            origin=origin,
            first_links=_stacked(first_links, n_origin, USELESS),
            steps=Step(*map(np.array, zip(*steps, strict=True))),
            n_steps=n_steps,
            sizes=sizes,
            width=max(each.width for each in origins),
            cut_entries=self._cut_entries,
        )


def _settled(origin: _Origin) -> np.ndarray:
    """Which of the origin's states can hold mass at time 0."""
    return np.ones(len(origin.space), bool) if origin.chain is None else np.asarray(origin.chain.classes) >= 0


def _cut_at(origin: _Origin) -> int:
    return origin.space.cut_entries | int(np.bitwise_or.reduce(origin.edges))


def _sizes(counts: np.ndarray) -> tuple[int, ...]:
    """A few loop lengths that spare small windows the padding of large ones. Each costs a compilation."""
    options = np.unique(np.quantile(counts, np.linspace(0, 1, 9), method="higher")).tolist()

    def cost(sizes: tuple[int, ...]) -> float:
        # A loop's overhead is that of some hundred states.
        return (np.array(sizes)[np.searchsorted(sizes, counts)] + 100).sum() * 1.15 ** len(sizes)

    smaller = (itertools.combinations(options[:-1], n) for n in range(_MOST_SIZES))
    return min(((*sizes, options[-1]) for sizes in itertools.chain(*smaller)), key=cost)


def _stacked(arrays: Sequence[Any], n: int, fill: int) -> np.ndarray:
    table = np.full((len(arrays), *arrays[0].shape[:-1], n), fill, np.int32)
    for padded, array in zip(table, arrays, strict=True):
        padded[..., : array.shape[-1]] = array
    return table


def _states(spaces: Sequence[Space], n: int) -> np.ndarray:
    """Padded with repeats, so that laws and measures see only states that are real."""
    return np.stack([np.resize(space.states, (n, space.states.shape[1])) for space in spaces]).astype(float)


def _chains(origins: Sequence[_Origin], n: int) -> Chain:
    classes = np.tile(np.arange(n), (len(origins), 1))
    for padded, origin in zip(classes, origins, strict=True):
        padded[: len(origin.space)] = origin.chain.classes if origin.chain else ()
    return Chain(
        targets=_stacked([origin.space.targets for origin in origins], n, -1),
        cuts=_stacked([origin.space.cuts for origin in origins], n, OFF),
        classes=classes,
        is_certain=np.array([origin.chain.is_certain if origin.chain else True for origin in origins]),
    )
