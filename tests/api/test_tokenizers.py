"""Text, bytes and ids under each style of tokenizer, and with more or fewer embeddings than tokens."""

import pytest

from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, make_message
from arbor.chat.writing import reply_tokens, text_tokens
from tests import tiny
from tests.servers import HELLO, ok, refusal

WORDS = ["▁good", "▁caf", "<0xC3>", "<0xA9>", "▁.", "<0xFF>"]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    tokenizer = tiny.sentencepiece_tokenizer([word for word in WORDS if "▁" in word])
    tokenizer.clean_up_tokenization_spaces = True
    return tiny.make_scripted_model(tmp_path_factory.mktemp("sp"), [[w] for w in WORDS], tokenizer=tokenizer)


@pytest.mark.parametrize("stream", [False, True])
def test_sentencepiece_keeps_its_spaces_and_partial_characters(server, sentencepiece, stream):
    request = {"model": sentencepiece, "temperature": 0, "stream": stream}

    def choices(reply):
        return [chunk.choices[0] for chunk in (reply if stream else [reply])]

    chat = choices(server.openai.chat.completions.create(**request, messages=HELLO, logprobs=True))
    assert "".join((each.delta if stream else each.message).content for each in chat) == "good café .\ufffd"
    tokens = [token for each in chat if each.logprobs for token in each.logprobs.content]
    assert b"".join(bytes(token.bytes) for token in tokens) == " good café .".encode() + b"\xff</s>"
    for stop, expected in [(None, " good café .\ufffd"), (" good", ""), ("é", " good caf")]:
        plain = choices(server.openai.completions.create(**request, prompt="a", stop=stop))
        assert "".join(each.text for each in plain) == expected


def test_a_stop_string_that_begins_with_a_space_stops_the_worker(server, sentencepiece):
    reply = server.openai.completions.create(model=sentencepiece, prompt="a", temperature=0, stop=" good")
    assert reply.usage.completion_tokens == 1


@pytest.mark.parametrize("make", [tiny.make_tokenizer, tiny.sentencepiece_tokenizer])
def test_the_bytes_of_a_texts_tokens_add_up_to_it(make):
    vocabulary, text = Chat(make(), 1000).vocabulary, "héllo  日本\n\t🙂 \ufffd ."
    assert b"".join(map(vocabulary.bytes_of, vocabulary.encode_after("Say:", text))) == text.encode()


@pytest.mark.parametrize("template", ["mistral", "mistral_v3", "smollm2", "phi3"])
def test_a_reply_has_the_tokens_that_it_has_within_the_whole_conversation(template):
    tokenizer = tiny.sentencepiece_tokenizer(template=template)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|end|>"], special_tokens=True)
    chat, reply = Chat(tokenizer, 1000), make_message("assistant", "Yes, é.")
    tokens = chat.prompt(Conversation(HELLO)) + reply_tokens(chat, Conversation(HELLO), reply)
    assert tokens == tokenizer.apply_chat_template([*HELLO, reply])["input_ids"][: len(tokens)]


@pytest.mark.parametrize("add_eos_token", [False, True])
def test_plain_text_gets_one_bos_and_one_eos(add_eos_token):
    chat = Chat(tokenizer := tiny.sentencepiece_tokenizer(), 1000)
    whole = [*tokenizer.encode("a b"), tokenizer.eos_token_id]
    tokenizer.add_eos_token = add_eos_token
    assert text_tokens(chat, "", "a b</s>") == (whole[:1], whole[1:])
    assert text_tokens(chat, "a", " b") == (whole[:3], whole[3:])


def test_an_id_in_the_padding_can_be_sampled_and_sent_back(server, tmp_path):
    spare = tiny.VOCABULARY + 3
    model = tiny.make_scripted_model(tmp_path, [[spare]], spare_embeddings=8)
    body = {"model": model, "temperature": 0, "return_token_ids": True, "logprobs": 1}
    (choice,) = ok(server.http.post("completions", json=body | {"prompt": [40]}))["choices"]
    assert (choice["token_ids"][0], choice["text"]) == (spare, "")
    ok(server.http.post("completions", json=body | {"prompt": [40, spare]}))
    assert "328" in refusal(server.http.post("completions", json=body | {"prompt": [spare + 5]}), 400)


def test_a_token_without_an_embedding_is_refused(server, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<image>"])
    tokenizer.save_pretrained(tiny.make_model(tmp_path))
    assert "does not have" in refusal(
        server.chat(str(tmp_path), messages=[make_message("user", "<image>")]), 400
    )
