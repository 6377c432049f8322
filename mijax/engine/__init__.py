"""The tile loop: counting kernels, edge columns, q-values, selection, checkpoints and clusters."""
