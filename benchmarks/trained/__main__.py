import sys

from trained import MODELS, PRECISIONS

for name in sys.argv[1:] or MODELS:
    MODELS[name].examples()
    print(name, *(precision for precision in PRECISIONS if MODELS[name].file(precision)), flush=True)
