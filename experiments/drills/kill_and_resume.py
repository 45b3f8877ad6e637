"""Kill a private `scaffold+lipfed` run with SIGKILL at random moments, and resume it each time.

    python -m experiments.drills.kill_and_resume OUT [KILLS]

The result must equal that of a run that never stopped: model, rounds, summary and ledgers.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import lipfed_flwr
from experiments.common.measuring import LIPFED

SETTINGS = (
    "--method scaffold+lipfed --dp-epsilon 1 --num-clients 4 --local-epochs 1 --fraction-fit 0.75"
)


def ledgers(folder: Path) -> dict[tuple[str, str], Any]:
    return {
        (file.parent.name, name): release
        for file in folder.glob("client-state/*/ledger.json")
        for releases in json.loads(file.read_text())["runs"].values()
        for name, release in releases.items()
    }


def outcome(folder: Path) -> list[Any]:
    run = lipfed_flwr.Run(folder)
    summary = {name: value for name, value in run.summary.items() if name != "run_id"}
    rounds = run.rounds.drop(columns="seconds").to_csv()
    return [(folder / "model.safetensors").read_bytes(), rounds, summary, ledgers(folder)]


def kill_once(command: list[str], seconds: float, is_total: bool) -> None:
    """Kill `lipfed` this long after it begins to train, alone or with all that it started."""
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Device") for line in process.stdout), "the run did not start"
        time.sleep(seconds)
        family = process.children(recursive=True)
        for member in [process, *(family if is_total else [])]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        assert process.wait() == -9, "the run ended before the kill"
    _, alive = psutil.wait_procs(family, timeout=10)
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in alive), "a process outlived the kill"


def kill_repeatedly(command: list[str], folder: Path, kills: int, longest: float) -> None:
    moments = random.Random(0)
    for number in range(kills):
        before = ledgers(folder)
        kill_once(command, moments.uniform(0, longest), is_total=number % 2 == 1)
        after, summary = ledgers(folder), lipfed_flwr.Run(folder).summary
        assert before.items() <= after.items(), "a release was forgotten"
        spent = max(sum(r["epsilon"] for (k, _), r in after.items() if k == c) for c, _ in after)
        assert summary["status"] == "interrupted" and summary["dp_epsilon_spent"] >= spent
        print(
            f"Kill {number + 1}: after round {summary['rounds_completed']}, spent {spent}",
            flush=True,
        )


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("kills", type=int, nargs="?", default=20)
    options = parser.parse_args(words)

    out, kills = options.out, options.kills
    command = [*LIPFED, "run", *SETTINGS.split(), "--rounds", str(3 * kills + 5)]
    command += ["--lipfed-warmup-rounds", "3", "--resume", "--out"]
    subprocess.run([*command, str(out / "whole"), "--quiet"], check=True)
    a_round = lipfed_flwr.Run(out / "whole").rounds["seconds"].median()
    kill_repeatedly([*command, str(out / "killed")], out / "killed", kills, longest=5 * a_round)
    subprocess.run([*command, str(out / "killed"), "--quiet"], check=True)
    is_same = outcome(out / "killed") == outcome(out / "whole")
    print(f"After {kills} kills, the same as a run that never stopped: {is_same}")
    sys.exit(not is_same)


if __name__ == "__main__":
    main()
