"""The methods that LipFed is compared with.

All but `fedavgm` and `levelup` use only the interface that is open to your own. A client's loss F_k
is that of the model it received, in eval mode, on a fixed sample of its training rows. Projections
and norms use trainable parameters only.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

# A run loads this package under another name, so its own can go to a user's `baselines.py`.
_theirs = PathFinder.find_spec(__name__, [os.getcwd()])
if _theirs and _theirs.loader and _theirs.origin != __file__:
    sys.modules[__name__] = module_from_spec(_theirs)
    _theirs.loader.exec_module(sys.modules[__name__])
