"""The parts of a model that SBML cannot hold, as statements for the annotation."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
import sympy
from numpyro.distributions import Distribution

from proppa_jax.formats.sbml.annotation import data_line
from proppa_jax.formats.settings import Settings
from proppa_jax.network import priors
from proppa_jax.network.expressions import Expr, substituted, symbol, tally_name
from proppa_jax.network.functions import Table
from proppa_jax.network.network import Network, Random
from proppa_jax.network.printing import bounds_text, expression_text, input_text, prior_text, random_text


def typical(value: Expr | Random | Distribution, is_count: bool = False) -> Expr:
    """What SBML holds in place of a distribution: its mean, or its median where there is none."""
    if isinstance(value, Random):
        first, second = (*value.arguments, sympy.S.One)[:2]
        centres = {"Binomial": first * second, "Uniform": (first + second) / 2, "Gamma": first / second}
        centres |= {"Exponential": 1 / first, "Beta": first / (first + second)}
        centres |= {
            "LogNormal": sympy.exp(first + second**2 / 2),
            "HalfNormal": first * math.sqrt(2 / math.pi),
        }
        centres |= {"LogUniform": (second - first) / sympy.log(second / first)}
        centre = centres.get(value.family, first)
        return sympy.floor(centre + sympy.S.Half, evaluate=False) if is_count else centre
    if not isinstance(value, Distribution):
        return value
    with jax.enable_x64():
        try:
            number = float(value.mean)
        except (NotImplementedError, ImportError):
            number = math.nan
        if not math.isfinite(number):
            number = float(np.median(value.sample(jax.random.key(0), (1001,))))
    return sympy.Float(round(number) if is_count or value.is_discrete else number)


def reads_tally(network: Network, name: str) -> bool:
    return any(tally_name(reaction.name) in network.sources(name) for reaction in network.counted)


class Extras:
    """`kept` and `dropped` say, in words, what went into the statements and what is lost."""

    def __init__(
        self, network: Network, settings: Settings, folder: Path, renamed: Mapping[str, str]
    ) -> None:
        self._network = network
        self._tallies = {tally_name(old): symbol(tally_name(new)) for old, new in renamed.items()}
        self.dropped = [
            f"the setting '{key}'"
            for key, value in (("n_samples", settings.n_samples), ("eps", settings.eps))
            if value is not None
        ] + ["the 'proposal' settings"] * bool(settings.proposals)
        data = [("observe", settings.data), ("snapshots", settings.snapshots)]
        kinds = {
            "priors": [
                f"{name} = {prior_text(p)};" for name, p in network.priors.items() if self._spelt(name, p)
            ],
            "uncertain initial counts": list(self._starts()),
            "inputs' ranges": [
                f"input {name} = {input_text(type(value))};"
                for name, value in network.definitions.items()
                if isinstance(value, Table)
            ],
            "observables": list(self._observables()),
            "measures": list(self._measures()),
            "bounds": [f"species {name} : {bounds_text(*ends)};" for name, ends in network.bounds.items()],
            "stationary start": ["start(stationary);"] * network.stationary,
            "data files": [data_line(keyword, path, folder) for keyword, paths in data for path in paths],
            "method": [f"infer({settings.method});"] * bool(settings.method),
        }
        self.statements = [statement for statements in kinds.values() for statement in statements]
        self.kept = [kind for kind, statements in kinds.items() if statements]

    def _spelt(self, name: str, prior: Distribution) -> bool:
        if priors.family_and_arguments(priors.untruncated(prior)) is None:
            self.dropped.append(f"the distribution of '{name}', which model text cannot spell")
            return False
        return True

    def _starts(self) -> Iterator[str]:
        for name, start in self._network.initial.items():
            if isinstance(start, Random):
                yield f"{name}[{random_text(start)}]"
            elif isinstance(start, Distribution) and self._spelt(name, start):
                yield f"{name}[{prior_text(start)}]"

    def _observables(self) -> Iterator[str]:
        network = self._network
        for name, value in network.definitions.items():
            if name in network.observables or reads_tally(network, name):
                keyword = "observable " * (name in network.observables) or "species " * (
                    name in network.amounts
                )
                yield f"{keyword}{name} = {expression_text(substituted(value, self._tallies))};"

    def _measures(self) -> Iterator[str]:
        network = self._network
        for measure in network.measures:
            columns = ", ".join(measure.columns)
            arguments = tuple(substituted(argument, self._tallies) for argument in measure.noise.arguments)
            noise = random_text(Random(measure.noise.family, arguments))
            yield f"measure {f'({columns})' if measure.columns[1:] else columns} ~ {noise};"
        # The configuration file stays behind, so its noise becomes measures.
        for column in network.columns if network.obs_noise else ():
            if column not in network.measured:
                yield f"measure {column} ~ Gaussian({column}, sqrt({network.obs_noise!r}));"
