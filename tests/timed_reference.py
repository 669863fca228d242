"""The master equation with events and time, by a dense solve in SciPy. It shares no code with the package."""

import itertools

import numpy as np
from scipy.integrate import solve_ivp


class Dense:
    """On all states below `shape`, with laws that are smooth between the `breaks`.

    A reaction is (change, law of the time and the counts), and an event is (time, map of the counts).
    """

    def __init__(self, shape, reactions, events=(), breaks=()):
        self.shape, self.reactions, self.events, self.breaks = shape, reactions, events, breaks
        self.counts = np.indices(shape).reshape(len(shape), -1)

    def point(self, *state):
        return 1.0 * (state == self.counts.T).all(axis=1)

    def moved(self, mass, landings):
        landings = np.array(np.broadcast_arrays(*landings, mass)[:-1], int)
        inside = ((landings >= 0) & (self.shape > landings.T).T).all(axis=0)
        return np.bincount(np.ravel_multi_index(landings[:, inside], self.shape), mass[inside], len(mass))

    def slope(self, time, law):
        flows = [(change, rate(time, *self.counts) * law) for change, rate in self.reactions]
        return sum(self.moved(flow, (self.counts.T + change).T) - flow for change, flow in flows)

    def advance(self, law, since, until):
        """With the events after `since` and by `until`. A negative `since` includes those at 0."""
        stops = [*self.breaks, *(time for time, _ in self.events)]
        stops = sorted({max(since, 0), until, *(stop for stop in stops if max(since, 0) < stop < until)})
        for start, stop in itertools.pairwise([stops[0], *stops]):
            if stop > start:
                ends = (start + 1e-13, stop - 1e-13)
                law = solve_ivp(
                    lambda time, law, ends=ends: self.slope(np.clip(time, *ends), law),
                    (start, stop),
                    law,
                    "DOP853",
                    rtol=1e-11,
                    atol=1e-16,
                ).y[:, -1]
            for time, change in self.events:
                if time == stop and time > since:
                    law = self.moved(law, change(*self.counts))
        return law

    def log_likelihood(self, law, times, weights, reset=None):
        """`weights` has each row's density in each state, and `reset` maps the counts after a row."""
        total = 0.0
        for since, until, weight in zip([-1, *times], times, weights, strict=False):
            law = self.advance(law, since, until) * weight
            total, law = total + np.log(law.sum()), law / law.sum()
            law = self.moved(law, reset(*self.counts)) if reset else law
        return total
