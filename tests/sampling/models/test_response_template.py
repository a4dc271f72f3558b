"""trl is asked only about chat templates whose replies can have reasoning or tool calls."""

import importlib.resources

import pytest

from arbor.modeling.trl_templates import response_template_for
from arbor.sampling.models import response_template
from arbor.sampling.models.response_template import ResponseTemplate
from tests import tiny


def test_no_template_that_trl_can_parse_is_taken_for_a_plain_one():
    tokenizer, parsed = tiny.make_tokenizer(), 0
    for file in (importlib.resources.files("trl") / "chat_templates").glob("*.jinja"):
        tokenizer.chat_template = file.read_text()
        expected = response_template_for(tokenizer.chat_template)
        assert ResponseTemplate(tokenizer).rules() == expected, file.name
        parsed += expected is not None
    assert parsed > 20


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_a_plain_template_or_none_needs_no_lookup(monkeypatch, template):
    monkeypatch.delattr(response_template, "_ask_trl")
    assert ResponseTemplate(tiny.make_tokenizer(template)).rules() is None
