"""The arguments of `Model(...)` as statements, so that Python and text share one builder."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpyro.distributions import Distribution

from proppa_jax.errors import ProppaError, suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.configuration import Configuration
from proppa_jax.formats.description import Description, is_stationary
from proppa_jax.formats.inputs import given_table
from proppa_jax.formats.parser import parse_equation, parse_statements, parse_value
from proppa_jax.formats.source import Place, Source, source_of
from proppa_jax.formats.syntax import Role
from proppa_jax.network.priors import adopted

_NAME = re.compile(r"[^\W\d]\w*(:\w+)*(\.[^\W\d]\w*)*(@[^\W\d]\w*)?")
_EXAMPLES = {
    "reactions": '{"decay": ("X -> ", "k * X")}',
    "initial": '{"X": 10}',
    "parameters": '{"k": 0.5}',
    "observables": '{"Total": "A + B"}',
    "measures": '{"y": "Gaussian(X, 1)"}',
    "inputs": '{"u": ([0, 10], [1.5, 3])}',
    "bounds": '{"X": (0, 100)}',
}


def describe(obs_noise: Any, start: Any, events: Any, **arguments: Any) -> Description:
    """`arguments` holds the mappings that `Model` takes."""
    reactions, initial, parameters, observables, measures, inputs, bounds = (
        _entries(argument, arguments[argument]) for argument in _EXAMPLES
    )
    known = [name for entries in (reactions, initial, parameters, observables, inputs) for name in entries]
    statements = [
        *_reactions_and_species(reactions, initial, known),
        *(syntax.Definition(at, name, _value(value, at, known)) for name, (at, value) in parameters.items()),
        *(
            syntax.Definition(at, name, _value(value, at, known), observable=True)
            for name, (at, value) in observables.items()
        ),
        *(
            syntax.Measurement(
                at, tuple(syntax.Name(at, name) for name in _names(key)), _value(noise, at, known)
            )
            for key, (at, noise) in measures.items()
        ),
        *(syntax.Definition(at, name, _table(name, rows, at)) for name, (at, rows) in inputs.items()),
        *(_bounds(name, ends, at, known) for name, (at, ends) in bounds.items()),
        *_events(events, known),
    ]
    stationary = is_stationary(start, _place("start"))
    empty = Description(_place("Model"), Path.cwd(), stationary=stationary, configuration=_noise(obs_noise))
    return empty.with_statements(statements)


def _place(name: str) -> Place:
    return Place(Source(name, ""))


def _names(key: Any) -> tuple:
    return key if isinstance(key, tuple) and key else (key,)


def _entries(argument: str, given: Any) -> dict[Any, tuple[Place, Any]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ProppaError(
            f"{argument} must be a mapping such as {_EXAMPLES[argument]}, not {type(given).__name__}. "
            "For a file use load(path), and for model text parse(text)."
        )
    for key in given:
        for name in _names(key) if argument == "measures" else [key]:
            if not isinstance(name, str) or not _NAME.fullmatch(name):
                raise ProppaError(
                    f"{name!r} in {argument} is not a name. Use a letter, then letters, digits or '_'."
                )
    return {key: (_place(f"{argument}[{key!r}]"), value) for key, value in given.items()}


def _scalar(value: Any) -> float | None:
    try:
        return float(value) if np.ndim(value) == 0 and not np.iscomplexobj(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _value(value: Any, place: Place, known: Collection[str]) -> syntax.Node:
    if isinstance(value, str):
        return parse_value(source_of(place.source.name, value), known)
    if isinstance(value, Distribution):
        try:
            return syntax.Given(place, adopted(value))
        except ProppaError as error:
            raise place.error(str(error)) from None
    number = _scalar(value)
    if number is None:
        raise place.error(
            f"Expected one number, a NumPyro distribution or expression text, not {type(value).__name__}. "
            "Arrays and traced values go in the params of a simulation."
        )
    return syntax.Number(place, number)


def _table(name: str, given: Any, place: Place) -> syntax.Table:
    parts = list(given) if isinstance(given, list | tuple) else [given]
    kind = parts.pop() if parts and isinstance(parts[-1], str) else "linear"
    if len(parts) == 1 and isinstance(parts[0], pd.Series):
        parts = [parts[0].index, parts[0]]
    if len(parts) != 2:
        raise place.error(
            'Expected (times, values) or a pandas Series, with "step" last to hold each value, '
            f"not this {type(given).__name__}."
        )
    return given_table(place, name, parts[0], parts[1], kind)


def _bounds(name: str, given: Any, place: Place, known: Collection[str]) -> syntax.Bounds:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise place.error(f"Expected the least and the most, such as (0, 100) or (1, None), not {given!r}.")
    lower, upper = given[0], None if _scalar(given[1]) == math.inf else given[1]
    return syntax.Bounds(
        place, name, *(end if end is None else _value(end, place, known) for end in (lower, upper))
    )


def _events(given: Any, known: Collection[str]) -> Iterator[syntax.Node]:
    texts = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise ProppaError(f'events must be a list of statements such as ["at 5 : X = 0"], not {given!r}.')
    for index, text in enumerate(texts):
        for statement in parse_statements(source_of(f"events[{index}]", f"{text}\n;"), known):
            if not isinstance(statement, syntax.Event):
                raise statement.place.error("An event has the form 'at 5 : X = 0' or 'when X > 30 : X = 0'.")
            yield statement


def _reactions_and_species(
    reactions: Mapping[str, tuple[Place, Any]],
    initial: Mapping[str, tuple[Place, Any]],
    known: Collection[str],
) -> Iterator[syntax.Node]:
    behaviours: dict[str, list[syntax.Behaviour]] = {name: [] for name in initial}
    for name, (place, pair) in reactions.items():
        if (
            not isinstance(pair, Sequence)
            or isinstance(pair, str)
            or len(pair) != 2
            or not isinstance(pair[0], str)
        ):
            raise place.error(f'Expected an equation and a law, such as ("X -> ", "k * X"), not {pair!r}.')
        sides = parse_equation(source_of(place.source.name, pair[0]), known)
        if not any(sides):
            raise place.error("Both sides of this reaction are empty. Name a reactant or a product.")
        for role, side in zip((Role.REACTANT, Role.PRODUCT), sides, strict=True):
            for species, stoichiometry in side:
                if species.name not in initial:
                    raise species.place.error(
                        f"The species '{species.name}' has no initial count. "
                        f"{suggestion(species.name, initial)} Every species needs an entry in initial."
                    )
                behaviours[species.name].append(syntax.Behaviour(species.place, name, role, stoichiometry))
        yield syntax.Law(place, name, _value(pair[1], place, known))
    populations = []
    for name, (place, count) in initial.items():
        yield syntax.Species(place, name, tuple(behaviours[name]))
        populations.append(syntax.Population(place, name, _value(count, place, known)))
    if populations:
        first, *others = populations
        everything = syntax.Cooperation(first.place, first, tuple((None, other) for other in others))
        yield syntax.System(first.place, everything)


def _noise(obs_noise: Any) -> Configuration:
    if obs_noise is None:
        return Configuration()
    variance = _scalar(obs_noise)
    if variance is None or not 0 <= variance < math.inf:
        raise ProppaError(f"obs_noise must be a finite variance, 0 or more, not {obs_noise!r}.")
    return Configuration({"obs_noise": variance})
