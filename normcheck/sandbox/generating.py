"""The child's side of a generation: the requests to a language model, and the loops that time it."""

from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from normcheck.runtimes.decoder import Decoder, Part, in_pieces
from normcheck.sandbox.sampling import block, without_collections
from normcheck.sandbox.wire import Packed, pack, unpack
from normcheck.signature import Array

# A median takes three generations, unless they are so long that one says enough.
_LEAST_GENERATIONS, _LONG_SECONDS = 3, 10
_MOST_TOKENS = 50_000
# What a NaN or an impossible token counts as, so that perplexity stays finite and fails.
_WORST_LOSS = 100


class Generating:
    """Each public method is one kind of request."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self.parts: list[Part] = []
        self._token = 0

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.parts)

    def hold(self, constants: Packed) -> dict[str, Any]:
        """Give every later call these inputs too. They are small enough to lie in the message."""
        self._decoder = Decoder(self.parts, unpack(self._scratch, constants))
        return {}

    def feed(self, tokens: list[int], rows: int, restarts: bool, spoils: int) -> dict[str, Any]:
        started = perf_counter()
        if spoils:
            self._decoder.restart()
            self._decoder.spoil(spoils)
        logits = self._fed(tokens, rows, restarts, clears=not spoils)
        ms = round((perf_counter() - started) * 1000, 6)
        return {"logits": pack(self._scratch / "outputs", {"logits": logits}), "ms": ms, "odd": self._decoder.oddity()}

    def score(self, text: list[int], most: int) -> dict[str, Any]:
        """The negative log-likelihood of each token but the first, in nats."""
        rows = (row for piece in in_pieces(self._fed, text[:-1], 0, most) for row in piece)
        losses = []
        with np.errstate(all="ignore"):
            for row, token in zip(rows, text[1:], strict=True):
                shifted = row.astype(np.float32) - row.max()
                losses.append(np.log(np.exp(shifted).sum(dtype=np.float64)) - shifted[token])
        return {"losses": np.nan_to_num(losses, nan=_WORST_LOSS).clip(max=_WORST_LOSS).tolist()}

    def time(self, prompt: list[int], steps: int, seconds: float) -> dict[str, Any]:
        """Generate freely, again and again: the ms of each step of each generation."""
        generations: list[list[float]] = []
        started = perf_counter()
        with without_collections():
            while len(generations) * steps < _MOST_TOKENS:
                generations.append([self._timed(prompt), *(self._timed() for _ in range(steps - 1))])
                elapsed = perf_counter() - started
                if elapsed >= seconds and (len(generations) >= _LEAST_GENERATIONS or elapsed > _LONG_SECONDS):
                    break
        return {"generations": generations}

    def first_tokens(self, prompt: list[int], seconds: float) -> dict[str, Any]:
        """The median time to the first token, in one short turn."""
        return {"ms": block(lambda: self._timed(prompt), seconds, lambda: None)}

    def next_tokens(self, steps: int) -> dict[str, Any]:
        """The time of so many more steps."""
        with without_collections():
            return {"ms": sum(self._timed() for _ in range(steps))}

    def _fed(self, tokens: list[int], rows: int, restarts: bool, clears: bool = True) -> Array:
        if restarts:
            self._decoder.restart(clears=clears)
        return self._decoder.feed(tokens, rows)

    def _timed(self, prompt: list[int] | None = None) -> float:
        """The ms of one step, with the choice of its token. With a prompt it is the first."""
        before = perf_counter()
        self._token = int(np.argmax(self._fed(prompt or [self._token], 1, bool(prompt), clears=False)))
        return round((perf_counter() - before) * 1000, 6)
