"""A fit as a table."""

from typing import Any

import pandas as pd

from proppa_jax.errors import ProppaError
from proppa_jax.formats.results import group_of
from proppa_jax.inference.posterior import summarise
from proppa_jax.workflow.results import table


def summary(fit: Any) -> pd.DataFrame:
    """Each parameter's mean, sd, quantiles and effective sample size, with R-hat for several chains.

    For `infer_many` there is a row for each fit and parameter, with the fit's divergences, status and reason.
    """
    draws = group_of(fit, "posterior")
    if draws is None:
        raise ProppaError(f"summary takes what pj.infer returns, not {type(fit).__name__}.")
    verdicts = group_of(fit, "fits")
    return summarise(draws) if verdicts is None or not verdicts.dims else table(fit)
