"""A command as one of the processes of a job."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import jax

from proppa_jax.errors import ProppaError, ProppaWarning, RunError

Arguments = ParamSpec("Arguments")


def join(distributed: bool) -> None:
    """Call it before JAX computes anything."""
    if not distributed:
        return
    # That service would take SIGTERM for itself, and the job would run on until it was killed.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise ProppaError(
            f"--distributed found no job to join ({error}). Start the command with srun or mpirun."
        ) from error
    except RuntimeError as error:
        raise RunError(f"The processes of the job could not meet: {error}") from error
    if jax.process_index():
        warnings.simplefilter("ignore", ProppaWarning)


def first_process_only(report: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Every process holds the whole result, and one writes it."""

    @wraps(report)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        if jax.process_index() == 0:
            report(*arguments, **options)

    return guarded
