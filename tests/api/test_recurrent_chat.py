"""A chat with recurrent layers never starts over, though its template rewrites earlier turns."""

import random
from dataclasses import asdict, replace

import pytest

import kvchat
from tests.cache.test_checkpoints import failing_after_the_pass, words
from tests.hybrids import HYBRIDS, QWEN, REWRITING, write_agent
from tests.support import TEMPLATE, assert_logprobs_match, exhaustive, load_running_ahead, oracle_logprobs
from tests.tool_use import TOOLS

GREEDY = kvchat.Options(temperature=0, max_tokens=24, repetition_penalty=1)
BRIEF = kvchat.Options(temperature=0, max_tokens=3, ignore_eos=True)


def test_thirty_turns_with_reasoning_and_calls(tmp_path, template=REWRITING):
    engine = kvchat.load(write_agent(tmp_path), chat_template=template, max_batch=1)
    chat = engine.converse("Be brief.")
    for turn in range(30):
        reply = chat.send(f"Question {turn}: {words(9, turn)}?", replace(GREEDY, tools=TOOLS))
        assert reply.reasoning == "Hm." and reply.tool_calls
        assert engine.decode(reply.prompt_ids).count("Hm.") == 0
        assert not turn or f"Question {turn - 1}:" in engine.decode(reply.prompt_ids[: reply.cached_tokens])


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


def reused(engine, reply):
    return engine.decode(reply.prompt_ids[: reply.cached_tokens])


def load_rewriting(checkpoint_of, **settings):
    model = checkpoint_of(QWEN, **HYBRIDS[QWEN] | {"max_position_embeddings": 4096})
    return kvchat.load(model, **{"chat_template": REWRITING, "max_batch": 1} | settings)


def test_one_clients_turns_leave_the_other_chats_their_seats(checkpoint_of):
    engine = load_rewriting(checkpoint_of, max_batch=3)
    chats = [[] for _ in range(3)]
    for number in (0, 1, 2, 0, 0, 0, 0, 1, 2):
        messages = chats[number]
        messages.append(said("user", f"{number} {words(30, len(messages) + 99 * number)}"))
        reply = engine.complete(messages, BRIEF)
        assert len(messages) == 1 or messages[-3]["content"] in reused(engine, reply)
        messages.append(said("assistant", "fine"))


def test_a_side_request_leaves_a_loop_its_seat(checkpoint_of):
    engine = load_rewriting(checkpoint_of, max_batch=3)
    other = [said("user", words(30, 1))]
    loop = [said("user", words(30)), said("assistant", "north"), said("tool", words(200))]
    side = [loop[0], said("assistant", "fine"), said("user", "A title?")]
    for messages in (other, loop, side):
        engine.complete(messages, BRIEF)
    assert words(200) in reused(engine, engine.complete(loop, BRIEF))


def test_a_loop_that_a_next_question_has_outdated_gives_way_first(checkpoint_of):
    engine = load_rewriting(checkpoint_of, max_batch=3)
    other = [said("user", words(30, 1))]
    loop = [said("user", words(30)), said("assistant", "north", reasoning_content="Hm."), said("tool", words(200))]
    for messages in (other, loop, [*loop, said("user", "And?")], [said("user", words(30, 2))]):
        engine.complete(messages, BRIEF)
    assert words(30, 1) in reused(engine, engine.complete(other, BRIEF))


def test_two_agents_with_one_task_keep_a_seat_each(checkpoint_of):
    engine = load_rewriting(checkpoint_of, max_batch=2)
    agents = [[said("user", words(30))] for _ in range(2)]
    for step in range(4):
        for number, messages in enumerate(agents):
            reply = engine.complete(messages, BRIEF)
            assert step < 2 or messages[-3]["content"] in reused(engine, reply)
            messages += [said("assistant", "fine"), said("tool", f"{number} {words(30, step)}")]


@pytest.mark.parametrize("results", ["tool", "user", "tool, and a saved cache"])
def test_the_question_outlasts_a_long_loop_of_calls(checkpoint_of, results, tmp_path):
    engine = load_rewriting(checkpoint_of)
    messages = [said("user", words(30))]
    for step in range(12):
        reply = engine.complete(messages, BRIEF)
        result = said("user", f"<tool_response>{step}</tool_response>") if results == "user" else said("tool", "fine")
        messages += [said("assistant", "north", reasoning_content="Hm."), result]
    if "saved" in results:
        engine.save_cache(tmp_path / "kv", reply.prompt_ids)
        engine = load_rewriting(checkpoint_of)
        engine.load_cache(tmp_path / "kv")
    assert words(30) in reused(engine, engine.complete([*messages, said("user", "And?")], BRIEF))


