"""Sequencing depth, covariates, residuals and binning."""
