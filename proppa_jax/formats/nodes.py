"""Lark's parse tree to syntax nodes."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from lark import Token, v_args
from lark.visitors import Transformer_NonRecursive

from proppa_jax.errors import suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.source import Place, Source
from proppa_jax.formats.syntax import Node, Role
from proppa_jax.formats.syntax_errors import DIRECTIVES

Side = list[tuple[syntax.Name, Node]]
Settings = tuple[tuple[syntax.Name, Node], ...]
Names = tuple[syntax.Name, ...]
# A transport's source, arrow and target.
Route = tuple[str, str, str]

INNER_COLON = "\u2236"
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_ROLES = {role.value: role for role in Role} | dict(zip("↓↑⊕⊖⊙", Role, strict=True))
_SPELLINGS = {"≤": "<=", "≥": ">=", "≠": "!=", "→": "->", "↔": "<->"}
_DIRECTIVE = re.compile(r"""(\w+)\s*\((.*?)(?:,\s*(\w+)\s*=([^"']*))?\)""", re.DOTALL)


def _text(token: Token) -> str:
    return token.replace(INNER_COLON, ":")


def _name(token: Token) -> str:
    return "".join(_text(token).split())


def _base_and_locations(names: Names) -> tuple[str, tuple[str, ...]]:
    """`A@cyto, nuc` is `A` in two locations."""
    base, _, first = names[0].name.partition("@")
    if names[1:] and not first:
        raise names[1].place.error("Name one species here. Only locations form a list, as in 'A@cyto, nuc'.")
    return base, (first, *(entry.name for entry in names[1:])) if first else ()


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


@v_args(inline=True)
class Nodes(Transformer_NonRecursive):
    """One method for each rule of the grammar."""

    def __init__(self, source: Source) -> None:
        super().__init__(visit_tokens=False)
        self._source = source

    def _at(self, token: Token) -> Place:
        return Place(self._source, token.start_pos or 0)

    def model(self, *statements: Node | list[Node]) -> list[Node]:
        return [node for entry in statements for node in (entry if isinstance(entry, list) else [entry])]

    def definition(self, name: Token, value: Node) -> Node:
        return syntax.Definition(self._at(name), _name(name), value)

    def observable(self, name: Token, value: Node) -> Node:
        return syntax.Definition(self._at(name), _name(name), value, observable=True)

    def law(self, name: Token, value: Node) -> Node:
        return syntax.Law(self._at(name), _name(name), value)

    def measure(self, named: Token | tuple[syntax.Name, ...], noise: Node) -> Node:
        columns = self.names(named) if isinstance(named, Token) else named
        return syntax.Measurement(columns[0].place, columns, noise)

    def directive(self, token: Token) -> Node:
        place, parts = self._at(token), _DIRECTIVE.fullmatch(_text(token))
        assert parts is not None
        keyword, argument, option, setting = parts[1], _unquoted(parts[2]), parts[3], parts[4]
        if not argument or (option and keyword != "import"):
            raise place.error(f"Write {DIRECTIVES[keyword]}")
        if not option:
            return syntax.Directive(place, keyword, argument)
        if option != "molecules_per_unit" or not re.fullmatch(NUMBER, setting.strip()):
            raise place.error(
                "The one option is a number, as in import(model.xml, molecules_per_unit = 600);"
            )
        return syntax.Directive(place, keyword, argument, float(setting))

    def input(self, name: Token, call: Token) -> Node:
        function, _, rest = _text(call).partition("(")
        value = syntax.TableCall(self._at(call), function.strip(), _unquoted(rest[:-1]))
        return syntax.Definition(self._at(name), _name(name), value)

    def rule(self, name: Token, value: Node) -> Node:
        return syntax.Definition(self._at(name), _name(name), value, is_amount=True)

    def declaration(self, names: Names, settings: Settings | None) -> list[Node]:
        place, (base, locations) = names[0].place, _base_and_locations(names)
        declared = [f"{base}@{location}" for location in locations] or [base]
        if settings is None:
            return [syntax.Species(place, name, ()) for name in declared]
        given = _by_key(settings, ("lower", "upper"))
        return [syntax.Bounds(place, name, given.get("lower"), given.get("upper")) for name in declared]

    def timed_event(self, keyword: Token, time: Node, assignments: Settings) -> Node:
        return syntax.Event(self._at(keyword), "at", time, assignments)

    def event(self, keyword: Token, initially: Token | None, condition: Node, assignments: Settings) -> Node:
        return syntax.Event(self._at(keyword), "when", condition, assignments, initially is not None)

    def settings(self, *settings: tuple[syntax.Name, Node]) -> Settings:
        return settings

    def setting(self, name: Token, value: Node) -> tuple[syntax.Name, Node]:
        return self.name(name), value

    def condition(self, *children: Any) -> Node:
        return syntax.Logic(children[0].place, children[1][0], children[::2])

    conjunction = condition

    def negation(self, *children: Any) -> Node:
        *signs, operand = children
        for _ in range(2 - len(signs) % 2):
            operand = syntax.Logic(self._at(signs[0]), "!", (operand,))
        return operand

    def comparison(self, left: Node, operator: Token, right: Node, *rest: Any) -> Node:
        if rest:
            raise self._at(rest[0]).error("Comparisons do not chain. Write a < b & b < c.")
        return syntax.Comparison(left.place, left, _SPELLINGS.get(operator, operator.value), right)

    def species(self, token: Token, *behaviours: tuple[syntax.Behaviour, Names]) -> Node:
        name, placed = _name(token), []
        for behaviour, successor in behaviours:
            if successor and [entry.name for entry in successor] != [name]:
                base, locations = _base_and_locations(successor)
                if base != name or behaviour.arrow:
                    raise successor[0].place.error(
                        f"Only '{name}' itself may follow its role. Join behaviours with '+', "
                        "and give each species its own definition."
                    )
                behaviour = replace(behaviour, locations=locations)
            placed.append(behaviour)
        return syntax.Species(self._at(token), name, tuple(placed))

    def single_behaviour(self, reaction: Token, route: Route | None, *rest: Any) -> tuple:
        return self.behaviour(reaction, route, syntax.Number(self._at(reaction), 1.0), *rest)

    def behaviour(
        self, reaction: Token, route: Route | None, stoichiometry: Node, role: Token, successor: Names | None
    ) -> tuple:
        kind = _ROLES["".join(role.split())]
        behaviour = syntax.Behaviour(self._at(reaction), _name(reaction), kind, stoichiometry)
        if route and kind is not Role.MODIFIER:
            raise self._at(role).error(
                "A transport takes the role (.), as in 'A = move[cyto -> nuc] (.) A;'."
            )
        return replace(behaviour, locations=route[::2], arrow=route[1]) if route else behaviour, successor

    def route(self, source: Token, arrow: Token, target: Token) -> Route:
        if source == target:
            raise self._at(target).error("This transport ends where it starts. Name two locations.")
        return _name(source), _SPELLINGS.get(arrow, arrow.value), _name(target)

    def location(self, name: Token, parent: Token | None, *settings: tuple[syntax.Name, Node]) -> Node:
        given = _by_key(settings, ("size", "type", "step-size"))
        if "size" not in given:
            raise self._at(name).error(f"The location '{name}' needs a size. Add 'size = 1'.")
        if "type" in given and getattr(given["type"], "name", None) not in ("compartment", "membrane"):
            raise given["type"].place.error("The type of a location is 'compartment' or 'membrane'.")
        return syntax.Location(
            self._at(name), _name(name), self.name(parent) if parent else None, given["size"]
        )

    def part(self, name: Token, component: Node) -> Node:
        return syntax.Part(self._at(name), _name(name), component)

    def system(self, component: Node) -> Node:
        return syntax.System(component.place, component)

    def cooperation(self, first: Node, *rest: Any) -> Node:
        if isinstance(first, syntax.Cooperation):
            return syntax.Cooperation(first.place, first.first, first.others + _pairs(rest))
        return syntax.Cooperation(first.place, first, _pairs(rest))

    def all_shared(self) -> None:
        return None

    def shared(self, reactions: tuple[syntax.Name, ...] | None) -> tuple[syntax.Name, ...]:
        return reactions or ()

    def population(self, species: Token, count: Node) -> Node:
        return syntax.Population(self._at(species), _name(species), count)

    def names(self, *tokens: Token) -> tuple[syntax.Name, ...]:
        return tuple(map(self.name, tokens))

    def value(self, value: Node, low: Node | None, high: Node | None) -> Node:
        return value if low is None or high is None else syntax.Truncation(value.place, value, low, high)

    def sum(self, first: Node, *rest: Any) -> Node:
        opening = first.terms if isinstance(first, syntax.Sum) else (("+", first),)
        return syntax.Sum(first.place, opening + _pairs(_plain(rest)))

    def product(self, first: Node, *rest: Any) -> Node:
        opening = first.factors if isinstance(first, syntax.Product) else (("*", first),)
        return syntax.Product(first.place, opening + _pairs(_plain(rest)))

    def signed(self, *children: Any) -> Node:
        *signs, operand = children
        return syntax.Sum(self._at(signs[0]), (("-", operand),)) if signs.count("-") % 2 else operand

    def exponent(self, operator: Token, *children: Any) -> tuple[Token, tuple[Token, ...], Node]:
        return operator, children[:-1], children[-1]

    def power(self, base: Node, *exponents: tuple[Token, tuple[Token, ...], Node]) -> Node:
        if len(exponents) > 1 and any(operator == "^" for operator, _, _ in exponents):
            raise self._at(exponents[1][0]).error(
                "A chain of powers with '^' is ambiguous. Write (a^b)^c or a^(b^c)."
            )
        operands = [base, *(operand for _, _, operand in exponents)]
        result = operands.pop()
        for _, signs, _ in reversed(exponents):
            below = operands.pop()
            result = syntax.Power(below.place, below, self.signed(*signs, result))
        return result

    def number(self, token: Token) -> Node:
        return syntax.Number(self._at(token), float(token))

    def name(self, token: Token) -> syntax.Name:
        return syntax.Name(self._at(token), _name(token))

    def call(self, function: Token, *arguments: Node) -> Node:
        return syntax.Call(self._at(function), _text(function), arguments)

    def equation(self, reactants: Side, products: Side) -> tuple[Side, Side]:
        return reactants, products

    def side(self, *terms: tuple[syntax.Name, Node]) -> Side:
        return list(terms)

    def term(self, coefficient: Node | None, species: Token) -> tuple[syntax.Name, Node]:
        return self.name(species), coefficient or syntax.Number(self._at(species), 1.0)


def _by_key(settings: Settings, keys: Collection[str]) -> dict[str, Node]:
    found: dict[str, Node] = {}
    for key, value in settings:
        if key.name not in keys:
            raise key.place.error(f"Unknown setting '{key.name}'. {suggestion(key.name, keys)}")
        if found.setdefault(key.name, value) is not value:
            raise key.place.error(f"'{key.name}' is set twice. Remove one.")
    return found


def _plain(children: tuple) -> tuple:
    return tuple(child.value if isinstance(child, Token) else child for child in children)


def _pairs(children: tuple) -> tuple:
    return tuple(zip(children[::2], children[1::2], strict=True))
