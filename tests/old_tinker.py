"""A short life of each kind of client, for an older SDK. It prints what the tests compare."""

import json
import sys

import tinker
from tinkering import connect, create, prompt_logprobs, sample, train, trainer_logprobs

url, key, model = sys.argv[1:]
with connect(url, key) as service:
    train(unbroken := create(service, model), 0)
    middle = unbroken.save_state("middle").result().path
    train(in_place := create(service, model, seed=1), 7)
    in_place.load_state_with_optimizer(middle).result()
    resumed = service.create_training_client_from_state_with_optimizer(middle).result()
    for client in (unbroken, in_place, resumed):
        train(client, 1)
    try:
        create(service, model, rank=2).load_state(middle).result()
        refusal = None
    except tinker.RequestFailedError as error:
        refusal = str(error)
    sampler = in_place.save_weights_and_get_sampling_client()
    report = {
        "trained": [trainer_logprobs(client) for client in (unbroken, in_place, resumed)],
        "sampled": prompt_logprobs(sampler),
        "tokens": sample(sampler).sequences[0].tokens,
        "listed": [
            c.tinker_path
            for c in service.create_rest_client().list_checkpoints(unbroken.model_id).result().checkpoints
        ]
        == [middle],
        "refusal": refusal,
    }
print(json.dumps(report))
