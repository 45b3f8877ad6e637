"""In which sums a site lets its update go, whatever the server asks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lipfed_flwr.client.node_config import (
    DOMINANT_SITE,
    PART_OF_ROSTER,
    RISKS,
    TWO_SITES,
    NodeConfig,
)
from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import RefusalError, listing
from lipfed_flwr.core.types import Floats
from lipfed_flwr.data.names import key_of
from lipfed_flwr.methods.composition import why_not_summed
from lipfed_flwr.privacy.roster import Roster

MAX_SHARE = 0.8
_LEAST_SHARE = 1e-8  # a site with less is not in the sum, for all that its bits show
_SHIFTS = ("noise_std", "blur_std", "contrast", "resolution")  # each has a level for each site


@dataclass(frozen=True)
class SumRules:
    """A node's rules in one run. Each check raises `RefusalError`, with the line that would allow it."""

    node: NodeConfig
    settings: Settings

    @property
    def insists(self) -> bool:
        """Whether its update leaves only in a secure sum."""
        if self.node.secure_aggregation == "auto":
            return not catalog.DATASETS[self.settings.dataset].is_public
        return self.node.secure_aggregation

    @property
    def consents(self) -> list[str]:
        return split_list(self.node.secure_consent)

    @cached_property
    def roster(self) -> Roster:
        if not (roster := Roster.pinned_in(self.node.folder)):
            raise RefusalError(
                "it has pinned no roster for secure aggregation. There, run `lipfed setup SITE_DIR "
                "--roster FILE`, or add to node.toml: secure-aggregation = false"
            )
        return roster

    def check_run(self, sites: Sequence[str] | None) -> None:
        """Refuse at the start what the rounds would be refused for. `sites` is None until agreed."""
        settings = self.settings
        if cause := why_not_summed(settings.method):
            self.allow_plain(cause)
        if settings.secure_aggregation is False:
            self.allow_plain("the run has secure-aggregation = false")
        if not (self.insists or settings.secure_aggregation):
            return
        roster = self.roster.keys
        if sites and len(set(sites)) < len(sites):
            raise RefusalError("the run names a site twice, which would count twice in the sum.")
        if sites and (strangers := set(sites) - roster.keys()):
            raise RefusalError(f"its roster lacks {listing(sorted(strangers))}. Pin a new one.")
        if absent := sites and roster.keys() - set(sites):
            self.allow(PART_OF_ROSTER, f"the run lacks {listing(sorted(absent))} of its roster")
        named = set(map(key_of, settings.named_to_hold_out))
        if settings.hold_out_sites and (not named or named & set(map(key_of, roster))):
            self.allow(PART_OF_ROSTER, "the run leaves out sites of its roster (hold-out-sites)")
        self._check_number(len(sites or roster) - settings.holds_out_each)
        for name in ("fraction_fit", "quorum"):
            if getattr(settings, name) < 1:
                self.allow(PART_OF_ROSTER, f"the run has a {spelled(name)} below 1")
        for name in _SHIFTS:
            if len(set(map(float, split_list(getattr(settings, name))))) > 1:
                self.allow(DOMINANT_SITE, f"{spelled(name)} could blank the other sites' data")

    def check_weights(self, shares: Floats) -> None:
        """Each row has the shares of the sites in one sum."""
        counted = int((shares >= _LEAST_SHARE).sum(axis=1).min())
        if shares.max() > MAX_SHARE + 1e-9:
            self.allow(DOMINANT_SITE, f"one site has {shares.max():.1%} of the weight")
        if counted < len(self.roster.keys):
            cause = f"only {counted} of the roster's {len(self.roster.keys)} sites count in the sum"
            self.allow(PART_OF_ROSTER, cause)
        self._check_number(counted)

    def allow(self, consent: str, cause: str) -> None:
        if self.insists and consent not in self.consents:
            line = f'secure-consent = "{",".join([*self.consents, consent])}"'
            raise RefusalError(f"{cause}. {RISKS[consent]} To allow it, put in node.toml: {line}")

    def allow_plain(self, cause: str) -> None:
        if self.insists:
            raise RefusalError(
                f"{cause}, so the server would get this site's own update. To allow it, put in "
                "node.toml: secure-aggregation = false"
            )

    def _check_number(self, sites: int) -> None:
        if sites < 2:
            self.allow_plain("the sum has one site")
        if sites < 3:
            self.allow(TWO_SITES, "the sum has two sites")
