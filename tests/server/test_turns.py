"""Who gets the seats, counted in rounds."""

import pytest

import kvchat
from kvchat.server.turns import GUEST_ROUNDS, Turns
from tests.server.conftest import TEXT, job_for
from tests.support import exhaustive


class Rounds:
    """The worker's loop, without its thread."""

    def __init__(self, model, **settings):
        self.engine = kvchat.load(model, kv_dtype="f32", **settings)
        self.turns = Turns(self.engine.strategy.max_batch)
        self.jobs, self.texts = [], {}

    def ask(self, tokens, client=None, prompt="hello", **more):
        body = {"prompt": prompt, "max_tokens": tokens, "seed": 1, "ignore_eos": True, "stream": True}
        job = job_for(TEXT, body | more, client)
        job.start(self.engine)
        self.jobs.append(job)
        self.texts[job] = {}
        return job

    def run(self):
        self.engine.advance(self.turns.next_round(self.jobs))
        for job in list(self.jobs):
            progress = job.poll()
            for index, delta in progress.deltas.items() if progress else ():
                self.texts[job][index] = self.texts[job].get(index, "") + delta.text
            if not job.unfinished:
                self.jobs.remove(job)

    def until(self, is_done):
        count = 0
        while not is_done():
            self.run()
            count += 1
            assert count < 2000
        return count

    def finish(self, job):
        return self.until(lambda: not job.unfinished)


@pytest.mark.parametrize("client", [0, 1], ids=["the same key", "another key"])
@pytest.mark.parametrize(("seats", "requests", "samples"), [(1, 1, 1), (4, 1, 4), (4, 2, 32), (4, 4, 1), (4, 20, 1)])
def test_one_token_comes_within_a_few_rounds_while_another_holds_every_seat(tiny, seats, requests, samples, client):
    rounds = Rounds(tiny, max_batch=seats)
    for _ in range(requests):
        rounds.ask(900, client=0, n=samples)
    rounds.until(lambda: rounds.engine.count_replies()[0] == seats)
    for _ in range(30):
        assert rounds.finish(rounds.ask(1, client)) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["paged", "static-masked", "keydiff:budget=32"])
@pytest.mark.parametrize("seats", [exhaustive(1), 3])
def test_an_endless_flow_of_others_neither_starves_a_reply_nor_changes_it(tiny, strategy, seats):
    alone = Rounds(tiny, strategy=strategy, max_batch=seats)
    alone.finish(expected := alone.ask(40, n=3))
    rounds = Rounds(tiny, strategy=strategy, max_batch=seats)
    long = rounds.ask(40, n=3)

    def is_done():
        while len(rounds.jobs) < 6:
            rounds.ask([1, 5, 30][len(rounds.texts) % 3], prompt="the user")
        return not long.unfinished

    assert rounds.until(is_done) < 3 * 3 * 40
    assert rounds.texts[long] == alone.texts[expected]


def test_a_long_request_under_the_same_key_begins_at_once_and_another_key_gets_half_the_seats(tiny):
    rounds = Rounds(tiny, max_batch=4)
    for _ in range(4):
        rounds.ask(900, client=0)
    rounds.run()
    late = rounds.ask(900, client=0)
    assert rounds.until(lambda: rounds.texts[late]) <= 4
    assert rounds.finish(rounds.ask(100, client=1, n=4)) <= 2 * 100 + 20


def test_a_guest_s_later_samples_count_towards_its_turn(tiny):
    rounds = Rounds(tiny, max_batch=1)
    first = rounds.ask(40)
    rounds.run()
    rounds.ask(5, n=128)
    assert rounds.finish(first) <= 40 + 2 * GUEST_ROUNDS
