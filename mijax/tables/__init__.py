"""From samples to count tables: binning, cross-tabulation and pooling."""
