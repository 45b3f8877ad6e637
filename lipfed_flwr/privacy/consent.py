"""The weaker forms of a secure sum, which a site can allow with `secure-consent` in `node.toml`."""

from lipfed_flwr.config.fields import split_list

TWO_SITES, PART_OF_ROSTER = "two-sites", "part-of-roster"
DOMINANT_SITE, REPEATABLE = "dominant-site", "repeatable"
RISKS = {
    TWO_SITES: "In a sum of two, each site can work out the other's update.",
    PART_OF_ROSTER: "Two sums that differ by one site give away that site's update.",
    DOMINANT_SITE: "A sum that one site dominates is nearly that site's update.",
    REPEATABLE: "With batches that follow from the run's seed, a round can be repeated exactly.",
}


def known_consents(given: str | None) -> str | None:
    if unknown := set(split_list(given)) - RISKS.keys():
        raise ValueError(f"'{min(unknown)}' is none of {', '.join(RISKS)}")
    return given
