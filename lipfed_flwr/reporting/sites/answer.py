"""The answer in plain sentences: is there a gap, for whom, why, and what could have been missed."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.causes import MovedThreshold
from lipfed_flwr.metrics.findings import Comparison, worst_subgroup_interval
from lipfed_flwr.reporting.sites import alerts, crowd
from lipfed_flwr.reporting.sites.terms import (
    Terms,
    counted,
    figure_text,
    joined,
    points,
    worst_sentence,
)

_CATEGORIES_IN_OPENING, _COARSE_BINS = 2, 64
_CAUSES = {
    "threshold": "the threshold does not suit the site",
    "separation": "the model tells the cases apart less well there",
    "case-mix": "the model is right and the patients differ, so no change is advised",
    "unclear": "the cause is unclear",
}


@dataclass(frozen=True)
class Answer:
    analysis: Analysis
    terms: Terms
    summary: Mapping[str, Any]

    @cached_property
    def reversed(self) -> list[int]:
        return alerts.reversed_sites(self.analysis, self.summary)

    @property
    def is_all_case_mix(self) -> bool:
        return {cause.name for cause in self.analysis.causes.values()} == {"case-mix"}

    def _alerts(self) -> list[list[str]]:
        return [
            alerts.reversal(self.analysis, self.terms, self.reversed),
            alerts.falls(self.summary, self.terms),
            alerts.not_judged(self.analysis, self.terms, self.summary),
        ]

    def opening(self) -> list[str]:
        """Return the paragraphs that a reader must not miss."""
        findings, parts = self.analysis.findings, [self._sites(), self._categories()]
        gaps = findings.at_clients, findings.in_categories
        at_sites, in_categories = (each[0].gap.value if each else 0 for each in gaps)
        if in_categories > at_sites:
            parts.reverse()
        # That sites are alike says little if the model hardly tells the cases apart anywhere.
        chance = 1 / len(self.analysis.layout.labels)
        is_idle = (
            self.analysis.usual_prediction()
            or self.analysis.pooled["balanced_accuracy"].low < chance
        )
        parts.insert(0 if is_idle and not any(gaps) else 2, self._overall() + self.calibration())
        together = crowd.spread(self.analysis, own) if (own := self.analysis.crowd) else []
        parts = [*self._alerts(), together, *parts, self._worst()]
        return [" ".join(sentences) for sentences in parts if sentences]

    def size(self) -> str:
        evidence = self.analysis.evidence
        sites = counted(int(evidence.answered.sum()), "site")
        if evidence.hidden.any():  # whoever knows the total could work out the rest
            return f"Cases at {sites}"
        return f"{counted(int(evidence.cells.count.sum()), 'case')} at {sites}"

    def by_site(self) -> dict[str, list[str]]:
        """Return the paragraphs on each site that has a finding, with the largest gap first."""
        analysis, sites = self.analysis, {}
        for client in self._flagged():
            own = [found for found in analysis.findings.at_clients if found.client == client]
            lines = [f"{self._gap(found)} {self._cause(found)}".strip() for found in own]
            if client not in self.reversed and (moved := analysis.moved_thresholds.get(client)):
                lines.append(self._moved(client, moved))
            lines += [f"Check the data first: {text}" for text in self.warnings_about(client)]
            sites[self.terms.site(client)] = lines
        return sites

    def by_category(self) -> list[str]:
        return [self._category_gap(found) for found in self.analysis.findings.in_categories]

    def warnings_about(self, client: int | None) -> Sequence[str]:
        assert client is not None
        name = self.analysis.layout.clients[client]
        codes = {problem["code"] for problem in self.summary["problems"] if problem["site"] == name}
        return () if codes == {"same-person"} else self.summary["site_warnings"].get(name, ())

    def limits(self) -> list[str]:
        """Return what was left out of the figures, or makes them less exact."""
        evidence, findings, lines = self.analysis.evidence, self.analysis.findings, []
        if self.analysis.overall is not evidence:
            lines, evidence = [crowd.POOLED_NOTE], self.analysis.overall
        elif evidence.hidden.any():
            lines.append(
                f"Subgroups of fewer than {evidence.fewest} people are hidden (hide-below), like empty "
                "ones. They are not judged, and count in a site's rates only where that many are pooled."
            )
        if evidence.layout.is_binary and not evidence.whole.all():
            lines.append(
                "Where one label is hidden, figures that need the true mix of labels, such as PPV and "
                "calibration, leave out the other label's cases of the same site and group too. A site "
                "that can show only one label has no accuracy."
            )
        lines += [] if self.analysis.crowd else self._limits_at_sites()
        if evidence.tally.rounded is not None and evidence.tally.rounded.any():
            lines.append(
                "Where a subgroup has few right or few wrong answers, their number is rounded by "
                "about half a case, in every figure (hide-below)."
            )
        if findings.too_small_to_matter:
            lines.append(
                f"Not listed: {counted(findings.too_small_to_matter, 'gap')} beyond chance, but "
                f"under the {100 * self.analysis.min_gap:g} points that count as mattering (min-gap)."
            )
        if not self.analysis.layout.scale.gives_probabilities:
            lines.append("Points are no probabilities, so there is no calibration.")
        edges = evidence.tally.edges
        if edges is not None and len(edges) <= _COARSE_BINS:
            lines.append(
                f"Scores were counted in only {len(edges) - 1} bins, which makes every AUC too low, "
                "and curves and moved thresholds rough."
            )
        return lines

    def _limits_at_sites(self) -> list[str]:
        evidence, lines = self.analysis.evidence, []
        lacks_label = (evidence.by_label.count == 0).any(axis=1) & (evidence.rest[:, -1, 0] == 0)
        if (
            evidence.fewest
            and (sites := np.flatnonzero(lacks_label & (evidence.counts.sizes > 0))).size
        ):
            lines.append(
                f"At {joined([*map(self.terms.site, sites.tolist())])}, the accuracy leaves out any "
                "cases of a label that is hidden there."
            )
        if (fits := evidence.tally.fits) is not None and evidence.fewest:
            has_rows = (evidence.cells.count * evidence.whole[:, None]).any(axis=(1, 2))
            if (sites := np.flatnonzero(has_rows & ~fits.any(axis=(1, 2)))).size:
                lines.append(
                    f"At {joined([*map(self.terms.site, sites.tolist())])}, the scores are so sure or "
                    "so few that a Brier score or calibration slope would count the errors (hide-below)."
                )
        absent = (evidence.by_label.count == 0) & ~evidence.hidden.any(axis=2)
        absent &= evidence.by_label.count.any(axis=1, keepdims=True)
        if gaps := [
            f"{self.terms.cases(g)} at {self.terms.site(k)}" for k, g in np.argwhere(absent)
        ]:
            lines.append(f"There are no {joined(gaps, 4)}, so figures that need them are empty.")
        return lines

    def _flagged(self) -> list[int]:
        clients = (found.client for found in self.analysis.findings.at_clients)
        return [client for client in dict.fromkeys(clients) if client is not None]

    def _sites(self) -> list[str]:
        evidence, findings = self.analysis.evidence, self.analysis.findings
        if flagged := self._flagged():
            largest, names = findings.at_clients[0], joined(list(map(self.terms.site, flagged)))
            where = (
                "There,"
                if len(flagged) == 1 and not self.is_all_case_mix
                else f"The largest gap is at {self.terms.site(largest.client)}, where"
            )
            lines = [
                "The model's error rates differ between sites, as its own risks predict."
                if self.is_all_case_mix
                else f"The model does not work equally well at every site. At {names}, some cases "
                f"are served worse than {self._elsewhere()}, by more than chance.",
                f"{where} the model {self._rates(largest)}.",
                self._causes(),
            ]
            if doubted := [self.terms.site(k) for k in flagged if self.warnings_about(k)]:
                lines.append(f"The data of {joined(doubted)} may be at fault: see its warnings.")
            return [line for line in lines if line]
        is_told = self.reversed or self.analysis.reversed or self.analysis.crowd
        if is_told or "clients" not in findings.largest_open:
            return []
        start = f"No site was found where any group is served worse than {self._elsewhere()}."
        if any(self._alerts()[2]) or self.summary.get("clients_scored", math.inf) < len(
            evidence.cells.count
        ):
            start = f"Of what could be judged, no group is clearly served worse than {self._elsewhere()}."
        elif self.summary.get("falls"):
            start = "No site stands out from the others in that fall."
        start += " That does not prove the sites equal."
        if findings.detectable < findings.largest_open["clients"].gap.high:
            start += (
                " In a subgroup of typical size, a gap under "
                f"{points(findings.detectable)} points could easily have been missed."
            )
        return [start, self._left_open("clients")]

    def _elsewhere(self) -> str:
        is_new = self.analysis.evidence.reference
        return "at the sites that the model was trained on" if is_new else "at the other sites"

    def _left_open(self, kind: str) -> str:
        widest = self.analysis.findings.largest_open[kind]
        return (
            f"The largest gap that the data cannot rule out is {points(max(widest.gap.high, 0))} "
            f"points, for {self.terms.compared(widest)}."
        )

    def _rates(self, found: Comparison) -> str:
        text = (
            f"gets {found.rate:.1%} of the {self.terms.cases(found.label, found.stratum)} right, "
            f"against {found.other_rate:.1%} {self._elsewhere()}"
        )
        columns = joined([*self.terms.layout.attributes] or [""])
        if not found.is_like_for_like:
            text += f", whatever their {columns}"
        elif found.stratum is None:
            text += f", for the same mix of {columns}"
        return text

    def _gap(self, found: Comparison) -> str:
        return (
            f"The model {self._rates(found)}. Its {self.terms.metric(found.label)} is "
            f"{_gap_text(found)}."
        )

    def _causes(self) -> str:
        if not self.analysis.layout.is_binary:
            return ""
        if self.analysis.evidence.bins is None:
            return "Without the model's scores, the cause cannot be told."
        sites: dict[str, dict[str, None]] = {}
        for found, cause in self.analysis.causes.items():
            if found.client not in self.reversed:
                sites.setdefault(cause.name, {})[self.terms.site(found.client)] = None
        times = Counter(site for names in sites.values() for site in names)
        for name in ("case-mix", "unclear"):  # a site is named once, and a fault comes first
            times.subtract(twice := [site for site in sites.get(name, ()) if times[site] > 1])
            sites[name] = {site: None for site in sites.get(name, ()) if site not in twice}
        return " ".join(
            f"At {joined(list(sites[name]))}, {text}."
            for name, text in _CAUSES.items()
            if sites.get(name)
        )

    def _cause(self, found: Comparison) -> str:
        cause = self.analysis.causes[found]
        if found.client in self.reversed:
            return "The site looks reversed."
        if math.isnan(cause.auc):
            return ""
        aucs = f"AUC {cause.auc:.2f} here, {cause.auc_elsewhere:.2f} elsewhere"
        if cause.name == "separation":
            return (
                f"The cause is poorer separation: the model tells the cases apart less well here "
                f"({aucs}). Another threshold would only trade one kind of error for the other. Look "
                "at how this site's cases and data differ."
            )
        predicted = f"The site's own risks predict {cause.expected_rate:.1%}"
        if cause.name == "case-mix":
            return (
                f"The cause is case mix: the patients differ. {predicted}, and as far as the data can "
                "tell they come true as they do elsewhere. So the model is right here, and another "
                "threshold would treat people with the same risk differently. No change is advised."
            )
        if cause.is_expected:
            return (
                f"{predicted}, so its patients may explain the gap. But those risks may also come true "
                f"otherwise than elsewhere ({aucs}). Look at its calibration before you change anything."
            )
        if cause.name == "unclear":
            return (
                "The data cannot tell whether the cause is the threshold, poorer separation or the "
                f"site's patients ({aucs})."
            )
        direction = "less" if found.label == self.analysis.layout.positive else "more"
        shift = (
            f"cases of both kinds are flagged {direction} readily here, so the "
            f"{self.terms.metric(1 - found.label)} is higher than elsewhere"
        )
        if cause.has_lower_auc:
            return f"The main cause is the threshold: {shift}. Separation is poorer too ({aucs})."
        return f"The cause is the threshold: {shift}. Separation is not clearly poorer ({aucs})."

    def _moved(self, client: int, moved: MovedThreshold) -> str:
        yes = self.analysis.layout.positive
        changes = [
            f"{self.terms.metric(label)} from {moved.before[label]:.1%} to "
            f"{figure_text('tpr', moved.after[label])}"
            for label in (yes, 1 - yes)
        ]
        return (
            f"A threshold of {self.terms.score(moved.threshold, 3)} for the whole site would change its "
            f"{changes[0]}, and its {changes[1]}. Elsewhere they are {moved.elsewhere[yes]:.1%} and "
            f"{moved.elsewhere[1 - yes]:.1%}."
        )

    def _categories(self) -> list[str]:
        findings, columns = self.analysis.findings, list(self.analysis.layout.attributes)
        if found := findings.in_categories:
            differing = list(dict.fromkeys(each.category[0] for each in found if each.category))
            lines = [f"Across the sites, the model's errors differ by {joined(differing)}."]
            lines += [
                self._category_gap(each, briefly=True) for each in found[:_CATEGORIES_IN_OPENING]
            ]
            if rest := found[_CATEGORIES_IN_OPENING:]:
                lines.append(f"The report has {counted(len(rest), 'smaller gap')}.")
            return lines
        if "categories" in findings.largest_open:
            gap = f"gap of {100 * self.analysis.min_gap:g} points or more"
            return [f"No {gap} was found by {' or '.join(columns)}.", self._left_open("categories")]
        return [f"There are too few cases to compare by {joined(columns)}."] if columns else []

    def _category_gap(self, found: Comparison, briefly: bool = False) -> str:
        assert found.category is not None
        (column, value), layout = found.category, self.analysis.layout
        strata, cells = layout.categories()[found.category], self.analysis.overall.cells
        ours, theirs = (cells[:, found.label][:, mask].sum(axis=1) for mask in (strata, ~strata))
        rest = [other for other in layout.attributes[column] if other != value]
        others = f"{column} = {rest[0]}" if len(rest) == 1 else f"the other values of {column}"
        rate, other = ours.sum().value, theirs.sum().value
        text = (
            f"For {column} = {value}, the model gets {rate:.1%} of the {self.terms.cases(found.label)} "
            f"right, against {other:.1%} for {others}."
        )
        metric, lower = self.terms.metric(found.label), (ours.value < theirs.value).sum()
        if self.analysis.overall is not self.analysis.evidence:
            return text if briefly else f"{text} That is {_gap_text(found)}."
        if (both := ((ours.count > 0) & (theirs.count > 0)).sum()) > 1:
            share = "all" if lower == both else f"{lower} of"
            text += f" That {metric} is lower at {share} {both} sites."
        if briefly and abs(other - rate - found.gap.value) < 0.01:  # else the mix of sites misleads
            return text
        return f"{text} Within the same site it is {_gap_text(found)}."

    def calibration(self, whose: str = "Its") -> list[str]:
        return [f"{whose} probabilities are {fault}" for fault in self._slopes() + self._levels()]

    def _slopes(self) -> list[str]:
        if not (slopes := self.analysis.wrong_slopes):
            return []
        client, slope = min(slopes.items(), key=lambda each: min(each[1], 1 / max(each[1], 1)))
        fault = "overconfident" if slope < 1 else "too cautious"
        where = "" if client is None else f" at {self.terms.site(client)}"
        text = f"{fault}{where}: the calibration slope is {slope:z.2f}, and not 1."
        if others := [self.terms.site(k) for k in slopes if k != client]:
            text += f" It is far from 1 at {joined(others, 4)} too."
        return [text]

    def _levels(self) -> list[str]:
        off = self.analysis.miscalibrated
        if not off:
            return []
        ratios = {k: self.analysis.by_client[k]["observed_over_expected"].value for k in off}
        ends = dict.fromkeys([min(off, key=ratios.__getitem__), max(off, key=ratios.__getitem__)])
        each = [
            f"{ratios[k]:.2f} times as common as predicted at {self.terms.site(k)}" for k in ends
        ]
        return [
            f"clearly off at {counted(len(off), 'site')}: "
            f"{self.terms.cases(self.analysis.layout.positive)} are {joined(each)}."
        ]

    def _overall(self) -> list[str]:
        pooled, layout = self.analysis.pooled, self.analysis.layout
        if math.isnan(pooled["balanced_accuracy"].value):
            return []
        yes, evidence, where = layout.positive, self.analysis.overall, "Over all sites"
        if evidence.fewest and not evidence.by_label.count[evidence.answered].all():
            where = "Over the cases that the sites can report"
        if self.terms.is_positive_doubtful:
            text = (
                f"{where}, the model gets {pooled['specificity'].value:.1%} of the "
                f"{self.terms.cases(1 - yes)} right, and {pooled['sensitivity'].value:.1%} of the "
                f"{self.terms.cases(yes)}."
            )
        elif layout.is_binary:
            text = (
                f"{where}, the model detects {pooled['sensitivity'].value:.1%} of the "
                f"{self.terms.cases(yes)} (sensitivity), and rightly clears "
                f"{pooled['specificity'].value:.1%} of the {self.terms.cases(1 - yes)} (specificity)."
            )
        else:
            share = pooled["balanced_accuracy"].value
            text = f"{where}, the model gets {share:.1%} right, as a mean over the labels."
        lines, auc = [text], pooled["auc"]
        if not math.isnan(auc.value):
            lines.append(f"Its AUC is {auc.value:.2f}, where 0.5 is guessing and 1 is perfect.")
        if self.terms.is_positive_doubtful:
            lines.append("Set positive to the label that the model should detect.")
        if usual := self.analysis.usual_prediction():
            lines.append(
                f"It answers {self.terms.label(usual[0])} for {usual[1]:.1%} of all cases, which "
                "leaves little room for sites to differ."
            )
            if auc.low > 0.5:
                lines.append("Its scores do tell the cases apart, so consider another threshold.")
        return lines

    def _worst(self) -> list[str]:
        evidence = self.analysis.evidence
        if self.analysis.crowd:
            return crowd.worst_group(self.analysis.crowd, self.terms)
        if not evidence.judged.any():
            return []
        tpr = np.where(evidence.judged, evidence.cells.value, np.inf)
        client, label, stratum = map(int, np.unravel_index(tpr.argmin(), tpr.shape))
        place = f"{self.terms.cases(label, stratum)} at {self.terms.site(client)}"
        return [worst_sentence(place, tpr.min(), *worst_subgroup_interval(evidence))]


def _gap_text(found: Comparison) -> str:
    gap, low, high = map(points, found.gap)
    return f"{gap} points lower (95% interval {low} to {high})"
