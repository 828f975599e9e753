"""On the path of a service, this spares it the import of PyTorch for each probe and each canary."""

import sys

sys.modules["torch"] = None
