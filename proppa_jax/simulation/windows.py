"""Spans of time that are short enough for bounds over them to be of use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

FIRST_SPAN = 1.0


class Window(NamedTuple):
    span: jax.Array
    end: jax.Array
    is_fine: jax.Array  # false only where the window is one tick of the clock
    found: Any


def just_after(time: jax.Array) -> jax.Array:
    """The next float, or near zero a time too short to matter."""
    return time + _tick(time)


def fit_window(start: jax.Array, span: jax.Array, judge: Callable[[jax.Array], tuple[Any, Any]]) -> Window:
    """Halve `span` until it is fine. Given a window's end, `judge` says whether it is, and what it found."""

    def halved(last: Window) -> Window:
        span = jnp.maximum(last.span / 2, _tick(start))
        return Window(span, start + span, *judge(start + span))

    # Starting from a blank keeps one copy of `judge` in the code.
    blank = jax.tree.map(lambda leaf: jnp.zeros((), leaf.dtype), jax.eval_shape(judge, start))
    first = Window(2 * jnp.clip(span, _tick(start), 1e300), start, *blank)
    return lax.while_loop(lambda last: ~last.is_fine & (last.span > _tick(start)), halved, first)


def _tick(time: jax.Array) -> jax.Array:
    """Between 0.6 and 1.2 of the spacing of floats, so that adding it gives the next."""
    return jnp.maximum(jnp.abs(time) * (1.2 * 2.0**-53), 2.0**-200)
