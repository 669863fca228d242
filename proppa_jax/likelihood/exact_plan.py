"""The state spaces of a filter, chosen on the host and packed into tables of one shape.

Each row has a window: the states that the process can pass through on its way there from the row before. A
link carries the mass that is left after a row into the next window. Equal windows and links are stored once.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from proppa_jax.likelihood.exact_points import Points, numbers_at
from proppa_jax.likelihood.exact_rows import RowReader
from proppa_jax.master_equation.events import PASSED, Reach, Reached, moving_events, with_variables
from proppa_jax.master_equation.lattice import Lattice
from proppa_jax.master_equation.starts import start_range, start_states
from proppa_jax.master_equation.states import (
    OFF,
    Box,
    Space,
    Useful,
    at_rest,
    explore,
    refuse_size,
    state_keys,
)
from proppa_jax.master_equation.stationary import Chain, banded
from proppa_jax.network.observations import Observations

# In a link: a state that cannot lead to the next row, one that only the truncation leaves out, and one that
# the events can give only under numbers that the plan does not serve.
USELESS, DROPPED, UNFORESEEN = -1, -2, -3
# The link that leaves every state where it is, and the row of a step that scores nothing.
STAY, NO_ROW = 0, -1

_MAX_TABLE_ENTRIES = 10**8
_MOST_SIZES = 3


class Step(NamedTuple):
    """Time passes in a window, a row is scored, and a link is taken. In a plan, axes are (series, step)."""

    window: Any
    duration: Any
    since: Any  # the time of the step before, or -inf, which comes before the events at 0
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
    # If events set species: the sorted keys of the states that they can give, and their places or DROPPED.
    keys: Any = None
    places: Any = None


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
        self._windows: dict[bytes, tuple[int, Reached]] = {}
        self._links: dict[bytes, tuple[int, np.ndarray]] = {b"stay": (STAY, np.zeros(0, int))}
        self._origins: dict[bytes, tuple[int, _Origin]] = {}
        self._explored: dict[bytes, Reached] = {}
        self._widest, self._cut_entries = 1, 0
        # Of the series in hand: its constants as a key, the numbers that decide which reactions are on,
        # and its events.
        self._setting = b""
        self._probes: Points = {}
        self._reach: Reach

    def plan(self, served: list[Points], typical: Points) -> Plan:
        """Starts come from the `served` points. A reaction is on if it is there or at a `typical` one."""
        network, data = self._lattice.network, self._data
        origins, first_links, schedules = [], [], []
        free = {name for points in served for name in points} - data.constants.keys()
        for series, n_rows in enumerate(data.n_rows):
            constants = {name: values[series] for name, values in data.constants.items()}
            self._setting = np.array(list(constants.values())).tobytes()
            self._probes = with_variables(network, numbers_at(network, [*served, typical], constants))
            points, rows = numbers_at(network, served, constants), self._rows[series, :n_rows]
            self._reach = Reach(self._lattice, points, free)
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
        lattice, starts = self._lattice.at_outset, origin.space.states
        space, chain, width = banded(explore(lattice.untallied, self._probes, starts, box, self._max_states))
        edges = np.zeros(len(space), np.int32)
        edges[space.locate(starts)] = origin.edges
        return _Origin(space, edges, origin.anchor, chain, width)

    def _course(
        self, origin: _Origin, times: np.ndarray, rows: np.ndarray, hints: np.ndarray
    ) -> tuple[np.ndarray, list[Step]]:
        """A step for each row of one run."""
        lattice, is_tally = self._lattice, self._lattice.is_tally
        reach, spans = self._reach, list(zip(earlier(times), times, strict=True))
        events = [reach.within(*span) for span in spans]
        ahead, goals = hints.copy(), self._reader.goals(rows, np.array(list(map(reach.changed, events))))
        for row in reversed(range(len(rows) - 1)):
            ahead[row] = np.where(np.isnan(hints[row]) & ~is_tally, ahead[row + 1], hints[row])
        anchor, states, alive = origin.anchor, origin.space.states, _settled(origin)
        is_truncated, links, steps, levels = bool(_cut_at(origin)), [], [], np.zeros(len(states), int)
        for row, duration in enumerate(np.diff(times, prepend=0)):
            box = reach.around(anchor, events[row]).hull(Box(ahead[row], ahead[row]))
            box, anchor = box.widened(lattice, self._growth), reach.around(anchor, events[row], lasting=True)
            useful = self._reader.leading_to(goals[row])
            is_passed = levels == PASSED
            alive = alive & useful(states) & ~is_passed
            if duration == 0 and not events[row]:
                alive &= self._reader.compatible(states, rows[row])
            reached = self._explore(
                states[alive], levels[alive], events[row], duration > 0, box, useful, goals[row]
            )
            window, levels, outside = reached
            links.append(np.where(is_passed, UNFORESEEN, self._link(states, alive, window, box)))
            is_truncated |= bool(window.cut_entries or len(outside)) or DROPPED in links[-1]
            steps.append(Step(self._stored(reached, box), duration, *spans[row], row, STAY, is_truncated))

            states = np.where(is_tally, 0, window.states)
            alive = self._reader.compatible(window.states, rows[row])
            known = np.where(is_tally, 0, hints[row])
            if len(left := states[alive & (levels != PASSED)]):
                known = np.where(np.ptp(left, axis=0) == 0, left[0], known)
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
        times, events = np.unique(times), self._reach.within(-np.inf, times[-1])
        box = self._reach.around(origin.anchor, events).widened(lattice, self._growth)
        changes = lattice.is_tally.any() or lattice.is_timed or not lattice.network.stationary
        durations, blank = np.diff(times, prepend=0) * changes, np.full(rows.shape[1], np.nan)
        levels, useful = np.zeros(alive.sum(), int), self._reader.leading_to(blank)
        reached = self._explore(states[alive], levels, events, bool(durations.any()), box, useful, blank)
        window, index = reached.space, self._stored(reached, box)
        is_truncated = bool(_cut_at(origin) or window.cut_entries or len(reached.outside))
        timings = zip(durations, earlier(times), times, strict=True)
        steps = [Step(index, *timing, NO_ROW, STAY, is_truncated) for timing in timings]
        return self._link(states, alive, window, box), steps

    def _explore(
        self,
        starts: np.ndarray,
        levels: np.ndarray,
        events: tuple[int, ...],
        takes_time: bool,
        box: Box,
        useful: Useful,
        goal: np.ndarray,
    ) -> Reached:
        parts = (box, goal, [takes_time, len(events), *events], levels, starts)
        key = b"".join([self._setting, *(np.array(part).tobytes() for part in parts)])
        if key not in self._explored:
            probes = self._probes if takes_time else None
            self._explored[key] = self._reach.explore(
                probes, starts, levels, events, box, self._max_states, useful
            )
        return self._explored[key]

    def _link(self, states: np.ndarray, alive: np.ndarray, window: Space, box: Box) -> np.ndarray:
        places = window.locate(states)
        self._cut_entries |= box.crossed(states[alive & (places < 0)], axis=None)
        return np.where(alive, np.where(places < 0, DROPPED, places), USELESS)

    def _stored(self, reached: Reached, box: Box) -> int:
        window, _, outside = reached
        self._widest = max(self._widest, len(window))
        self._cut_entries |= window.cut_entries | box.crossed(outside, axis=None)
        key = window.states.tobytes() + window.cuts.tobytes() + outside.tobytes()
        index, _ = self._windows.setdefault(key, (len(self._windows), reached))
        n_reactions, n_entries = self._lattice.changes.shape
        if len(self._windows) * self._widest * (n_entries + 2 * n_reactions) > _MAX_TABLE_ENTRIES:
            refuse_size(f"up to {self._widest:,} states for each of {len(self._windows):,} rows or more")
        return index

    def _packed(self, origin: np.ndarray, first_links: list[np.ndarray], schedules: list[list[Step]]) -> Plan:
        reached = [each for _, each in self._windows.values()]
        windows = [each.space for each in reached]
        origins = [each for _, each in self._origins.values()]
        n_steps, counts = np.array(list(map(len, schedules))), np.array(list(map(len, windows)))
        n, n_origin = self._widest, max(1, *(len(each.space) for each in origins))
        sizes = _sizes(counts[[step.window for steps in schedules for step in steps]].clip(min=1))
        idle = [
            [steps[-1]._replace(duration=0.0, since=steps[-1].time, row=NO_ROW)]
            * (n_steps.max() - len(steps))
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
                **(_landings(reached) if moving_events(self._lattice.network) else {}),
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


def earlier(times: np.ndarray) -> np.ndarray:
    """The `since` of steps that end at these times."""
    return np.concatenate([np.full_like(times[..., :1], -np.inf), times[..., :-1]], axis=-1)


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


def _landings(windows: Sequence[Reached]) -> dict[str, np.ndarray]:
    n = max(1, *(len(space) + len(outside) for space, _, outside in windows))
    keys, places = (
        np.full((len(windows), n), np.uint64(2**64 - 1)),
        np.full((len(windows), n), DROPPED, np.int32),
    )
    for index, (space, _, outside) in enumerate(windows):
        own = state_keys(np.vstack([space.states, outside]))
        order = np.argsort(own)
        keys[index, : len(own)], places[index, : len(own)] = (
            own[order],
            np.where(order < len(space), order, DROPPED),
        )
    return {"keys": keys, "places": places}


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
