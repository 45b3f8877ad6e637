"""How long each profile trains, and roughly what that costs."""

import os
from pathlib import Path
from typing import Any

import lipfed_flwr

DIGITS = ("mnist", "fashion-mnist")
FACES = ("fer2013", "utkface")
ACS = ("acs-income", "acs-employment")
PAPER_DATA = (*DIGITS, *FACES, *ACS)
AUTHORS = tuple(f"authors-{name}" for name in DIGITS)
DATA = (*PAPER_DATA, *AUTHORS, "sample", "heart")

# Real federations. `data` is the place in $LIPFED_DATA_DIR.
_IMAGES = {"dataset": "images", "min_subgroup_size": 10, "evaluate_every": 20}
REAL_SITES: dict[str, dict[str, Any]] = {
    "ist": {
        "dataset": "table",
        "data": "ist/ist.csv",
        "label": "dead_or_dependent",
        "client_column": "COUNTRY",
        "drop_columns": "patient,HOSPNUM,RDATE,HOURLOCAL,MINLOCAL,DAYLOCAL",
        "evaluate_every": 15,
    },
    "gusto": {
        "dataset": "table",
        "data": "gusto/gusto.csv",
        "label": "day30",
        "client_column": "regl",
        "evaluate_every": 15,
    },
    "impact": {
        "dataset": "table",
        "data": "impact/impact.csv",
        "label": "mort",
        "client_column": "name",
        "drop_columns": "type",
        "categorical": "motor_score",
        "evaluate_every": 15,
    },
    "heart": {
        "dataset": "table",
        "data": "heart",
        "columns": "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num",
        "label": "num",
        "label_threshold": 0,
        "categorical": "cp,restecg,slope,thal",
        "missing_values": "chol=0",
    },
    "blood-cells": _IMAGES | {"data": "blood-cells", "image_size": 32},
    "digits": _IMAGES | {"data": "digits", "image_size": 24, "rounds": 10},
    "afrisenti": {
        "dataset": "table",
        "data": "afrisenti/tweets.csv",
        "label": "label",
        "client_column": "language",
        "text_column": "tweet",
        "split_column": "split",
        "evaluate_every": 15,
    },
    "spoken-digits": {"dataset": "audio", "data": "spoken-digits", "evaluate_every": 20},
}
_SHORTER = {"rounds": 15, "local_epochs": 2, "learning_rate": 0.03}
_REDUCED_DIGITS = _SHORTER | {"model": "lenet"}
_REDUCED_FACES = {"rounds": 6, "local_epochs": 2, "model": "vgg"}
_TINY = {"dataset": "sample", "model": "logistic", "num_clients": 2, "batch_size": 4096}
_TINY |= {"evaluate_every": 2, "rounds": 3, "local_epochs": 1, "lipfed_warmup_rounds": 1}

PROFILES = ("paper", "reduced", "tiny")

# Seconds for one epoch of all clients, on two CPU cores.
_EPOCH_SECONDS = {
    "lenet": {"mnist": 1.9, "fashion-mnist": 1.9, "sample": 0.4},
    "authors-mnist": {"mnist": 5},
    "authors-fashion-mnist": {"fashion-mnist": 2.7},
    "vgg": {"fashion-mnist": 12, "fer2013": 8, "utkface": 3},
    "resnet18": {"fer2013": 350, "utkface": 230},
    "logistic": {"acs-income": 0.3, "acs-employment": 0.5, "table": 0.2, "sample": 0.2},
}


def settings_of(profile: str, data: str) -> dict[str, Any]:
    """Return what a profile sets. A data set's own defaults are the paper's Tables 2 and 3."""
    if profile == "tiny":
        return dict(_TINY)
    if sites := REAL_SITES.get(data):
        place = Path(os.environ.get("LIPFED_DATA_DIR", ""), sites["data"])
        return sites | {"data": place, "hide_below": 0}  # the data is public
    if data in AUTHORS:
        own = {"dataset": data.removeprefix("authors-"), "profile": "authors", "evaluate_every": 15}
        return own if profile == "paper" else own | _SHORTER
    if profile == "paper":
        return {"dataset": data}
    # Scoring less often saves time, and changes no result.
    shorter = _REDUCED_DIGITS if data in DIGITS else _REDUCED_FACES if data in FACES else {}
    return {"dataset": data, "evaluate_every": 3} | shorter


def seconds_of(settings: lipfed_flwr.Settings) -> float:
    """Estimate one run, from its resolved settings."""
    epoch = _EPOCH_SECONDS[settings.model][settings.dataset]
    return float(epoch * settings.rounds * settings.local_epochs)
