"""What a model's trials have shown, as plain data that another process can go on from."""

from __future__ import annotations

from typing import Any

from torch import nn

from normsurgery.core.changed_inputs import may_be_changed
from normsurgery.core.sites import OutputForm, Record, record_of
from normsurgery.surgery.swap.called import taken_norms


def trial_results(model: nn.Module) -> list[dict[str, Any]]:
    """Return one entry for each swapped norm. Names would not do, since wrappers change them."""
    results = []
    for record in _records(model):
        may_be_changed(record)
        outputs = {name: list(form) for name, form in record.output_forms().items()}
        results.append({"outputs": outputs, "input_is_changed": record.input_is_changed})
    return results


def restore_trial_results(model: nn.Module, results: list[dict[str, Any]]) -> None:
    """Let the model skip those trials, unless it has other norms than the one that made them."""
    records = _records(model)
    for record, result in zip(records, results) if len(records) == len(results) else ():
        record.restored = {name: OutputForm(*form) for name, form in result["outputs"].items()}
        record.input_is_changed = result["input_is_changed"]


def _records(model: nn.Module) -> list[Record]:
    return [record_of(norm.low_precision) for norm in taken_norms(model)]
