"""Mutual information in JAX: estimators, calibrated tests and genome-scale scans."""

import lazy_loader

# Names load on first use, from the list in __init__.pyi, so `mijax --help` never waits for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
