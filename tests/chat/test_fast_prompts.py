"""Arbor renders and tokenises prompts its own way, and must get what transformers gets."""

import importlib.util
import random
from pathlib import Path

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from arbor.chat import pieces
from arbor.chat.conversation import Conversation
from arbor.chat.features import FEATURES
from arbor.chat.jinja import Renderer
from arbor.chat.pieces import PieceEncoder
from arbor.chat.vocabulary import Vocabulary
from arbor.errors import InvalidInput
from tests import tiny

TEMPLATES = sorted(Path(importlib.util.find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))


def outcome(render, *arguments, **options):
    try:
        return render(*arguments, **options)
    except Exception as error:
        return type(error), str(error)


def with_thinking(message):
    return message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message


def test_every_template_renders_as_in_transformers():
    tokenizer, texts = tiny.make_tokenizer(), 0
    # Older releases of transformers do not give reasoning its second name, so only they are handed it.
    reply = {"role": "assistant", "content": "", "reasoning_content": "x"}
    fills_thinking = tokenizer.apply_chat_template(
        [reply], chat_template="{{ messages[0].thinking }}", tokenize=False
    )
    for file in (each for each in TEMPLATES if "_training" not in each.name):
        tokenizer.chat_template = file.read_text("utf-8")
        for example in (feature.example for feature in FEATURES):
            ours = outcome(Renderer(tokenizer).render, example, True)
            options = {"tools": example.tools or None, "tokenize": False, "add_generation_prompt": True}
            options |= example.template_options
            messages = example.messages if fills_thinking else list(map(with_thinking, example.messages))
            assert ours == outcome(tokenizer.apply_chat_template, messages, **options), file.name
            texts += isinstance(ours, str)
    assert texts > 500


@pytest.mark.parametrize(
    "code",
    ["messages[0].update(a=1)", "messages.append(1)", "messages[0].__class__.mro()", "loop._iterator.x"],
)
def test_a_template_stays_in_the_sandbox(code):
    tokenizer = tiny.make_tokenizer("{% for _ in [1] %}{{ " + code + " }}{% endfor %}")
    with pytest.raises(Exception, match="unsafe"):
        Renderer(tokenizer).render(Conversation([{"role": "user", "content": "hi"}]), True)


def tokenizer_with(added, pre_tokenizer):
    letters = ["?", *"ab<>x\n ▁", "ab", "▁a", "  "]
    backend = Tokenizer(
        models.BPE(
            {text: number for number, text in enumerate(letters)},
            [("a", "b"), ("▁", "a"), (" ", " ")],
            unk_token="?",
        )
    )
    backend.pre_tokenizer = pre_tokenizer
    backend.add_special_tokens(added)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("pre_tokenizer", [None, pre_tokenizers.Metaspace(prepend_scheme="first")])
@pytest.mark.parametrize(
    "added",
    [
        [AddedToken("<x>")],
        [AddedToken("<x>", lstrip=True)],
        [AddedToken("<x>", rstrip=True)],
        [AddedToken("<x>", single_word=True)],
        [AddedToken("<x>"), AddedToken("<x><x>")],
        [AddedToken("<x>"), AddedToken("b<")],
    ],
    ids=["plain", "lstrip", "rstrip", "single word", "doubled", "overlapping"],
)
def test_pieces_give_the_tokens_of_the_whole_text(added, pre_tokenizer, monkeypatch):
    monkeypatch.setattr(pieces, "_CACHED_CHARACTERS", 2000)
    tokenizer, chance = tokenizer_with(added, pre_tokenizer), random.Random(0)
    encoder = PieceEncoder(Vocabulary(tokenizer, len(tokenizer), 100), ["<x>"])
    for _ in range(500):
        text = "".join(chance.choices(["a", "b", " ", "\n", "<", "<x>", "<x>"], k=8))
        assert encoder.encode(text) == tokenizer.encode(text, add_special_tokens=False), repr(text)


def test_a_later_turn_tokenises_only_its_new_messages(monkeypatch):
    tokenizer = tiny.make_tokenizer()
    encoder = PieceEncoder(vocabulary := Vocabulary(tokenizer, len(tokenizer), 10_000), ["<|im_start|>"])
    turns = [f"<|im_start|>user\nturn {number}<|im_end|>\n" for number in range(50)]
    encoder.encode("".join(turns[:-1]))
    encode, encoded = vocabulary.encode, []
    monkeypatch.setattr(vocabulary, "encode", lambda text: encoded.append(text) or encode(text))
    assert encoder.encode("".join(turns)) == tokenizer.encode("".join(turns))
    assert encoded == turns[-1:]


def test_a_token_that_the_model_lacks_is_refused_each_time():
    encoder = PieceEncoder(Vocabulary(tiny.make_tokenizer(), 5, 100), [])
    for _ in range(2):
        with pytest.raises(InvalidInput, match="does not have"):
            encoder.encode("hello")
