"""Tiny random models, made on the spot, and their plain transformers logprobs."""

import importlib.resources
import re

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 320
CONTEXT = 1024
# The tags that end a turn somewhere, and then the rest.
END_TAGS = r"<\|[^<>\s]*>|<[^<>\s]*\|>|<\uff5c[^<>\s]*\uff5c>|</assistant>|<end_of_\w+>"
TAGS = rf"{END_TAGS}|</?(?:think|tool_call|arg_key|arg_value|assistant|start_of_turn)>|\[/?[A-Z_]{{4,}}\]"
# Where a template spells its model's EOS out.
EOS_TOKENS = ("<|END_OF_TURN_TOKEN|>", "<|return|>")

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    # Wide enough for every token of the context to matter to the logits.
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 32}

# Models that take trees...
TREE_MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "num_experts_per_tok": 2,
    },
    "granite": {"logits_scaling": 4.0},
    "gpt2": {"resid_pdrop": 0.5},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": MAMBA | {"layers_block_type": ["mamba", "attention"]},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    "gpt_oss": {
        "max_position_embeddings": 131072,
        "sliding_window": 5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
}
# ...and one that takes plain rows, since its attention is its own.
ROW_MODELS = {"gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 5}}
HYBRIDS = ["qwen3_5_text", "lfm2", "nemotron_h"]


PANGRAM = (
    "system user assistant: the quick brown fox jumps over the lazy dog, and says hello to every question"
)


def make_tokenizer(template=CHATML, texts=(PANGRAM,), size=VOCABULARY):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    assert core.get_vocab_size() == size
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=template
    )


def make_multimodal_model(folder, kind):
    """Saved as the class with a vision tower, as Gemma 3 and Qwen 3.5 are."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 8} | {
        "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16},
        "qwen3_5": {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16},
    }[kind]
    text = SHAPE | (TREE_MODELS | ROW_MODELS)[f"{kind}_text"]
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    config.mm_tokens_per_image = 4
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


def make_model(folder, kind="llama", seed=0, **changes):
    config = transformers.AutoConfig.for_model(kind, **(SHAPE | (TREE_MODELS | ROW_MODELS)[kind] | changes))
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_scripted_model(
    folder, stages, template=CHATML, tokenizer=None, spare_embeddings=0, context=8192, noise=0, **changes
):
    """A model that says one phrase of each stage, chosen at random, and then ends its turn.

    A phrase is a token or an id. The layers add nothing until trained, so each token decides the next.
    With `noise`, the odds of the phrases depend on the whole prompt.
    """
    tokenizer = tokenizer or make_tokenizer(template)
    phrases = [phrase for stage in stages for phrase in stage if isinstance(phrase, str)]
    tokenizer.add_tokens([phrase for phrase in phrases if phrase not in tokenizer.vocab])
    shape = SHAPE | {
        "vocab_size": len(tokenizer) + spare_embeddings,
        "eos_token_id": tokenizer.eos_token_id,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        **changes,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **shape))
    model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(noise)[: len(stages) + 1] = 0
        layer.mlp.down_proj.weight.zero_()
    embeddings, head = model.model.embed_tokens.weight.mul_(noise), model.lm_head.weight
    embeddings[:, : len(stages) + 1] = 0
    embeddings[:, 0], head[:, : len(stages) + 1] = 1, 0
    for depth, stage in enumerate([*stages, [tokenizer.eos_token]]):
        for token in (tokenizer.vocab.get(phrase, phrase) for phrase in stage):
            head[token, depth] = 4
            embeddings[token, 0], embeddings[token, depth + 1] = 0, 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trl_template(name):
    return (importlib.resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


def trl_template_names():
    return sorted(file.stem for file in (importlib.resources.files("trl") / "chat_templates").glob("*.jinja"))


def tokenizer_for(template, tags=TAGS):
    """With one of trl's templates, whose tags are single tokens, as they are for the real model."""
    tokenizer = make_tokenizer(text := trl_template(template))
    found = sorted(set(re.findall(tags, text)))
    tokenizer.add_tokens(found, special_tokens=True)
    eos = next((end for end in found if end in EOS_TOKENS), "</s>")
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": eos})
    return tokenizer


def sentencepiece_tokenizer(words=(), template="mistral"):
    """As Llama 2's and Mistral's are: a space is part of the next token, and bytes are the fallback."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *words]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[], add_bos_token=True)
    tokenizer.chat_template = template and trl_template(template)
    return tokenizer


def load(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if getattr(model.config, "attn_logit_softcapping", None):  # Older releases' default attention ignores it.
        model.set_attn_implementation("eager")
    return model


def make_adapter(folder, base, seed=0, layers="all-linear"):
    """Save a LoRA adapter that clearly changes the model, and return it as PEFT computes it."""
    torch.manual_seed(seed)
    targets = {"target_modules": layers}
    if isinstance(layers, list) and "experts" in layers:
        targets["target_modules"] = [name for name in layers if name != "experts"]
        targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, task_type="CAUSAL_LM", **targets)
    model = get_peft_model(load(base), config).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def save_trained(model, folder, **options):
    """A new PEFT model, saved with its weights moved as if by training."""
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    return str(folder)


def logprobs(model, prompt, completion, temperature=1.0):
    prompt, completion = list(map(int, prompt)), list(map(int, completion))
    logits = model(input_ids=torch.tensor([prompt + completion]), use_cache=False).logits[
        0, len(prompt) - 1 : -1
    ]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


@torch.no_grad()
def greedy(model, prompt, count):
    """The greedy continuation, with no cache and no stopping, and its logprobs."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :], logprobs(model, prompt, tokens[len(prompt) :]).tolist()
