"""Tests of association between pairs of genes."""
