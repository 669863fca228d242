"""A NumPyro program as an ABC problem: its continuous latent sites are the parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger, prng_key

from proppa_jax.errors import ProppaError
from proppa_jax.simulation.generator import key_of, scramble
from proppa_jax.simulation.rule import Ending

_PROBE_SEEDS = np.arange(1, 9, dtype=np.uint64)


class _Run(Messenger):
    """One forward run that simulates the observed sites. Parameters come from `free`, or else the prior."""

    def __init__(self, free: Mapping[str, jax.Array] | None, max_events: Any) -> None:
        super().__init__()
        self._given, self._max_events = free, max_events
        self.free: dict[str, jax.Array] = {}  # each parameter, unconstrained
        self.values: dict[str, jax.Array] = {}  # parameters and deterministic sites
        self.data: dict[str, jax.Array] = {}
        self.simulated: dict[str, jax.Array] = {}
        self.log_prior = jnp.zeros(())
        self.endings = [Ending.of_no_events()]

    def process_message(self, site: dict[str, Any]) -> None:
        if site["type"] == "deterministic":
            self.values[site["name"]] = jnp.asarray(site["value"])
        if site["type"] != "sample":
            return
        name, fn = site["name"], site["fn"]
        base, shown = _unwrapped(fn)
        if isinstance(base, dist.Unit):
            raise ProppaError(f"ABC only simulates, so it cannot honour the factor '{name}'.")
        key, shape = site["kwargs"]["rng_key"], fn.shape(site["kwargs"]["sample_shape"])
        if key is None:  # an observed site is given none
            key = prng_key()
        if site["is_observed"]:
            shape = np.broadcast_shapes(shape, jnp.shape(site["value"]))
            self.data[name] = jnp.where(shown, jnp.broadcast_to(site["value"], shape), jnp.nan)
            site["value"] = self.simulated[name] = self._draw(fn, base, key, shape)
        elif hasattr(base, "simulate"):
            site["value"] = self._draw(fn, base, key, shape)
        else:
            site["value"] = self.values[name] = self._parameter(name, fn, key, shape)

    def _draw(self, fn: Any, base: Any, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if not hasattr(base, "simulate"):
            return fn.expand(shape[: len(shape) - fn.event_dim]).sample(key)
        value, ending = base.simulate(key, shape[:-2], self._max_events)
        self.endings.append(ending)
        return value

    def _parameter(self, name: str, fn: Any, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if fn.support.is_discrete:
            raise ProppaError(f"ABC on a program infers continuous sites, and '{name}' is discrete.")
        transform = biject_to(fn.support)
        free = self._given[name] if self._given else transform.inv(self._draw(fn, None, key, shape))
        self.free[name], value = free, transform(free)
        self.log_prior += fn.log_prob(value).sum() + transform.log_abs_det_jacobian(free, value).sum()
        return value


def _unwrapped(fn: Any) -> tuple[Any, Any]:
    """The distribution inside any plates and masks, and where the masks let it count."""
    shown: Any = True
    while isinstance(fn, dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            shown &= jnp.reshape(fn._mask, jnp.shape(fn._mask) + (1,) * fn.event_dim)
        fn = fn.base_dist
    return fn, shown


class ProgramSpace:
    """A `Space` whose points are unconstrained already, since a site's support may depend on another."""

    def __init__(self, program: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._program, self._arguments = program, arguments
        free, self.data = jax.jit(self._sites)(_PROBE_SEEDS[0])
        if not free or not self.data:
            raise ProppaError("The program needs a latent site to infer, and a site with obs= to compare.")
        example, self._unravel = ravel_pytree(free)
        self.latent = list(free)
        self.size, self.continuous = len(example), np.arange(len(example))
        # What differs between two runs at one point follows a simulated path.
        probe = jax.jit(jax.vmap(self._determined, in_axes=(0, None)))(_PROBE_SEEDS, example)
        priors, values = jax.tree.map(np.asarray, probe)
        if np.ptp(priors) > 0:
            raise ProppaError("A prior in the program reads a simulated value, so ABC cannot weigh it.")
        self.reported = [name for name, value in values.items() if (value == value[0]).all()]

    def run(self, seed: Any, point: jax.Array | None = None, max_events: Any = -1) -> _Run:
        """With the default budget, no path is simulated."""
        run = _Run(None if point is None else self._unravel(point), max_events)
        with run, handlers.seed(rng_seed=key_of(scramble(seed))):
            self._program(*self._arguments)
        return run

    def named(self, point: jax.Array) -> dict[str, jax.Array]:
        return {"point": point}

    def draw(self, seed: jax.Array) -> jax.Array:
        return ravel_pytree(self.run(seed).free)[0]

    def position(self, point: jax.Array) -> jax.Array:
        return point

    def moved(self, point: jax.Array, position: jax.Array) -> jax.Array:
        return position

    def log_prior(self, point: jax.Array) -> jax.Array:
        return self.run(_PROBE_SEEDS[0], point).log_prior

    def log_jacobian(self, position: jax.Array) -> jax.Array:
        return jnp.zeros(())

    def sites(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """The value of each reported site, for points with axes (chain, draw, entry)."""

        def reported(point: jax.Array) -> list[jax.Array]:
            values = self.run(_PROBE_SEEDS[0], point).values
            return [values[name] for name in self.reported]

        return dict(
            zip(self.reported, map(np.asarray, jax.jit(jax.vmap(jax.vmap(reported)))(points)), strict=True)
        )

    def _sites(self, seed: jax.Array) -> tuple[Any, Any]:
        run = self.run(seed)
        return run.free, run.data

    def _determined(self, seed: jax.Array, point: jax.Array) -> tuple[jax.Array, Any]:
        run = self.run(seed, point, 10**6)
        return run.log_prior, run.values


class ProgramComparison:
    """By default, the sum of Euclidean distances along the last axis of each observed site.

    The user's functions receive the observed array, or a dict of them if there are several.
    """

    executor = "program"

    def __init__(
        self,
        space: ProgramSpace,
        summary: Callable[[Any], Any] | None,
        distance: Callable[[Any, Any], Any] | None,
    ) -> None:
        self._space, self._summary, self._distance = space, summary or (lambda data: data), distance
        self._target = self._summarised(space.data)
        self.n_scales = 0 if distance else sum(part.shape[1] for part in _tables(self._target))
        self.bytes_per_trial = 64 * (space.size + sum(np.size(data) for data in space.data.values()))

    def distance(
        self, seed: jax.Array, params: Any, max_events: jax.Array, threshold: jax.Array, weights: jax.Array
    ) -> tuple[Any, Ending]:
        summary, ending = self._simulate(seed, params, max_events)
        if self._distance:
            return jnp.reshape(self._distance(summary, self._target), ()), ending
        parts = self._residuals(summary)
        shares = jnp.split(weights, np.cumsum([part.shape[1] for part in parts])[:-1])
        return sum(jnp.linalg.norm(p * w, axis=1).sum() for p, w in zip(parts, shares, strict=True)), ending

    def deviations(self, seed: jax.Array, params: Any, max_events: jax.Array) -> jax.Array:
        parts = self._residuals(self._simulate(seed, params, max_events)[0])
        return jnp.concatenate([jnp.abs(part).mean(axis=0) for part in parts])

    def _simulate(self, seed: jax.Array, params: Any, max_events: jax.Array) -> tuple[Any, Ending]:
        run = self._space.run(seed, params["point"], max_events)
        masked = {name: jnp.where(jnp.isnan(run.data[name]), jnp.nan, y) for name, y in run.simulated.items()}
        status, n_events = (jnp.stack([jnp.max(end[field]) for end in run.endings]).max() for field in (0, 1))
        return self._summarised(masked), Ending(status, n_events, jnp.int32(-1))

    def _summarised(self, sites: Mapping[str, jax.Array]) -> Any:
        return self._summary(next(iter(sites.values())) if len(sites) == 1 else dict(sites))

    def _residuals(self, summary: Any) -> list[jax.Array]:
        pairs = zip(_tables(summary), _tables(self._target), strict=True)
        return [jnp.where(jnp.isfinite(target), value - target, 0.0) for value, target in pairs]


def _tables(tree: Any) -> list[jax.Array]:
    """Each array with axes (row, column)."""
    arrays = (jnp.atleast_1d(leaf).astype(jnp.float64) for leaf in jax.tree.leaves(tree))
    return [array.reshape(-1, array.shape[-1]) for array in arrays]
