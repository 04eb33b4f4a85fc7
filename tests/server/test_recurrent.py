"""An agent's loop, on a model with recurrent layers."""

import random

from tests.hybrids import REWRITING, write_agent
from tests.tool_use import TOOLS


def test_thirty_turns_of_calls_compute_nothing_before_the_previous_question(serve, tmp_path, template=REWRITING):
    (tmp_path / "t.jinja").write_text(template)
    flags = ("--chat-template", tmp_path / "t.jinja", "-c", 32768, "--max-batch", 2, "-t", 1)
    server = serve(write_agent(tmp_path / "model"), *flags)
    draw = random.Random(0)
    messages = [{"role": "system", "content": "Be brief."}]

    def ask():
        answer = server.client.chat.completions.create(model="", messages=messages, tools=TOOLS, temperature=0)
        message = answer.choices[0].message
        assert message.reasoning == "Hm." and message.tool_calls
        messages.append(message.model_dump(exclude_none=True))
        messages.append({"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "fine"})
        return answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens

    opening = 24  # tokens, at most, from the end of a message's text to the reply
    asked = 0
    for turn in range(30):
        messages.append({"role": "user", "content": f"Question {turn}?"})
        length, cached = ask()
        assert cached >= asked - opening
        asked = length
        for _ in range(12 if turn == 5 else draw.randrange(2)):  # more steps than a chat has checkpoints
            before, (length, cached) = length, ask()
            assert cached >= before - opening
    assert server.ask("/cache")[1]["usage"]["checkpoints"] > 0
