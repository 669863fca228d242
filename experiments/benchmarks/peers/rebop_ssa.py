"""rebop's inner loop, in whichever of its forms is fastest."""

import itertools
from typing import Any

import rebop
from harness import best_time, moments


def measure(
    forms: list[Any], initial: dict[str, int], until: float, n_times: int, n_paths: int
) -> dict[str, Any]:
    timings = []
    for reactions, sparse in itertools.product(forms, (False, True)):
        engine = rebop.Gillespie().gillespie
        for rate, reactants, products in reactions:
            engine.add_reaction(rate, reactants, products)
        engine.set_init(initial)

        def path(seed: int, engine: Any = engine, sparse: bool = sparse) -> dict[str, list[int]]:
            return engine.run(until, n_times - 1, params={}, seed=seed, sparse=sparse, var_names=None)[1]

        def ensemble(path: Any = path) -> None:
            for seed in range(n_paths):
                path(seed)

        timings.append(best_time(ensemble, repeats=3))
    paths = map(path, range(n_paths))
    middles = [[counts[name][n_times // 2] for name in initial] for counts in paths]
    return {"seconds_per_path": min(timings) / n_paths, **moments(list(initial), middles)}
