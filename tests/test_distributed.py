"""Two processes under jax.distributed give the results of one."""

import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import proppa_jax as pj
from proppa_jax.cli import output
from tests.interruption import FITS, interrupted

ROOT = Path(__file__).resolve().parents[1]
WORKER = """
import pickle, sys, jax
address, rank, out = sys.argv[1:]
jax.distributed.initialize(address, num_processes=2, process_id=int(rank), coordinator_bind_address=address)
from tests.test_distributed import results
with open(out, "wb") as file:
    pickle.dump(results(None, out), file)
"""


def results(seed, out):
    model = pj.load(ROOT / "models/rumour.proppa")
    paths = pj.simulate(model, [1, 2], n_paths=101, seed=seed)
    seed = paths.attrs["seed"]
    arrays = {"paths": paths["counts"].values, "params": paths["params"].values}
    output.paths(paths, Path(f"{out}.csv"))
    for method, eps in [("abc-smc", "auto"), ("abc-mcmc", 0)]:
        call = {**FITS[method], "eps": eps, "min_acceptance": 0.05, "max_events": 11}
        # Each process names a folder of its own, so only the first can know what was saved.
        call["checkpoint"] = f"{out}.{method}"
        with suppress(KeyboardInterrupt), interrupted(lambda step, _: step == 8 and "alone" not in str(out)):
            pj.infer(**call, seed=seed)
        fit = pj.infer(**call)
        arrays |= {method: fit.posterior["k"].values, f"{method} cost": fit.attrs["n_simulations"]}
    return seed, paths.attrs["device"], arrays


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::proppa_jax.ProppaWarning")
def test_two_processes_give_the_results_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    files = [tmp_path / f"{rank}.pickle" for rank in range(2)]
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, str(rank), file], cwd=ROOT)
        for rank, file in enumerate(files)
    ]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    (seed, device, first), (other_seed, _, second) = (pickle.loads(file.read_bytes()) for file in files)
    assert (seed, device) == (other_seed, "cpu (2 x cpu)")
    assert [path.name for path in tmp_path.glob("1.*")] == ["1.pickle"]
    assert len(list(tmp_path.glob("0.*"))) == 4
    for name, alone in results(seed, tmp_path / "alone")[2].items():
        np.testing.assert_array_equal(first[name], second[name], name)
        np.testing.assert_allclose(first[name], alone, rtol=1e-9, err_msg=name)
