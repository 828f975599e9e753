"""Keep the user's own settings away from tests and benchmarks."""

import os


def forget_settings():
    """All but those that say where the tests' own files and programs are."""
    kept = tuple(f"NORMCHECK_{name}" for name in ("TEST_", "FAULT_", "ENV_", "ORT_WEB", "CHROMIUM"))
    for name in [name for name in os.environ if name.startswith("NORMCHECK_") and not name.startswith(kept)]:
        del os.environ[name]
