"""The filter for a model with events, or with laws that read the time. It crosses a step leg by leg."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from proppa_jax.likelihood.exact_filter import Belief, Failure, Filter, first_failure
from proppa_jax.likelihood.exact_plan import DROPPED, UNFORESEEN, Step, Windows
from proppa_jax.master_equation import logs, varying
from proppa_jax.master_equation.events import landed, moving_events
from proppa_jax.master_equation.states import OFF, state_keys
from proppa_jax.master_equation.timing import Leg, LegRates, Timing
from proppa_jax.master_equation.uniformisation import MAX_STEPS, step_limit
from proppa_jax.network import timeline

# Where an event takes a state, beside a place in the window, DROPPED and UNFORESEEN.
_INVALID = -4
# An event may fail for this share of the mass, as X = X - 5 does far in the tail of a large count.
_MOST_INVALID = 1e-12

IsEnough = Callable[[jax.Array], jax.Array]


class TimedFilter(Filter):
    def __init__(self, *arguments: Any, tolerance: float) -> None:
        super().__init__(*arguments)
        self._accuracy = varying.Accuracy(min(tolerance, 1e-6))
        self._moving = moving_events(self._lattice.network)

    def predict(self, belief: Belief, step: Step, is_enough: IsEnough) -> Belief:
        window = self.window(step)
        timing = Timing(self._lattice, self._numbers, window.states)

        def crossed(careful: jax.Array) -> tuple[jax.Array, Belief]:
            def cross(state: tuple) -> tuple:
                belief, leg, n_legs = state
                leg = timing.following(leg, step.time)
                belief = self._fired(self._flowed(belief, window, timing, leg, careful), window, leg)
                return _failing(belief, n_legs > MAX_STEPS, Failure.TOO_MANY_STEPS), leg, n_legs + 1

            first = (belief, timing.up_to(step.since), 0)
            after = lax.while_loop(lambda state: state[0].is_live & ~state[1].is_last, cross, first)[0]
            return after.lower, after

        belief = _failing(belief, jnp.isnan(timing.event_times).any(), Failure.BAD_EVENT)
        return _carefully_if_needed(crossed, belief.lower, belief, is_enough, lambda x: x.failure == 0)[1]

    def look_back(self, later: jax.Array, step: Step, is_enough: IsEnough) -> tuple[jax.Array, jax.Array]:
        window = self.window(step)
        timing = Timing(self._lattice, self._numbers, window.states)

        def leg_at(most: Any) -> tuple[Leg, jax.Array]:
            """Legs are found forwards only, and their number is not known in advance."""
            return lax.while_loop(
                lambda state: ~state[0].is_last & (state[1] < most),
                lambda state: (timing.following(state[0], step.time), state[1] + 1),
                (timing.up_to(step.since), jnp.zeros((), int)),
            )

        n_legs = leg_at(MAX_STEPS)[1]

        def crossed(careful: jax.Array) -> tuple[jax.Array, jax.Array]:
            def cross(n_done: jax.Array, state: tuple) -> tuple:
                law, leg = state[0], leg_at(n_legs - n_done)[0]
                if self._moving:
                    places = self._places(window, leg)
                    law = jnp.where(places >= 0, law[places], -jnp.inf)
                rates = timing.rates(leg)
                if rates.groups:
                    carried = self._carried([law], window, rates, careful=careful, backward=True)
                    return carried.laws[0], state[1] & carried.ended
                law, ended = self._back_at_steady_rates(
                    law, window, rates.shapes, leg.stop - leg.start, lambda _: ~careful
                )
                return law, state[1] & ended

            return lax.fori_loop(0, n_legs, cross, (later, jnp.array(True)))

        return _carefully_if_needed(crossed, later, jnp.array(True), is_enough, lambda ended: ended)

    def follow(self, belief: Belief, link: jax.Array) -> Belief:
        return super().follow(_foreseen(belief, link), link)

    def _numbers_at(self, time: jax.Array) -> dict[str, Any]:
        return super()._numbers_at(time) | timeline.variables_at(self._lattice.network, self._numbers, time)

    def _flowed(self, belief: Belief, window: Windows, timing: Timing, leg: Leg, careful: Any) -> Belief:
        rates = timing.rates(leg)
        if not rates.groups:
            return self._at_steady_rates(
                belief, window, rates.shapes, leg.stop - leg.start, lambda _: ~careful
            )
        laws = [belief.lower] if belief.upper is None else [belief.lower, belief.upper]
        is_held = None if belief.upper is None else self._is_held(window)
        carried = self._carried(
            laws, window, rates, careful=careful, is_held=is_held, is_wanted=belief.is_live
        )
        failure = first_failure(
            (~belief.is_live, belief.failure),
            (carried.is_invalid.any(), Failure.NEGATIVE),
            (carried.is_unforeseen.any(), Failure.OUTSIDE),
            (~carried.ended, Failure.TOO_MANY_STEPS),
        )
        upper = None if belief.upper is None else lax.stop_gradient(carried.laws[1])
        return Belief(carried.laws[0], upper, belief.dropped, failure)

    def _carried(
        self, laws: list[jax.Array], window: Windows, rates: LegRates, is_wanted: Any = True, **options: Any
    ) -> varying.Carried:
        limit = jnp.where(is_wanted, float(step_limit(len(window.states))), 0.0)
        return varying.carry(
            laws, rates, window.sources, window.cuts != OFF, self._accuracy, limit, **options
        )

    def _fired(self, belief: Belief, window: Windows, leg: Leg) -> Belief:
        if not self._moving:
            return belief
        places, n = self._places(window, leg), len(window.states)
        shares = lax.stop_gradient(jnp.exp(logs.divided(belief.lower, logs.log_sum(belief.lower))))

        def moved(law: jax.Array) -> jax.Array:
            return logs.log_sum_by(law, jnp.where(places < 0, n, places), n)

        belief = _failing(belief, shares @ (places == _INVALID) > _MOST_INVALID, Failure.BAD_EVENT)
        return _foreseen(belief, places)._replace(
            lower=moved(belief.lower),
            upper=None if belief.upper is None else moved(belief.upper),
            dropped=belief.dropped + shares @ (places == DROPPED),
        )

    def _places(self, window: Windows, leg: Leg) -> jax.Array:
        """Where each state goes at the end of a leg."""
        numbers = lax.stop_gradient({**self._numbers, **leg.at_event})

        def by(event: Any) -> jax.Array:
            states = landed(self._lattice, event, numbers, window.states, jnp)
            keys = state_keys(jnp.nan_to_num(states))
            found = jnp.minimum(jnp.searchsorted(window.keys, keys), len(window.keys) - 1)
            places = jnp.where(window.keys[found] == keys, window.places[found], UNFORESEEN)
            return jnp.where(jnp.isnan(states).any(axis=-1), _INVALID, places)

        branches = [lambda: jnp.arange(len(window.states), dtype=window.places.dtype)]
        branches += [functools.partial(by, event) for event in self._moving.values()]
        return lax.switch(
            sum((leg.event == place) * (1 + i) for i, place in enumerate(self._moving)), branches
        )


def _failing(belief: Belief, fails: jax.Array, failure: Failure) -> Belief:
    return belief._replace(failure=jnp.where(belief.is_live & fails, jnp.int32(failure), belief.failure))


def _foreseen(belief: Belief, places: jax.Array) -> Belief:
    return _failing(belief, ((places == UNFORESEEN) & (belief.lower > -jnp.inf)).any(), Failure.OUTSIDE)


def _carefully_if_needed(
    crossed: Callable[[jax.Array], tuple[jax.Array, Any]],
    start: jax.Array,
    like: Any,
    is_enough: IsEnough,
    is_sound: Callable[[Any], jax.Array],
) -> tuple[jax.Array, Any]:
    """`crossed(careful)`, again with care if what matters may have underflowed. A loop compiles it once."""
    peak = logs.finite(start.max())

    def attempt(state: tuple) -> tuple:
        careful = state[0]
        law, rest = crossed(careful)
        is_short = is_sound(rest) & jnp.isfinite(start.max()) & ~is_enough(lax.stop_gradient(law - peak))
        return jnp.array(True), ~careful & is_short, law, rest

    return lax.while_loop(lambda state: state[1], attempt, (jnp.array(False), jnp.array(True), start, like))[
        2:
    ]
