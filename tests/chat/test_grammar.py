"""Random walks through each template's grammar must read back as what the request demanded."""

import datetime
import enum
import functools
import json
import random
import re

import jsonschema
import numpy as np
import pydantic
import pytest

from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, make_message
from arbor.chat.grammar import ReplyRules, reply_grammar
from arbor.chat.replies import ReplyFormat
from arbor.chat.writing import reply_tokens
from arbor.errors import InvalidInput
from arbor.modeling.grammars import Grammars
from tests import tiny
from tests.servers import HELLO


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = "kelvin scale"


class Place(pydantic.BaseModel, extra="forbid"):
    floor: int = pydantic.Field(ge=0, le=9)
    indoors: bool


class Weather(pydantic.BaseModel, extra="forbid"):
    note: str | None = None
    city: str
    initials: str = pydantic.Field(max_length=2)
    unit: Unit
    code: str = pydantic.Field(pattern="^[A-Z]{2}/[0-9]$")
    day: datetime.date | None = None
    days: list[bool] = pydantic.Field(max_length=2)
    place: Place


SCHEMAS = {"weather": Weather.model_json_schema(), "weather_now": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ANSWER = Place.model_json_schema()
# One for each way of writing calls and reasoning.
FAMILIES = [
    *(
        "qwen2_5",
        "qwen3",
        "qwen3_thinking_2507",
        "qwen3_5_think",
        "qwen3_5_nothink",
        "qwen3_coder",
        "llama3_1",
    ),
    *("gptoss", "glm4moe", "glm4_7", "nemotron_3_nano", "gemma4", "lfm2_2_5", "laguna_v4"),
    *(
        "deepseekv3",
        "deepseekv3_v5",
        "deepseekv4_1_flash",
        "mistral_large_4",
        "olmo3_instruct",
        "lfm2_2_5_v4",
    ),
]

WISHES = [
    *("\n</think>\n\n", "</think>\n", "[/THINK]", "\n</parameter>\n", "</arg_value>", "</atem:parameter>"),
    *("</\uff5cDSML\uff5c parameter>", "'", '"', "\n", "ab", "<tool_call>\n", ""),
    *("', ", "')", '", ', '")', "</parameter>", ":", "=", ">\n", "@b.org", "z"),
]


@functools.cache
def chat_for(template, tags_are_tokens=True):
    """A borrowed template's tags are plain text, but for those that end a turn."""
    tokenizer = tiny.tokenizer_for(template, tiny.TAGS if tags_are_tokens else tiny.END_TAGS)
    return Chat(tokenizer, 2**16), Grammars(tokenizer, len(tokenizer))


class Grammar:
    def __init__(self, template, rules, tags_are_tokens=True, tools=TOOLS, listed=None, **options):
        self.chat, self._grammars = chat_for(template, tags_are_tokens)
        self.conversation = Conversation(HELLO, listed or tools, options)
        self.prompt = self.chat.prompt(self.conversation)
        self.text = reply_grammar(rules, Conversation(HELLO, tools, options), self.prompt, self.chat)
        self.format = ReplyFormat(self.chat, self.prompt, (), self.conversation, tools)

    def walk(self, seed, begun=()):
        """Free text is kept to a few letters, and now and then tries to spell out what would close it."""
        matcher, tokens, chance = self._grammars.matcher(self.text), list(begun), random.Random(seed)
        for token in begun:
            matcher.advance(token)
        texts = list(map(self.chat.vocabulary.bytes_of, range(len(self.chat.tokenizer))))
        calls, wish = self.chat.layout.calls, b""
        wishes = [*WISHES, *([calls.keyed.around_string[1]] * 4 if calls and calls.keyed else [])]
        wishes += ["\n", "z"] * 3
        letters = [token for token, text in enumerate(texts) if len(text) == 1 and text.islower()]
        while not tokens or tokens[-1] not in self.chat.end_tokens:
            bits = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            if len(allowed) > 100 or wish[:1] >= b"\x80":
                wish = wish or chance.choice(wishes).encode()
                tags = [token for token in allowed if token < 3 or token >= tiny.VOCABULARY]
                spelled = [token for token in allowed if wish and texts[token] == wish[:1]]
                spelled = [] if tags and chance.random() < 0.3 else spelled
                allowed, wish = (
                    spelled or tags or [token for token in letters if token in allowed] or allowed,
                    wish[1:] if spelled else b"",
                )
            elif chance.random() < 0.3:  # Otherwise lists would be endless, and exponents beyond any float.
                allowed = [each for each in allowed if texts[each][:1] in b"\"'<\n]}),"] or allowed
            if re.search(rb"\d[eE][-+]?\d\d$", b"".join(texts[each] for each in tokens[-5:])):
                allowed = [each for each in allowed if not texts[each].isdigit()] or allowed
            tokens.append(chance.choice(allowed))
            matcher.advance(tokens[-1])
            assert not matcher.error
            assert len(tokens) < 5000, self.chat.vocabulary.text(tokens)
        self.walked = self.chat.vocabulary.text(tokens)
        return self.format.read(tokens)

    def allows(self, tokens):
        return None not in list(self._grammars.matcher(self.text).masks_of(tokens))

    def as_the_template_writes(self, content="", **parts):
        layout = self.chat.layout.reasoning
        thinks = layout and not layout.is_closed_by(self.chat.end_of(self.prompt))
        reply = make_message("assistant", content, reasoning_content=thinks and "hmm", **parts)
        return reply_tokens(self.chat, self.conversation, reply)


def check(calls):
    for call in calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name])


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize("template", FAMILIES)
def test_a_required_call_is_read_back_and_fits_its_schema(template, tags_are_tokens):
    grammar = Grammar(template, ReplyRules("required", strict=frozenset(SCHEMAS)), tags_are_tokens)
    replies = [grammar.walk(seed) for seed in range(12)]
    assert all(reply.tool_calls and not reply.content.strip() for reply in replies)
    check(calls := [call for reply in replies for call in reply.tool_calls])
    assert {call.name for call in calls} == set(SCHEMAS)


