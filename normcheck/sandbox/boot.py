"""The child's script: `boot.py child|fork|board PARENT_PID ADAPTER NAME=FILE...`.

It imports normcheck and the adapter's package by their paths, and nothing else of the parent's environment.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 - another environment's Python may be any
        sys.exit("normcheck needs Python 3.11 or later in every environment")
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    for name, _, file in (argument.partition("=") for argument in sys.argv[4:]):
        spec = spec_from_file_location(name, file)
        assert spec
        assert spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])

    from normcheck.sandbox.child import main

    main(role=sys.argv[1], parent=int(sys.argv[2]), address=sys.argv[3])
