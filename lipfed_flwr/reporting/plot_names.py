"""Users' names in Matplotlib's figures: short, still distinct, and in a font that has them."""

from collections import defaultdict
from collections.abc import Iterable
from os.path import commonprefix

from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font


def fonts_for(names: Iterable[str]) -> tuple[list[str], set[str]]:
    """Return the installed font families that the names need, and the characters that none has."""
    usual = get_font(findfont(FontProperties()))
    families = [usual.family_name]
    lacking = {c for name in names for c in name if not usual.get_char_index(ord(c))}
    for entry in sorted(fontManager.ttflist, key=lambda entry: entry.name) if lacking else ():
        is_plain = entry.style == "normal" and entry.weight == 400
        if is_plain and not entry.name.startswith(("Last Resort", "STIX", "cm")):
            font = get_font(entry.fname)
            if found := {c for c in lacking if font.get_char_index(ord(c))}:
                families.append(entry.name)
                lacking -= found
    return families, lacking


def stand_ins(names: Iterable[str]) -> dict[str, str]:
    """Number the names that cannot be drawn."""
    distinct = list(dict.fromkeys(names))
    lacking = fonts_for(distinct)[1]
    undrawable = (name for name in distinct if lacking & set(name))
    return {name: f"#{number}" for number, name in enumerate(undrawable, start=1)}


def shortened(names: Iterable[str], most: int) -> dict[str, str]:
    """Cut out the middle of long names, unless that is where they differ."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        short = name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}"
        alike[short].append(name)
    result = {}
    for short, group in alike.items():
        both_ways = group, [name[::-1] for name in group]
        start, end = (len(commonprefix(each)) for each in both_ways)  # noqa: RUF071, as these are no paths
        for name in group:
            middle = name[max(start - 4, 0) : len(name) - max(end - 4, 0)]
            result[name] = short if len(group) == 1 else f"{name[:6]}…{middle}…"
    return result
