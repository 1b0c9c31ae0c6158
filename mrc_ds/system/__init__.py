"""Errors, ranks, locks, atomic writes and cache folders."""
