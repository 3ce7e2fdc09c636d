"""The `chat` step: conversations become `tokens` and a `loss_mask`."""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from meshfeed.core.block import Block
from meshfeed.core.columns import Absent
from meshfeed.core.errors import DataError, import_extra, one_of
from meshfeed.core.hashing import digest
from meshfeed.core.transform import Call, Transform
from meshfeed.core.views import as_fields, field_of, show
from meshfeed.text.tokenize import field_name, replace_field
from meshfeed.text.tokenizers.base import Tokenizer
from meshfeed.text.tokenizers.load import Loaded, load

if TYPE_CHECKING:
    from meshfeed.text.chat_encoding import ChatEncoder
    from meshfeed.text.chat_template import ChatTemplate

PROMPT_ROLES = {"system", "developer", "user", "tool", "ipython"}


class Chat(Transform):
    name = "chat"

    def __init__(
        self,
        tokenizer: Any,
        *,
        field: str = "messages",
        template: str | os.PathLike[str] | None = None,
        train_on: str = "assistant",
    ) -> None:
        self.field = field_name("field", field)
        self.train_on = one_of("train_on", train_on, ("assistant", "last", "all"))
        loaded = load(tokenizer)
        self.tokenizer, self.source = loaded.chat_tokenizer(), _template_source(loaded, template)
        names = {id: name for name, id in self.tokenizer.special.items()}
        tokens = {f"{r}_token": names[id] for r in ("bos", "eos") if (id := loaded.token_id(r)) in names}
        self.tokens = tuple(
            sorted(i for i in (tokens | loaded.named_tokens()).items() if i[0] in self.source)
        )
        self._parts()  # a bad template raises now

    def arguments(self) -> dict[str, Any]:
        identity = {"tokenizer": self.tokenizer.fingerprint, "template": digest(self.source, self.tokens)}
        return identity | {"field": self.field, "train_on": self.train_on}

    def apply(self, block: Block, call: Call) -> Block:
        template, encoder = self._parts()
        fields = as_fields(block.data)
        conversations = field_of(fields, self.field).resolve().rows()
        offered = fields["tools"].resolve().rows() if "tools" in fields else [None] * len(block)
        located = []
        for conversation, row_tools in zip(conversations, offered, strict=True):
            messages = self._messages(conversation, encoder)
            tools = None if isinstance(row_tools, Absent) else row_tools
            tools = encoder.protect(json.loads(tools or "null") if isinstance(tools, str) else tools)
            if self.train_on == "all":
                text = template.render(messages, tools)
                spans = [(0, len(text))]
            else:
                text, spans = template.locate(messages, tools)
            if not spans and (roles := {message["role"] for message in messages} - PROMPT_ROLES):
                raise DataError(
                    f"A conversation has no turn with the role 'assistant', so nothing to train on, but it "
                    f"has the role {show(min(roles))}. Rename the roles with `map`."
                )
            located.append((text, spans[-1:] if self.train_on == "last" else spans))
        tokens, loss_mask = encoder.encode(located)
        return block.with_data(replace_field(fields, self.field, {"tokens": tokens, "loss_mask": loss_mask}))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, with control tokens spelled out."""
        return self.tokenizer.decode(list(map(int, ids)))

    def _parts(self) -> tuple["ChatTemplate", "ChatEncoder"]:
        return _build(self.tokenizer, self.source, self.tokens, self.train_on != "all")

    def _messages(self, conversation: Any, encoder: "ChatEncoder") -> list[dict[str, Any]]:
        if not (
            isinstance(conversation, list | tuple | np.ndarray)
            and len(conversation)
            and all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in conversation)
        ):
            raise DataError(
                f"The field {self.field!r} must hold a list of dicts with a 'role' and a 'content', but a "
                f"row holds {show(conversation)}. Convert such rows with `map`, or drop them with `filter`."
            )
        # A table gives each message every key, with None for those that it was saved without.
        return [
            {key: encoder.protect(v) for key, v in message.items() if v is not None or key == "content"}
            for message in conversation
        ]


@functools.lru_cache(maxsize=4)
def _build(
    tokenizer: Tokenizer, source: str, tokens: tuple[tuple[str, str], ...], locates: bool
) -> tuple["ChatTemplate", "ChatEncoder"]:
    import_extra("jinja2", extra="chat", purpose="`chat`")
    from meshfeed.text.chat_encoding import ChatEncoder
    from meshfeed.text.chat_template import ChatTemplate

    template = ChatTemplate(source, dict(tokens), tuple(tokenizer.special), locates=locates)
    return template, ChatEncoder(tokenizer)


def _template_source(loaded: Loaded, template: Any) -> str:
    if isinstance(template, str) and "{" in template:
        return template
    if isinstance(template, os.PathLike) or (isinstance(template, str) and template.endswith(".jinja")):
        return Path(template).read_text(encoding="utf-8-sig")
    own = loaded.chat_templates()
    if (name := "default" if template is None else template) in list(own):
        return own[name]
    raise ValueError(
        f"`template` is {show(template)}, and the tokenizer comes with {list(own) or 'no chat template'}. "
        "Pass `template` as Jinja source or a `.jinja` file, or name a model's folder or its hub name."
    )
