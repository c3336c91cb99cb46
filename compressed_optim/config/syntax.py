"""Finds the cause of a syntax error, which the parser notices only much further on."""

import re

JSON_SPELLING = {"True": "true", "False": "false", "None": "null"}

_CLOSERS = {"{": "}", "[": "]"}
_TOKEN = re.compile(
    r"""(?P<comment>(?:\#|//).*|/\*[\s\S]*?(?:\*/|\Z))
    |'''[\s\S]*?(?:'''|\Z)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'
    |(?P<quote>["'])
    |[][{}:,]
    |(?P<word>[^][{}:,\s]+)""",
    re.VERBOSE,
)
_LITERAL = re.compile(r"(true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?)(#.*|/[/*].*)?")


def cause(text: str) -> str | None:
    """The first unquoted word that hides a bracket, or quote or bracket that has no mate."""
    lines = text.split("\n")
    indents = [len(line) - len(line.lstrip()) for line in lines]
    opened: list[tuple[str, int]] = []
    outdented = None  # the first bracket that the layout shows to have been meant to close
    line, position, previous = 0, 0, ""
    for match in _TOKEN.finditer(text):
        passed = text.count("\n", position, match.start())
        line, position, token = line + passed, match.start(), match[0]
        if match["comment"]:
            continue
        if match["quote"]:
            return f"line {line + 1}: a quotation mark has no mate on this line"
        if passed and len(opened) > 1 and token not in (",", "{", "["):
            depth = indents[opened[-1][1]]
            if indents[line] < depth or (indents[line] == depth > 0 and token not in "]}"):
                outdented = outdented or opened[-1]
        is_value = previous == ":" or bool(opened and opened[-1][0] == "[")
        if match["word"] and is_value and not _LITERAL.fullmatch(token):
            # Such a word is a string that runs to the end of its line.
            if re.search(r"[][{}]", lines[line].rpartition(token)[2]):
                return f"line {line + 1}: {_unquoted(token)}"
        elif token in _CLOSERS:
            opened.append((token, line))
        elif token in _CLOSERS.values():
            if not opened:
                return f"line {line + 1}: this {token} closes nothing; remove it, or add its mate"
            if _CLOSERS[opened[-1][0]] != token:
                return _unclosed(*opened[-1], f"before the {token} on line {line + 1}")
            opened.pop()
        previous = token
    return _unclosed(*(outdented or opened[-1]), "where that part ends") if opened else None


def _unquoted(word: str) -> str:
    if word in JSON_SPELLING:
        return f"{word} is Python's spelling; write {JSON_SPELLING[word]}"
    return f"{word[:40]!r} is no number, true, false or null; if it is text, put it in quotes"


def _unclosed(bracket: str, line: int, where: str) -> str:
    return f"line {line + 1}: this {bracket} is never closed; add a {_CLOSERS[bracket]} {where}"
