"""Takes one LoRA step on a real model, exports it, and compares the export in transformers with Arbor.

python scripts/real_model.py MODEL
"""

import sys
import tempfile
from pathlib import Path

import httpx
import torch
import transformers

import arbor
from arbor.cli.exporting import export_checkpoint

QUESTION = [{"role": "user", "content": "Name a city."}]
# For a model that has none.
TEMPLATE = (
    "{% for each in messages %}{{ each.role }}: {{ each.content }}"
    "{{ eos_token if each.role == 'assistant' else '\n' }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def step_and_sample(model: str, storage: str) -> tuple[Path, list[int], list[int], list[float]]:
    url = arbor.init(storage_path=storage)["base_url"]
    has_template = transformers.AutoTokenizer.from_pretrained(model).chat_template
    options = {"lora": True, "bf16": False, "learning_rate": 1e-4, "groups_per_step": 1}
    options |= {"gradient_checkpointing": True, "micro_batch_tokens": 256}  # So that 1.7B fits in 24 GiB.
    with arbor.Client(url).start_run(
        model, **options, chat_template=None if has_template else TEMPLATE
    ) as run:
        samples = run.sample_many([QUESTION], n=4, max_tokens=8)[0]
        run.step(samples, [0, 1, 2, 3])
        print({key: run.update_model().metrics[key] for key in ("grad_norm", "logprob_gap")})
        body = {"model": run.model, "messages": QUESTION, "temperature": 0, "max_tokens": 24}
        body |= {"logprobs": True, "return_token_ids": True}
        reply = httpx.post(f"{url}chat/completions", json=body, timeout=600).json()
    (choice,) = reply["choices"]
    checkpoint = Path(run.status().checkpoints["final"])
    arbor.shutdown()
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    return checkpoint, reply["prompt_token_ids"], choice["token_ids"], logprobs


def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, prompt, tokens, logprobs = step_and_sample(model, scratch)
        export_checkpoint(checkpoint, export := Path(scratch, "export"), merge=True, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(export)
        inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
        output = transformers.AutoModelForCausalLM.from_pretrained(export).generate(
            **inputs, max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
    if output.sequences[0].tolist() != prompt + tokens:
        sys.exit(
            f"The export and Arbor differ: {tokenizer.batch_decode([output.sequences[0], prompt + tokens])}"
        )
    exported = torch.cat(output.logits).log_softmax(-1).max(-1).values
    gap = (exported - torch.tensor(logprobs)).abs().max()
    print(f"Both say {tokenizer.decode(tokens)!r}, with logprobs at most {gap:.1e} apart")


if __name__ == "__main__":
    main(*sys.argv[1:])
