import random

from hypothesis import given, settings, strategies as st

from arbor.protocol.encoding import pack, unpack
from arbor.protocol.messages import Turn
from arbor.protocol.tokens import CHUNK_TOKENS, TokenChain

runs_of_tokens = st.lists(
    st.tuples(st.sampled_from([0, 1, 2**31 - 1]), st.integers(1, 2 * CHUNK_TOKENS)), max_size=4
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(runs_of_tokens, max_size=6))
def test_any_sequences_come_back_from_their_packed_form(sequences):
    lists = [[token for token, count in runs for _ in range(count)] for runs in sequences]
    chains = unpack(pack(list(map(TokenChain.of, lists))), list[TokenChain])
    assert [chain.array().tolist() for chain in chains] == lists
    assert list(map(len, chains)) == list(map(len, lists))


def test_a_conversation_whose_template_drops_earlier_reasoning_grows_with_its_turns():
    def size(count):
        chance, history, turns = random.Random(0), [], []
        for _ in range(count):
            question, reasoning, answer = (chance.choices(range(50_000), k=80) for _ in range(3))
            turns.append(Turn.of(history + question, reasoning + answer))
            history += question + answer
        return len(pack(turns))

    assert size(50) < 12 * size(5)
