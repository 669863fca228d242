"""Models, from a file, from text or from Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from numpyro.distributions import Distribution

from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats import sbml
from proppa_jax.formats.arguments import describe
from proppa_jax.formats.builder import build
from proppa_jax.formats.description import Description
from proppa_jax.formats.settings import Settings
from proppa_jax.formats.source import Place, Source, source_of
from proppa_jax.network.network import Network
from proppa_jax.network.printing import event_text, expression_text, prior_text, reaction_text

_MOST_LISTED = 12


class Model:
    """A reaction network with its priors, measures and settings. It never changes; `extend` makes another.

    Args:
        reactions: For each name, an equation and its whole propensity: `("S + I -> 2 I", "beta * S * I")`.
        initial: Each species' count, in the order that results use.
        parameters: Constants, priors and definitions. Here and in `initial`, a value is a number,
            a scalar NumPyro distribution or expression text.
        observables: Expressions that data may hold as columns: `{"Total": "A + 2 * B"}`.
        measures: The noise on a column, or on a tuple of them: `{"prey": "Gaussian(X, s)"}`.
        obs_noise: The variance of Gaussian noise on every column that has no measure.
        start: With "stationary", time 0 finds the process in the law that the initial state settles to.
        events: Statements such as `["at 5 : k = k / 2", "when X > 30 : X = 0"]`.
        inputs: Tables over time, each `(times, values)` or a pandas Series indexed by time. They are
            interpolated linearly; `(times, values, "step")` or `(series, "step")` holds each value instead.
        bounds: The least and the most of a species: `{"X": (0, 100)}`.
    """

    network: Network
    settings: Settings
    _description: Description
    _notices: tuple[str, ...]

    def __init__(
        self,
        reactions: Mapping[str, tuple[str, Any]] | None = None,
        initial: Mapping[str, Any] | None = None,
        parameters: Mapping[str, Any] | None = None,
        observables: Mapping[str, str] | None = None,
        measures: Mapping[Any, str] | None = None,
        obs_noise: float | None = None,
        start: str = "initial",
        events: Sequence[str] | None = None,
        inputs: Mapping[str, Any] | None = None,
        bounds: Mapping[str, tuple[Any, Any]] | None = None,
    ) -> None:
        description = describe(
            obs_noise,
            start,
            reactions=reactions,
            initial=initial,
            parameters=parameters,
            observables=observables,
            measures=measures,
            events=events,
            inputs=inputs,
            bounds=bounds,
        )
        self._build(description, ())

    def _build(self, description: Description, already_told: tuple[str, ...]) -> None:
        built = build(description)
        vars(self).update(
            network=built.network,
            settings=description.settings(built.network.priors),
            _description=description,
            _notices=built.notices,
        )
        for notice in built.notices:
            if notice not in already_told:
                notify(notice)

    @property
    def species(self) -> tuple[str, ...]:
        return self.network.amounts

    @property
    def columns(self) -> tuple[str, ...]:
        """What data can hold: measures, observables, then species."""
        return self.network.columns

    @property
    def priors(self) -> dict[str, Distribution]:
        """The uncertain parameters, in the order of their declaration."""
        return dict(self.network.priors)

    @property
    def constants(self) -> dict[str, float]:
        """The definitions that are plain numbers."""
        return dict(self.network.constants)

    def extend(self, text: str) -> "Model":
        """A new model with these statements too. Each replaces its namesake; data files add up."""
        return _model(self._description.with_text(_text_source("extend", text)), self._notices)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("A Model never changes. Use extend() to make another.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple:
        # SymPy multiplies expressions out as it unpickles them, so the statements travel instead.
        return _model, (self._description, self._notices)

    def __repr__(self) -> str:
        network = self.network
        sections = {
            "species": list(network.amounts),
            "reactions": [
                f"{reaction.name}: {reaction_text(reaction)} at {expression_text(reaction.law)}"
                for reaction in network.reactions
            ],
            "priors": [f"{name} = {prior_text(prior)}" for name, prior in network.priors.items()],
            "constants": [f"{name} = {value:g}" for name, value in network.constants.items()],
            "events": [event_text(event) for event in network.events],
            "inputs": [table.label for table in network.inputs],
            "observables": list(network.observables),
            "measures": list(network.measured),
            "start": ["stationary"] if network.stationary else [],
        }
        lines = ["Model"]
        for title, entries in sections.items():
            hidden = len(entries) - _MOST_LISTED
            shown = [*entries[:_MOST_LISTED], f"and {hidden} more"] if hidden > 0 else entries
            separator = "\n" + " " * 15 if title in ("reactions", "priors", "events") else ", "
            lines += [f"  {title:<13}{separator.join(shown)}"] if shown else []
        return "\n".join(lines)


def load(path: str | os.PathLike[str], *, molecules_per_unit: float | None = None) -> Model:
    """The model in a ProPPA, Bio-PEPA or SBML file. The paths that it names start in its folder.

    Args:
        molecules_per_unit: How many molecules an SBML file's unit of substance holds. Amounts and laws are
            rescaled to counts, which jump methods need.
    """
    if isinstance(path, str) and ("\n" in path or "kineticLawOf " in path):
        raise ProppaError("load takes the path of a model file. For the text of a model, use parse.")
    file = model_file(path, "load")
    return _model(_blank(str(file), file.absolute().parent).with_file(file, molecules_per_unit))


def model_file(path: str | os.PathLike[str], function: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ProppaError(f"{function} takes the path of a model file, not {type(path).__name__}.")
    return Path(os.path.expanduser(path))


def parse(text: str) -> Model:
    """The model in a string. The paths that it names start in the current folder."""
    source = _text_source("parse", text)
    if text.endswith((".proppa", ".biopepa", *sbml.EXTENSIONS)) and len(text.split()) == 1:
        raise ProppaError(f"parse takes the text of a model. For a file, use load({text!r}).")
    return _model(_blank(source.name, Path.cwd()).with_text(source))


def _text_source(function: str, text: str) -> Source:
    if not isinstance(text, str):
        raise ProppaError(f"{function} takes model text, not {type(text).__name__}. For a file, use load.")
    return source_of(f"<{function}>", text)


def _blank(name: str, folder: Path) -> Description:
    return Description(Place(Source(name, "")), folder)


def _model(description: Description, already_told: tuple[str, ...] = ()) -> Model:
    model = Model.__new__(Model)
    model._build(description, already_told)
    return model
