"""Episodes for tests that look at what an environment says, and the libraries' own scores."""

from types import SimpleNamespace


class Scripted:
    """Replies with a function of the messages."""

    def __init__(self, reply, is_validation=False):
        self._reply, self.is_validation, self.replies = reply, is_validation, []

    def sample(self, messages, **params):
        self.messages, self.params = list(messages), params
        self.replies.append(self._reply(messages))
        return SimpleNamespace(text=self.replies[-1])


class Recorded(Scripted):
    """Replies from a real episode."""

    def __init__(self, episode):
        super().__init__(lambda messages: episode.sample(messages, **self.params).text, episode.is_validation)


def library_score(name, task, player):
    if name.startswith("reasoning-gym"):
        import reasoning_gym

        first, sign, second = player.messages[0]["content"].split()[-4:-1]
        entry = {"answer": str(int(first) + int(sign + second))}
        return reasoning_gym.get_score_answer_fn("chain_sum")(player.replies[0], entry)

    import textarena

    game = textarena.make("GuessTheNumber-v0")
    game.reset(num_players=1, seed=task)
    any(game.step(move)[0] for move in [*player.replies, "stop", "stop"])
    return game.close()[0][0]
