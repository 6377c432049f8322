from .errors import InputError as InputError
from .matrix import Matrix as Matrix
