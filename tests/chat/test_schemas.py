"""Schemas as Pydantic and Zod write them hold under every call format, or are refused by keyword."""

import datetime
import enum
import ipaddress
import json
import pathlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies as st
from pydantic import Field

from arbor.chat.conversation import make_message
from arbor.chat.grammar import ReplyRules
from arbor.chat.writing import reply_tokens
from arbor.errors import InvalidInput
from tests import tiny
from tests.chat.test_grammar import Grammar, chat_for, tool_with

STRICT = ReplyRules("required", strict=frozenset("f"), parallel_calls=False)
# One template for each way of writing arguments.
FORMATS = [
    *(
        "qwen3_instruct_2507",
        "llama3_1",
        "gptoss",
        "deepseekv3",
        "deepseekv3_v5",
        "mistral_large_4",
        "inkling",
    ),
    *("qwen3_5_nothink", "qwen3_6", "qwen3_coder_v2", "nemotron_3_nano", "glm4moe", "glm4_7", "laguna"),
    *("deepseekv4_1_flash", "muse_spark", "gemma4", "gemma4_v10", "olmo3_instruct"),
    *("lfm2_2_5", "lfm2_2_5_v4", "lfm2_2_5_vl_v2"),
]
SOME_FORMATS = ["qwen3_instruct_2507", "qwen3_5_nothink", "gemma4", "lfm2_2_5_v4", "deepseekv4_1_flash"]


def way_of_writing(template):
    calls = chat_for(template)[0].layout.calls
    return calls and (calls.keyed, calls.space, calls.sorts_keys)


def test_these_are_all_the_ways_of_writing_arguments():
    names = [name for name in tiny.trl_template_names() if "training" not in name]
    assert set(map(way_of_writing, names)) - {None} == set(map(way_of_writing, FORMATS))


def grammar_for(template, schema, rules=STRICT):
    """The prompt lists a bare tool, since some templates cannot print every schema."""
    grammar = Grammar(template, rules, tools=tool_with(schema), listed=tool_with({"properties": {}}))
    assert grammar.text
    return grammar


