"""Renders chat templates as transformers does, in a sandbox and with a fixed date."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from types import BuiltinMethodType
from typing import Any

import jinja2
from jinja2 import ext, nodes, sandbox
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from distpack.errors import DistpackError, InvalidRecordError

type TemplateMessage = dict[str, Any]

# Lone surrogates, which no valid text contains, delimit the generation blocks.
GENERATION_DELIMITER = "\udb7f"
_GENERATION_TAG_PATTERN = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
PROBE_FUNCTION = {
    "name": "probe_tool",
    "description": "Probe",
    "parameters": {"type": "object", "properties": {}},
}
_PROBE_TOOLS = {"tools": [{"type": "function", "function": PROBE_FUNCTION}]}
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0"))
_SAFE_METHODS: dict[type, frozenset[str]] = {
    str: frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace")),
    dict: frozenset(("get", "items")),
}


class _GenerationTag(ext.Extension):
    """Accepts `{% generation %}`, and renders its body between two `delimiter` strings."""

    tags = {"generation"}
    delimiter = ""

    def parse(self, parser: Any) -> nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        delimiter = [nodes.Output([nodes.Const(self.delimiter)])] if self.delimiter else []
        return nodes.Scope([*delimiter, *body, *delimiter]).set_lineno(line_number)


class _DelimitedGenerationTag(_GenerationTag):
    delimiter = GENERATION_DELIMITER


class _SandboxedEnvironment(sandbox.ImmutableSandboxedEnvironment):
    """Skips the sandbox's checks, which dominate rendering, for operations that always pass."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        object_type = type(obj)
        if object_type is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if object_type is LoopContext and attribute in _SAFE_LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if object_type is _TemplateNamespace and attribute[0] != "_":
            return getattr(obj, attribute, None) or super().getattr(obj, attribute)
        if attribute in _SAFE_METHODS.get(object_type, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in _SAFE_METHODS:
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


def _check_attribute_name(name: Any) -> None:
    if isinstance(name, str) and name.startswith("_"):
        raise sandbox.SecurityError(f"the namespace attribute {name!r} is unsafe")


class _TemplateNamespace(Namespace):
    """Rejects names that start with an underscore, which could replace the object's internals."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        attributes = dict(*args, **kwargs)
        for name in attributes:
            _check_attribute_name(name)
        Namespace.__init__(self, attributes)

    def __setitem__(self, name: str, value: Any) -> None:
        _check_attribute_name(name)
        Namespace.__setitem__(self, name, value)


class _DictFactory:
    """Replaces the class `dict`, whose unbound methods could modify a message."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


def _raise_template_error(message: str) -> None:
    raise jinja2.TemplateError(message)


def _serialize_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(16)
def _compile_template(source: str, generation_tag: type[_GenerationTag]) -> jinja2.Template:
    environment = _SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[generation_tag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _serialize_json
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise DistpackError(
            f"The chat template has a syntax error on line {error.lineno}: {error.message} "
            "Fix it, or pass another with --chat-template."
        ) from None


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, Any], date: str) -> None:
        self._template = _compile_template(source, _GenerationTag)
        self.source = source
        self.has_generation_tags = bool(_GENERATION_TAG_PATTERN.search(source))
        self.variables = {
            **self._template.environment.globals,
            "dict": _DictFactory(),
            "namespace": _TemplateNamespace,
            "raise_exception": _raise_template_error,
            "strftime_now": datetime.fromisoformat(date).strftime,
            "tools": None,
            "documents": None,
            **variables,
        }

    @cached_property
    def _delimited_template(self) -> jinja2.Template:
        return _compile_template(self.source, _DelimitedGenerationTag)

    def render_probe(self, messages: list[TemplateMessage], **variables: Any) -> str:
        """Return "" if the template rejects the probe: records report their own errors.

        A `tool_use` template rejects every chat that has no tools, so a second attempt has one.
        """
        for default_variables in ({}, _PROBE_TOOLS):
            with suppress(InvalidRecordError):
                return self.render_messages(messages, default_variables | variables)
        return ""

    def render_messages(
        self,
        messages: list[TemplateMessage],
        record_variables: dict[str, Any],
        add_generation_prompt: bool = False,
        delimit_generation_blocks: bool = False,
    ) -> str:
        """Return the chat as text. A generation prompt ends where the assistant's answer starts."""
        template = self._delimited_template if delimit_generation_blocks else self._template
        variables = {
            **self.variables,
            **record_variables,
            "messages": messages,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except Exception as error:  # a template can raise any exception
            raise InvalidRecordError(
                f"the chat template rejects this record ({error!s:.300}). Fix it, or pass "
                "another template with --chat-template"
            ) from None
