"""Refuses samples, labels and limits on which a broken model would pass."""

import logging
from collections.abc import Collection, Sequence

import numpy as np

from mpsearch.observe.reference import Case
from mpsearch.records.errors import InputError
from mpsearch.records.formats import Array, is_float
from mpsearch.similarity import Comparer
from mpsearch.similarity.task import require_useful_drop

log = logging.getLogger(__name__)


def require_judgeable(cases: Sequence[Case], comparer: Comparer, validates: bool = False) -> None:
    """Say `validates` for the samples of `--validate-data`. It also fits the comparer's task to them."""
    try:
        _require_numbers(cases, comparer.metrics)
        if task := comparer.task:
            with np.errstate(all="ignore"):
                task.fit([case.sample for case in cases], [case.outputs for case in cases])
            if not any(comparer.goals.floors.values()):
                require_useful_drop(comparer.goals.max_drop or 0, task.drop_when_broken)
    except InputError as error:
        if not validates:
            raise
        raise InputError(f"On --validate-data: {error}") from None


def shows_nothing(case: Case, names: Collection[str]) -> bool:
    """Tells whether no output holds a number in FP32. Raises InputError if a NaN among the inputs is the cause."""
    lost = [name for name in names if _has_no_number([case.outputs[name]])]
    if lost and (gaps := [name for name, array in case.sample.items() if _has_nan([array])]):
        raise InputError(
            f"'{gaps[0]}' of {case.name} holds NaN, which the model does not mask: its FP32 output "
            f"'{lost[0]}' has no finite value. Remove or mend that sample."
        )
    return len(lost) == len(names)


def _require_numbers(cases: Sequence[Case], names: Collection[str]) -> None:
    for case in cases:
        shows_nothing(case, names)
    for name in names:
        has_nan = _has_nan(arrays := [case.outputs[name] for case in cases])
        if _has_no_number(arrays):
            raise InputError(
                f"The FP32 output '{name}' is {'NaN' if has_nan else 'infinite'} on every sample, so there is nothing "
                "to compare with. Give inputs that the model can take (--data, --input-range), or --ignore-output."
            )
        if has_nan:
            log.warning("The FP32 output '%s' holds NaN on some samples; those elements are not compared.", name)


def _has_nan(arrays: Sequence[Array]) -> bool:
    return any(is_float(array.dtype) and np.isnan(array).any() for array in arrays)


def _has_no_number(arrays: Sequence[Array]) -> bool:
    floats = [array for array in arrays if is_float(array.dtype) and array.size]
    return bool(floats) and not any(np.isfinite(array).any() for array in floats)
