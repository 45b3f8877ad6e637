"""One scale for all images of over 8 bits: x becomes (x - low) / (high - low), clipped to [0, 1].

A scale for each image would let one bright pixel darken the rest, and a site's would hide or invent
a difference between sites.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.types import Floats
from lipfed_flwr.data.fewest import Fewest
from lipfed_flwr.data.survey import Survey

Range = tuple[float, float]
_USUAL_TOPS = (1, 255, 4095, 65_535)


def given_range(settings: DataSettings) -> Range | None:
    if settings.pixel_range is None:
        return None
    low, high = map(float, split_list(settings.pixel_range))
    return low, high


def image_range(values: Floats) -> Range:
    """Return what an image's values span, without a thousandth at each end: sensors have hot pixels."""
    finite = values[np.isfinite(values)]
    if len(finite) < 3:
        return 0, 0
    skipped = max(1, len(finite) // 1000)
    low, high = np.partition(finite, (skipped, -1 - skipped))[[skipped, -1 - skipped]]
    return float(low), float(high)


def joint_range(ranges: Floats | Sequence[Range]) -> Range | None:
    """Return the range that holds all of these, where NaN stands for an 8-bit image."""
    if np.isnan(ranges).all():
        return None
    return float(np.nanmin(ranges)), float(np.nanmax(ranges))


def shared_range(ranges: Floats, few: Fewest) -> Range | None:
    """Return a site's range as it may be told: what enough people's images reach, rounded."""
    if not few.hides:
        return joint_range(ranges)
    if not few.are_enough(is_deep := ~np.isnan(ranges[:, 0])):
        return None
    (lows, highs), few = ranges[is_deep].T, few.among(is_deep)
    low, high = sorted((-few.highest_shared(-lows), few.highest_shared(highs)))
    # A sensor's usual top must stay the top.
    top = next((top for top in _USUAL_TOPS if high <= top), math.inf)
    low, high = _outwards(low, high)
    return low, min(high, top)


def _outwards(low: float, high: float) -> Range:
    step = 10.0 ** (math.floor(math.log10(high - low or 10)) - 1)
    return math.floor(low / step) * step, (math.floor(high / step) + 1) * step


def compare_ranges(surveys: Sequence[Survey]) -> Iterator[Problem]:
    ranges = {survey.site: survey.pixel_range for survey in surveys if survey.pixel_range}
    for site, own in ranges.items():
        others = [other for other in ranges if _overlap(own, ranges[other]) < 0.1]
        if len(others) > (len(ranges) - 1) / 2:
            yield replace(_other_range(own, ranges[others[0]], f"at site {others[0]}"), site=site)
        elif len(ranges) < len(surveys):
            yield Problem("mixed-bit-depths", site, facts={"own": _text(own)})


def agree_on_range(surveys: Sequence[Survey]) -> Range | None:
    """Return the range of all sites' training images."""
    if (joint := joint_range([s.pixel_range for s in surveys if s.pixel_range])) is None:
        return None
    low, high = joint
    top = next((top for top in _USUAL_TOPS if high <= top), 0)
    if low >= 0 and top and (high - low >= top / 4 or any(s.has_8_bit_images for s in surveys)):
        return 0, top
    return _outwards(low, high)  # so that most seeds share one decoded copy


def compare_new_images(
    ranges: Floats | Sequence[Range], trained_on: Range | None
) -> Iterator[Problem]:
    if (own := joint_range(ranges)) is None:
        return
    if trained_on is None:
        yield Problem("no-pixel-range")
    elif _overlap(own, trained_on) < (0.1 if len(ranges) >= 10 else 0.01):
        yield _other_range(own, trained_on, "in the run")


def _other_range(own: Range, other: Range, where: str) -> Problem:
    facts = {"own": _text(own), "where": where, "other": _text(other)}
    return Problem("other-pixel-range", facts=facts)


def _overlap(first: Range, second: Range) -> float:
    """Return the length of what two ranges share, as a share of what they cover."""
    covered = max(first[1], second[1]) - min(first[0], second[0])
    return (min(first[1], second[1]) - max(first[0], second[0])) / covered if covered else 1


def _text(values: Range) -> str:
    return f"{values[0]:g} to {values[1]:g}"
