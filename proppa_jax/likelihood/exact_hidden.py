"""Draws of the hidden states: filter forward, then sample backward."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from proppa_jax.errors import ProppaError
from proppa_jax.likelihood.exact_filter import Belief, Filter, pick
from proppa_jax.likelihood.exact_plan import NO_ROW, STAY, Plan, Step, earlier
from proppa_jax.master_equation import logs
from proppa_jax.master_equation.uniformisation import LEAST_PLAIN_LOG


def with_stops(plan: Plan, times: np.ndarray) -> tuple[Step, np.ndarray]:
    """The plan's steps with one more for each of `times` (series, time), and where those stand among them."""
    steps, n_steps = plan.steps, plan.steps.time.shape[1]
    if (
        times.ndim != 2
        or len(times) != len(steps.time)
        or not ((times >= 0) & (times <= steps.time[:, -1:])).all()
    ):
        raise ProppaError("Hidden states need a list of times for each series, from 0 to its last row.")
    within = np.stack([np.searchsorted(*pair) for pair in zip(steps.time, times, strict=True)])
    stops = Step(*(np.take_along_axis(table, within, axis=1) for table in steps))
    stops = stops._replace(time=times, row=np.full_like(within, NO_ROW), link=np.full_like(within, STAY))
    both = Step(*map(np.hstack, zip(stops, steps, strict=True)))
    # The sort is stable, so a stop comes before the rows that share its time.
    order = np.argsort(both.time, axis=1, kind="stable")
    merged = Step(*(np.take_along_axis(table, order, axis=1) for table in both))
    merged = merged._replace(duration=np.diff(merged.time, axis=1, prepend=0), since=earlier(merged.time))
    return merged, np.argsort(order, axis=1)[:, :-n_steps]


def draw_states(
    walk: Filter, key: jax.Array, steps: Step, rows: jax.Array, is_tally: np.ndarray
) -> jax.Array:
    """One series' state at the end of each step, with firings counted from time 0."""
    links = walk.plan.links

    def forward(belief: Belief, step: Step) -> tuple:
        filtered, _ = walk.update(belief, step, rows)
        return walk.follow(filtered, pick(links, step.link)), (filtered.lower, belief.lower)

    def backward(later: jax.Array, inputs: tuple) -> tuple:
        """`later` is the log probability, from each state of the next window, of what has been drawn."""
        key, step, filtered, begun = inputs
        window, link = walk.window(step), pick(links, step.link)
        drawn = jax.random.categorical(key, filtered + jnp.where(link >= 0, later[link], -jnp.inf))
        later, ended = walk.look_back(
            jnp.where(jnp.arange(len(later)) == drawn, 0.0, -jnp.inf),
            step,
            lambda ahead: logs.log_sum(begun + ahead) > LEAST_PLAIN_LOG,
        )
        return later, (window.states[drawn], ended)

    laws: tuple[jax.Array, jax.Array] = lax.scan(forward, walk.start(), steps)[1]
    inputs = (jax.random.split(key, len(steps.time)), steps, *laws)
    draws: tuple[jax.Array, jax.Array] = lax.scan(backward, jnp.zeros(links.shape[1]), inputs, reverse=True)[
        1
    ]
    states, ended = draws
    # Each row restarts the tallies, except a series' last, whose link leaves the states as they are.
    restarted = states * is_tally * (steps.link != STAY)[:, None]
    return jnp.where(ended.all(), states + jnp.cumsum(restarted, axis=0) - restarted, jnp.nan)
