"""A language model in a session, as typed calls. `generating.py` answers them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from normcheck.runtimes.decoder import in_pieces, steps_singly
from normcheck.runtimes.wiring import Wiring
from normcheck.sandbox.session import Session
from normcheck.sandbox.wire import pack
from normcheck.signature import Array, Tensors

# The logits of one call are kept to about these sizes, by taking a long text in pieces.
_PASS_BYTES, _SCORED_BYTES, _LEAST_ROWS = 2**25, 2**28, 32
# The vocabulary that is assumed until a call has shown it.
_USUAL_SIZE = 2**16
_FIRST_STEPS = 4


class Decoding:
    """Steps are counted from 0, which takes the prompt. Step k takes the k-th of the tokens that follow that."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._wirings: list[Wiring] = []
        self._size = _USUAL_SIZE
        # What was odd about the cache after the last call.
        self.oddity: str | None = None
        # Whether the last `in_one_pass` really was one.
        self.was_whole = True

    def join(self, wiring: Wiring | None) -> None:
        """Add the file that the session has just opened."""
        assert wiring
        self.session.join(wiring)
        self._wirings.append(wiring)

    def hold(self, constants: Tensors) -> None:
        """Give every later call these small inputs too."""
        self.session.decoding("hold", "taking its inputs", constants=pack(Path(), constants))

    def start(self, prompt: Sequence[int], *, spoils: int = 0) -> Array:
        """The logits of step 0. If it `spoils`, a fixed cache has noise in the slots that so many tokens do not use."""
        return self._feed(list(prompt), 1, True, spoils)[0, ...]

    def step(self, token: int) -> Array:
        return self._feed([token], 1, False)[0, ...]

    def freely(self, prompt: Sequence[int], steps: int) -> Iterator[Array]:
        """The logits of each step, when each takes the top token of the one before."""
        yield (logits := self.start(prompt))
        for _ in range(steps - 1):
            yield (logits := self.step(int(logits.argmax())))

    def quickly(self, prompt: list[int], tokens: list[int]) -> Iterator[Array]:
        """The logits of each step that chose these tokens, from as few calls as memory allows."""
        text = prompt + tokens[:-1]
        for piece in in_pieces(self._feed, text, len(prompt) - 1, self._rows(_PASS_BYTES, text)):
            yield from piece

    def in_one_pass(self, prompt: list[int], tokens: list[int], *, thorough: bool) -> Iterator[tuple[int, Array]]:
        """Steps with their logits as a pass over the whole text gives them.

        Unless it is `thorough`, a long text goes in pieces, and a model that has logits only for the last token of a
        call is asked for only some steps.
        """
        text, steps = prompt + tokens[:-1], len(tokens)
        most = steps if thorough else min(steps, self._rows(_PASS_BYTES, text))
        rows = self._feed(text[: len(prompt) - 1 + most], most, True)
        self.was_whole = len(rows) == steps
        if len(rows) == most:
            yield from enumerate(rows)
            for start in range(most, steps, most):
                piece = tokens[start - 1 : min(start + most, steps) - 1]
                yield from enumerate(self._feed(piece, len(piece), False), start)
            return
        for step in range(steps):
            if thorough or step < _FIRST_STEPS or step.bit_count() == 1 or step == steps - 1:
                yield step, self.start(text[: len(prompt) + step])

    def score(self, text: list[int]) -> list[float]:
        """The loss at each token but the first."""
        reply = self.session.decoding("score", "scoring a text", text=text, most=self._rows(_SCORED_BYTES, text))
        losses: list[float] = reply["losses"]
        return losses

    def time(self, prompt: list[int], steps: int, seconds: float) -> list[list[float]]:
        """The ms of each step of several generations."""
        arguments = {"prompt": prompt, "steps": steps, "seconds": seconds}
        generations: list[list[float]] = self.session.decoding("time", "being timed", timed_for=seconds, **arguments)[
            "generations"
        ]
        return generations

    def time_first_tokens(self, prompt: list[int], seconds: float) -> float:
        """The median ms of step 0 in a short turn, after which the process is paused."""
        return self._turn("first_tokens", prompt=prompt, seconds=seconds)

    def time_next_tokens(self, steps: int) -> float:
        """The ms of so many more steps, after which the process is paused."""
        return self._turn("next_tokens", steps=steps)

    def _turn(self, verb: str, **arguments: object) -> float:
        ms: float = self.session.decoding(verb, "being timed", timed_for=0, **arguments)["ms"]
        self.session.pause()
        return ms

    def _rows(self, room: int, text: list[int]) -> int:
        return len(text) if steps_singly(self._wirings) else max(room // (4 * self._size), _LEAST_ROWS)

    def _feed(self, tokens: list[int], rows: int, restarts: bool, spoils: int = 0) -> Array:
        reply = self.session.decoding("feed", "generating", tokens=tokens, rows=rows, restarts=restarts, spoils=spoils)
        logits: Array = reply["logits"]
        self._size, self.oddity = logits.shape[-1], reply["odd"]
        return logits
