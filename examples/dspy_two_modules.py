"""Train both modules of a DSPy program from one score.

python examples/dspy_two_modules.py [MODEL] [STEPS] [BASE_URL]
"""

import sys

import dspy

import arbor

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 20
base_url = sys.argv[3] if len(sys.argv) > 3 else arbor.init()["base_url"]
# Of DSPy's formats, this is the one that a very small model sometimes gets right.
dspy.configure(adapter=dspy.JSONAdapter())


class Postcard(dspy.Module):
    def __init__(self):
        super().__init__()
        self.find = dspy.Predict("postcard -> city")
        self.judge = dspy.Predict(dspy.Signature("postcard, city -> label", "Is it positive or negative?"))

    def forward(self, postcard):
        city = self.find(postcard=postcard).city
        return dspy.Prediction(city=city, label=self.judge(postcard=postcard, city=city).label)


def postcards(*cities):
    return [
        dspy.Example(postcard=f"We {verb} {city}!", city=city, label=label).with_inputs("postcard")
        for city in cities
        for verb, label in [("love", "positive"), ("hate", "negative")]
    ]


def metric(example, prediction, trace=None):
    return ((prediction.city == example.city) + (prediction.label.lower() == example.label)) / 2


program = Postcard()
program.set_lm(
    dspy.LM(
        f"openai/arbor:{model}",
        provider=arbor.ArborProvider(),
        api_base=base_url,
        api_key="none",
        max_tokens=20,
    )
)
optimizer = arbor.ArborGRPO(
    metric,
    train_kwargs={"lora": True, "learning_rate": 2e-4},
    num_train_steps=steps,
    num_dspy_examples_per_grpo_step=4,
    num_rollouts_per_grpo_step=8,
    num_threads=32,
)
optimizer.compile(
    program, postcards("Rome", "Paris", "Tokyo", "Cairo"), valset=postcards("Oslo", "Lima", "Boston")
)
print(optimizer.validation_scores)
