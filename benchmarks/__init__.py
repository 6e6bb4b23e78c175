"""Measurements of speed and memory. Each reports ratios from within one run."""
