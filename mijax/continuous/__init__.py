"""Mutual information of continuous and mixed samples."""
