"""From the system equation to reactions: who changes together, and from which counts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from proppa_jax.errors import suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.description import Description

_MOST_VARIANTS = 10_000

# Under each reaction's name, the groups of species that can fire it independently of one another.
Groups = dict[str, list[tuple[str, ...]]]


@dataclass(frozen=True)
class Composition:
    populations: Mapping[str, syntax.Population]
    groups: Groups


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
        # Where reactions exist, a species without behaviours is far more often a slip than a wish.
        if name not in species and (description.laws or name in description.names):
            raise population.place.error(
                f"'{name}' has an initial count but is not a species. {suggestion(name, species)} "
                f"Define its behaviour, as in '{name} = decay <<;'."
            )
    for name, definition in species.items():
        if name not in populations:
            raise definition.place.error(
                f"The species '{name}' has no initial count. Add '{name}[0]' to the initial state."
            )
    if not populations:
        raise description.origin.error("The model has no species. Define one, and give its initial count.")
    return Composition(populations, groups)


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
        return {behaviour.reaction: [(node.species,)] for behaviour in behaviours}
    assert isinstance(node, syntax.Cooperation)
    groups = _groups(node.first, description)
    for shared, component in node.others:
        groups = _cooperate(groups, shared, _groups(component, description), component)
    return groups


def _cooperate(
    left: Groups, shared: tuple[syntax.Name, ...] | None, right: Groups, at: syntax.Node
) -> Groups:
    common = [reaction for reaction in right if reaction in left]
    for listed in shared or ():
        if listed.name not in common:
            known = listed.name in left or listed.name in right
            raise listed.place.error(
                f"'{listed.name}' is not a reaction of both sides, so it could never fire. "
                + ("Remove it from this set, or use '<*>'." if known else suggestion(listed.name, common))
            )
    together = set(common) if shared is None else {listed.name for listed in shared}
    joined = left | right
    for reaction in common:
        if reaction not in together:
            joined[reaction] = left[reaction] + right[reaction]
        elif len(left[reaction]) * len(right[reaction]) <= _MOST_VARIANTS:
            joined[reaction] = [one + other for one in left[reaction] for other in right[reaction]]
        else:
            raise at.place.error(
                f"This cooperation splits '{reaction}' into over {_MOST_VARIANTS} reactions. Check its sets."
            )
    return joined
