"""The named split patterns, and a parser for the regular expressions that tokenizers use.

A pattern becomes a list of nodes. An atom is an expression that matches one character.
`character_sets` resolves atoms to code points, so this module is independent of Unicode.
"""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

SPLIT_PATTERNS = {
    "default": rf"{_CONTRACTION}|{_WORD_PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}",
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "cl100k": rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}",
    "o200k": rf"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?"
    rf"|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}",
    "qwen2": rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}",
}
# The alternative of a named pattern that matches digits. GPT-2's starts with an optional space.
_DIGIT_ALTERNATIVE = re.compile(r"(?<![^|?])\\p\{N\}(?:\{1,[1-9]\d?\}|\+)?(?=\|)")


def build_digit_pattern(max_digits: int) -> str:
    return r"\p{N}" if max_digits == 1 else rf"\p{{N}}{{1,{max_digits}}}"


def limit_digits(pattern: str, max_digits: int | None) -> str:
    """Return a named `pattern` with at most `max_digits` in a word, or unchanged for None."""
    if max_digits is None:
        return pattern
    return _DIGIT_ALTERNATIVE.sub(lambda _: build_digit_pattern(max_digits), pattern)


def is_named_pattern(pattern: str) -> bool:
    """Return whether `pattern` is a named one, with any digit limit. These match all text."""
    pattern = _DIGIT_ALTERNATIVE.sub("", pattern)
    return any(pattern == _DIGIT_ALTERNATIVE.sub("", named) for named in SPLIT_PATTERNS.values())


class UnsupportedPipelineError(Exception):
    """The kernels cannot guarantee the same result as `tokenizers`.

    The message is a noun phrase that names the unsupported feature. It is written to the notes of
    the manifest.
    """


type _NodeType = Literal["match", "consume", "lookahead", "negative_lookahead", "fork"]


class Node(NamedTuple):
    """A state of the nondeterministic automaton of a pattern.

    A "consume" node consumes a character that matches `atom`, and the lookahead nodes test the next
    character without consuming it. A "fork" tries `next_node` before `alternative_node`.
    """

    node_type: _NodeType
    atom: str = ""
    next_node: int = 0
    alternative_node: int = 0


MATCH_NODE = 0  # the node that ends every match
_MAX_NODE_COUNT = 400
_ESCAPE = r"\\[pPx]\{[^}]*\}|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4}|\\[sSdDwWrntfv]|\\[^0-9a-zA-Z]"
_REGEX_TOKEN = re.compile(
    rf"(?P<atom>\[\^?(?:\\.|[^\[\]\\])+\]|{_ESCAPE}|[^\\\[()|?*+{{^$])"
    r"|(?P<open>\((?:\?(?:i?:|[=!]))?)|(?P<quantifier>[?*+]\+?|\{\d+(?:,\d*)?\})|(?P<other>.)",
    re.S,
)
# Ignoring case, Oniguruma lets one character such as ß match two of these characters.
_MULTI_CHARACTER_FOLD = re.compile(r"s[st]|f[fil]|[^\x00-\x7f]|\\[a-z]|\[[^\]]*[-^]", re.I)

# Takes the index of the following node, adds nodes, and returns the index of their entry node.
type _NodeBuilder = Callable[[int], int]


