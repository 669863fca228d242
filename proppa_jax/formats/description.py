"""A model's statements, sorted by kind. Later text replaces its namesakes."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import TypeVar

from proppa_jax.errors import ProppaError, suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.configuration import Configuration, parse_configuration
from proppa_jax.formats.inputs import read_table
from proppa_jax.formats.parser import parse_imports, parse_statements
from proppa_jax.formats.settings import Settings
from proppa_jax.formats.source import Place, Source, read_source, source_of

_ABC_METHODS = ("abc", "abc-smc", "abc-rejection", "abc-mcmc", "abc_enhanced", "enhanced_abc")
_NOISE_FREE_METHODS = ("direct", "roulette-mh", *_ABC_METHODS)
_NOISY_METHODS = ("fluid", "ode")
METHODS = (
    *("auto", "exact", "lna", "normal", "pmmh", "gibbs", "roulettegibbs"),
    *_NOISY_METHODS,
    *_NOISE_FREE_METHODS,
)
_STARTS = ("initial", "stationary")

_Named = TypeVar(
    "_Named",
    bound=syntax.Definition | syntax.Species | syntax.Law | syntax.Part | syntax.Bounds | syntax.Location,
)
_Statement = TypeVar("_Statement")


@dataclass(frozen=True)
class _Reading:
    """The files that one text has drawn in."""

    # Those that are being read, from the outermost.
    chain: tuple[Path, ...] = ()
    # Each with its molecules per unit. One that two imports share is read once, or its events would double.
    seen: dict[Path, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Description:
    # Where the model as a whole comes from, and the folder that its paths start in.
    origin: Place
    folder: Path
    names: Mapping[str, syntax.Definition | syntax.Species] = field(default_factory=dict)
    laws: Mapping[str, syntax.Law] = field(default_factory=dict)
    parts: Mapping[str, syntax.Part] = field(default_factory=dict)
    # One for each text that had an initial state, oldest first.
    systems: tuple[syntax.System, ...] = ()
    measures: tuple[syntax.Measurement, ...] = ()
    events: tuple[syntax.Event, ...] = ()
    bounds: Mapping[str, syntax.Bounds] = field(default_factory=dict)
    locations: Mapping[str, syntax.Location] = field(default_factory=dict)
    # The names that each species has in its locations, once `located` has given them.
    copies: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    deterministic: str | None = None
    data: tuple[Path, ...] = ()
    snapshots: tuple[Path, ...] = ()
    stationary: bool = False
    method: str | None = None
    configuration: Configuration = field(default_factory=Configuration)

    @property
    def species(self) -> dict[str, syntax.Species]:
        return {name: entry for name, entry in self.names.items() if isinstance(entry, syntax.Species)}

    @property
    def definitions(self) -> dict[str, syntax.Definition]:
        return {name: entry for name, entry in self.names.items() if isinstance(entry, syntax.Definition)}

    def with_text(self, source: Source) -> "Description":
        return self._with_text(source, _Reading())

    def with_file(self, path: Path, molecules_per_unit: float | None = None) -> "Description":
        """With a ProPPA, Bio-PEPA or SBML file's statements too. Its paths start in its folder."""
        return self._with_source(_model_source(path, molecules_per_unit), path, _Reading())

    @property
    def known(self) -> list[str]:
        return [*self.names, *self.laws, *self.parts]

    def _with_source(self, source: Source, path: Path, reading: _Reading) -> "Description":
        inside = replace(self, folder=path.absolute().parent)
        deeper = replace(reading, chain=(*reading.chain, path.resolve()))
        return replace(inside._with_text(source, deeper), folder=self.folder)

    def _with_text(self, source: Source, reading: _Reading) -> "Description":
        base = self
        for line in parse_imports(source):
            base = base._with_import(line, reading)
        return base.with_statements(parse_statements(source, base.known))

    def _with_import(self, line: syntax.Directive, reading: _Reading) -> "Description":
        path, scale = self.folder / line.argument, line.molecules_per_unit
        try:
            source = _model_source(path, scale)
        except ProppaError as error:
            raise line.place.error(str(error)) from None
        file = path.resolve()
        if file in reading.chain:
            cycle = " -> ".join(each.name for each in (*reading.chain[reading.chain.index(file) :], file))
            raise line.place.error(f"{file.name} imports itself: {cycle}. Remove one import.")
        if file not in reading.seen:
            reading.seen[file] = scale
            return self._with_source(source, path, reading)
        if reading.seen[file] != scale:
            raise line.place.error(f"{file.name} is already imported in other units. Remove one import.")
        return self

    def with_statements(self, statements: Sequence[syntax.Node]) -> "Description":
        named = list(self._named(statements))
        laws = _by_name(_of_kind(syntax.Law, statements), "The law of")
        names = {**self.names, **_by_name(named, "The name")}
        locations = {**self.locations, **_by_name(_of_kind(syntax.Location, statements), "The location")}
        self._check_qualified(named, laws)
        systems = _of_kind(syntax.System, statements)
        if len(systems) > 1:
            raise systems[1].place.error(
                f"An initial state already starts on line {systems[0].place.line}. Join the two with '<*>'."
            )
        extended = replace(
            self,
            names=names,
            laws={**self.laws, **laws},
            locations=locations,
            parts={**self.parts, **_by_name(_of_kind(syntax.Part, statements), "The part")},
            events=(*self.events, *_of_kind(syntax.Event, statements)),
            bounds={**self.bounds, **_by_name(_of_kind(syntax.Bounds, statements), "The range of")},
            systems=(*self.systems, *systems),
            measures=_with_measures(self.measures, _of_kind(syntax.Measurement, statements)),
        )
        return extended._with_directives(_of_kind(syntax.Directive, statements))

    def _named(self, statements: Sequence[syntax.Node]) -> Iterator[syntax.Definition | syntax.Species]:
        here = (entry.name for entry in statements if isinstance(entry, syntax.Definition | syntax.Species))
        defined = {*self.names, *here}
        for entry in statements:
            match entry:
                case syntax.Definition(value=syntax.TableCall() as call):
                    yield replace(entry, value=read_table(call, entry.name, self.folder))
                case syntax.Definition() | syntax.Species():
                    yield entry
                case syntax.Location():
                    yield syntax.Definition(entry.place, entry.name, entry.size)
                case syntax.Bounds(name=name) if not defined & {name, name.partition("@")[0]}:
                    defined.add(name)
                    yield syntax.Species(entry.place, name, ())

    def _check_qualified(
        self, named: Iterable[syntax.Definition | syntax.Species], laws: Iterable[str]
    ) -> None:
        """A new `J0.V1` comes only with a law for `J0`. Any other is a slip, which would change nothing."""
        for entry in named if self.names else ():
            owner, dot, _ = entry.name.partition(".")
            is_new = dot and entry.name not in self.names
            if is_new and not any(re.match(rf"{re.escape(owner)}(?![^\W_])", law) for law in laws):
                raise entry.place.error(
                    f"The model has no '{entry.name}' to replace. {suggestion(entry.name, self.names)}"
                )

    def _with_directives(self, directives: Sequence[syntax.Directive]) -> "Description":
        def with_files(keyword: str, old: tuple[Path, ...]) -> tuple[Path, ...]:
            named = [self.folder / line.argument for line in directives if line.keyword == keyword]
            return (*old, *(path for path in named if path not in old))

        result = replace(
            self, data=with_files("observe", self.data), snapshots=with_files("snapshots", self.snapshots)
        )
        if line := _only("start", directives):
            result = replace(result, stationary=is_stationary(line.argument, line.place))
        if line := _only("deterministic", directives):
            result = replace(result, deterministic=line.argument)
        if line := _only("infer", directives):
            if line.argument.lower() not in METHODS:
                raise line.place.error(
                    f"Unknown method '{line.argument}'. {suggestion(line.argument, METHODS)}"
                )
            result = replace(result, method=line.argument.lower())
        if line := _only("configure", directives):
            try:
                source = read_source(self.folder / line.argument, "configuration file")
            except ProppaError as error:
                raise line.place.error(str(error)) from None
            new, old = parse_configuration(source), self.configuration
            merged = Configuration({**old.options, **new.options}, {**old.proposals, **new.proposals})
            result = replace(result, configuration=merged)
        return result

    @property
    def obs_noise(self) -> float | None:
        """The `infer` line settles the noise, as it does in the original ProPPA."""
        if self.method in _NOISE_FREE_METHODS:
            return None
        default = 1.0 if self.method in _NOISY_METHODS else None
        return self.configuration.options.get("obs_noise", default) or None

    def settings(self, uncertain: Iterable[str]) -> Settings:
        options, proposals = self.configuration.options, self.configuration.proposals
        for name, (_, place) in proposals.items():
            # A parameter that has been fixed keeps its line, so one file serves a model and its variants.
            if name not in self.definitions:
                raise place.error(f"The model has no parameter '{name}'. {suggestion(name, uncertain)}")
        return Settings(
            data=self.data,
            snapshots=self.snapshots,
            method=self.method,
            n_samples=int(options["n_samples"]) if "n_samples" in options else None,
            eps=options.get("eps"),
            proposals={name: proposals[name][0] for name in uncertain if name in proposals},
        )


