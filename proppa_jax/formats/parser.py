"""Model text to syntax nodes."""

import functools
import re
from collections.abc import Collection
from importlib.resources import files
from typing import Any

from lark import Lark, Token, UnexpectedInput, v_args
from lark.exceptions import VisitError
from lark.visitors import Transformer_NonRecursive

from proppa_jax.errors import suggestion
from proppa_jax.formats import syntax
from proppa_jax.formats.source import Place, Source
from proppa_jax.formats.syntax import Node, Role
from proppa_jax.formats.syntax_errors import DIRECTIVES, syntax_error, unknown_statement

Side = list[tuple[syntax.Name, Node]]
Settings = tuple[tuple[syntax.Name, Node], ...]

NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"

_INNER_COLON = "\u2236"
# What word processors put in place of ASCII, one character for one, so that columns hold.
_PLAIN = str.maketrans("\u2212\u2018\u2019\u201c\u201d", "-''\"\"")
_ROLES = {role.value: role for role in Role} | dict(zip("↓↑⊕⊖⊙", Role, strict=True))
_JOINED_NAME = re.compile(r"\b([^\W\d]\w*(?::\w+)+)\s*(?:=|::=|~|<<|>>|[↓↑⊕⊖⊙]|\(\s*[-+.]\s*\)|:(?!\w))")
_JOINED_REACTION = re.compile(r"[=+]\s*\(\s*([^\W\d]\w*(?::\w+)+)\s*,")
_COMMENT = re.compile(r"//[^\n]*|/\*[\s\S]*?\*/")
# The colon of `at t1:X = 0` and of `species A:upper = 9` joins nothing.
_WITH_SETTINGS = re.compile(
    r"(?:^|(?<=[;\])]))\s*(?:at|when)(?:\s+[\w.]|\s*[-+(!])[^;]*|:(?:upper|lower|size|type)\s*="
)
_COMPARISONS = {"≤": "<=", "≥": ">=", "≠": "!="}
_DIRECTIVE = re.compile(r"""(\w+)\s*\((.*?)(?:,\s*(\w+)\s*=([^"']*))?\)""", re.DOTALL)


def parse_statements(source: Source, known: Collection[str] = ()) -> list[Node]:
    """`known` holds the names that are defined elsewhere, which matter only if they have a colon."""
    if source.text.lstrip().startswith(("<?xml", "<sbml")):
        raise Place(source).error("SBML is not supported yet. Write the model in ProPPA or Bio-PEPA.")
    defining = _WITH_SETTINGS.sub(" ", _COMMENT.sub(" ", source.text))
    defined = _JOINED_NAME.findall(defining) + _JOINED_REACTION.findall(defining)
    return _parse(source, "model", [*known, *defined])


def parse_value(source: Source, known: Collection[str]) -> Node:
    """An expression or a distribution."""
    return _parse(source, "value", known)


def parse_event(source: Source, known: Collection[str]) -> Node:
    """An `at` or `when` statement, without its semicolon."""
    return _parse(source, "event", known)


def parse_equation(source: Source, known: Collection[str]) -> tuple[Side, Side]:
    """The species and stoichiometries on each side of `S + I -> 2 I`."""
    return _parse(source, "equation", known)


@functools.cache
def _grammar() -> Lark:
    text = files("proppa_jax.formats").joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(text, parser="lalr", start=["model", "value", "equation", "event"])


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


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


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
        place, parts = self._at(token), _DIRECTIVE.fullmatch(_text(token))
        assert parts is not None
        keyword, argument, option, setting = parts[1], _unquoted(parts[2]), parts[3], parts[4]
        if not argument or (option and keyword != "import"):
            raise place.error(f"Write {DIRECTIVES[keyword]}")
        if not option:
            return syntax.Directive(place, keyword, argument)
        if option != "molecules_per_unit" or not re.fullmatch(NUMBER, setting.strip()):
            raise place.error("The one option is a number, as in import(model.xml, molecules_per_unit = 600);")
        return syntax.Directive(place, keyword, argument, float(setting))

    def input(self, name: Token, call: Token) -> Node:
        function, _, rest = _text(call).partition("(")
        value = syntax.TableCall(self._at(call), function.strip(), _unquoted(rest[:-1]))
        return syntax.Definition(self._at(name), _text(name), value)

    def rule(self, name: Token, value: Node) -> Node:
        return syntax.Definition(self._at(name), _text(name), value, is_amount=True)

    def declaration(self, name: Token, settings: Settings | None) -> Node:
        if settings is None:
            return syntax.Species(self._at(name), _text(name), ())
        given = _by_key(settings, ("lower", "upper"))
        return syntax.Bounds(self._at(name), _text(name), given.get("lower"), given.get("upper"))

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
        return syntax.Comparison(left.place, left, _COMPARISONS.get(operator, operator.value), right)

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
