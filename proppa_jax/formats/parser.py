"""Model text to syntax nodes."""

import functools
import re
from collections.abc import Collection
from importlib.resources import files
from typing import Any

from lark import Lark, Token, UnexpectedInput, v_args
from lark.exceptions import VisitError
from lark.visitors import Transformer_NonRecursive

from proppa_jax.formats import syntax
from proppa_jax.formats.source import Place, Source
from proppa_jax.formats.syntax import Node, Role
from proppa_jax.formats.syntax_errors import DIRECTIVES, syntax_error, unknown_statement

Side = list[tuple[syntax.Name, Node]]

_INNER_COLON = "\u2236"
# What word processors put in place of ASCII, one character for one, so that columns hold.
_PLAIN = str.maketrans("\u2212\u2018\u2019\u201c\u201d", "-''\"\"")
_ROLES = {role.value: role for role in Role} | dict(zip("↓↑⊕⊖⊙", Role, strict=True))
_JOINED_NAME = re.compile(r"\b([^\W\d]\w*(?::\w+)+)\s*(?:=|::=|~|<<|>>|[↓↑⊕⊖⊙]|\(\s*[-+.]\s*\)|:(?!\w))")
_JOINED_REACTION = re.compile(r"[=+]\s*\(\s*([^\W\d]\w*(?::\w+)+)\s*,")


def parse_statements(source: Source, known: Collection[str] = ()) -> list[Node]:
    """`known` holds the names that are defined elsewhere, which matter only if they have a colon."""
    if source.text.lstrip().startswith(("<?xml", "<sbml")):
        raise Place(source).error("SBML is not supported yet. Write the model in ProPPA or Bio-PEPA.")
    defined = _JOINED_NAME.findall(source.text) + _JOINED_REACTION.findall(source.text)
    return _parse(source, "model", [*known, *defined])


def parse_value(source: Source, known: Collection[str]) -> Node:
    """An expression or a distribution."""
    return _parse(source, "value", known)


def parse_equation(source: Source, known: Collection[str]) -> tuple[Side, Side]:
    """The species and stoichiometries on each side of `S + I -> 2 I`."""
    return _parse(source, "equation", known)


@functools.cache
def _grammar() -> Lark:
    text = files("proppa_jax.formats").joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(text, parser="lalr", start=["model", "value", "equation"])


def _parse(source: Source, start: str, known: Collection[str]) -> Any:
    text = source.text.translate(_PLAIN)
    for name in sorted({name for name in known if ":" in name}, key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(name)}\b", name.replace(":", _INNER_COLON), text)
    parser = _grammar().parse_interactive(text, start=start)
    read: list[Token] = []
    try:
        for token in parser.lexer_thread.lex(parser.parser_state):
            if token.type in ("OTHER_KEYWORD", "DIRECTIVE"):
                keyword = re.split(r"\W", token)[0]
                if token.type == "OTHER_KEYWORD" or keyword not in DIRECTIVES:
                    raise unknown_statement(Place(source, token.start_pos or 0), keyword)
            parser.feed_token(token)
            read.append(token)
        tree = parser.feed_eof()
    except UnexpectedInput as error:
        at_end = getattr(error, "token", None) is not None and error.token.type == "$END"  # type: ignore[attr-defined]
        offset = None if at_end else error.pos_in_stream
        raise syntax_error(source, offset, read, parser.accepts()) from None
    try:
        return _Nodes(source).transform(tree)
    except VisitError as error:
        raise error.orig_exc from None


def _text(token: Token) -> str:
    return token.replace(_INNER_COLON, ":")


@v_args(inline=True)
class _Nodes(Transformer_NonRecursive):
    """One method for each rule of the grammar."""

    def __init__(self, source: Source) -> None:
        super().__init__(visit_tokens=False)
        self._source = source

    def _at(self, token: Token) -> Place:
        return Place(self._source, token.start_pos or 0)

    def model(self, *statements: Node) -> list[Node]:
        return list(statements)

    def definition(self, name: Token, value: Node) -> Node:
        return syntax.Definition(self._at(name), _text(name), value)

    def observable(self, name: Token, value: Node) -> Node:
        return syntax.Definition(self._at(name), _text(name), value, observable=True)

    def law(self, name: Token, value: Node) -> Node:
        return syntax.Law(self._at(name), _text(name), value)

    def measure(self, named: Token | tuple[syntax.Name, ...], noise: Node) -> Node:
        columns = self.names(named) if isinstance(named, Token) else named
        return syntax.Measurement(columns[0].place, columns, noise)

    def directive(self, token: Token) -> Node:
        keyword, _, rest = _text(token).partition("(")
        argument = rest[:-1].strip().strip("'\"")
        if not argument:
            raise self._at(token).error(f"Write {DIRECTIVES[keyword.strip()]}")
        return syntax.Directive(self._at(token), keyword.strip(), argument)

    def species(self, name: Token, *behaviours: tuple[syntax.Behaviour, Token | None]) -> Node:
        for _, successor in behaviours:
            if successor is not None and successor != name:
                raise self._at(successor).error(
                    f"Only '{_text(name)}' itself may follow its role. Join behaviours with '+', "
                    "and give each species its own definition."
                )
        return syntax.Species(self._at(name), _text(name), tuple(behaviour for behaviour, _ in behaviours))

    def single_behaviour(self, reaction: Token, role: Token, successor: Token | None) -> tuple:
        return self.behaviour(reaction, syntax.Number(self._at(reaction), 1.0), role, successor)

    def behaviour(self, reaction: Token, stoichiometry: Node, role: Token, successor: Token | None) -> tuple:
        kind = _ROLES["".join(role.split())]
        return syntax.Behaviour(self._at(reaction), _text(reaction), kind, stoichiometry), successor

    def part(self, name: Token, component: Node) -> Node:
        return syntax.Part(self._at(name), _text(name), component)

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
        return syntax.Population(self._at(species), _text(species), count)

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
        return syntax.Name(self._at(token), _text(token))

    def call(self, function: Token, *arguments: Node) -> Node:
        return syntax.Call(self._at(function), _text(function), arguments)

    def equation(self, reactants: Side, products: Side) -> tuple[Side, Side]:
        return reactants, products

    def side(self, *terms: tuple[syntax.Name, Node]) -> Side:
        return list(terms)

    def term(self, coefficient: Node | None, species: Token) -> tuple[syntax.Name, Node]:
        return self.name(species), coefficient or syntax.Number(self._at(species), 1.0)


def _plain(children: tuple) -> tuple:
    return tuple(child.value if isinstance(child, Token) else child for child in children)


def _pairs(children: tuple) -> tuple:
    return tuple(zip(children[::2], children[1::2], strict=True))
