"""The options of the search, which `LBFGS` and `minimize` share."""

from .._lbfgs_solver import Settings
from .._optimizer import Group
from .._options import FINITE, FLAG, RATE, Option, at_least, either, integer, one_of

SEARCH: dict[str, Option] = {
    "lr": RATE,
    "max_iter": at_least(0),
    "max_eval": either(at_least(1), None),
    # Scripts pass -1 to turn a tolerance off.
    "tolerance_grad": either(FINITE, None),
    "tolerance_change": either(FINITE, None),
    "history_size": integer(1, 2**20),
    "line_search_fn": one_of("strong_wolfe", None),
    "maximize": FLAG,
}
DEFAULTS: Group = {"lr": 1, "line_search_fn": "strong_wolfe", "maximize": False}


def settings_of(group: Group) -> Settings:
    line_search = group["line_search_fn"] is not None
    # torch takes any number for a count, such as 1e3 or infinity.
    max_iter = int(min(group["max_iter"], 2**53))
    max_eval = group["max_eval"] and int(min(group["max_eval"], 2**53))
    if max_eval is None and not line_search:
        max_eval = max(max_iter * 5 // 4, 2)  # torch's limit, with room to look at the last point.
    tolerances = (group[name] for name in ("tolerance_grad", "tolerance_change"))
    tolerance_grad, tolerance_change = (
        None if t is None else max(float(t), 0.0) for t in tolerances
    )
    return Settings(
        max(float(group["lr"]), 0.0),
        max_iter,
        max_eval,
        tolerance_grad,
        tolerance_change,
        line_search,
        group["maximize"],
    )
