"""From statements to a checked network."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

import numpy as np
from numpyro.distributions import Distribution

from proppa_jax.errors import ProppaError, suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.cooperation import compose
from proppa_jax.formats.description import Description
from proppa_jax.formats.source import Place
from proppa_jax.formats.syntax import Role
from proppa_jax.formats.translation import Participant, Scope
from proppa_jax.network import priors
from proppa_jax.network.checks import plain_factors
from proppa_jax.network.expressions import TIME, Expr, evaluate, names_in, symbol, tally_name
from proppa_jax.network.functions import table
from proppa_jax.network.network import Event, Measure, Network, Random, Reaction
from proppa_jax.network.printing import condition_text, expression_text, prior_text

# How far arithmetic on constants may leave a number from the whole number that was meant.
_ROUNDING = 1e-9
_LARGEST_STOICHIOMETRY = 2**31 - 1


@dataclass(frozen=True)
class Built:
    network: Network
    notices: tuple[str, ...]


def build(description: Description) -> Built:
    try:
        return _Builder(description).build()
    except RecursionError:
        raise description.origin.error("The model nests too deeply. Remove some parentheses.") from None


def _is_distribution(node: syntax.Node) -> bool:
    if isinstance(node, syntax.Call):
        return node.function in priors.FAMILIES
    return isinstance(node, syntax.Given | syntax.Truncation)


class _Builder:
    def __init__(self, description: Description) -> None:
        self.description = description
        self.check_behaviours()
        self.composition = compose(description)
        self.species = tuple(description.species or self.composition.populations)
        self.variants = {name: self.name_variants(name) for name in description.laws}
        self.scope = Scope(
            dict.fromkeys([*description.names, *self.species]),
            {name: list(variants) for name, variants in self.variants.items()},
        )
        self.tallies = {tally_name(name) for variants in self.variants.values() for name in variants}
        self.structural: dict[str, str] = {}
        # The names alone, which is enough to fold constants and to follow definitions.
        self.outline = self.define()
        with np.errstate(all="ignore"):
            self.values = self.outline.resolve({}, np)

    def build(self) -> Built:
        reactions = tuple(reaction for law in self.description.laws.values() for reaction in self.react(law))
        rates = plain_factors(reactions, self.outline.definitions)
        uncertain, notices = {}, []
        for name, definition in self.description.definitions.items():
            if not definition.observable and _is_distribution(definition.value):
                uncertain[name] = self.fixed_distribution(definition.value, f"the prior of {name}")
                if name in rates and priors.bounds(uncertain[name])[0] < 0:
                    uncertain[name], notice = _without_negatives(definition, uncertain[name], rates[name])
                    notices.append(notice)
        network = replace(
            self.outline,
            events=tuple(map(self.event, self.description.events)),
            bounds={
                name: (
                    self.bound(entry.lower, f"the bounds of {name}") if entry.lower else 0.0,
                    self.bound(entry.upper, f"the bounds of {name}") if entry.upper else math.inf,
                )
                for name, entry in self.description.bounds.items()
            },
            deterministic=self.description.deterministic,
            reactions=reactions,
            initial={name: self.initial(self.composition.populations[name]) for name in self.species},
            priors=uncertain,
            measures=tuple(map(self.measure, self.description.measures)),
            obs_noise=self.description.obs_noise,
            structural=self.structural,
            stationary=self.description.stationary,
        )
        return Built(network, tuple(notices))

    def event(self, event: syntax.Event) -> Event:
        assignments = {target.name: self.scope.translate(value) for target, value in event.assignments}
        if event.keyword == "at":
            time = self.scope.translate(event.trigger)
            return Event(f"at {expression_text(time)}", assignments, time=time)
        condition = self.scope.condition(event.trigger)
        return Event(f"when {condition_text(condition)}", assignments, None, condition, event.initially)

    def check_behaviours(self) -> None:
        laws, used = self.description.laws, set()
        for species in self.description.species.values():
            for behaviour in species.behaviours:
                name = behaviour.reaction
                if name not in laws:
                    raise behaviour.place.error(
                        f"The reaction '{name}' has no law. {suggestion(name, laws)} "
                        f"A law has the form 'kineticLawOf {name} : ...;'."
                    )
                used.add(name)
        for name, law in laws.items():
            if name not in used:
                raise law.place.error(
                    f"No species takes part in '{name}'. Remove it, or add a role: 'X = {name} <<;'."
                )

    def name_variants(self, reaction: str) -> dict[str, tuple[str, ...]]:
        groups = self.composition.groups[reaction]
        return {reaction if len(groups) == 1 else f"{reaction}[{','.join(group)}]": group for group in groups}

    def define(self) -> Network:
        constants, definitions = {}, {}
        written = self.description.definitions
        for name, definition in written.items():
            if isinstance(rows := definition.value, syntax.Table):
                definitions[name] = table(name, rows.times, rows.levels, rows.is_linear)(symbol(TIME))
            elif definition.observable or not _is_distribution(definition.value):
                expression = self.scope.translate(definition.value)
                if definition.observable or definition.is_amount or expression.free_symbols:
                    definitions[name] = expression
                else:
                    constants[name] = float(expression)
        reads = {name: sorted(names_in(value) & definitions.keys()) for name, value in definitions.items()}
        try:
            order = list(TopologicalSorter(reads).static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            raise written[cycle[0]].place.error(
                f"'{cycle[0]}' is defined in terms of itself: {' -> '.join(cycle)}. Break the cycle."
            ) from None
        ruled = {name for name, definition in written.items() if definition.is_amount}
        amounts = ruled.union(self.species)
        return Network(
            species=self.species,
            listing=tuple(name for name in self.scope.names if name in amounts) if ruled else (),
            reactions=(),
            initial={},
            constants=constants,
            definitions={name: definitions[name] for name in _keeping_order(list(definitions), order, reads)},
            observables=tuple(name for name, definition in written.items() if definition.observable),
        )

    def value_if_fixed(self, expression: Expr) -> float | None:
        if not names_in(expression) <= self.values.keys():
            return None
        with np.errstate(all="ignore"):
            return float(evaluate(expression, self.values, np))

    def fold(self, node: syntax.Node, purpose: str) -> float:
        """The value of an expression that is fixed when the model is built."""
        expression = self.scope.translate(node)
        sources = sorted(self.outline.sources(*names_in(expression)))
        value = self.value_if_fixed(expression)
        if value is None:
            varying = next(name for name in sources if name not in (*self.values, *self.outline.definitions))
            raise node.place.error(
                f"Only numbers and constants may set {purpose}, and '{_spelling(varying)}' is not fixed."
            )
        for name in sources:
            self.structural.setdefault(name, purpose)
        return value

    def refuse_reading(self, expression: Expr, banned: Collection[str], place: Place, message: str) -> None:
        if read := sorted(self.outline.sources(*names_in(expression)).intersection(banned)):
            raise place.error(message.format(_spelling(read[0])))

    def react(self, law: syntax.Law) -> Iterator[Reaction]:
        for name, group in self.variants[law.name].items():
            participants = [entry for species in group for entry in self.participate(species, law.name)]
            propensity = replace(self.scope, participants=participants).translate(law.value)
            self.refuse_reading(
                propensity,
                self.tallies,
                law.place,
                "A law cannot read {}. Add a species that counts instead.",
            )
            reactants, products = (self.side(participants, role) for role in (Role.REACTANT, Role.PRODUCT))
            yield Reaction(name, reactants, products, propensity)

    def side(self, participants: Sequence[Participant], role: Role) -> dict[str, int]:
        side: dict[str, int] = {}
        for entry in sorted(participants, key=lambda entry: self.species.index(entry.species)):
            if entry.role is role and entry.stoichiometry:
                side[entry.species] = side.get(entry.species, 0) + entry.stoichiometry
        return side

    def participate(self, species: str, reaction: str) -> Iterator[Participant]:
        definition = self.description.names[species]
        assert isinstance(definition, syntax.Species)
        for behaviour in definition.behaviours:
            if behaviour.reaction == reaction:
                value = self.fold(behaviour.stoichiometry, f"the stoichiometry of {reaction}")
                if not -_ROUNDING <= value <= _LARGEST_STOICHIOMETRY or abs(value - round(value)) > _ROUNDING:
                    raise behaviour.stoichiometry.place.error(
                        f"A stoichiometry is a whole number from 0 to {_LARGEST_STOICHIOMETRY}, "
                        f"but that of '{species}' in '{reaction}' is {value:g}."
                    )
                yield Participant(species, behaviour.role, round(value))

    def initial(self, population: syntax.Population) -> Expr | Random | Distribution:
        count, purpose = population.count, f"the initial count of {population.species}"
        if isinstance(count, syntax.Call) and _is_distribution(count):
            random = self.random(count)
            for argument in random.arguments:
                self.refuse_dynamic(argument, population)
            if names_in(*random.arguments):
                return random
        if _is_distribution(count):
            return self.fixed_distribution(count, purpose)
        expression = self.scope.translate(count)
        self.refuse_dynamic(expression, population)
        value = self.value_if_fixed(expression)
        if value is not None and not -_ROUNDING <= value < math.inf:
            raise count.place.error(
                f"The initial count of '{population.species}' is {value:g}. It must be finite, and 0 or more."
            )
        return expression

    def refuse_dynamic(self, expression: Expr, population: syntax.Population) -> None:
        self.refuse_reading(
            expression,
            {*self.species, *self.tallies, TIME},
            population.count.place,
            f"The initial count of '{population.species}' reads '{{}}', which changes along a path. "
            "Use numbers, constants and parameters.",
        )

    def random(self, call: syntax.Call, family: priors.Family | None = None) -> Random:
        """A distribution of expressions, with every argument checked that is known by now."""
        family = family or priors.FAMILIES[call.function]
        arguments = tuple(map(self.scope.translate, call.arguments))
        try:
            family.check([self.value_if_fixed(argument) for argument in arguments])
        except ProppaError as error:
            raise call.place.error(str(error)) from None
        return Random(family.name, arguments)

    def fixed_distribution(self, node: syntax.Node, purpose: str) -> Distribution:
        if isinstance(node, syntax.Given):
            return node.distribution
        if isinstance(node, syntax.Truncation):
            prior = self.fixed_distribution(node.prior, purpose)
            low, high = (self.bound(end, purpose) for end in (node.low, node.high))
            try:
                return priors.truncated(prior, low, high)
            except ProppaError as error:
                raise node.low.place.error(str(error)) from None
        if not isinstance(node, syntax.Call) or node.function not in priors.FAMILIES:
            hint = suggestion(node.function if isinstance(node, syntax.Call) else "", priors.FAMILIES)
            raise node.place.error(f"Only a distribution can be truncated with 'in'. {hint}")
        family = self.random(node).family
        return priors.exact_distribution(
            family, *(self.fold(argument, purpose) for argument in node.arguments)
        )

    def bound(self, node: syntax.Node, purpose: str) -> float:
        match node:
            case syntax.Name(name="inf") if "inf" not in self.scope.names:
                return math.inf
            case syntax.Sum(terms=(("-", operand),)):
                return -self.bound(operand, purpose)
        return self.fold(node, purpose)

    def measure(self, measurement: syntax.Measurement) -> Measure:
        noise, columns = measurement.noise, tuple(column.name for column in measurement.columns)
        if not isinstance(noise, syntax.Call) or noise.function not in priors.NOISES:
            hint = suggestion(noise.function if isinstance(noise, syntax.Call) else "", priors.NOISES)
            raise noise.place.error(f"A measure needs a kind of noise, such as Gaussian(X, 1). {hint}")
        random = self.random(noise, priors.NOISES[noise.function])
        if random.family == "Distance":
            measured = map(self.scope.translate, measurement.columns)
            return Measure(columns, Random(random.family, (*random.arguments, *measured)))
        if len(columns) > 1:
            raise measurement.place.error("Only Distance measures several columns. Write a measure for each.")
        return Measure(columns, random)


def _keeping_order(declared: list[str], order: list[str], reads: Mapping[str, list[str]]) -> list[str]:
    """The declared order where that already puts each name after those that it reads."""
    position = {name: index for index, name in enumerate(declared)}
    ordered = all(position[read] < position[name] for name in declared for read in reads[name])
    return declared if ordered else order


def _without_negatives(
    definition: syntax.Definition, prior: Distribution, reaction: str
) -> tuple[Distribution, str]:
    reason = f"'{definition.name}' is a factor of the law of '{reaction}'"
    if not priors.can_truncate(prior):
        return prior, f"{reason}, but its prior allows negative values, on which paths fail."
    try:
        positive = priors.truncated(prior, 0.0, math.inf)
    except ProppaError:
        raise definition.place.error(f"{reason}, but its prior allows no positive value. Move it.") from None
    return positive, f"{reason}, so its prior {prior_text(prior)} is truncated at zero."


def _spelling(name: str) -> str:
    return "time" if name == TIME else name
