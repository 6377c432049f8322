"""Tests of association given sequencing depth and covariates."""
