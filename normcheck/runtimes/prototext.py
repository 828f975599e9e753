"""Protocol buffers in text form, read without their schema. The format readers and the child both use this."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|\S""")
_CLOSERS = {"{": "}", "<": ">"}


class TextMessage:
    def __init__(self) -> None:
        self._fields: dict[str, list[str | TextMessage]] = defaultdict(list)

    @classmethod
    def read(cls, path: Path) -> "TextMessage":
        """Parse a file. A `ValueError` names the line that is wrong."""
        root = cls()
        root._fill(_tokens(read_text(path)), closer="")
        return root

    def messages(self, *names: str) -> list["TextMessage"]:
        return [value for name in names for value in self._fields[name] if isinstance(value, TextMessage)]

    def message(self, name: str) -> "TextMessage":
        return (self.messages(name) or [TextMessage()])[-1]

    def values(self, name: str) -> list[str]:
        return [value for value in self._fields[name] if isinstance(value, str)]

    def value(self, name: str) -> str:
        return "".join(self.values(name)[-1:])

    def _fill(self, tokens: Iterator[tuple[int, str]], closer: str) -> None:
        for line, name in tokens:
            if name == closer:
                return
            if name in (",", ";"):
                continue
            if not name.isidentifier():
                raise _unexpected(line, name, "a field's name" + (f" or {closer!r}" if closer else ""))
            line, token = next(tokens)
            if token == ":":
                line, token = next(tokens)
            elif token not in (*_CLOSERS, "["):
                raise _unexpected(line, token, f"':' or '{{' after {name!r}")
            if token != "[":
                self._add(name, line, token, tokens)
                continue
            for line, token in tokens:
                if token == "]":
                    break
                if token != ",":
                    self._add(name, line, token, tokens)

    def _add(self, name: str, line: int, token: str, tokens: Iterator[tuple[int, str]]) -> None:
        if token in _CLOSERS:
            self._fields[name].append(inner := TextMessage())
            inner._fill(tokens, _CLOSERS[token])
        elif len(token) > 1 and token[0] in "\"'":
            self._fields[name].append(token[1:-1])
        elif re.match(r"[\w.+-]", token):
            self._fields[name].append(token)
        else:
            raise _unexpected(line, token, f"a value for {name!r}")


def read_text(path: Path) -> str:
    """A text file's content, forgiving bytes that are not UTF-8: comments come in any encoding."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _tokens(text: str) -> Iterator[tuple[int, str]]:
    """The tokens of a text, with their line numbers. An empty one marks the end."""
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        yield from ((number, token) for token in _TOKEN.findall(line) if not token.startswith("#"))
    yield len(lines), ""


def _unexpected(line: int, token: str, wanted: str) -> ValueError:
    return ValueError(f"line {line}: expected {wanted}, found {repr(token[:40]) if token else 'the end of the file'}")