class _Parser:
    def __init__(self, pattern: str) -> None:
        matches = list(_REGEX_TOKEN.finditer(pattern))
        self.tokens = [(match.lastgroup, match.group()) for match in reversed(matches)]  # a stack
        self.nodes = [Node("match")]

    def add_node(self, node: Node) -> int:
        if len(self.nodes) > _MAX_NODE_COUNT:
            raise UnsupportedPipelineError(f"a pattern with more than {_MAX_NODE_COUNT} nodes")
        self.nodes.append(node)
        return len(self.nodes) - 1

    def add_fork(self, first: int, second: int) -> int:
        return self.add_node(Node("fork", "", first, second))

    def parse_alternatives(self, ignore_case: bool) -> _NodeBuilder:
        branches: list[list[_NodeBuilder]] = [[]]
        while self.tokens and self.tokens[-1][1] != ")":
            if self.tokens[-1][1] == "|":
                self.tokens.pop()
                branches.append([])
            else:
                branches[-1].append(self.parse_quantifier(*self.parse_item(ignore_case)))

        def build_nodes(next_node: int) -> int:
            entry_node = -1
            for branch in reversed(branches):
                branch_node = next_node
                for build_item in reversed(branch):
                    branch_node = build_item(branch_node)
                entry_node = (
                    branch_node if entry_node < 0 else self.add_fork(branch_node, entry_node)
                )
            return entry_node

        return build_nodes

    def parse_item(self, ignore_case: bool) -> tuple[_NodeBuilder, str]:
        """Return the builder of the next item, and its atom, or "" if it is not a single atom."""
        token_type, text = self.tokens.pop()
        if token_type == "atom":
            atom = f"(?i:{text})" if ignore_case else text
            return lambda next_node: self.add_node(Node("consume", atom, next_node)), atom
        if token_type != "open":
            raise UnsupportedPipelineError(f"{text!r} in a pattern")
        tokens_at_group_start = self.tokens.copy()
        if text in ("(?=", "(?!"):
            atom = self.parse_item(ignore_case)[1]
            node_type: _NodeType = "lookahead" if text == "(?=" else "negative_lookahead"
            if not atom or self.tokens.pop()[1] != ")":
                raise UnsupportedPipelineError("a multi-character lookahead")
            return lambda next_node: self.add_node(Node(node_type, atom, next_node)), ""
        build_group = self.parse_alternatives(ignore_case or text == "(?i:")
        self.tokens.pop()
        group_text = "".join(
            token_text for _, token_text in reversed(tokens_at_group_start[len(self.tokens) :])
        )
        if text == "(?i:" and _MULTI_CHARACTER_FOLD.search(group_text):
            raise UnsupportedPipelineError("multi-character case folding")
        return build_group, ""

    def parse_quantifier(self, build_item: _NodeBuilder, atom: str) -> _NodeBuilder:
        if not self.tokens or self.tokens[-1][0] != "quantifier":
            return build_item
        text = self.tokens.pop()[1]
        bounds = {"?": "0,1", "*": "0,", "+": "1,"}.get(text[0], text[1:-1]).split(",")
        min_count = int(bounds[0])
        is_possessive = text[1:] == "+"
        if is_possessive and not atom:
            raise UnsupportedPipelineError("a possessive quantifier on a group")

        def build_nodes(next_node: int) -> int:
            exit_node = next_node
            if is_possessive:
                exit_node = self.add_node(Node("negative_lookahead", atom, next_node))
            if bounds[-1]:
                entry_node = next_node
                for _ in range(int(bounds[-1]) - min_count):
                    entry_node = self.add_fork(build_item(entry_node), exit_node)
                required_count = min_count
            else:
                loop_node = self.add_fork(MATCH_NODE, exit_node)
                body_node = build_item(loop_node)
                self.nodes[loop_node] = Node("fork", "", body_node, exit_node)
                entry_node = body_node if min_count else loop_node
                required_count = max(min_count - 1, 0)
            for _ in range(required_count):
                entry_node = build_item(entry_node)
            return entry_node

        return build_nodes


def parse_pattern(pattern: str) -> tuple[list[Node], int]:
    """Return the nodes of `pattern`, which must be valid in `tokenizers`, and its start node."""
    parser = _Parser(pattern)
    start_node = parser.parse_alternatives(ignore_case=False)(MATCH_NODE)
    return parser.nodes, start_node


def can_match_empty(pattern: str) -> bool:
    """Return whether a match need not consume a character, if every lookahead succeeds."""
    nodes, start_node = parse_pattern(pattern)
    reachable_nodes = [start_node]
    for index in reachable_nodes:
        node_type, _, next_node, alternative_node = nodes[index]
        if node_type != "consume":
            successors = {next_node, alternative_node if node_type == "fork" else next_node}
            reachable_nodes += successors.difference(reachable_nodes)
    return MATCH_NODE in reachable_nodes


def replace_atoms(pattern: str, convert_atom: Callable[[str], str]) -> str:
    return _REGEX_TOKEN.sub(
        lambda match: convert_atom(match[0]) if match["atom"] else match[0], pattern
    )


def escape_literal(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)
