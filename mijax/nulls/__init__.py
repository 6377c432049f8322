"""Null distributions of test statistics: calibrated, asymptotic and Monte Carlo."""
