"""The sweeps behind docs/results.md. Each continues where it stopped.

    python experiments/sweeps.py OUT NAME...

Each one's `comparison.csv` is copied to `experiments/results/NAME.csv`. `heart` reads the tutorial's
files from `$LIPFED_DATA_DIR/heart`.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from measuring import RESULTS

import lipfed_flwr

REDUCED = {"rounds": 15, "local_epochs": 2, "learning_rate": 0.03, "model": "lenet"}
PAIR = {"methods": "fedavg,lipfed", "seeds": "0,1,2"}
ONCE = {"methods": "lipfed", "seeds": "0"}
SHORT_VGG = {"cpu_kernels": False, "model": "vgg", "rounds": 6, "local_epochs": 2}
SHORT_RESNET = {"rounds": 6, "local_epochs": 2, "image_size": 32, "num_clients": 5}
PRIVATE = REDUCED | {"methods": "lipfed", "seeds": "0,1,2"}
ALL_METHODS = "fedavg,lipfed,afl,term,gifair,fedntd,scaffold,fedprox,qfedavg,fedfv,fedminmax"
HEART = {
    "dataset": "table",
    "data": Path(os.environ.get("LIPFED_DATA_DIR", ""), "heart"),
    "columns": "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num",
    "label": "num",
    "label_threshold": 0,
    "categorical": "cp,restecg,slope,thal",
    "missing_values": "chol=0",
}

SWEEPS: dict[str, dict[str, Any]] = {
    "mnist": PAIR | REDUCED | {"dataset": "mnist"},
    "fashion-mnist": PAIR | REDUCED | {"dataset": "fashion-mnist"},
    "sample": {"methods": ALL_METHODS, "cpu_kernels": False, "seeds": "0"},
    "acs-income": ONCE | {"dataset": "acs-income"},
    "acs-employment": ONCE | {"dataset": "acs-employment"},
    "fer2013": ONCE | SHORT_VGG | {"dataset": "fer2013"},
    "utkface": ONCE | SHORT_VGG | {"dataset": "utkface"},
    "utkface-resnet18": PAIR | SHORT_RESNET | {"dataset": "utkface", "seeds": "0"},
    "privacy-per-round": PRIVATE | {"dataset": "mnist", "vary": "dp-epsilon=0.8,1.0,1.4"},
    "privacy-total": PRIVATE | {"dataset": "mnist", "vary": "dp-total-epsilon=1,4,10"},
    "fashion-privacy-per-round": PRIVATE
    | {"dataset": "fashion-mnist", "vary": "dp-epsilon=0.8,1.0,1.4"},
    "fashion-privacy-total": PRIVATE
    | {"dataset": "fashion-mnist", "vary": "dp-total-epsilon=1,4,10"},
    "heart": PAIR | HEART | {"seeds": "0,1,2,3,4"},
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        # Scoring only the last round saves time, and changes no result.
        sweep = lipfed_flwr.compare(out=Path(sys.argv[1], name), evaluate_every=15, **SWEEPS[name])
        shutil.copy(sweep.path / "comparison.csv", RESULTS / f"{name}.csv")
