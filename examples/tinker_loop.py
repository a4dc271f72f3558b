"""An RL loop of your own on the Tinker SDK: teach a model to answer in about 20 characters.

TINKER_BASE_URL=http://127.0.0.1:7453 TINKER_API_KEY=tml-local python examples/tinker_loop.py
"""

import os
from statistics import fmean

import tinker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def datum(prompt: list[int], sample: tinker.SampledSequence, advantage: float) -> tinker.Datum:
    tokens, padding = prompt + sample.tokens, [0.0] * (len(prompt) - 1)
    inputs = {
        "target_tokens": tokens[1:],
        "logprobs": padding + sample.logprobs,
        "advantages": padding + [advantage] * len(sample.tokens),
    }
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


with tinker.ServiceClient(base_url=os.environ["TINKER_BASE_URL"]) as service:
    trainer = service.create_lora_training_client(MODEL, rank=8).result()
    tokenizer, params = trainer.get_tokenizer(), tinker.SamplingParams(max_tokens=16)
    chats = [[{"role": "user", "content": f"Tell me about {x}."}] for x in ("rain", "cats", "Rome", "music")]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    for _ in range(15):
        sampler, data, means = trainer.save_weights_and_get_sampling_client().result(), [], []
        groups = [sampler.sample(tinker.ModelInput.from_ints(prompt), 8, params) for prompt in prompts]
        for prompt, group in zip(prompts, groups, strict=True):
            samples = group.result().sequences
            rewards = [-abs(len(tokenizer.decode(s.tokens, skip_special_tokens=True)) - 20) for s in samples]
            means.append(fmean(rewards))
            data += [datum(prompt, s, reward - means[-1]) for s, reward in zip(samples, rewards, strict=True)]
        backward = trainer.forward_backward(data, "importance_sampling")
        step = trainer.optim_step(tinker.AdamParams(learning_rate=3e-4))
        backward.result(), step.result()
        print("reward:", fmean(means))

    print(trainer.save_weights_for_sampler("final").result().path)
