"""The report on one model at several sites, which audits and runs share."""
