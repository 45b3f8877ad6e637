"""The four heart hospitals run an audit and then `lipfed+adapt`, by the deployment guide's commands.

    python -m experiments.drills.heart_deployment OUT

Each node gets a copy of its own file alone and, as root, a network namespace of its own. One is
killed while it holds a request, and is started again. The audit must equal a simulation's, and
every update must have left masked.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import lipfed_flwr
from experiments.common.local_deployment import STEPS, LocalDeployment, config_text
from experiments.common.profiles import settings_of

HEART = settings_of("reduced", "heart")
SETTINGS = HEART | {"method": "lipfed+adapt", "rounds": 4, "lipfed_warmup_rounds": 1}
# The files hold no model's scores, so the audit is of one sign: angina during exercise.
AUDIT = {name: HEART[name] for name in ("columns", "label", "label_threshold")}
AUDIT |= {"prediction": "exang", "group_by": "sex"}


def deploy(out: Path) -> None:
    files = {file.stem: file for file in sorted(HEART["data"].glob("*.data"))}
    audit = AUDIT | {"num_clients": len(files), "out": out / "audit"}
    training = SETTINGS | {"num_clients": len(files), "out": out / "deployed"}
    del training["data"]
    with LocalDeployment(out / "machines", list(files)) as lab:
        print("Each machine has a network namespace" if lab.is_isolated else "All are on loopback")
        for name, file in files.items():
            lab.add_site(name, file, study=training | audit)
            lab.register(name)
        lab.pin_roster(list(files))
        for name in files:
            for config in (audit, training):
                print(lab.must(name, STEPS["check"], RUN_CONFIG=config_text(config)), flush=True)
            lab.start_node(name)
        lab.start_run(audit).wait(600)

        run, victim = lab.start_run(training), max(files)
        log = lab.folder / victim / f"site/state/site-{victim}/log/requests.jsonl"
        lab.wait_until(lambda: '"run.round": 3' in log.read_text(), "run", 600)
        lab.kill(victim)
        print(f"Killed {victim} in round 3, and starting it again", flush=True)
        lab.start_node(victim)
        run.wait(1200)
        print(lab.log("run"))


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    out = parser.parse_args(words).out.absolute()

    deploy(out)
    audit, deployed = lipfed_flwr.load(out / "audit"), lipfed_flwr.Run(out / "deployed")
    local = lipfed_flwr.audit(HEART["data"], out=out / "local-audit", quiet=True, **AUDIT)
    simulated = lipfed_flwr.run(out=out / "simulated", quiet=True, **SETTINGS)
    for name, run in (("deployed", deployed), ("simulated", simulated)):
        print(f"Accuracy, {name}: {run.rounds['accuracy'].iloc[-1]:.1%}")
    logs = out.glob("machines/*/site/state/*/log/requests.jsonl")
    replies = [json.loads(line).get("sent", {}) for log in logs for line in log.open()]
    updates = [reply["fitres.parameters"] for reply in replies if "fitres.parameters" in reply]
    holds = {
        "audit equals the simulation's": audit.subgroups.equals(
            lipfed_flwr.load(local.path).subgroups
        ),
        "run is complete": deployed.summary["status"] == "completed",
        # A masked word is this small once in eight million times.
        "updates were masked": bool(updates) and bool(np.abs(updates, dtype=float).min() > 2**40),
    }
    for what, is_so in holds.items():
        print(f"The {what}: {is_so}")
    sys.exit(not all(holds.values()))


if __name__ == "__main__":
    main()
