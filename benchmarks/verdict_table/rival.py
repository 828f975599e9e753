"""Polygraphy's verdict on the same case, at its defaults.

Its own data loader makes the inputs, its own runner gets the expected outputs from ONNX Runtime, and its `simple`
comparison decides. It has no runner for most targets, so every target's answer to those inputs comes through
normcheck's adapter.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import DataLoader, IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER
from trained import Feed

from normcheck.sandbox.supervision import RunError
from verdict_table.direct import answers_on

G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
onnxruntime.set_default_logger_severity(4)


def polygraphy_outcome(model: Path, target: str, original: Path, inputs: tuple[Path, ...]) -> tuple[str, str]:
    """The outcome in normcheck's words, and a message if there is no verdict."""
    try:
        feed, expected = _reference(original, inputs)
        [got], _ = answers_on(model, target, [feed])
        with np.errstate(all="ignore"):
            matches = SimpleCompareFunc()(expected, IterationResult(got))
    except RunError as error:
        return error.outcome, error.message
    except Exception as error:  # ONNX Runtime's have no closer base
        return "error", f"{type(error).__name__}: {error}"
    return "pass" if all(matches.values()) else "mismatch", ""


@lru_cache(1)
def _reference(original: Path, inputs: tuple[Path, ...]) -> tuple[Feed, IterationResult]:
    with OnnxrtRunner(SessionFromOnnx(str(original))) as runner:
        loader = DataLoader()
        loader.input_metadata = runner.get_input_metadata(use_numpy_dtypes=False)
        given = [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in inputs]
        feed = dict(zip(loader.input_metadata, given, strict=True) if given else loader[0])
        outputs = runner.infer(feed)
    if others := [name for name, value in outputs.items() if not isinstance(value, np.ndarray)]:
        raise TypeError(f"Polygraphy compares only tensors, and {others[0]} is none")
    return feed, IterationResult(outputs)
