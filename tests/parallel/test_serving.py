"""A reply that loses its seat is copied out of every rank's part of the cache, and back."""

import re

import openai
import pytest

import kvchat
from kvchat import Options
from tests.support import exhaustive

pytestmark = pytest.mark.slow
SLOT_BYTES = 2 * 5 * 12 * 8


@pytest.mark.parametrize(("mode", "strategy"), [exhaustive("tensor", "paged"), exhaustive("sequence", "static-masked")])
def test_a_paused_reply_ends_as_in_one_process(ranks, uneven, mode, strategy):
    flags = ["--port", 0, "--max-batch", 1, "-c", 300, "--kv-dtype", "f32", "-s", strategy, "--parallel", mode]
    first, _ = ranks(2, "serve", *flags)
    first.wait_for("/v1 (")
    url = re.search(r"(http://\S+)/v1", first.text)[1]
    prompt = [5, 6] * 70  # its turn as a guest takes it into the second rank's slice, which begins at 150
    request = {"model": "", "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        with client.completions.create(prompt="hi", max_tokens=100, n=128, **request):
            events = client.completions.create(prompt=prompt, max_tokens=40, logprobs=0, **request)
            first.wait_until(lambda: client.get(f"{url}/cache", cast_to=object)["paused"] > 150 * SLOT_BYTES)
        logprobs = [logprob for event in events for logprob in event.choices[0].logprobs.token_logprobs]
    alone = kvchat.load(uneven, kv_dtype="f32").complete(prompt, Options(max_tokens=40, temperature=0, ignore_eos=True))
    assert logprobs == pytest.approx(alone.logprobs, abs=0.002)
