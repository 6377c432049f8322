from . import plot as plot
from .core.errors import InputError as InputError
from .estimators.phi import Estimator as Estimator
from .estimators.shannon import conditional_mutual_information as conditional_mutual_information
from .estimators.shannon import entropy as entropy
from .estimators.shannon import mutual_information as mutual_information
from .inference.statistics import Statistic as Statistic
from .inference.statistics import independence_statistic as independence_statistic
from .inference.tails import TestResult as TestResult
from .tables.binning import discretize as discretize
from .tables.crosstab import crosstab as crosstab
from .tables.default_bins import default_bins as default_bins
from .tables.pooling import pool_table as pool_table

__version__: str
