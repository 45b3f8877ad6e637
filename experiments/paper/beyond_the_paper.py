"""levelup: against every baseline, in long runs, and where it should do no harm."""

from matplotlib.figure import Figure

from experiments.common.charts import dot_chart
from experiments.common.command import main
from experiments.common.profiles import ACS, DIGITS
from experiments.common.results import Experiment, Results, grid

PAIR = ["fedavg", "levelup"]
BASELINES = ["fedavgm", "lipfed", "afl", "term", "gifair", "qfedavg", "fedfv", "fedminmax"]
BASELINES += ["scaffold", "fedntd", "fedprox"]
AGAINST_BASELINES = grid(DIGITS, [*PAIR, *BASELINES])

# The two strongest baselines on each data set, as chosen on the validation data of seed 100.
TUNED = [
    *grid(DIGITS, ["scaffold+fedavgm"]),
    Experiment("mnist", "qfedavg+fedavgm", {"qfedavg_q": 2}),
    Experiment("fashion-mnist", "qfedavg+fedavgm", {"qfedavg_q": 5}),
]

LONG = [Experiment(data, method, {"rounds": 65}, seeds=(0,)) for data in DIGITS for method in PAIR]

# The best that the worst client can expect: all the data, with its noise, drawn afresh each epoch.
_POOLED = {"num_clients": 1, "noise_std": 1.5, "noise_fresh": True, "learning_rate": 0.01}
POOLED = [Experiment(data, "fedavg", _POOLED | {"rounds": 65}, seeds=(0,)) for data in DIGITS]

SITES = {
    "Milder noise": ("sample", {"noise_std": "0,0.2,0.45,0.9,1.3"}),
    "Harsher noise": ("sample", {"noise_std": "0.1,0.1,0.8,1.6,2.5"}),
    "One very noisy client": ("sample", {"noise_std": "0.3,0.3,0.3,0.3,2.2"}),
    "Blur": ("sample", {"noise_std": 0, "blur_std": "0,0.5,1,2,3"}),
    "Contrast": ("sample", {"noise_std": 0, "contrast": "1,0.8,0.5,0.3,0.15"}),
    "Resolution": ("sample", {"noise_std": 0, "resolution": "1,0.7,0.5,0.3,0.2"}),
    "Identical clients": ("sample", {"noise_std": 0.7}),
    "Noise, with privacy": ("sample", {"dp_epsilon": 1}),
    "ACS income": ("acs-income", {}),
    "ACS income by sex and race": ("acs-income", {"group_by": "sex,race"}),
    "ACS employment": ("acs-employment", {}),
}
NO_HARM = {
    name: [
        Experiment(data, method, changes, tuple(range(3 if data in ACS else 5))) for method in PAIR
    ]
    for name, (data, changes) in SITES.items()
}

SMALL_DATA = ("sample", "heart")
SMALL = grid(SMALL_DATA, [*PAIR, "lipfed"], seeds=5)

CLIPPED_NOISE = grid(["authors-fashion-mnist"], PAIR)

EXPERIMENTS = AGAINST_BASELINES + TUNED + LONG + POOLED + SMALL + CLIPPED_NOISE
EXPERIMENTS += [experiment for pair in NO_HARM.values() for experiment in pair]


def draw(results: Results) -> Figure:
    return dot_chart("levelup against the baselines", results, AGAINST_BASELINES)


if __name__ == "__main__":
    main()
