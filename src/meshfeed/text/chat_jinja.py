"""Compiles a chat template in Jinja's sandbox, as it is or with marks that show where turns lie.

The marks are lone surrogates, which no valid text holds.
"""

import datetime
import json
from typing import Any, Literal, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

OPEN, CLOSE = "\ud800", "\ud801"  # where an assistant's turn begins, and where anything else does
LITERAL = "\ud802"  # precedes text that only looks like a control token
TODAY = datetime.datetime(2024, 7, 26)  # the real date would change the tokens of a resumed run


def compile_template(source: str, *, marks: Literal["generation", "loop"] | None) -> jinja2.Template:
    """With the settings, filters and functions that `transformers` gives a template.

    The marks stand at its `{% generation %}` tags, or at each pass of its loops over the messages.
    """

    class Generation(Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> list[nodes.Node]:
            next(parser.stream)
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return [_write(OPEN), *body, _write(CLOSE)] if marks == "generation" else body

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    sandbox.filters.update(tojson=_to_json, turn_mark=_turn_mark)
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: TODAY.strftime(form))
    tree = sandbox.parse(source)
    if marks == "loop":
        _mark_loops(tree.body)
    return sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]


def _mark_loops(body: list[nodes.Node]) -> None:
    """Mark the outermost loops. They write straight to the output, so no filter sees their marks."""
    for place, node in reversed(list(enumerate(body))):
        if isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            mark = nodes.Filter(nodes.Name(node.target.name, "load"), "turn_mark", [], [], None, None)
            node.body.insert(0, nodes.Output([mark]).set_lineno(node.lineno))
            body.insert(place + 1, _write(CLOSE))
        elif isinstance(node, nodes.If):
            for branch in (node.body, node.else_, *(other.body for other in node.elif_)):
                _mark_loops(branch)


def _write(mark: str) -> nodes.Node:
    return nodes.Output([nodes.TemplateData(mark)]).set_lineno(1)


def _turn_mark(item: Any) -> str:
    return OPEN if isinstance(item, dict) and item.get("role") == "assistant" else CLOSE


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, it keeps the order of keys and does not escape HTML."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return text.replace("\\ud802", LITERAL) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