def written(grammar, arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    tokens = reply_tokens(grammar.chat, grammar.conversation, make_message("assistant", tool_calls=[call]))
    # Inkling's template writes an empty text before a call, which is no part of the call.
    no_text = grammar.chat.vocabulary.encode("".join(grammar.chat.layout.calls.around_content))
    return tokens[len(no_text) :] if tokens[: len(no_text)] == no_text else tokens


def assert_round_trip(grammar, arguments):
    tokens = written(grammar, arguments)
    assert grammar.allows(tokens), repr(grammar.chat.vocabulary.text(tokens))
    (call,) = grammar.format.read(tokens).tool_calls
    # As text, 1 differs from true and from "1".
    assert json.dumps(call.arguments, sort_keys=True) == json.dumps(arguments, sort_keys=True)
    return tokens


def sampled_arguments(grammar, seed, begun=()):
    calls = grammar.walk(seed, begun).tool_calls
    assert len(calls) == 1, grammar.walked
    return calls[0].arguments


class Colour(enum.Enum):
    RED = "dark red"
    NUMBERED = "7"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    value: Annotated[int, Field(ge=0, le=99)]


class Fork(pydantic.BaseModel):
    kind: Literal["fork"] = "fork"
    children: Annotated[list["Tree"], Field(max_length=2)]


Tree = Annotated[Leaf | Fork, Field(discriminator="kind")]
Fork.model_rebuild()

WORDS = st.text("ab cé1<>&/:\"'\\\n\t😀", max_size=12)
# Texts that other values are written as. Only their schema says that they are strings.
LOOKALIKES = st.sampled_from(["75011", "1.5", "true", "None", "null", "[1]", '{"a": 1}', '"a"', " 5 ", ""])
NOT_LOOKALIKES = WORDS.map("x{}".format)
KEYS = st.text("abk_1", min_size=1, max_size=4)
LEAVES = st.integers(0, 99).map(lambda value: Leaf(value=value))
TREES = st.recursive(LEAVES, lambda trees: st.lists(trees, max_size=2).map(lambda kids: Fork(children=kids)))
ZONES = st.just(datetime.UTC)
# Each type, with a strategy for its values.
SCALARS = [
    (str, WORDS | LOOKALIKES),
    (Annotated[str, Field(max_length=255)], WORDS | LOOKALIKES | st.just("word " * 51)),
    (Annotated[str, Field(min_length=3, max_length=5000)], WORDS.map("abc{}".format)),
    (Annotated[str, Field(pattern=r"^\d{5}$")], st.just("75011")),
    (Annotated[str, Field(pattern="b+", max_length=20)], st.sampled_from(["abba", "b"])),
    (Annotated[str, Field(min_length=6)] | None, st.none() | NOT_LOOKALIKES.map("{}xxxxx".format)),
    (Annotated[str, Field(min_length=6)] | int, st.integers(-99, 99) | st.just("x12345")),
    (Annotated[str, Field(pattern=r"^\d{5}$")] | Annotated[int, Field(le=9)], st.sampled_from(["75011", 7])),
    (Literal["1", "two", 3], st.sampled_from(["1", "two", 3])),
    (str | list[int], NOT_LOOKALIKES | st.lists(st.integers(0, 9), max_size=2)),
    (Colour, st.sampled_from(Colour)),
    (int, st.integers(-(10**12), 10**12)),
    (Annotated[int, Field(gt=-3, lt=50, multiple_of=5)], st.sampled_from([0, 45])),
    (float, st.sampled_from([0.5, -2.0, 1e-7, 1e22])),
    (Annotated[float, Field(ge=0, le=1)], st.sampled_from([0.25, 1.0])),
    (bool, st.booleans()),
    (bool | None, st.booleans() | st.none()),
    (datetime.date, st.dates() | st.just(datetime.date(2024, 2, 29))),
    (pydantic.AwareDatetime, st.datetimes(timezones=ZONES)),
    (datetime.timedelta, st.timedeltas(datetime.timedelta(0), datetime.timedelta(999))),
    (pydantic.UUID4, st.uuids(version=4)),
    (ipaddress.IPv4Address, st.ip_addresses(v=4)),
    (
        ipaddress.IPv6Address,
        st.sampled_from(["::1", "fe80::a:b", "1:2:3:4:5:6:7:8"]).map(ipaddress.ip_address),
    ),
    (pathlib.Path, st.just(pathlib.Path("/a/b c.txt"))),
    (Tree, TREES),
]


def model_of(fields):
    names = [f"{'zyx'[place % 3]}{place}" for place in range(len(fields))]
    model = pydantic.create_model(
        f"Model{abs(hash(repr([kind for (kind, _), _ in fields])))}",
        **{
            name: (kind, ... if needed else None)
            for name, ((kind, _), needed) in zip(names, fields, strict=True)
        },
    )
    required, optional = (
        {name: values for name, ((_, values), needed) in zip(names, fields, strict=True) if needed == wanted}
        for wanted in (True, False)
    )
    return model, st.fixed_dictionaries(required, optional=optional).map(lambda values: model(**values))


def models_of(types):
    return st.lists(st.tuples(types, st.booleans()), min_size=1, max_size=4).map(model_of)


def containers_of(types):
    def around(kind, values):
        by_letter = st.dictionaries(st.sampled_from("ab"), values).map(lambda d: dict(sorted(d.items())))
        return st.sampled_from(
            [
                (list[kind], st.lists(values, max_size=2)),
                (
                    Annotated[list[kind], Field(min_length=1, max_length=3)],
                    st.lists(values, min_size=1, max_size=3),
                ),
                (tuple[kind, bool], st.tuples(values, st.booleans())),
                (dict[str, kind], st.dictionaries(KEYS, values, max_size=2)),
                (dict[Literal["a", "b"], kind], by_letter),
                (dict[pydantic.UUID4, kind], st.dictionaries(st.uuids(version=4), values, max_size=1)),
            ]
        )

    return types.flatmap(lambda each: around(*each)) | models_of(types)


MODELS = models_of(st.recursive(st.sampled_from(SCALARS), containers_of, max_leaves=3))


def check_a_model(template, data):
    model, instances = data.draw(MODELS)
    schema = model.model_json_schema()
    grammar = grammar_for(template, schema)
    arguments = with_tags(data.draw(instances))
    tokens = assert_round_trip(grammar, arguments)
    # A scripted beginning takes the random walk to places that it would seldom reach alone.
    for cut in (0, data.draw(st.integers(0, len(tokens) - 1))):
        sampled = sampled_arguments(grammar, data.draw(st.integers(0, 999)), tokens[:cut])
        model.model_validate_json(json.dumps(sampled), strict=True)
        jsonschema.validate(sampled, schema)


def with_tags(instance):
    """As JSON, without the fields that were left out, but with the tag of each member of a union."""

    def visit(value):
        if isinstance(value, pydantic.BaseModel):
            value.model_fields_set.update({"kind"} & vars(value).keys())
            value = vars(value)
        for part in (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        ):
            visit(part)

    visit(instance)
    return instance.model_dump(mode="json", exclude_unset=True)


def examples(count):
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.parametrize("template", FORMATS)
@examples(25)
@given(data=st.data())
def test_a_valid_call_is_accepted_and_read_back_and_whatever_is_sampled_validates(template, data):
    check_a_model(template, data)


@pytest.mark.long
@pytest.mark.parametrize("template", FORMATS)
@examples(300)
@given(data=st.data())
def test_so_it_is_for_many_more_models(template, data):
    check_a_model(template, data)


def an_object(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required else []}


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
OLDER_ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
# Each schema, with a call that fits it and one that does not.
AS_ZOD_WRITES = {
    "intersection": (
        {"allOf": [an_object(a=TEXT), an_object(b={"$ref": "#/allOf/0/properties/a"})]},
        {"a": "1", "b": "true"},
        {"a": "1"},
    ),
    "union whose members type one key differently": (
        {"anyOf": [an_object(k={"const": "n"}, v=NUMBER), an_object(k={"const": "s"}, v=TEXT)]},
        {"k": "s", "v": "12"},
        {"k": "n", "v": "twelve"},
    ),
    "recursive union": (
        {
            "type": "object",
            "oneOf": [an_object(k={"const": "end"}), an_object(k={"const": "on"}, next={"$ref": "#"})],
        },
        {"k": "on", "next": {"k": "on", "next": {"k": "end"}}},
        {"k": "on", "next": {"k": "on"}},
    ),
    "record": (
        {"type": "object", "propertyNames": TEXT, "additionalProperties": TEXT},
        {"code": "75011", "other": "null"},
        None,
    ),
    "record with a pattern": (
        an_object(r={"type": "object", "propertyNames": {"pattern": "^x"}, "additionalProperties": NUMBER}),
        {"r": {"x1": 2}},
        {"r": {"y": 2}},
    ),
    "tuple": (
        an_object(
            t={
                "type": "array",
                "items": [TEXT, NUMBER],
                "additionalItems": {"$ref": "#/properties/t/items/0"},
            }
        ),
        {"t": ["a", 1, "b", "c"]},
        {"t": ["a", 1, 2]},
    ),
    "optional and never": (
        an_object(False, a={"anyOf": [{"not": {}}, NUMBER]}, never={"not": {}}),
        {"a": 1},
        {"never": 1},
    ),
    "nullable": (an_object(a=NUMBER | {"nullable": True}), {"a": None}, {"a": "x"}),
    "prefix and suffix": (
        an_object(a=TEXT | {"format": "ends_with", "allOf": [{"pattern": r"^a\..*"}, {"pattern": ".*z$"}]}),
        {"a": "a./z"},
        {"a": "ab/z"},
    ),
    "base64": (
        an_object(a=TEXT | {"format": "base64", "pattern": "^$|^(?:[0-9a-zA-Z+/]{4})*$"}),
        {"a": "1234"},
        {"a": "123"},
    ),
    "email": (
        an_object(a=TEXT | {"format": "email", "pattern": OLDER_ZOD_EMAIL}),
        {"a": "a.b@example.org"},
        {"a": "a..b@example.org"},
    ),
    "url": (
        an_object(a=TEXT | {"format": "uri", "minLength": 1, "maxLength": 2083}),
        {"a": "https://example.org/a?b=c%20d"},
        {"a": "no url"},
    ),
    "arguments named as keywords": (
        an_object(format=TEXT, pattern=NUMBER, properties=an_object(type=TEXT)),
        {"format": "1", "pattern": 2, "properties": {"type": "3"}},
        {"format": "1", "pattern": "x", "properties": {"type": "3"}},
    ),
    "large enum": (
        an_object(
            a={"enum": [f"v {n}" for n in range(2000)]}, b={"anyOf": [{"const": n} for n in range(2000)]}
        ),
        {"a": "v 1999", "b": 1999},
        {"a": "v 2000", "b": 1},
    ),
    "many optional arguments": (
        an_object(False, **{f"a{n:03}": NUMBER for n in range(400)}),
        {"a003": 1, "a399": 2},
        {"a400": 1},
    ),
}


@pytest.mark.parametrize("template", SOME_FORMATS)
@pytest.mark.parametrize("case", AS_ZOD_WRITES)
def test_a_schema_as_zod_writes_it_holds(template, case):
    schema, valid, invalid = AS_ZOD_WRITES[case]
    grammar = grammar_for(template, schema)
    assert_round_trip(grammar, valid)
    assert not (invalid and grammar.allows(written(grammar, invalid)))
    for seed in range(3):
        sampled = sampled_arguments(grammar, seed)
        assert jsonschema.Draft7Validator(schema).is_valid(sampled) or (case, sampled["a"]) == (
            "nullable",
            None,
        )


@pytest.mark.parametrize("template", SOME_FORMATS[:3])
@pytest.mark.parametrize(
    ("keyword", "argument"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("not", {"not": TEXT}),
        ("if", {"if": TEXT, "then": {"minLength": 1}}),
        ("format", TEXT | {"format": "jwt"}),
        ("pattern", TEXT | {"pattern": r"(a)\1"}),
        ("oneOf", {"oneOf": [TEXT, {"maxLength": 3}]}),
        ("$ref", {"$ref": "#/$defs/Missing"}),
        ("$ref", {"$ref": "other.json"}),
        ("type", {"type": "str"}),
        ("required", {"type": "object", "required": True}),
        ("propertyNames", {"type": "object", "propertyNames": {"pattern": "a", "minLength": 3}}),
        ("properties", an_object(False, **{f"a{n}": TEXT for n in range(401)})),
    ],
)
def test_what_cannot_hold_is_refused_by_keyword_and_spoils_no_other_argument(template, keyword, argument):
    schema = an_object(False, code=TEXT, odd=argument)
    with pytest.raises(InvalidInput) as refused:
        grammar_for(template, schema)
    assert keyword in str(refused.value).partition("enforced")[2]
    assert_round_trip(grammar_for(template, schema, ReplyRules("required")), {"code": "75011"})


@pytest.mark.parametrize("template", SOME_FORMATS)
@pytest.mark.parametrize("linked", [False, True])
def test_ten_times_the_arguments_make_a_grammar_at_most_twelve_times_as_large(template, linked):
    """Each argument has a model of its own. If they are `linked`, each of those leads to all the others."""

    def size(count):
        def model(number):
            link = {"next": {"$ref": f"#/$defs/{(number + 1) % count}"}} if linked else {}
            return an_object(False, **{f"name{number:03}": TEXT, f"count{number:03}": NUMBER}, **link)

        arguments = {f"argument{number:03}": {"$ref": f"#/$defs/{number}"} for number in range(count)}
        schema = an_object(**arguments) | {"$defs": {str(number): model(number) for number in range(count)}}
        return len(grammar_for(template, schema).text)

    assert size(100) <= 12 * size(10)
