"""Bio-PEPA's locations. A species in several places becomes a plain species for each, such as `A@cyto`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from proppa_jax.errors import suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.cooperation import listed_populations
from proppa_jax.formats.description import Description
from proppa_jax.formats.source import Place
from proppa_jax.formats.syntax import Role

# For each species as defined, the locations where the initial state puts it.
Homes = Mapping[str, list[str]]


def located(description: Description) -> Description:
    """The same model, with a definition and bounds for each located species."""
    _check_nesting(description)
    homes, species = _homes(description), description.species
    spread = _spread(description, homes)
    copies = {name: tuple(f"{name}@{home}" for home in places) for name, places in homes.items()}
    names: dict[str, syntax.Definition | syntax.Species] = {}
    for name, entry in description.names.items():
        if name not in homes:
            names[name] = entry
        for home, copy in zip(homes.get(name, ()), copies.get(name, ()), strict=True):
            behaviours = tuple(_behaviours_in(home, species[name].behaviours, spread))
            names[copy] = syntax.Species(entry.place, copy, behaviours)
    general = {copy: entry for name, entry in description.bounds.items() for copy in copies.get(name, ())}
    own = {name: entry for name, entry in description.bounds.items() if name not in copies}
    return replace(description, names=names, bounds=general | own, copies=copies)


def _require(location: str, place: Place, description: Description) -> None:
    if location not in description.locations:
        raise place.error(
            f"Unknown location '{location}'. {suggestion(location, description.locations)} "
            f"A location has the form 'location {location} : size = 1;'."
        )


def _check_nesting(description: Description) -> None:
    for location in description.locations.values():
        inside, parent = [location.name], location.parent
        while parent is not None:
            _require(parent.name, parent.place, description)
            if parent.name in inside:
                raise parent.place.error(f"The location '{parent.name}' lies inside itself. Remove one 'in'.")
            inside.append(parent.name)
            parent = description.locations[parent.name].parent


def _homes(description: Description) -> Homes:
    homes: dict[str, list[str]] = defaultdict(list)
    species, populations = description.species, listed_populations(description)
    for name, population in populations.items():
        base, _, home = name.partition("@")
        if home and base in species and name not in species:
            _require(home, population.place, description)
            if base in populations:
                raise populations[base].place.error(
                    f"'{base}' is in the initial state with and without a location. Write '{name}' here too."
                )
            homes[base].append(home)
    return dict(homes)


def _spread(description: Description, homes: Homes) -> set[str]:
    """The reactions that one behaviour puts in several locations. They run in each of them separately."""
    sites: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    spread: dict[str, Place] = {}
    for name, species in description.species.items():
        for behaviour in species.behaviours:
            for location in behaviour.locations:
                _require(location, behaviour.place, description)
                if location not in homes.get(name, ()):
                    raise behaviour.place.error(
                        f"'{name}@{location}' has no initial count. "
                        f"Add '{name}@{location}[0]' to the initial state."
                    )
            places = behaviour.locations or homes.get(name, ())
            sites[behaviour.reaction][name].update(places)
            if len(places) > 1 and not behaviour.arrow:
                spread.setdefault(behaviour.reaction, behaviour.place)
    for reaction, place in spread.items():
        everywhere = set().union(*sites[reaction].values())
        for name, own in sites[reaction].items():
            if missing := everywhere - own:
                raise place.error(
                    f"'{reaction}' runs in several locations, but '{name}' has no part in it in "
                    f"'{min(missing)}'. Write a reaction for each location, with roles such as '<< A@place'."
                )
    return set(spread)


def _behaviours_in(
    home: str, behaviours: Iterable[syntax.Behaviour], spread: set[str]
) -> Iterator[syntax.Behaviour]:
    for behaviour in behaviours:
        if behaviour.locations and home not in behaviour.locations:
            continue
        if not behaviour.arrow:
            yield replace(behaviour, site=home if behaviour.reaction in spread else None)
        elif behaviour.reaction in spread:
            raise behaviour.place.error(
                f"'{behaviour.reaction}' is a transport, and also a reaction in several locations. "
                "Give the other roles one location, as in '(+) E@place'."
            )
        else:
            yield replace(behaviour, role=Role.REACTANT if home == behaviour.locations[0] else Role.PRODUCT)
