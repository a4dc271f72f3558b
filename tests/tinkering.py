"""What tests keep asking of the real Tinker SDK. It needs no torch, so older SDKs can run it too."""

import random

import tinker

ADAM = tinker.AdamParams(learning_rate=1e-2)
PROMPT = list(range(10, 30))


def connect(url, key="any"):
    return tinker.ServiceClient(base_url=url.removesuffix("/v1/"), api_key=f"tml-{key}")


def create(service, model, **lora):
    return service.create_lora_training_client(model, **{"rank": 4, "seed": 0} | lora).result()


def datum(tokens, **inputs):
    """The tokens are shifted into inputs and targets."""
    inputs = {"target_tokens": tokens[1:]} | inputs
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def lesson(number, size=3, length=8):
    """Data for cross entropy that depends on nothing but its number."""
    chance = random.Random(number)
    rows = [PROMPT[:5] + [chance.randrange(3, 300) for _ in range(length + row % 3)] for row in range(size)]
    return [datum(row, weights=[chance.uniform(-0.5, 1) for _ in row[1:]]) for row in rows]


def train(client, *numbers):
    """One step for each lesson, all sent before any is answered."""
    futures = []
    for number in numbers:
        futures += [client.forward_backward(lesson(number), "cross_entropy"), client.optim_step(ADAM)]
    return [future.result() for future in futures]


def sample(sampler, n=1, options=None, **params):
    params = tinker.SamplingParams(**{"max_tokens": 6, "temperature": 0, "stop": []} | params)
    return sampler.sample(tinker.ModelInput.from_ints(PROMPT), n, params, **options or {}).result()


def prompt_logprobs(sampler):
    return sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result()[1:]


def trainer_logprobs(client):
    output = client.forward([datum(PROMPT, weights=[1.0] * len(PROMPT[1:]))], "cross_entropy").result()
    return output.loss_fn_outputs[0]["logprobs"].tolist()


def folder_of(server, path):
    run_id, kind, name = path.removeprefix("tinker://").split("/")
    return server.storage / "runs" / run_id / "checkpoints" / f"{kind}-{name}".removeprefix("weights-")


def saved(server, client, name="end"):
    return folder_of(server, client.save_state(name).result().path)
