from .pairs import plot_pair as plot_pair
from .pvalues import plot_pvalue_histogram as plot_pvalue_histogram
from .pvalues import plot_qq as plot_qq
from .report import write_report as write_report
from .scans import plot_mi_against_spearman as plot_mi_against_spearman
from .scans import plot_neighbourhood as plot_neighbourhood
from .sweeps import plot_sweep as plot_sweep
