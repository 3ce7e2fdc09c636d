"""Render a conversation with a Jinja chat template, and find the assistant's turns in the result.

A template is compiled with marks that show where turns begin and end: at its `{% generation %}` tags, or
else at each pass of its loop over the messages. Where neither works, turns are found by rendering the
conversation up to each of them. The marks are lone surrogates, which no valid text holds.
"""

import datetime
import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from meshfeed.core.errors import DataError

Messages = list[dict[str, Any]]
Located = tuple[str, list[tuple[int, int]]]  # the text, and the span of each assistant turn

OPEN, CLOSE, LITERAL = "\ud800", "\ud801", "\ud802"  # LITERAL precedes text that only looks like a token
TODAY = datetime.datetime(2024, 7, 26)  # the real date would change the tokens of a resumed run
QUESTIONS, ANSWERS = ("7001?", "7002?"), ("8001.", "8002.")  # a sample that no change of case alters
UNLOCATABLE = (
    "The assistant's turns cannot be located in what the chat template renders. Pass a `template` that puts "
    "`{% generation %}` and `{% endgeneration %}` around each of them, or use `train_on='all'`."
)
_MARKS = re.compile(f"([{OPEN}{CLOSE}])")


class ChatTemplate:
    def __init__(
        self, source: str, tokens: Mapping[str, str], controls: tuple[str, ...], *, locates: bool
    ) -> None:
        """`tokens` are variables such as `eos_token`, and `controls` the tokenizer's control tokens."""
        self._variables = {**tokens, "documents": None}
        try:
            self._plain = _compile(source, marks=None)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"Line {error.lineno} of the chat template is no valid Jinja: {error}") from None
        self._locators = self._working_locators(source, controls) if locates else []

    def render(self, messages: Messages, tools: Any = None, *, prompt: bool = False) -> str:
        return self._run(self._plain, messages, tools, prompt)

    def locate(self, messages: Messages, tools: Any = None) -> Located:
        turns = [message["role"] for message in messages].count("assistant")
        for locator in self._locators:
            text, spans = locator(messages, tools)
            if len(spans) == turns:
                return text, [self._with_ending(text, *span) for span in spans]
        raise DataError(UNLOCATABLE)

    def _run(self, template: jinja2.Template, messages: Messages, tools: Any, prompt: bool = False) -> str:
        try:
            return template.render(
                self._variables, messages=messages, tools=tools, add_generation_prompt=prompt
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise DataError(f"The chat template refuses this conversation: {error}") from error

    def _working_locators(self, source: str, controls: tuple[str, ...]) -> list[Callable[..., Located]]:
        """The ways to find turns that succeed on a sample conversation, and what they learn from it."""
        sample = self._sample()
        text = self.render(sample)
        after = text.rpartition(ANSWERS[1])[2].lstrip()
        self._ending = max(filter(after.startswith, controls), key=len, default="")
        self._header, self._trims = "", False

        looped = functools.partial(self._marked, _compile(source, marks="loop"))
        if _is_right(looped(sample, None), text):
            start, stop = looped(sample, None)[1][0]
            lead = text[start:stop].partition(ANSWERS[0])[0]
            # The header is what the model is prompted with. Anything after it is the model's to write.
            prompted = text[start : _shared_length(self._partial(sample[:-3], None, prompt=True), text)]
            self._header = (lead[: len(prompted)] if prompted.strip() else lead).rstrip(" ")
        if span := self._by_prefixes(sample, None)[1] or looped(sample, None)[1]:
            self._trims = bool(text[slice(*span[-1])].partition(ANSWERS[1])[2].strip())

        locators: list[Callable[..., Located]] = [functools.partial(self._by_loop, looped), self._by_prefixes]
        if "endgeneration" in source:
            locators.insert(0, functools.partial(self._marked, _compile(source, marks="generation")))
        if working := [locator for locator in locators if _is_right(locator(sample, None), text)]:
            return working
        raise ValueError(UNLOCATABLE)

    def _sample(self) -> Messages:
        """Two rounds, in a form that the template takes."""
        turns = [("system", "Be brief.")]
        for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
            turns += [("user", question), ("assistant", answer)]
        plain: Messages = [{"role": role, "content": text} for role, text in turns]
        parts: Messages = [
            {"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns
        ]
        reason = ""
        for sample in (plain[1:], plain, parts[1:], parts):
            try:
                if ANSWERS[0] in self.render(sample):
                    return sample
            except DataError as error:
                reason = reason or f" On a plain conversation it fails with: {error.__cause__}"
        raise ValueError(UNLOCATABLE + reason)

    def _marked(self, template: jinja2.Template, messages: Messages, tools: Any) -> Located:
        parts = _MARKS.split(self._run(template, messages, tools))
        spans, start = [], len(parts[0])
        for mark, part in zip(parts[1::2], parts[2::2], strict=True):
            if mark == OPEN and part.strip():
                spans.append((start, start + len(part)))
            start += len(part)
        return "".join(parts[::2]), spans

    def _by_loop(self, marked: Callable[..., Located], messages: Messages, tools: Any) -> Located:
        text, spans = marked(messages, tools)
        return text, [self._without_frame(text, start, stop) for start, stop in spans]

    def _without_frame(self, text: str, start: int, stop: int) -> tuple[int, int]:
        if (found := text.find(self._header, start, stop)) >= 0:
            return self._trimmed(text, found + len(self._header), stop)
        return self._trimmed(text, start + _shared_length(self._header, text[start:stop]), stop)

    def _by_prefixes(self, messages: Messages, tools: Any) -> Located:
        text, spans = self.render(messages, tools), []
        for turn in (i for i, message in enumerate(messages) if message["role"] == "assistant" and i):
            before = self._partial(messages[:turn], tools, prompt=True).rstrip(" ")
            through = self._partial(messages[: turn + 1], tools, prompt=False)
            if text.startswith(through) and through.startswith(before):
                spans.append(self._trimmed(text, len(before), len(through)))
        return text, spans

    def _partial(self, messages: Messages, tools: Any, *, prompt: bool) -> str:
        """The start of a conversation or, if the template refuses that, what no rendering starts with."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except DataError:
            return OPEN

    def _trimmed(self, text: str, start: int, stop: int) -> tuple[int, int]:
        """Without the whitespace after the end-of-turn token, where the model has already stopped."""
        return start, start + len(text[start:stop].rstrip()) if self._trims else stop

    def _with_ending(self, text: str, start: int, stop: int) -> tuple[int, int]:
        """With the end-of-turn token, if the template writes it just after the turn."""
        found = text.find(self._ending, stop) if self._ending not in text[start:stop] else -1
        return start, found + len(self._ending) if found >= 0 and not text[stop:found].strip() else stop


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071


def _is_right(located: Located, expected: str) -> bool:
    text, spans = located
    turns = [text[start:stop] for start, stop in spans]
    held = [[part for part in QUESTIONS + ANSWERS if part in turn] for turn in turns]
    return text == expected and held == [[answer] for answer in ANSWERS]


def _compile(source: str, *, marks: str | None) -> jinja2.Template:
    """With the settings, filters and functions that `transformers` gives a template."""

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
