from .samplers import binomial as binomial
from .samplers import multinomial as multinomial
from .tables import random_tables as random_tables
