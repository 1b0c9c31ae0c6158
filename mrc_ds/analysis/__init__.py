"""Comparisons, tuning, reports and dashboards."""
