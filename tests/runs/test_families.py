"""The table in docs/models.md: each family's architecture, tiny and random, with its real chat template."""

import peft
import pytest
import torch
import transformers

from arbor.modeling.model import LanguageModel
from tests import tiny
from tests.chat.test_templates import with_tools_listed
from tests.jobs import final_of, finished, steps_of, submit
from tests.servers import HELLO, ok

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
PER_LAYER = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 16, "global_head_dim": 32}
END = "<|im_end|>"

# The architecture, its template, the token that ends the reply, and its config.
FAMILIES = [
    ("qwen2", "qwen2_5", END, {}),
    ("qwen3_moe", "qwen3", END, EXPERTS | {"num_experts": 4}),
    ("qwen3_5_text", "qwen3_5_think", END, tiny.TREE_MODELS["qwen3_5_text"]),
    ("llama", "llama3_1", "<|eot_id|>", {}),
    ("gemma2", "gemma", "<end_of_turn>", {}),
    ("gemma3_text", "gemma3", "<end_of_turn>", tiny.TREE_MODELS["gemma3_text"]),
    ("gemma4_text", "gemma4", "<|tool_response>", tiny.TREE_MODELS["gemma3_text"] | PER_LAYER),
    ("gpt_oss", "gptoss", "<|call|>", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ("glm4_moe", "glm4moe", "<|observation|>", GROUPED),
    (
        "deepseek_v3",
        "deepseekv3_v2",
        "<\uff5cend▁of▁sentence\uff5c>",
        GROUPED | LATENT | {"num_key_value_heads": 4, "v_head_dim": 16},
    ),
    ("nemotron_h", "nemotron_3_nano", END, tiny.TREE_MODELS["nemotron_h"]),
    ("ministral3", "mistral_medium_3_5", "</s>", {}),
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds.",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.mark.parametrize(("kind", "template", "end", "changes"), FAMILIES, ids=[each[0] for each in FAMILIES])
def test_a_family_trains_on_its_templates_tokens_and_samples_as_peft_does(
    server, tmp_path, kind, template, end, changes
):
    tokenizer = tiny.tokenizer_for(template)
    shape = tiny.SHAPE | {
        "vocab_size": 512,
        "max_position_embeddings": 4096,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert LanguageModel(tmp_path, torch.float32, torch.device("cpu")).takes_trees

    arguments = '{"a": 1}' if kind == "deepseek_v3" else {"a": 1}
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": arguments}}
    tools = TOOLS if "tool_calls" in tokenizer.chat_template else None
    reply = (
        {"role": "assistant", "content": "", "tool_calls": [call]}
        if tools
        else {"role": "assistant", "content": "ok"}
    )
    job = submit(
        server,
        tmp_path,
        [{"messages": [*HELLO, reply], "tools": tools}],
        options={"learning_rate": 1e-2},
        n_epochs=1,
    )
    final = final_of(server, finished(server, job))

    asked = with_tools_listed(tokenizer, HELLO, tools)
    before = tokenizer.apply_chat_template(asked, tools=tools, add_generation_prompt=True, tokenize=False)
    written = tokenizer.apply_chat_template([*asked, reply], tools=tools, tokenize=False)
    if kind == "nemotron_h":  # Its template writes an empty block of reasoning unlike its prompt opens one.
        written = written.replace("<think></think>", "<think>\n\n</think>")
    assert written.startswith(before)
    prompt, completion = map(tokenizer.encode, [before, written.removeprefix(before).partition(end)[0] + end])
    loss = -tiny.logprobs(tiny.load(tmp_path), prompt, completion).mean().item()
    assert steps_of(server, job.id)[0]["loss"] == pytest.approx(loss, abs=1e-4)

    body = {
        "model": final,
        "prompt": prompt[-20:],
        "max_tokens": 3,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": 0,
    }
    served = ok(server.http.post("completions", json=body))["choices"][0]["logprobs"]["token_logprobs"]
    adapted = peft.PeftModel.from_pretrained(tiny.load(tmp_path), final)
    assert served == pytest.approx(tiny.greedy(adapted, prompt[-20:], 3)[1], abs=1e-4)
    assert served != pytest.approx(tiny.greedy(tiny.load(tmp_path), prompt[-20:], 3)[1], abs=1e-3)
