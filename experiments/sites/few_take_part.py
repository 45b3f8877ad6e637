"""LipFed beside FedAvg when 5% of many small clients train in a round.

python -m experiments.sites.few_take_part OUT [--evaluate-on validation]
"""

import argparse

import lipfed_flwr

SETTINGS = {
    "dataset": "mnist",
    "num_clients": 200,
    "divide_test": True,
    "noise_std": [0.0] * 160 + [1.0] * 40,
    "model": "logistic",
    "fraction_fit": 0.05,
    "rounds": 80,
    "evaluate_every": 80,
    "engine": "local",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--evaluate-on", default="test")
    options = vars(parser.parse_args())
    lipfed_flwr.compare(methods=["fedavg", "lipfed"], seeds=[0, 1, 2], **SETTINGS | options)


if __name__ == "__main__":
    main()