@pytest.mark.parametrize("template", FAMILIES)
def test_with_tools_and_a_schema_a_reply_is_a_call_or_the_answer(template):
    grammar = Grammar(template, ReplyRules("auto", schema=ANSWER, parallel_calls=False))
    replies = [grammar.walk(seed) for seed in range(12)]
    assert {len(reply.tool_calls) for reply in replies} == {0, 1}
    for reply in replies:
        check(reply.tool_calls) if reply.tool_calls else jsonschema.validate(
            json.loads(reply.content), ANSWER
        )


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize("template", FAMILIES)
def test_the_grammar_allows_the_templates_own_tokens_and_no_wrong_argument(template, tags_are_tokens):
    def call(**arguments):
        return [{"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}]

    schema = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}]
    for rules in (ReplyRules("required"), ReplyRules("auto", strict=frozenset("f"))):
        grammar = Grammar(template, rules, tags_are_tokens, tools, enable_thinking=True)
        assert grammar.allows(grammar.as_the_template_writes(tool_calls=call(city="São <b> Paulo", days=3)))
        assert not grammar.allows(grammar.as_the_template_writes(tool_calls=call(city="Rome", days="some")))
        assert not grammar.allows(grammar.as_the_template_writes(tool_calls=call(town="Rome")))
        assert grammar.allows(grammar.as_the_template_writes(content="Hi")) == rules.allows_free_text


@pytest.mark.parametrize(
    ("template", "options", "reasons"),
    [
        ("qwen3", {}, True),
        ("qwen3", {"enable_thinking": False}, False),
        ("qwen3_5_think", {}, True),
        ("qwen3_5_think", {"enable_thinking": False}, False),
        ("gptoss", {}, True),
        ("qwen2_5", {}, False),
    ],
)
def test_reasoning_may_come_first_unless_the_template_has_none_or_it_is_off(template, options, reasons):
    grammar = Grammar(template, ReplyRules("required", only=frozenset(["weather_now"])), **options)
    assert any(grammar.walk(seed).reasoning.strip() for seed in range(16)) == reasons


def test_every_template_with_calls_gets_a_grammar():
    layouts = {chat_for(name)[0].layout: name for name in tiny.trl_template_names() if "training" not in name}
    for name in (name for layout, name in layouts.items() if layout.calls):
        check(calls := Grammar(name, ReplyRules("required")).walk(0).tool_calls)
        assert calls, name


@pytest.mark.parametrize("template", [*FAMILIES, "mistral", "cohere2", "deepseek_r1_distill"])
def test_a_schema_alone_gives_json_where_the_template_puts_content(template):
    grammar = Grammar(template, ReplyRules(schema=ANSWER), tools=[])
    reply = grammar.walk(0)
    jsonschema.validate(json.loads(reply.content), ANSWER)
    assert not reply.reasoning


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder"])
def test_what_cannot_be_enforced_is_refused_only_of_a_strict_tool(template):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}]
    assert Grammar(template, ReplyRules("required"), tools=tools).text
    for choice in ("auto", "required"):
        with pytest.raises(InvalidInput, match=r"f: .*uniqueItems"):
            Grammar(template, ReplyRules(choice, strict=frozenset("f")), tools=tools)


def tool_with(schema):
    return [{"type": "function", "function": {"name": "f", "description": "", "parameters": schema}}]


NODE = {
    "type": "object",
    "properties": {
        "ok": {"type": "boolean"},
        "same": {"$ref": "#/$defs/Node/properties/ok"},
        "five": {"const": 5},
        "kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
    },
    "required": ["ok", "same", "five", "kids"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_coder", "glm4_7", "gemma4"])
def test_a_recursive_schema_keeps_its_types(template):
    schema = {"$defs": {"Node": NODE}, "$ref": "#/$defs/Node"}
    grammar = Grammar(template, ReplyRules("required", parallel_calls=False), tools=tool_with(schema))
    values = [grammar.walk(seed).tool_calls[0].arguments for seed in range(12)]
    for value in values:
        jsonschema.validate(value, schema)
    assert any(value["kids"] for value in values)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_coder"])
def test_a_pattern_that_looks_ahead_is_passed_over_or_refused_with_its_cause(template):
    tools = tool_with(
        {"type": "object", "properties": {"pattern": {"type": "string", "pattern": "^(?!x).*$"}}}
    )
    assert Grammar(template, ReplyRules("required"), tools=tools).walk(0).tool_calls
    with pytest.raises(InvalidInput, match="look-around"):
        Grammar(template, ReplyRules("required", strict=frozenset("f")), tools=tools)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_coder", "glm4_7"])
def test_an_argument_keeps_its_whitespace_and_a_call_that_is_cut_off_is_none(template):
    tools = tool_with(
        {"type": "object", "properties": {"code": {"type": "string"}, "n": {"type": "integer"}}}
    )
    grammar, arguments = (
        Grammar(template, ReplyRules("required"), tools=tools),
        {"code": "    x = 1\n", "n": 2},
    )
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    tokens = grammar.as_the_template_writes(tool_calls=[call])
    read = [grammar.format.read(tokens[:end]).tool_calls for end in range(1, len(tokens) + 1)]
    assert read[-1]
    assert all(each.arguments == arguments for calls in read for each in calls)
