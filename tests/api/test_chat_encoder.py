"""A long chat's ids, which are put together from its ends."""

import random

import pytest
import transformers

import kvchat
from kvchat.api.chat_encoder import ChatEncoder
from kvchat.text.template import ChatTemplate
from tests.support import TEMPLATE, exhaustive

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def with_content(expression):
    return TEMPLATE.replace("m.content", expression)


TEMPLATES = {
    "plain": TEMPLATE,
    "no control tokens": "{% for m in messages %}{{ m.content }}{% endfor %}",
    "drops old reasoning": with_content("m.content if loop.revindex < 3 else m.content.split('|')[-1]"),
    "marks all but 9 turns": with_content("m.content if loop.revindex < 19 else m.content ~ '.'"),
    "marks by a variable": with_content("m.content if loop.revindex < keep else m.content ~ '.'"),
    "changes late": with_content("m.content if loop.index < 75 else m.content | upper"),
    "counts all": "{{ messages | length }}" + TEMPLATE,
    "numbers": with_content("loop.index ~ m.content"),
    "marks every third": with_content("m.content ~ ('!' if loop.index % 3 else '')"),
    "obeys the last": with_content("m.content | upper if 'END' in messages[-1].content else m.content"),
    "tools before the last": with_content("(tools[0].function.name if m == messages[-1] else '') ~ m.content"),
}
WORDS = ["the", " weather", "|", "é", "\n", " ", "END", "12 345", "north"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *map(exhaustive, range(1, 9))])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_those_of_the_whole_chat(tiny, name, seed):
    variables = {"keep": 17} if "variable" in name else {}
    tools = TOOLS if "tools" in name else []
    prompter = kvchat.load(tiny, chat_template=TEMPLATES[name], template_variables=variables)._frontend.prompter
    oracle = transformers.AutoTokenizer.from_pretrained(tiny)
    given = {"chat_template": TEMPLATES[name], "add_generation_prompt": True, "tools": tools or None, **variables}
    encoder = ChatEncoder(prompter)
    draw = random.Random(seed)

    def message(role):
        return {"role": role, "content": "a" + "".join(draw.choices(WORDS, k=draw.randrange(1, 3)))}

    system = "be brief"
    messages = [message("assistant" if place % 2 else "user") for place in range(61)]
    for _ in range(22):
        chance = draw.random()
        if chance < 0.08 and len(messages) > 2:
            del messages[-2:]
        elif chance < 0.12:
            draw.choice(messages)["content"] += " edited"
        elif chance < 0.15:
            system += "!"
        elif chance < 0.3:
            messages += [message("assistant"), dict(draw.choice(messages[::2]))]
        else:
            messages += [message("assistant"), message("user")]
        whole = [{"role": "system", "content": system}, *messages]
        expected = oracle.apply_chat_template(whole, **given, return_dict=False)
        assert encoder.encode(messages, system, tools) == expected


def test_a_run_of_tagged_questions_reaches_back_to_any_turn(tiny):
    finds_query = (
        "{% set query = namespace(index=0) %}{% for m in messages if m.role == 'user' %}"
        "{% if not m.content.startswith('<result>') %}{% set query.index = messages.index(m) %}{% endif %}{% endfor %}"
    )
    template = finds_query + with_content("m.content if loop.index0 > query.index else m.content.split('|')[-1]")
    prompter = kvchat.load(tiny, chat_template=template)._frontend.prompter
    texts = [*map(str, range(41)), "thought|call", *["<result>", "call"] * 8, "thanks"]
    messages = [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]
    encoder = ChatEncoder(prompter)
    for asked in (messages[:-2], messages, messages[:-2]):
        assert encoder.encode(asked, None, ()) == prompter.encode(asked)


@pytest.mark.parametrize("name", ["plain", "drops old reasoning"])
def test_turn_1000_renders_no_more_than_turn_10(tiny, monkeypatch, name):
    engine = kvchat.load(tiny, strategy="streaming:budget=256", chat_template=TEMPLATES[name])
    options = kvchat.Options(max_tokens=1, seed=0)
    rendered = []
    render = ChatTemplate.render

    def counting(self, messages, *arguments, **named):
        rendered.append(sum(len(message["content"]) for message in messages))
        return render(self, messages, *arguments, **named)

    monkeypatch.setattr(ChatTemplate, "render", counting)

    def characters_in_turn(number):
        chat = engine.converse()
        for _ in range(number - 2):
            chat.messages += [{"role": "user", "content": "the weather"}, {"role": "assistant", "content": "so|fine"}]
        chat.stream("the weather", options).close()  # encodes the chat, as its earlier turns would have
        chat.messages += [{"role": "user", "content": "the weather"}, {"role": "assistant", "content": "so|fine"}]
        rendered.clear()
        with chat.stream("and now?", options) as stream:
            characters = sum(rendered)
            assert stream.prompt_ids == engine.encode([*chat.messages, {"role": "user", "content": "and now?"}])
        return characters

    assert characters_in_turn(1000) <= 2 * characters_in_turn(10)
