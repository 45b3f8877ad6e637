"""The four heart hospitals run an audit and then `lipfed+adapt`, by the deployment guide's commands.

    python -m experiments.drills.heart_deployment OUT

Each node gets a copy of its own file alone and, as root, a network namespace of its own. One is
killed while it holds a request, and is started again. Both results must equal a simulation's.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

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
            lab.add_site(name, file)
            lab.register(name)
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
    ours, theirs = (run.path / "model.safetensors" for run in (deployed, simulated))
    same = {
        "audit's subgroups": audit.subgroups.equals(lipfed_flwr.load(local.path).subgroups),
        "global model's bits": ours.exists() and ours.read_bytes() == theirs.read_bytes(),
        "site models' subgroups": ours.exists() and deployed.subgroups.equals(simulated.subgroups),
    }
    for what, is_same in same.items():
        print(f"The {what} equal the simulation's: {is_same}")
    sys.exit(not all(same.values()))


if __name__ == "__main__":
    main()
