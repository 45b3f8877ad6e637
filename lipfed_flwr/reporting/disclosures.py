"""What every output must say about clients that were missing, and about privacy."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from lipfed_flwr.core.errors import clients_named, listing

Summary = Mapping[str, Any]


def absences(summary: Summary, clients: int) -> list[str]:
    missing = summary["missing_clients"]
    lines = []
    if (scored := summary.get("clients_scored", clients)) < clients:
        last = summary.get("round_kept", summary["rounds_completed"])
        names = clients_named(n for n, rounds in missing.items() if last in rounds["scoring"])
        lines.append(
            f"These figures cover only {scored} of {clients} clients. Not scored, and perhaps served "
            f"worse than any here: {names}."
        )
    if missing:
        each = (f"{name} ({_stages(rounds)})" for name, rounds in missing.items())
        lines.append(f"The run went on without {clients_named(each)}.")
    return lines


def round_kept(summary: Summary) -> list[str]:
    if summary["status"] != "completed" or "round_kept" not in summary:
        return []
    return [
        f"This is the model of round {summary['round_kept']}, which had the lowest validation loss "
        f"of the {summary['rounds_completed']} that were trained."
    ]


def privacy_statement(summary: Summary) -> list[str]:
    if not (privacy := summary.get("privacy")):
        return []
    bound = "" if summary["status"] == "completed" else "at most "
    spent = (
        f"Laplace noise on the shared subgroup statistics, with epsilon "
        f"{privacy['epsilon_per_round']:.4g} a round. In this run a client has spent {bound}"
        f"{summary['dp_epsilon_spent']:.6g} in total, of a budget of {privacy['epsilon_total']:.6g}, "
        "for adding or removing one record."
    )
    return [f"{spent} {privacy_limits(summary)}"]


def privacy_limits(summary: Summary) -> str:
    is_seeded = summary["privacy"]["noise"] == "seeded"
    return ("The noise is seeded, so this simulation is not private. " if is_seeded else "") + (
        "Model updates are not differentially private, and the counts of "
        f"{summary['evaluated_on']} examples and correct predictions are exact."
    )


def _stages(rounds: Mapping[str, list[int]]) -> str:
    return "; ".join(f"{stage} in round {_spans(n)}" for stage, n in rounds.items() if n)


def _spans(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return listing(f"{run[0]} to {run[-1]}" if run[1:] else run[0] for run in runs)
