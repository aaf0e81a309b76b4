"""Timing, sweeps and comparison."""
