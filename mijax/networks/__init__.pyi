from .infer import Network as Network
from .infer import infer_network as infer_network
from .modules import Modules as Modules
from .modules import find_modules as find_modules
