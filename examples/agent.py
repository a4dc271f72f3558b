"""Train a Pydantic AI agent to look an order up, and to give a typed answer.

pip install "pydantic-ai-slim[openai]"
python examples/agent.py [MODEL [STEPS [SERVER_URL [SEED]]]]
"""

import random
import sys

from pydantic import BaseModel
from pydantic_ai import Agent, AgentRunError, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import arbor

defaults = ["HuggingFaceTB/SmolLM2-135M-Instruct", "10", "", "0"]
model, steps, url, seed = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

CITIES = """
    Rome Boston Paris London Berlin Madrid Tokyo Chicago Dublin Vienna Sydney Toronto Moscow Cairo Seattle
    Denver Athens Miami Delhi Houston Nairobi Lagos Bogota Quito Lima Havana Manila Jakarta Hanoi Seoul Osaka
    Mumbai Karachi Tehran Ankara Warsaw Krakow Zagreb Sofia Helsinki Tallinn Riga Bergen Hamburg Zurich Geneva
    Naples Porto Seville Glasgow Cardiff Antwerp Calgary Phoenix Tucson Memphis Perth Auckland Durban Tunis
"""
HELD_OUT_CITIES = """
    Lisbon Prague Dallas Beijing Atlanta Munich Oslo Detroit Venice Montreal Bangkok Budapest Accra Santiago
    Brisbane Valencia
"""
chance = random.Random(0)
numbers = chance.sample(range(100, 1000), 564)
training, held_out = numbers[64:], numbers[:64]
ORDERS = {number: chance.choice(CITIES.split()) for number in training}
ORDERS |= {number: chance.choice(HELD_OUT_CITIES.split()) for number in held_out}


class Answer(BaseModel):
    city: str


agent = Agent(output_type=Answer, model_settings={"max_tokens": 40, "parallel_tool_calls": False})


@agent.tool_plain
def find_order(number: int) -> str:
    """Find the city that an order is in."""
    return f"Order {number} is in {ORDERS[number]}." if number in ORDERS else "There is no such order."


async def rollout(order, episode):
    provider = OpenAIProvider(base_url=episode.base_url, api_key=episode.api_key)
    try:
        result = await agent.run(
            f"Where is order {order}?",
            model=OpenAIChatModel(episode.model, provider=provider),
            model_settings={"temperature": 0 if episode.is_validation else 1},
            usage_limits=UsageLimits(request_limit=3),
        )
    except AgentRunError:
        return 0  # Going round in circles is the model's fault. An exception would leave the rollout out.
    return result.output.city == ORDERS[order]


result = arbor.train(
    model,
    training,
    rollout,
    validation=held_out,
    steps=int(steps),
    validate_every=5,
    seed=int(seed),
    chat_template="qwen3_instruct_2507",  # SmolLM2's own template has no tools.
    client=arbor.Client(url) if url else None,
)
print(result.scores, result.model)
