"""A fit as a table."""

from typing import Any

import pandas as pd

from proppa_jax.errors import ProppaError
from proppa_jax.formats.results import group_of
from proppa_jax.inference.posterior import summarise


def summary(fit: Any) -> pd.DataFrame:
    """Each parameter's mean, sd, quantiles and effective sample size, with R-hat for several chains."""
    draws = group_of(fit, "posterior")
    if draws is None:
        raise ProppaError(f"summary takes what pj.infer returns, not {type(fit).__name__}.")
    return summarise(draws)
