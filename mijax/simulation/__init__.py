"""Sampling, sweeps and sample-size planning."""