def _model_source(path: Path, molecules_per_unit: float | None) -> Source:
    # The SBML package also writes models, for which it reads this one.
    from proppa_jax.formats import sbml

    if molecules_per_unit is not None and not (
        isinstance(molecules_per_unit, Real) and 0 < molecules_per_unit < math.inf
    ):
        raise ProppaError(f"molecules_per_unit must be a positive number, not {molecules_per_unit!r}.")
    if os.path.isfile(path) and sbml.is_sbml(path):
        return source_of(f"{path} (as ProPPA text)", sbml.model_text(path, molecules_per_unit))
    source = read_source(path, "model file")
    if molecules_per_unit is not None:
        raise ProppaError(f"molecules_per_unit applies only to SBML, and {path} holds counts. Remove it.")
    return source


def is_stationary(start: object, place: Place) -> bool:
    if not isinstance(start, str) or start.lower() not in _STARTS:
        raise place.error(f"Unknown start {start!r}. {suggestion(str(start), _STARTS)}")
    return start.lower() == "stationary"


def _of_kind(kind: type[_Statement], statements: Iterable[syntax.Node]) -> list[_Statement]:
    return [statement for statement in statements if isinstance(statement, kind)]


def _by_name(statements: Iterable[_Named], what: str) -> dict[str, _Named]:
    found: dict[str, _Named] = {}
    for statement in statements:
        first = found.setdefault(statement.name, statement)
        if first is not statement:
            raise statement.place.error(
                f"{what} '{statement.name}' is already defined ({first.place}). Rename or remove one."
            )
    return found


def _only(keyword: str, directives: Iterable[syntax.Directive]) -> syntax.Directive | None:
    lines = [line for line in directives if line.keyword == keyword]
    if len(lines) > 1:
        raise lines[1].place.error(f"Line {lines[0].place.line} already has '{keyword}'. Remove one.")
    return lines[0] if lines else None


def _with_measures(
    old: Iterable[syntax.Measurement], new: Sequence[syntax.Measurement]
) -> tuple[syntax.Measurement, ...]:
    taken: dict[str, Place] = {}
    for column in (column for measure in new for column in measure.columns):
        if column.name in taken:
            raise column.place.error(
                f"'{column.name}' is already measured ({taken[column.name]}). Remove one."
            )
        taken[column.name] = column.place
    kept = (
        replace(measure, columns=tuple(column for column in measure.columns if column.name not in taken))
        for measure in old
    )
    return (*(measure for measure in kept if measure.columns), *new)
