"""The sections and conclusions about an ensemble's candidates and its side table ablation."""

from trainer.analysis.ablation import AblationOutcome, AblationResult, TableAblation
from trainer.report.sections import Section, Table
from trainer.selection.results import EnsembleSearch

OUTCOME_DESCRIPTIONS = {
    AblationOutcome.HELPS: "It helps: without it, the result is {relative_loss:.1%} worse.",
    AblationOutcome.MAY_HELP: "It may help: shuffling it causes a significant loss, but removing it does not.",
    AblationOutcome.NO_SIGNIFICANT_EFFECT: "No use: shuffling its rows causes no significant loss.",
    AblationOutcome.HURTS: "It hurts: the result is significantly better without it.",
    AblationOutcome.READER_NOT_SELECTED: "No use: the model that reads it added nothing on validation.",
    AblationOutcome.NO_READER: "Not measured: no trained candidate reads it.",
    AblationOutcome.WARM_STARTED: "Not measured: the warm start's weights were already trained on it.",
    AblationOutcome.TIMED_OUT: "Not measured: train.time_budget was used up.",
}


def build_search_sections(search: EnsembleSearch) -> list[Section]:
    """Show each candidate's validation result."""
    table = [
        {
            "model": candidate.label,
            f"validation {search.stopping_metric}": candidate.validation_score,
            "seconds for a fit": candidate.fit_seconds,
            "timed out": "yes" if candidate.is_timed_out else "no",
            "kept": "yes" if candidate.is_selected else "no",
        }
        for candidate in search.candidates
    ]
    return [Section("Model selection", describe_search(search), {"members": table})]


def describe_search(search: EnsembleSearch) -> list[str]:
    """State which candidates were selected and why, and whether the time budget affected that."""
    labels = [candidate.label for candidate in search.candidates if candidate.is_selected]
    if search.is_ensemble_selected:
        decision = f"An ensemble of {', '.join(labels)} was selected."
    else:
        decision = f"{labels[0]} was selected alone."
    if comparison := search.comparison:
        decision += (
            f" On {comparison.user_count:,} validation users that the ensemble was not trained on, its "
            f"{comparison.metric_name} was {comparison.ensemble_score:.4f} against "
            f"{comparison.best_candidate_score:.4f} for {search.candidates[0].label}."
        )
    timed_out = [
        *(candidate.label for candidate in search.candidates if candidate.is_timed_out),
        *search.skipped_labels,
    ]
    if not timed_out:
        return [decision]
    return [
        decision,
        f"The time budget cut short or skipped the search for {', '.join(timed_out)}, so another run may select "
        "differently. Raise `train.time_budget` for a complete search.",
    ]


def build_ablation_sections(result: AblationResult) -> list[Section]:
    """Show the change in the test metric for each side table."""
    table: Table = []
    for ablation in result.tables:
        row: dict[str, str | float | None] = {"table": ablation.name}
        for column, change in (("removed", ablation.removed), ("shuffled", ablation.shuffled)):
            row[column] = result.metric_sign * change.mean if change else None
            row[f"{column} ±"] = change.margin if change else None
        table.append(row | {"verdict": _describe_outcome(ablation, result.baseline_score)})
    note = (
        "The members that read a table were retrained without it, and with its rows assigned to the wrong users or "
        f"items, and the ensemble was retrained. Each value is a change in test {result.metric_name}, with a 95% "
        "confidence interval over users. The interval excludes the variance between training runs."
    )
    return [Section("Side table ablation", [note], {"audit": table})]


def describe_ablation(result: AblationResult) -> list[str]:
    """Return one line for each side table."""
    return [f"{table.name.capitalize()}. {_describe_outcome(table, result.baseline_score)}" for table in result.tables]


def _describe_outcome(ablation: TableAblation, baseline_score: float) -> str:
    relative_loss = -ablation.removed.mean / baseline_score if ablation.removed and baseline_score else 0.0
    return OUTCOME_DESCRIPTIONS[ablation.outcome].format(relative_loss=relative_loss)
