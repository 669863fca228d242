"""From the system equation to reactions: who changes together, and from which counts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from proppa_jax.errors import suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.description import Description
from proppa_jax.formats.syntax import Role

_MOST_VARIANTS = 10_000

# The species that change together, each with its behaviour.
Members = tuple[tuple[str, syntax.Behaviour], ...]
# Under each reaction's name and site, the groups that can fire it independently of one another.
Groups = dict[tuple[str, str | None], list[Members]]


@dataclass(frozen=True)
class Variant:
    """One of the network's reactions that a law gives rise to."""

    members: Members
    site: str | None


@dataclass(frozen=True)
class Composition:
    populations: Mapping[str, syntax.Population]
    # Under each law's name, its reactions by their own names.
    variants: Mapping[str, Mapping[str, Variant]]


def compose(description: Description) -> Composition:
    """A later initial state that lists only some species sets their counts and keeps the cooperation."""
    species = description.species
    populations: dict[str, syntax.Population] = {}
    groups: Groups = {}
    for system in _systems_in_force(description):
        listed = _populations(system, description)
        if not populations:
            groups = _groups(system.component, description)
        elif any(shared is not None for shared in _cooperation_sets(system.component, description)):
            raise system.place.error(
                "A new cooperation must list every species. For counts alone, use '<*>'."
            )
        else:
            for name in (name for name in listed if name not in populations):
                groups = _cooperate(groups, None, _groups(listed[name], description), system)
        populations |= listed
    for name, population in populations.items():
        if name in description.definitions:
            raise description.definitions[name].place.error(
                f"'{name}' has an initial count but is not a species: this line defines it. Remove one of "
                f"the two. To set the amount of a species, write {name}[...] alone."
            )
        # Where reactions exist, a species without behaviours is far more often a slip than a wish.
        if name not in species and description.laws:
            raise population.place.error(
                f"'{name}' has an initial count but is not a species. {suggestion(name, species)} "
                f"Define its behaviour, as in '{name} = decay <<;', or write 'species {name};'."
            )
    for name, definition in species.items():
        if name not in populations:
            hint = "" if definition.behaviours or not populations else f" {suggestion(name, populations)}"
            raise definition.place.error(
                f"The species '{name}' has no initial count. Add '{name}[0]' to the initial state.{hint}"
            )
    if not populations:
        raise description.origin.error("The model has no species. Define one, and give its initial count.")
    variants: dict[str, dict[str, Variant]] = {name: {} for name in description.laws}
    for (reaction, site), alternatives in groups.items():
        for members in alternatives:
            name = f"{reaction}@{site}" if site else reaction
            if len(alternatives) > 1:
                name += f"[{','.join(dict.fromkeys(species for species, _ in members))}]"
            variants[reaction] |= {name + route: Variant(moving, site) for route, moving in _routes(members)}
    return Composition(populations, variants)


def listed_populations(description: Description) -> dict[str, syntax.Population]:
    """Every species that some initial state lists."""
    listed = (_populations(system, description) for system in description.systems)
    return {name: population for populations in listed for name, population in populations.items()}


def _routes(members: Members) -> list[tuple[str, Members]]:
    """A transport in both directions is two reactions, each with a suffix for its name."""
    ends = [behaviour for _, behaviour in members if behaviour.arrow]
    if not ends:
        return [("", members)]
    first, (source, target) = ends[0], ends[0].locations
    if len({end.place for end in ends}) > 1:
        raise first.place.error(f"'{first.reaction}' joins several transports. Give each its own reaction.")
    if len(ends) != 2:
        raise first.place.error(
            f"The two ends of the transport '{first.reaction}' do not cooperate on it. Join them with '<*>'."
        )
    if first.arrow == "->":
        return [("", members)]
    if len(members) > 2:
        raise first.place.error(
            f"Other species take part in '{first.reaction}', so its reverse is ambiguous. "
            "Write a transport with '->' for each direction."
        )
    swapped = {Role.REACTANT: Role.PRODUCT, Role.PRODUCT: Role.REACTANT}
    back = tuple((species, replace(end, role=swapped[end.role])) for species, end in members)
    return [(f"[{source}->{target}]", members), (f"[{target}->{source}]", back)]


