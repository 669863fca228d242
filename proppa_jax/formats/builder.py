"""From statements to a checked network."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from numpyro.distributions import Distribution

from proppa_jax.errors import ProppaError, suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.cooperation import Variant, compose
from proppa_jax.formats.description import Description
from proppa_jax.formats.events import Events
from proppa_jax.formats.locations import located
from proppa_jax.formats.outline import ROUNDING, Outline, is_distribution
from proppa_jax.formats.syntax import Role
from proppa_jax.formats.translation import Participant
from proppa_jax.network import priors
from proppa_jax.network.checks import plain_factors
from proppa_jax.network.expressions import Expr, as_written, names_in, symbol
from proppa_jax.network.network import Measure, Network, Random, Reaction
from proppa_jax.network.printing import prior_text

_LARGEST_STOICHIOMETRY = 2**31 - 1


@dataclass(frozen=True)
class Built:
    network: Network
    notices: tuple[str, ...]


def build(description: Description) -> Built:
    try:
        # Entered once, because each entry and exit clears SymPy's cache.
        with as_written():
            return _Builder(located(description)).build()
    except RecursionError:
        raise description.origin.error("The model nests too deeply. Remove some parentheses.") from None


class _Builder:
    def __init__(self, description: Description) -> None:
        self.description = description
        self.check_behaviours()
        self.composition = compose(description)
        self.species = tuple(dict.fromkeys([*description.species, *self.composition.populations]))
        self.position = {name: index for index, name in enumerate(self.species)}
        reactions = {name: list(variants) for name, variants in self.composition.variants.items()}
        self.least = -math.inf if description.deterministic else 0.0
        self.outline = Outline(description, self.species, reactions)
        self.scope = self.outline.scope

    def build(self) -> Built:
        description, outline = self.description, self.outline
        self.check_sizes()
        reactions = tuple(reaction for law in description.laws.values() for reaction in self.react(law))
        uncertain, notices = self.uncertain(plain_factors(reactions, outline.network.definitions))
        bounds = {name: self.bounds(name, entry) for name, entry in description.bounds.items()}
        events = Events(outline, description.definitions, bounds, self.least)
        network = replace(
            outline.network,
            reactions=reactions,
            initial={name: self.initial(self.composition.populations[name], bounds) for name in self.species},
            priors=uncertain,
            measures=tuple(map(self.measure, description.measures)),
            events=tuple(map(events.build, description.events)),
            bounds=bounds,
            obs_noise=description.obs_noise,
            structural=events.followers() | outline.structural,
            stationary=description.stationary,
            deterministic=description.deterministic,
        )
        outline.check_starts()
        return Built(network, tuple(notices))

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
                halves = [half for half in (f"{name}_forward", f"{name}_backward") if half in used]
                raise law.place.error(
                    f"No species takes part in '{name}'. Remove it, or add a role: 'X = {name} <<;'."
                    + (
                        f" The net reaction of that name was split into {' and '.join(halves)}."
                        if halves
                        else ""
                    )
                )

    def check_sizes(self) -> None:
        for name in self.description.locations:
            size = self.outline.value_if_fixed(symbol(name))
            if size is not None and not 0 < size < math.inf:
                raise self.description.names[name].place.error(
                    f"The size of '{name}' is {size:g}. It must be finite and positive."
                )

    def uncertain(self, rates: Mapping[str, str]) -> tuple[dict[str, Distribution], list[str]]:
        """Each prior, and a notice for each that allows a negative rate."""
        uncertain, notices = {}, []
        for name, definition in self.description.definitions.items():
            if is_distribution(definition.value):
                uncertain[name] = self.fixed_distribution(definition.value, f"the prior of {name}")
                if name in rates and priors.bounds(uncertain[name])[0] < 0:
                    uncertain[name], notice = _without_negatives(definition, uncertain[name], rates[name])
                    notices.append(notice)
        return uncertain, notices

    def react(self, law: syntax.Law) -> Iterator[Reaction]:
        for name, variant in self.composition.variants[law.name].items():
            participants = list(self.participants(variant))
            propensity = replace(self.scope, participants=participants, site=variant.site).translate(
                law.value
            )
            self.outline.refuse_reading(
                propensity,
                self.outline.tallies,
                law.place,
                "A law cannot read {}. Add a species that counts instead.",
            )
            reactants, products = (self.side(participants, role) for role in (Role.REACTANT, Role.PRODUCT))
            yield Reaction(name, reactants, products, propensity)

    def side(self, participants: Sequence[Participant], role: Role) -> dict[str, int]:
        side: dict[str, int] = {}
        for entry in sorted(participants, key=lambda entry: self.position[entry.species]):
            if entry.role is role and entry.stoichiometry:
                side[entry.species] = side.get(entry.species, 0) + entry.stoichiometry
        return side

    def participants(self, variant: Variant) -> Iterator[Participant]:
        for species, behaviour in variant.members:
            reaction = behaviour.reaction
            value = self.outline.fold(behaviour.stoichiometry, f"the stoichiometry of {reaction}")
            if not -ROUNDING <= value <= _LARGEST_STOICHIOMETRY or abs(value - round(value)) > ROUNDING:
                raise behaviour.stoichiometry.place.error(
                    f"A stoichiometry is a whole number from 0 to {_LARGEST_STOICHIOMETRY}, "
                    f"but that of '{species}' in '{reaction}' is {value:g}."
                )
            yield Participant(species, behaviour.role, round(value))

    def bounds(self, name: str, entry: syntax.Bounds) -> tuple[float, float]:
        if name not in self.position:
            raise entry.place.error(
                f"'{name}' has bounds, but is not a species with an initial count. "
                f"{suggestion(name, self.species)}"
            )
        lower, upper = (
            default if end is None else self.outline.limit(end, f"the bounds of {name}")
            for end, default in ((entry.lower, 0.0), (entry.upper, math.inf))
        )
        if not 0 <= lower <= upper or lower == math.inf:
            raise entry.place.error(
                f"The bounds of '{name}' are {lower:g} and {upper:g}. They need 0 <= lower <= upper."
            )
        return lower, upper

    def initial(
        self, population: syntax.Population, bounds: Mapping[str, tuple[float, float]]
    ) -> Expr | Random | Distribution:
        count, species = population.count, population.species
        lower, upper = bounds.get(species, (self.least, math.inf))
        if isinstance(count, syntax.Call) and is_distribution(count):
            random = self.random(count)
            for argument in random.arguments:
                self.refuse_dynamic(argument, population)
            if names_in(*random.arguments):
                return random
        if is_distribution(count):
            distribution = self.fixed_distribution(count, f"the initial count of {species}")
            least, most = priors.bounds(distribution)
            if species in bounds and (most < lower or least > upper):
                raise count.place.error(
                    f"'{species}' never starts within its bounds, {lower:g} and {upper:g}. Change either."
                )
            return distribution
        expression = self.scope.translate(count)
        self.refuse_dynamic(expression, population)
        value = self.outline.value_if_fixed(expression)
        if value is not None and not (lower - ROUNDING <= value <= upper + ROUNDING and value < math.inf):
            allowed = f"within its bounds, {lower:g} and {upper:g}" if species in bounds else "0 or more"
            raise count.place.error(
                f"The initial count of '{species}' is {value:g}. It must be finite, and {allowed}."
            )
        return expression

    def refuse_dynamic(self, expression: Expr, population: syntax.Population) -> None:
        self.outline.refuse_reading(
            expression,
            self.outline.state,
            population.count.place,
            f"The initial count of '{population.species}' reads '{{}}', which changes along a path. "
            "Use numbers, constants and parameters.",
        )

    def random(self, call: syntax.Call, family: priors.Family | None = None) -> Random:
        """A distribution of expressions, with every argument checked that is known by now."""
        family = family or priors.FAMILIES[call.function]
        arguments = tuple(map(self.scope.translate, call.arguments))
        try:
            family.check([self.outline.value_if_fixed(argument) for argument in arguments])
        except ProppaError as error:
            raise call.place.error(str(error)) from None
        return Random(family.name, arguments)

    def fixed_distribution(self, node: syntax.Node, purpose: str) -> Distribution:
        if isinstance(node, syntax.Given):
            return node.distribution
        if isinstance(node, syntax.Truncation):
            prior = self.fixed_distribution(node.prior, purpose)
            low, high = (self.outline.limit(end, purpose) for end in (node.low, node.high))
            try:
                return priors.truncated(prior, low, high)
            except ProppaError as error:
                raise node.low.place.error(str(error)) from None
        if not isinstance(node, syntax.Call) or node.function not in priors.FAMILIES:
            hint = suggestion(node.function if isinstance(node, syntax.Call) else "", priors.FAMILIES)
            raise node.place.error(f"Only a distribution can be truncated with 'in'. {hint}")
        family = self.random(node).family
        return priors.exact_distribution(
            family, *(self.outline.fold(argument, purpose) for argument in node.arguments)
        )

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
