"""Made-up data in the layouts that users bring."""

import numpy as np
import pandas as pd
from PIL import Image


def patients(rows=240, seed=0):
    generator = np.random.default_rng(seed)
    age = generator.integers(20, 90, rows)
    return pd.DataFrame(
        {
            "site": generator.choice(["North", "Süd", "West End"], rows),
            "age": age,
            "dose": np.where(
                generator.random(rows) < 0.1, np.nan, generator.gamma(2, 900, rows).round(2)
            ),
            "sex": generator.choice(["F", "M"], rows),
            "ward": generator.choice(["a", "b", "c"], rows),
            "seen": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(generator.integers(360, size=rows), "D"),
            "outcome": np.where(age + generator.normal(0, 12, rows) > 55, "ill", "well"),
        }
    )


def hospitals(seed=0):
    """High and Low have an offset in their test's scale, and at Reversed it runs the other way."""
    generator, parts = np.random.default_rng(seed), []
    shapes = {"High": (1, 1), "Low": (1, -1), "Plain": (1, 0), "Reversed": (-1, 0), "Tiny": (1, 0)}
    for site, (slope, offset) in shapes.items():
        ill = generator.integers(2, size=20 if site == "Tiny" else 500)
        test = slope * (2 * ill - 1) + offset + generator.normal(size=len(ill))
        sex = generator.choice(["F", "M"], len(ill))
        parts.append(pd.DataFrame({"site": site, "test": test.round(3), "sex": sex, "ill": ill}))
    return pd.concat(parts, ignore_index=True)


def scores(rows=6000, seed=0, shift=0.0, separation=2.0, women=0.0):
    """A model's risks of death at four sites. Oslo's may be shifted, or less far apart."""
    generator = np.random.default_rng(seed)
    site = generator.choice(["Bern", "Graz", "Oslo", "Riga"], rows)
    died, sex = generator.random(rows) < 0.35, generator.choice(["F", "M"], rows)
    mean = (died - 0.5) * np.where(site == "Oslo", separation, 2) + shift * (site == "Oslo")
    risk = 1 / (1 + np.exp(-2 * generator.normal(mean + women * (sex == "F"))))
    outcome = np.where(died, "yes", "no")
    return pd.DataFrame({"hospital": site, "sex": sex, "died": outcome, "risk": risk})


def picture(label, seed, size=(20, 16), mode="RGB"):
    """Bright at the top for the label "up", and at the bottom for any other."""
    pixels = np.random.default_rng(seed).integers(0, 90, (size[1], size[0], 3), dtype=np.uint8)
    pixels[: size[1] // 2] += 150
    return Image.fromarray(pixels if label == "up" else pixels[::-1]).convert(mode)


def image_folders(root, mode="RGB", per_label=10):
    for s, site in enumerate(("clinic", "lab")):
        for label in ("down", "up"):
            (root / site / label).mkdir(parents=True)
            for index in range(per_label):
                image = picture(label, 100 * s + index, (20 + index, 16), mode)
                image.save(root / site / label / f"{index}.png")
    return root


def visits(people=80, seed=0):
    """Each patient three times."""
    table = patients(people, seed).assign(patient=[f"P{n}" for n in range(people)])
    return table.loc[table.index.repeat(3)].reset_index(drop=True)


def image_list(folder, per_label=10):
    """Write images to `scans`, and return the table that lists them, with two for each patient."""
    files = sorted(image_folders(folder / "scans", per_label=per_label).glob("*/*/*.png"))
    number = np.arange(len(files)) // 2
    table = {
        "file": [file.relative_to(folder).as_posix() for file in files],
        "site": [file.parts[-3] for file in files],
        "outcome": [file.parts[-2] for file in files],
        "patient": number,
        "sex": np.array(["F", "M"])[number % 2],
        "age": 45 + 10 * (number // 2 % 4),
        "part": np.where(number % 5 < 3, "train", "test"),
    }
    pd.DataFrame(table).to_csv(folder / "scans.csv", index=False)
    return folder / "scans.csv"


def notes(rows=160, seed=0):
    """Short texts, of which each has its own number."""
    generator = np.random.default_rng(seed)
    words = {"ill": ["fever", "cough", "pain"], "well": ["rested", "calm", "walks"]}
    outcome = generator.choice([*words], rows)
    note = [
        " ".join([*generator.choice([*words[own], "today"], 5), f"{seed}-{row}"])
        for row, own in enumerate(outcome)
    ]
    site, sex = generator.choice(["North", "South"], rows), generator.choice(["F", "M"], rows)
    return pd.DataFrame({"site": site, "sex": sex, "note": note, "outcome": outcome})


def tone(label, seed, rate=16_000):
    """It rises for the label "up", and falls for any other."""
    times, start = np.arange(int(0.3 * rate)) / rate, np.random.default_rng(seed).uniform(300, 500)
    sound = 0.5 * np.sin(2 * np.pi * (start + 3000 * times) * times)
    return sound if label == "up" else sound[::-1]


def clip_folders(root, per_label=15, seed=0):
    import soundfile

    for s, (site, rate) in enumerate({"clinic": 8000, "lab": 16_000}.items()):
        for label in ("down", "up"):
            (folder := root / site / label).mkdir(parents=True)
            for n in range(per_label):
                soundfile.write(folder / f"{n:02}.wav", tone(label, [seed, s, n], rate), rate)
