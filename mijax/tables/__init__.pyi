from .binning import default_bins as default_bins
from .binning import discretize as discretize
from .contingency import crosstab as crosstab
from .contingency import pool_table as pool_table