def test_the_turn_after_a_reply_that_the_user_began(checkpoint_of):
    engine = load_rewriting(checkpoint_of)
    messages = [said("user", words(30)), said("assistant", "the weather")]
    engine.complete({"messages": messages, "continue_final_message": True}, BRIEF)
    assert words(30) in reused(engine, engine.complete([*messages, said("user", "And?")], BRIEF))


def test_the_question_outlasts_a_long_reply_that_was_compressed(checkpoint_of):
    engine = load_rewriting(checkpoint_of, strategy="kvzip:block=32")
    messages = [said("user", words(100))]
    first = engine.complete(messages, replace(BRIEF, max_tokens=400))
    second = engine.complete([*messages, said("assistant", "fine"), said("user", "And?")], BRIEF)
    assert second.cached_tokens > len(first.prompt_ids) - 64


class Chat:
    """What a user does in `kvchat chat`. Each action returns its reply, if it ends with one."""

    def __init__(self, load, folder, draw):
        self.load, self.folder, self.draw = load, folder, draw
        self.engine = load()
        self.conversation = self.engine.converse(words(40))

    def question(self):
        return f"{words(self.draw.choice([1, 5, 30]), self.draw.random())} {self.draw.randrange(1000)}"

    def send(self):
        return self.conversation.send(self.question(), GREEDY)

    def retry(self):
        return self.conversation.retry(GREEDY)

    def edit(self):
        return self.conversation.stream_edit(self.question(), GREEDY).finish()

    def undo(self):
        self.conversation.undo()
        return self.send()

    def go_on(self):
        return self.conversation.continue_reply(GREEDY)

    def resume(self):
        self.conversation.save_cache(self.folder / "kv")
        self.engine = self.load()
        self.conversation = self.engine.converse(transcript=self.conversation.transcript)
        assert self.conversation.load_cache(self.folder / "kv")

    def stop_reading(self):
        stream = self.conversation.stream(self.question(), GREEDY)
        next(stream, None)
        stream.close()

    def interrupt_a_pass(self):
        stream = self.conversation.stream(self.question(), GREEDY)
        for _ in range(self.draw.randrange(3)):
            self.engine.advance([stream])
        with failing_after_the_pass(self.engine.strategy), pytest.raises(KeyboardInterrupt):
            stream.finish()
        stream.close()


@pytest.mark.usefixtures("eager_drafts")
@pytest.mark.parametrize("seed", [0, *map(exhaustive, range(1, 8))])
@pytest.mark.parametrize("template", [REWRITING, TEMPLATE], ids=["rewriting", "plain"])
@pytest.mark.parametrize(
    ("family", "strategy", "draft"),
    [
        (QWEN, "paged", "lookup"),
        (QWEN, "static-masked", "a model"),
        exhaustive(QWEN, "paged", "runs ahead"),
        ("lfm2_moe", "block-mask-sliced", "none"),
    ],
)
def test_each_reply_equals_its_cold_run(checkpoint_of, family, strategy, draft, template, tmp_path, seed):
    model = checkpoint_of(family, **HYBRIDS[family] | {"max_position_embeddings": 4096})
    settings = {"strategy": strategy, "kv_dtype": "f32", "max_batch": 1, "chat_template": template}

    def load():
        if draft == "runs ahead":
            return load_running_ahead(model, **settings)
        return kvchat.load(model, draft=str(model) if draft == "a model" else draft, **settings)

    draw = random.Random(f"{seed} {family} {draft} {template}")
    chat = Chat(load, tmp_path, draw)
    actions = ["send"] * 3 + ["retry", "edit", "undo", "go_on", "resume", "stop_reading", "interrupt_a_pass"]
    for action in ["send", "send", *draw.sample(actions, 10), *draw.sample(actions, 10), "send"]:
        reply = getattr(chat, action)()
        if reply is None:
            continue
        assert_logprobs_match(model, asdict(reply))
        cold = oracle_logprobs(model, reply.prompt_ids + reply.token_ids)[len(reply.prompt_ids) - 1 : -1]
        assert reply.logprobs == pytest.approx(cold.amax(1).tolist(), abs=0.002)
        if len(messages := chat.conversation.messages) >= 4:
            assert messages[-4]["content"][:-1] in reused(chat.engine, reply), action


@pytest.mark.usefixtures("eager_drafts")
def test_a_draft_model_takes_back_its_guesses_without_computing(checkpoint_of):
    model, other = (checkpoint_of(QWEN, **HYBRIDS[QWEN] | {"rms_norm_eps": eps}) for eps in (1e-6, 0.02))
    engine = kvchat.load(model, draft=str(other), max_batch=1)
    reply = engine.complete(words(300), replace(GREEDY, max_tokens=80, ignore_eos=True))
    (drafted,) = engine._frontend.scheduler._drafter._sequences
    assert len(reply.prompt_ids) + 70 < drafted.computed < len(reply.prompt_ids) + 80 * 3
