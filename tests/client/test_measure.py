"""Which changes to a script make its validation scores another series."""

import subprocess
import sys

import pytest

HELPERS = "BONUS = 1\ndef grade(text): return len(text) + BONUS\ndef unused(): return 2\n"
SCRIPT = """
import argparse, re, tempfile, time
import helpers
from arbor.client.evaluation.identity import measure_of
from arbor.client.evaluation.scoring_code import facts_of

args = argparse.Namespace(scale=0.5, steps=10)
WEIGHTS, WORDS, PATTERN = {"short": [0.3]}, {"yes", "no", "maybe"}, re.compile("a+")
WORK, STARTED, CALLS, LOG = tempfile.mkdtemp(dir=tempfile.gettempdir()), time.time(), 0, []

class Base:
    @staticmethod
    def one(text): return text.count("x")

class Scorer(Base):
    def __init__(self, limit): self.limit, self.calls = limit, 0
    def __call__(self, text):
        self.calls += 1
        return min(self.one(text), self.limit)

class Agent:
    def run(self): return "hello"

def note(text):
    global CALLS
    CALLS += 1
    LOG.append((text, WORK, time.time() - STARTED))

def reward(text):
    note(text)
    found = (text in WORDS) + bool(PATTERN.match(text))
    return args.scale * helpers.grade(text) + WEIGHTS["short"][0] + scorer(Agent().run()) + found

scorer = Scorer(7)
before = measure_of([], {}, facts_of([reward, "python -m helpers_too"]))
reward("text")
assert measure_of([], {}, facts_of([reward, "python -m helpers_too"])) == before
print(before)
"""


def measure(folder, old="", new=""):
    for name, text in {"script": SCRIPT, "helpers": HELPERS, "helpers_too": "print(40)"}.items():
        (folder / f"{name}.py").write_text(text.replace(old, new))
    return subprocess.check_output([sys.executable, "-B", "script.py"], cwd=folder)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return measure(tmp_path_factory.mktemp("unchanged"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("len(text) +", "len(text) -"),
        ("BONUS = 1", "BONUS = 2"),
        ("scale=0.5", "scale=0.6"),
        ("[0.3]", "[0.4]"),
        ('"maybe"', '"never"'),
        ("a+", "b+"),
        ('count("x")', 'count("y")'),
        ("Scorer(7)", "Scorer(8)"),
        ('"hello"', '"goodbye"'),
        ("print(40)", "print(41)"),
    ],
)
def test_a_change_to_what_scores_is_noticed(tmp_path, unchanged, old, new):
    assert measure(tmp_path, old, new) != unchanged


@pytest.mark.parametrize(
    ("old", "new"),
    [("steps=10", "steps=20"), ("return 2", "return 3"), ("def reward", "# Scores.\ndef reward")],
)
def test_other_changes_are_not_and_nor_are_counters_logs_times_and_temporary_folders(
    tmp_path, unchanged, old, new
):
    assert measure(tmp_path, old, new) == unchanged
