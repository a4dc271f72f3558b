"""One typed, tool-using agent in each framework: `framework_agents.py URL MODEL NAME...`.

It runs in an environment without torch. A rollout's reward is the number of tokens that its framework was
told it had sampled, so a test can compare that with what was trained.
"""

import functools
import json
import sys
from typing import Literal

import openai
from pydantic import BaseModel

import arbor

QUESTION = "How is the weather?"
HAVE_USED_THE_TOOL = set()


class Report(BaseModel):
    city: Literal["Rome", "Oslo"]
    sunny: bool


def weather(city: Literal["Rome", "Oslo"]) -> str:
    """Look the weather up."""
    return f"It is sunny in {city}."


async def openai_agents(episode, responses):
    import agents

    client = openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key)
    agent = agents.Agent(
        name="forecaster",
        model=(agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel)(
            "gpt-5", client
        ),
        tools=[agents.function_tool(weather)],
        output_type=Report,
        model_settings=agents.ModelSettings(tool_choice="required", parallel_tool_calls=False),
    )
    assert agents.trace("probe").export() is None, "the SDK would upload its traces"
    result = await agents.Runner.run(agent, QUESTION, max_turns=30)
    return result.final_output, result.context_wrapper.usage.output_tokens


async def langchain(episode, responses):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="gpt-5"
        if responses
        else "my-model",  # The first gets a response schema, the second a forced call.
        base_url=episode.base_url,
        api_key=episode.api_key,
        use_responses_api=responses,
        model_kwargs={"parallel_tool_calls": False},
    )
    agent = create_agent(model, [weather], response_format=Report)
    result = await agent.ainvoke({"messages": [{"role": "user", "content": QUESTION}]})
    replies = [message for message in result["messages"] if message.type == "ai"]
    return result["structured_response"], sum(reply.usage_metadata["output_tokens"] for reply in replies)


async def pydantic_ai(episode, responses):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=episode.base_url, api_key=episode.api_key)
    model = (OpenAIResponsesModel if responses else OpenAIChatModel)("gpt-4o", provider=provider)
    agent = Agent(model, tools=[weather], output_type=NativeOutput(Report) if responses else Report)
    result = await agent.run(QUESTION)
    return result.output, sum(m.usage.output_tokens for m in result.all_messages() if m.kind == "response")


async def anthropic_sdk(episode):
    import anthropic

    client = anthropic.AsyncAnthropic(base_url=episode.base_url, api_key=episode.api_key)
    tool = anthropic.beta_tool(weather).to_dict()
    request = {"model": "claude-sonnet-4-5", "max_tokens": 400}
    messages = [{"role": "user", "content": QUESTION}]
    counted = await client.messages.count_tokens(model="claude", messages=messages, tools=[tool])
    forced = {"type": "any", "disable_parallel_tool_use": True}
    async with client.messages.stream(
        **request, messages=messages, tools=[tool], tool_choice=forced
    ) as stream:
        first = await stream.get_final_message()
    assert (first.stop_reason, first.usage.input_tokens) == ("tool_use", counted.input_tokens)
    (use,) = first.content
    result = {"type": "tool_result", "tool_use_id": use.id, "content": weather(**use.input)}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = await client.messages.parse(**request, messages=messages, output_format=Report)
    return second.parsed_output, first.usage.output_tokens + second.usage.output_tokens


AGENTS = {"anthropic": anthropic_sdk} | {
    f"{agent.__name__}-{route}": functools.partial(agent, responses=route == "responses")
    for agent in (openai_agents, langchain, pydantic_ai)
    for route in ("chat", "responses")
}


async def rollout(name, episode):
    """Where the model is free to answer at once, the agent runs again until one rollout has used its tool."""
    run, tokens = await arbor.AsyncClient(url).get_run(episode.model), 0
    while not tokens or name not in HAVE_USED_THE_TOOL:
        report, sampled = await AGENTS[name](episode)
        assert isinstance(report, Report)
        tokens += sampled
        if "It is sunny" in (await run.episode(episode.name))[-1]["prompt"]:
            HAVE_USED_THE_TOOL.add(name)
    return tokens


if __name__ == "__main__":
    url, model, *names = sys.argv[1:]
    for name in names:
        result = arbor.train(
            model,
            [name],
            rollout,
            steps=1,
            groups_per_step=1,
            chat_template="qwen2_5",
            client=arbor.Client(url),
        )
        print(json.dumps({"name": name, "job_id": result.job_id, "left_out": result.left_out}))
