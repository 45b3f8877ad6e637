"""Noise on what a site shares, the ledger of it, and secure sums."""
