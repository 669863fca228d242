"""What a modeller is told about a slip."""

import contextlib
import random
import re
import warnings

import pytest

import proppa_jax as pj

DECAY = "k = 1;\nkineticLawOf decay : k * X;\nX = decay <<;\nX[10]\n"


def message(text):
    with pytest.raises(pj.ProppaError) as caught:
        pj.parse(text)
    return str(caught.value)


def test_an_error_shows_the_file_the_line_and_a_way_forward(tmp_path):
    path = tmp_path / "decay.proppa"
    path.write_text("rate = 1;\nkineticLawOf decay :\trat * X;\nX = decay <<;\nX[10]")
    with pytest.raises(pj.ProppaError) as caught:
        pj.load(path)
    assert str(caught.value).splitlines() == [
        f"{path}, line 2, column 22: Unknown name 'rat'. Did you mean 'rate'?",
        "    kineticLawOf decay : rat * X;",
        "                         ^",
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("k = 1;", "k = 1", "line 1, column 6: A ';' is missing"),
        ("k * X;", "k * X", "line 2, column 27: A ';' is missing"),
        ("<<;", "<<", "line 3, column 13: A ';' is missing"),
        ("k = 1;", "k = 1 j = 2;", "line 1, column 6: A ';' is missing"),
        ("X[10]\n", "X[10]\nj = 2", "line 5, column 6: A ';' is missing"),
        ("k * X", "k X", "An operator is missing"),
        ("k * X", "2X", "An operator is missing"),
        ("k * X", "k(X)", r"write k \* \("),
        ("k * X", "k * (X", r"Unexpected ';'. Expected '\)'"),
        ("k * X", "k * ", "Expected a number, a name"),
        ("k * X", "k * (X > 2)", "A condition stands only"),
        ("k * X", "k > X", "A condition stands only"),
        ("k * X", "if(X, 1, 2)", "Expected a condition"),
        ("k * X", "if(X > 1, 2)", "a condition and two values, not 2"),
        ("k * X", "if(X > 1, X > 2, 0)", "A condition stands only"),
        ("k * X", "if(1 < X < 3, 1, 0)", "do not chain"),
        ("k * X", "if(X > 1 and X < 3, 1, 0)", "joined by '&'"),
        ("k * X", "initial(X)", "'X' changes along a path"),
        ("k * X", "initial(2 * k)", "name of a number"),
        ("k * X", "size(k)", "own name reads its size"),
        ("k * X", "k * E:S", "'E:S' is not"),
        ("k * X", "k * t", "called 'time'"),
        ("k * X", "ln(X)", "Did you mean 'log'"),
        ("k * X", "exp(X, 2)", "takes one argument, not 2"),
        ("k * X", "min(X)", "two or more"),
        ("k * X", "X^2^3", "ambiguous"),
        ("k * X", "X**2^3", "ambiguous"),
        ("k * X", "X / 0", "divides by zero"),
        ("k * X", "X / (X - X)", "divides by zero"),
        ("k * X", "log(0) * X", "infinite"),
        ("k * X", "sqrt(-1) * X", "undefined"),
        ("k * X", "9 ** 9 ** 9 ** 9", "too large"),
        ("k * X", "(10 * X) ** 1000000000", "too large"),
        ("k * X", "1e999 * X", "too large"),
        ("k * X", "1e300 * X * 1e300", "too large"),
        pytest.param("k * X", "exp(" * 3000 + "X" + ")" * 3000, "levels deep", id="deep calls"),
        pytest.param("X[10]", "Y[1] <*> (" * 3000 + "X[10]" + ")" * 3000, "twice|deeply", id="deep system"),
        ("k * X", "count(decay)", r"cannot read count\(decay\)"),
        ("k * X", "fMM(1, 2)", "one enzyme"),
        ("k * X", "__import__(X)", "Unknown function"),
        ("k = 1", "k = fMA(1)", "belongs in a reaction's law"),
        ("k = 1", "k = count(decay)", "cannot read count"),
        ("k = 1", "k = j; j = 2 * k", "in terms of itself: . -> . -> ."),
        ("k = 1", "k = 1; k = 2", r"already defined \(.*line 1, column 1\)"),
        ("k = 1", "k = 1; X = 2", "'X' is already defined"),
        ("k = 1", "k = 1; decay = [2]", "The law of 'decay' is already defined"),
        ("k = 1", "k = 1; grow = [2]", "No species takes part in 'grow'"),
        ("k = 1", "k = 0,5", "Unexpected ','"),
        ("k = 1", "k ~ Uniform(0, 1)", "A prior is written"),
        ("k = 1", "k = uniform(0, 1)", "Did you mean 'Uniform'"),
        ("k = 1", "k = 2 * Uniform(0, 1)", "cannot be part of an expression"),
        ("k = 1", "k = Uniform(2, 1)", "low must be below high"),
        ("k = 1", "k = Normal(0, -1)", "sd must be positive"),
        ("k = 1", "k = LogUniform(0, 1)", "low must be positive"),
        ("k = 1", "k = Gamma(1)", r"Gamma\(shape, rate\) takes two arguments"),
        ("k = 1", "k = Uniform(-2, -1)", "no positive value"),
        ("k = 1", "k = Exponential(j); j = Beta(1, 1)", "'j' is not fixed"),
        ("k = 1", "k = Gamma(1, 1) in [2, 1]", "empty"),
        ("k = 1", "k = Beta(1, 1) in [2, 3]", "no mass"),
        ("k = 1", "k = Poisson(1) in [2, 3]", "continuous"),
        ("k = 1", "k = 2 in [0, 3]", "Only a distribution"),
        ("k = 1", "% rates\nk = 1", "Workbench"),
        ("k = 1", "# rates\nk = 1", "start with '//'"),
        ("k = 1;", "k = 1; /* rates", "never closed"),
        ("k = 1", "k = 1 /* rates", "never closed"),
        ("kineticLawOf", "kineticlawof", "Did you mean 'kineticLawOf'"),
        ("kineticLawOf decay", "decay", "A law has the form"),
        ("decay :", "decay =", "Expected ':'"),
        ("decay <<", "decai <<", "has no law. Did you mean 'decay'"),
        ("decay <<", "decay", "'X' has an initial count but is not a species|No species takes part"),
        ("decay <<", "decay << Y", "Only 'X' itself"),
        ("decay <<", "(decay, 1.5) <<", "whole number.*1.5"),
        ("decay <<", "(decay, -1) <<", "whole number"),
        ("decay <<", "(decay, X) <<", "'X' is not fixed"),
        ("X[10]", "", "'X' has no initial count"),
        ("X[10]", "X", "Give it a count"),
        ("X[10]", "x[10]", "not a species. Did you mean 'X'"),
        ("X[10]", "X[10] <*> X[2]", "twice"),
        ("X[10]", "X[10]\nY[2]", r"Join the two with '<\*>'"),
        ("X[10]", "X[10] <*>", "ends too soon"),
        ("X[10]", "X[-1]", "initial count of 'X' is -1"),
        ("X[10]", "X[1 / (k - 1)]", "initial count of 'X' is inf"),
        ("X[10]", "X[X]", "changes along a path"),
        ("X[10]", "X[Poisson(count(decay))]", "changes along a path"),
        ("X[10]", "X[Poisson(-k)]", "mean must be 0 or more"),
        ("X[10]", "P ::= P <*> X[1]; P", "contains itself"),
        ("X[10]", "Y = decay >>; X[1] <decai> Y[1]", "Did you mean 'decay'"),
        ("X[10]", "Y = up >>; up = [1]; X[1] <up> Y[1]", "not a reaction of both sides"),
    ],
)
def test_a_slip_is_explained(old, new, expected):
    assert re.search(expected, message(DECAY.replace(old, new)))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("infer(drect);", "Did you mean 'direct'"),
        ("infer(abc); infer(ode);", "already has 'infer'"),
        ("infer abc;", r"form 'infer\(abc\);'"),
        ("observe();", r"observe\(data.csv\)"),
        ("observe(data;", "malformed"),
        ("obsrve(data);", "Did you mean 'observe'"),
        ("configure(absent);", "configuration file .*absent does not exist"),
        ("observabel T = X;", "Did you mean 'observable'"),
        ("observable T = decay;", r"count\(decay\)"),
        ("observable T = count(X);", "name of a reaction"),
        ("measure y = Gaussian(X, 1);", "Expected '~'"),
        ("measure y ~ Gausian(X, 1);", "Did you mean 'Gaussian'"),
        ("measure y ~ Gaussian(X, 0);", "sd must be positive"),
        ("measure y ~ Binomial(X, 80);", "between 0 and 1"),
        ("measure y ~ Distance(2);", "Unknown name 'y'"),
        ("measure (y, z) ~ Poisson(X);", "Only Distance"),
        ("u = linear(a.csv);", "belongs in an input"),
        ("u = step(0: 1, 2: 3);", "belongs in an input"),
        ("when X => 3 : X = 0;", "'>='"),
        ("at 5 X = 0;", "':' is missing.*form 'at 5 : X = 0"),
        ("at 5 : X == 0;", "form 'at 5 : X = 0"),
        ("at -1 : X = 0;", "time is -1"),
        ("at k - 2 : X = 0;", "time is -1"),
        ("at X : X = 0;", "reads 'X'.*'when'"),
        ("at time : X = 0;", "reads 'time'"),
        ("at 1 : x = 0;", "Unknown name 'x'. Did you mean 'X'"),
        ("at 1 : time = 0;", "cannot set the time"),
        ("at 1 : X = 0, X = 1;", "sets 'X' twice"),
        ("at 1 : X = -k;", "sets 'X' to -1. It must be 0 or more"),
        ("at 1 : X = 21; species X : upper = 20;", "bounds are 0 and 20"),
        ("j = 0; at 1 : k = 1 / j;", "must be finite"),
        ("at 1 : X = count(decay);", r"cannot read count\(decay\)"),
        ("when count(decay) > 1 : X = 0;", r"cannot read count\(decay\)"),
        ("when X = 3 : X = 0;", "written '=='"),
        ("when X : X = 0;", "Expected a condition"),
        ("at 1 : k = Gamma(1, 1);", "cannot be part of an expression"),
        ("d = 2 * X; at 1 : d = 0;", "tracks 'X'"),
        ("species Y = 2 * k; at 1 : Y = 0;", "a rule gives"),
        ("input u = step(0: 1, 9: 2); at 1 : u = 0;", "is an input"),
        ("d = 2 * k; e = d; at 1 : e = 0; at 2 : k = 3;", r"also follows 'k'.*initial\(k\)"),
        ("p = Gamma(j, 1); j = 2 * k; at 1 : k = 2;", "cannot set 'k', because it fixes the prior of p"),
        ("species X : upper = 20 * k; at 1 : k = 2;", "fixes the bounds of X"),
        ("species X : upper = 5, lower = 6;", "lower <= upper"),
        ("species X : lower = -1;", "0 <= lower"),
        ("species X : uper = 20;", "Did you mean 'upper'"),
        ("species X : upper = 20, upper = 30;", "set twice"),
        ("species X : upper = X;", "'X' is not fixed"),
        ("species x : upper = 20;", "no initial count.*Did you mean 'X'"),
        ("species k : upper = 20;", "not a species"),
        ("species A, B;", "one species"),
        ("input u = 3;", r"linear\(...\) or step"),
        ("input u = liner(0: 1, 2: 3);", "Did you mean 'linear'"),
        ("input u = step(0: 1, 2);", "Row 2 is not two numbers"),
        ("input u = step();", "Give a file"),
        ("input u = step(0: 1);", "two or more times"),
        ("input u = step(0: 1, 0: 2, 3: 1);", "repeats an earlier time"),
        ("input u = step(absent.csv);", "Cannot read.*absent.csv"),
        ("import(a.xml, volume = 2);", "molecules_per_unit = 600"),
        ("measure y ~ Poisson(X); measure y ~ Poisson(X);", "already measured"),
    ],
)
def test_a_bad_statement_is_explained(statement, expected):
    assert re.search(f"line 5.*{expected}", message(DECAY + statement))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (DECAY + "property alive = G[3,5] (X > 0);", "'property'"),
        ("compartment cell : size = 1;", "'compartment'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(text, named):
    assert re.search(f"{named}.* is not supported yet", message(text))


@pytest.mark.parametrize("text", ["", "// nothing\n", "k = 1;"])
def test_a_model_needs_a_species(text):
    assert "no species" in message(text)


def test_a_long_line_is_shown_around_the_caret():
    _, shown, caret = message(DECAY.replace("k * X", "X + " * 500 + "oops" + " + X" * 500)).splitlines()
    assert len(shown) < 160
    assert shown[caret.index("^") :].startswith("oops")


def test_damaged_text_loads_or_raises_a_proppa_error():
    text = """
        location c : size = n ; location d in c : size = 1 ; m = [ fMA ( u ) ] ; C = m [ c <-> d ] (.) C ;
        species C@c , d : upper = 9 ; species Y = if ( A > 1 & ! time == 2 , initial ( j ) , j ) ; j = 1 ;
        input u = step ( 0 : 1 , 9 : 2 ) ; at n : A = 0 , j = 2 ; when initially B >= j | A < 1 : B = 0 ;
        n = 2 ; k = Gamma ( n , 1 ) in [ 0 , inf ] ; kineticLawOf r : fMA ( k ) * exp ( - A / 2 ) ^ n ;
        A = ( r , n ) << A ; B = r >> ; S ::= A [ Poisson ( n ) ] <r> B [ 0 ] ; S <*> C@c [ 1 ] <*> C@d [ 0 ]
        infer ( abc ) ;
        observable T = min ( A , 1 ) ; measure y ~ Binomial ( count ( r ) , 0.5 ) ;
    """
    pj.parse(text)
    tokens = text.split()
    rng = random.Random(0)
    for _ in range(600):
        damaged, index = list(tokens), rng.randrange(len(tokens))
        damaged[index : index + rng.randrange(3)] = rng.choices(tokens, k=rng.randrange(2))
        with warnings.catch_warnings(), contextlib.suppress(pj.ProppaError):
            warnings.simplefilter("ignore", pj.ProppaWarning)
            repr(pj.parse(" ".join(damaged)))