def _systems_in_force(description: Description) -> tuple[syntax.System, ...]:
    """The last initial state that lists every species, and those after it."""
    systems = description.systems
    for index in reversed(range(1, len(systems))):
        if (
            description.laws
            and description.species.keys() <= _populations(systems[index], description).keys()
        ):
            return systems[index:]
    return systems


def _walk(node: syntax.Node, description: Description, inside: tuple[str, ...] = ()) -> Iterator[syntax.Node]:
    yield node
    if isinstance(node, syntax.Cooperation):
        for component in (node.first, *(component for _, component in node.others)):
            yield from _walk(component, description, inside)
    elif isinstance(node, syntax.Name):
        if node.name in inside:
            raise node.place.error(f"The part '{node.name}' contains itself. Remove it from its definition.")
        if node.name not in description.parts:
            hint = suggestion(node.name, description.parts) if description.parts else ""
            raise node.place.error(
                f"'{node.name}' stands alone. Give it a count, as in '{node.name}[0]', or a value, "
                f"as in '{node.name} = 1;'. {hint}".strip()
            )
        yield from _walk(description.parts[node.name].component, description, (*inside, node.name))


def _populations(system: syntax.System, description: Description) -> dict[str, syntax.Population]:
    found: dict[str, syntax.Population] = {}
    for node in _walk(system.component, description):
        if isinstance(node, syntax.Population):
            if node.species in found:
                raise node.place.error(f"'{node.species}' is in the initial state twice. Remove one.")
            found[node.species] = node
    return found


def _cooperation_sets(component: syntax.Node, description: Description) -> Iterator[tuple | None]:
    for node in _walk(component, description):
        if isinstance(node, syntax.Cooperation):
            yield from (shared for shared, _ in node.others)


def _groups(node: syntax.Node, description: Description) -> Groups:
    if isinstance(node, syntax.Name):
        return _groups(description.parts[node.name].component, description)
    if isinstance(node, syntax.Population):
        definition = description.names.get(node.species)
        behaviours = definition.behaviours if isinstance(definition, syntax.Species) else ()
        alone: Groups = {}
        for behaviour in behaviours:
            alone.setdefault((behaviour.reaction, behaviour.site), [()])[0] += ((node.species, behaviour),)
        return alone
    assert isinstance(node, syntax.Cooperation)
    groups = _groups(node.first, description)
    for shared, component in node.others:
        groups = _cooperate(groups, shared, _groups(component, description), component)
    return groups


def _cooperate(
    left: Groups, shared: tuple[syntax.Name, ...] | None, right: Groups, at: syntax.Node
) -> Groups:
    """The result takes the place of `left`."""
    common = [key[0] for key in right if key in left]
    for listed in shared or ():
        sides = [any(listed.name == reaction for reaction, _ in side) for side in (left, right)]
        if not all(sides):
            known = any(sides)
            raise listed.place.error(
                f"'{listed.name}' is not a reaction of both sides, so it could never fire. "
                + ("Remove it from this set, or use '<*>'." if known else suggestion(listed.name, common))
            )
    together = set(common) if shared is None else {listed.name for listed in shared}
    for key, groups in right.items():
        reaction = key[0]
        if key not in left or reaction not in together:
            left[key] = left.get(key, []) + groups
        elif len(left[key]) * len(groups) <= _MOST_VARIANTS:
            left[key] = [one + other for one in left[key] for other in groups]
        else:
            raise at.place.error(
                f"This cooperation splits '{reaction}' into over {_MOST_VARIANTS} reactions. Check its sets."
            )
    return left
