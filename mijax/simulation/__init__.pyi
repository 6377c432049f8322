from .studies import PlantedNetwork as PlantedNetwork
from .studies import SampleSizePlan as SampleSizePlan
from .studies import plan_sample_size as plan_sample_size
from .studies import planted_network as planted_network
from .studies import thesis_distributions as thesis_distributions
from .studies import thesis_study as thesis_study
from .sweeps import sweep as sweep
from .sweeps import sweep_estimators as sweep_estimators
