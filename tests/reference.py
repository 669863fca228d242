"""Slow, plain answers that share no code with the package, and bounds from the standard error."""

import numpy as np
from scipy import linalg, stats

import proppa_jax as pj

# A correct sampler fails a check with probability below 1e-4, and every test is seeded.
Z = 4.0
ALPHA = 1e-4


def generator_matrix(start, reactions, most=60):
    """The reachable states, and the rates between them. A reaction is (needs, change, law of the counts)."""
    states, edges = {tuple(start): 0}, []
    queue = list(states)
    for state in queue:
        for needs, change, law in reactions:
            if all(np.array(state) >= needs) and law(*state) > 0:
                after = tuple((np.array(state) + change).tolist())
                if max(after) <= most and after not in states:
                    states[after] = len(states)
                    queue.append(after)
                edges.append((states[state], states.get(after), law(*state)))
    rates = np.zeros((len(states), len(states)))
    for source, target, rate in edges:
        rates[source, source] -= rate
        if target is not None:
            rates[source, target] += rate
    return queue, rates


def distribution_at(time, start, reactions, most=60):
    states, rates = generator_matrix(start, reactions, most)
    probabilities = linalg.expm(rates * time)[0]
    assert probabilities.sum() > 1 - 1e-6
    return dict(zip(states, probabilities, strict=True))


def assert_follows(samples, probabilities):
    """A chi-square test of rows of counts against {state: probability}, with rare states pooled."""
    rows, counts = np.unique(np.reshape(samples, (len(samples), -1)), axis=0, return_counts=True)
    seen = dict(zip(map(tuple, rows.tolist()), counts, strict=True))
    assert seen.keys() <= probabilities.keys()
    common = [state for state, p in probabilities.items() if p * len(samples) >= 10]
    observed = np.array([seen.get(state, 0) for state in common], float)
    expected = np.array([probabilities[state] for state in common]) * len(samples)
    rest = len(samples) - expected.sum()
    statistic = ((observed - expected) ** 2 / expected).sum()
    statistic += (len(samples) - observed.sum() - rest) ** 2 / max(rest, 5)
    assert stats.chi2.sf(statistic, len(common)) > ALPHA


def assert_follows_scipy(samples, distribution):
    support = np.arange(max(distribution.ppf(1e-12), 0), distribution.isf(1e-12) + 1)
    assert_follows(
        samples, {(k,): p for k, p in zip(support.tolist(), distribution.pmf(support), strict=True)}
    )


def assert_mean(samples, expected, ess=None):
    samples = np.ravel(samples)
    assert abs(samples.mean() - expected) <= Z * samples.std() / np.sqrt(ess or len(samples))


def assert_sd(samples, expected, ess=None):
    samples = np.ravel(samples)
    assert_mean((samples - samples.mean()) ** 2, expected**2, ess)


def random_network(rng):
    """A small model whose total count never grows, with the same reactions for `distribution_at`."""
    names = ["A", "B", "C"]
    forms = [
        ("{k}", lambda k, x, y: k),
        ("{k} * {x} * {y} / 4", lambda k, x, y: k * x * y / 4),
        ("{k} * {x} / (2 + {y})", lambda k, x, y: k * x / (2 + y)),
        ("{k} * exp(-0.3 * {y}) * {x}", lambda k, x, y: k * np.exp(-0.3 * y) * x),
        ("{k} * {x} ^ 1.5 / (1 + {y} ^ 2.5)", lambda k, x, y: k * x**1.5 / (1 + y**2.5)),
        ("{k} * H({x} - 1) + log(1 + {y})", lambda k, x, y: k * (x > 1) + np.log(1 + y)),
        ("{k} * min({x}, 2) + floor({y} / 3)", lambda k, x, y: k * min(x, 2) + y // 3),
        ("{k} * sqrt({x}) * abs(sin({y} + 1))", lambda k, x, y: k * np.sqrt(x) * abs(np.sin(y + 1))),
    ]
    written, plain = {}, []
    for index in range(rng.integers(3, 7)):
        size = rng.integers(1, 3)
        left, right = (rng.multinomial(n, [1 / 3] * 3) for n in (size, size - (rng.random() < 0.2)))
        (text, law), k, (i, j) = (
            forms[rng.integers(len(forms))],
            round(rng.uniform(0.2, 2), 2),
            rng.integers(3, size=2),
        )
        sides = (
            " + ".join(f"{n} {name}" for n, name in zip(side, names, strict=True) if n)
            for side in (left, right)
        )
        written[f"r{index}"] = (" -> ".join(sides), text.format(k=k, x=names[i], y=names[j]))
        plain.append((left, right - left, lambda *s, law=law, k=k, i=i, j=j: law(k, s[i], s[j])))
    start = rng.integers(1, 5, 3).tolist()
    return pj.Model(reactions=written, initial=dict(zip(names, start, strict=True))), start, plain
