"""Train a DSPy classifier.

python examples/dspy_classifier.py [MODEL] [STEPS] [BASE_URL]
"""

import sys

import dspy

import arbor

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 20
base_url = sys.argv[3] if len(sys.argv) > 3 else arbor.init()["base_url"]
# Of DSPy's formats, this is the one that a very small model sometimes gets right.
dspy.configure(adapter=dspy.JSONAdapter())


def reviews(things, good, bad):
    words = [(word, "positive") for word in good.split()] + [(word, "negative") for word in bad.split()]
    return [
        dspy.Example(review=f"The {thing} was {word}.", label=label).with_inputs("review")
        for thing in things.split()
        for word, label in words
    ]


trainset = reviews("film meal hotel book", "great lovely superb wonderful", "awful dull terrible bad")
valset = reviews("concert trip", "excellent amazing fantastic", "horrible boring poor")

classify = dspy.Predict(dspy.Signature("review -> label", "Label the review as positive or negative."))
classify.set_lm(
    dspy.LM(
        f"openai/arbor:{model}",
        provider=arbor.ArborProvider(),
        api_base=base_url,
        api_key="none",
        max_tokens=20,
    )
)

optimizer = arbor.ArborGRPO(
    metric=lambda example, prediction, trace=None: prediction.label.lower() == example.label,
    train_kwargs={"lora": True, "learning_rate": 2e-4},
    num_train_steps=steps,
    num_dspy_examples_per_grpo_step=4,
    num_rollouts_per_grpo_step=8,
    num_threads=32,
)
optimizer.compile(classify, trainset, valset=valset)
print(optimizer.validation_scores, classify.lm.model)
