"""Train on two-turn episodes, sampled with the plain openai SDK: remember a city, then recall it.

python examples/multi_turn.py [MODEL] [STEPS] [BASE_URL]
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import openai

import arbor

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 10
base_url = sys.argv[3] if len(sys.argv) > 3 else arbor.init()["base_url"]
cities = ["Rome", "Oslo", "Lima", "Cairo"]
sdk = openai.OpenAI(base_url=base_url, api_key="none")


def play(model, city, episode):
    messages = []
    for question in (f"I live in {city}. Just say OK.", "Where do I live? Answer in one word."):
        messages.append({"role": "user", "content": question})
        reply = sdk.chat.completions.create(
            model=model, messages=messages, max_tokens=12, extra_headers={"X-Arbor-Episode": episode}
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    answer = messages[-1]["content"]
    return (city in answer) - len(answer) / 100


with (
    arbor.Client(base_url).start_run(
        model, lora=True, learning_rate=2e-4, groups_per_step=len(cities)
    ) as run,
    ThreadPoolExecutor(32) as threads,
):
    for step in range(steps):
        groups = {city: [f"{step}-{city}-{index}" for index in range(8)] for city in cities}
        games = {
            name: threads.submit(play, run.model, city, name) for city in cities for name in groups[city]
        }
        rewards = {name: game.result() for name, game in games.items()}
        for episodes in groups.values():
            run.step(episodes, [rewards[name] for name in episodes])
        print("reward:", run.update_model().metrics["reward"])
