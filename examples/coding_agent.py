"""Train a coding agent that mends a function in a temporary folder, and is scored by tests.

python examples/coding_agent.py [MODEL [STEPS [SERVER_URL]]]

The tests run code that the model wrote, with no sandbox. Use a container for a model that you do not trust.
"""

import json
import random
import subprocess
import sys

import openai

import arbor

# What the function should return, in words and in Python.
GOALS = {
    "x plus {k}": lambda x, k: x + k,
    "x times {k}": lambda x, k: x * k,
    "the remainder of x divided by {k}": lambda x, k: x % k,
    "the larger of x and {k}": max,
    "the distance between x and {k}": lambda x, k: abs(x - k),
    "the least multiple of {k} that is above x": lambda x, k: (x // k + 1) * k,
    "the sum of the multiples of {k} from 0 to x": lambda x, k: sum(range(0, x + 1, k)),
    "how often the last digit of {k} occurs in x": lambda x, k: str(x).count(str(k)[-1]),
}
chance = random.Random(0)
tasks = [
    {"goal": goal.format(k=k), "tests": [[x, answer(x, k)] for x in chance.sample(range(200), 6)]}
    for goal, answer in GOALS.items()
    for k in range(2, 60)
]
chance.shuffle(tasks)


def tool(name, description, *arguments):
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("read_solution", "Show solution.py."),
    tool("write_solution", "Replace solution.py.", "code"),
    tool("run_tests", "Run some of the tests."),
]
STUB = "def f(x):\n    return None\n"
ASK = "solution.py has this code:\n\n{code}\nWrite a solution in which f(x) returns {goal}."
# The expected values stay in this process, where the model's code can neither read nor change them.
RUN = "import json, sys; from solution import f; print(json.dumps([f(x) for x in json.load(sys.stdin)]))"


def failures(folder, tests):
    """A line for each test that fails."""
    inputs = json.dumps([x for x, _ in tests])
    try:
        done = subprocess.run(
            [sys.executable, "-B", "-c", RUN],
            input=inputs,
            cwd=folder,
            env={},
            capture_output=True,
            text=True,
            timeout=10,
        )
        results = zip(tests, json.loads(done.stdout.splitlines()[-1]), strict=True)
        return [f"f({x}) is {got!r:.80}, not {wanted}" for (x, wanted), got in results if got != wanted]
    except subprocess.TimeoutExpired:
        return ["It timed out."] * len(tests)
    except (IndexError, TypeError, ValueError):
        return [done.stderr.strip().rpartition("\n")[2][:200] or "It gave no results."] * len(tests)


def use_tool(name, arguments, task, folder):
    solution = folder / "solution.py"
    if name == "write_solution":
        solution.write_text(str(arguments.get("code", "")), errors="replace")
        return "Written."
    if name == "run_tests":  # The agent sees half the tests, so that copying their answers does not pay.
        return "\n".join(dict.fromkeys(failures(folder, task["tests"][:3]))) or "All tests pass."
    return solution.read_text() if name == "read_solution" else f"There is no tool {name}."


def rollout(task, episode):
    client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
    messages = [{"role": "user", "content": ASK.format(goal=task["goal"], code=STUB)}]
    folder = episode.folder  # It is temporary, and this rollout's own.
    (folder / "solution.py").write_text(STUB)
    with client:
        for choice in ("required", "auto", "auto", "auto"):
            response = client.chat.completions.create(
                model=episode.model, messages=messages, tools=TOOLS, tool_choice=choice, max_tokens=96
            )
            messages.append(reply := response.choices[0].message)
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                result = use_tool(call.function.name, json.loads(call.function.arguments), task, folder)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 1 - len(failures(folder, task["tests"])) / len(task["tests"])


if __name__ == "__main__":
    model, steps, url = sys.argv[1:] + ["HuggingFaceTB/SmolLM2-360M-Instruct", "10", ""][len(sys.argv) - 1 :]
    result = arbor.train(
        model,
        tasks[48:],
        rollout,
        validation=tasks[:48],
        steps=int(steps),
        concurrency=32,
        chat_template="qwen3_instruct_2507",  # SmolLM2's own template has no tools.
        client=arbor.Client(url) if url else None,
    )
    print(result.scores, result.model)
