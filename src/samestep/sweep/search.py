"""`sweep=optuna`. The study is rebuilt from the sweep's directory for each choice, so it needs no database."""

from collections.abc import Callable, Iterator
from typing import Any

from samestep.config.compose import Composed
from samestep.config.overrides import key_of
from samestep.errors import UserError, require
from samestep.settings import Settings
from samestep.sweep.jobs import Sweep, SweepJob
from samestep.sweep.results import loaded_score

ONE_FOLD = "Search on one fold, as with data.fold=0, and then sweep the best settings over all folds with -m."


def search(sweep: Sweep, base: Composed, recompose: Callable[[list[str]], Composed]) -> None:
    optuna, options = require("optuna", "optuna"), base.config.sweep
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    given = set(map(key_of, base.overrides))
    space = {key: _distribution(optuna, key, value) for key, value in _leaves(options.space) if key not in given}
    if not space:
        raise UserError("sweep.space has no key left to search: those on the command line stay as given.")
    chooses = space.keys() & {"data.fold", "data.folds"}
    if chooses:
        raise UserError(f"sweep.space.{min(chooses)} would search for the easiest fold. {ONE_FOLD}")

    def suggest() -> list[str]:
        sampler = optuna.samplers.TPESampler(
            seed=options.seed * 100_003 % 2**31 + len(sweep.jobs), n_startup_trials=options.random_trials
        )
        direction = {"min": "minimize", "max": "maximize"}[sweep.mode(base.config.checkpoint)]
        study = optuna.create_study(sampler=sampler, direction=direction)
        for job in sweep.jobs:
            score = loaded_score(sweep.result(job).scores, base.config.checkpoint.monitor)
            params = _params(job, space)
            if score is not None and params:
                study.add_trial(optuna.trial.create_trial(params=params, distributions=space, value=score))
        return [f"{key}={value}" for key, value in study.ask(space).params.items()]

    sweep.run([sweep.add(recompose(job.swept), job.swept) for job in list(sweep.jobs)])
    while len(sweep.jobs) < options.trials and not sweep.is_stopped:
        jobs = []
        for _ in range(min(options.parallel, options.trials - len(sweep.jobs))):
            chosen = suggest()
            jobs.append(sweep.add(recompose(chosen), chosen))
        sweep.run(jobs)


def _leaves(space: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in space.items():
        if isinstance(value, Settings) and not value.keys() & {"low", "high"}:
            yield from _leaves(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _distribution(optuna: Any, key: str, value: Any) -> Any:
    kinds = optuna.distributions
    try:
        if isinstance(value, list):  # As text, which is how they return from the sweep's directory.
            return kinds.CategoricalDistribution(["null" if choice is None else str(choice) for choice in value])
        whole = isinstance(value["low"], int) and isinstance(value["high"], int)
        return (kinds.IntDistribution if whole else kinds.FloatDistribution)(**value)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"sweep.space.{key} must be a list of choices, or low, high and log: {error}") from error


def _params(job: SweepJob, space: dict[str, Any]) -> dict[str, Any] | None:
    """The job's point in `space`, or None if the space has changed and no longer holds it."""
    texts, params = dict(text.split("=", 1) for text in job.swept), {}
    try:
        for key, kind in space.items():
            params[key] = kind.to_external_repr(kind.to_internal_repr(texts[key]))
            if hasattr(kind, "low") and not kind.low <= params[key] <= kind.high:
                return None
    except (KeyError, ValueError):
        return None
    return params
