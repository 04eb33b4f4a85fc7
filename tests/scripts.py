"""Tiny models that say what a test wants, as far as the masks let them."""

import tokenizers

from kvchat.generation.sampling import Sampler
from tests.support import byte_level_tokenizer, edit_json, write_checkpoint

GEMMA_TOKENS = ["<eos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>', "<|tool>", "<tool|>"]
GEMMA_TOKENS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"]
HARMONY_TOKENS = ["<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>"]


def write_with_tokens(folder, tokens, template):
    """The first of the control tokens is the only EOS that its files name."""
    core = tokenizers.Tokenizer.from_str(byte_level_tokenizer())
    core.add_special_tokens(tokens)
    shape = {"vocab_size": core.get_vocab_size(), "max_position_embeddings": 4096}
    write_checkpoint(folder, eos_token_id=core.token_to_id(tokens[0]), **shape)
    (folder / "tokenizer.json").write_text(core.to_str())
    edit_json(folder / "tokenizer_config.json", eos_token=tokens[0], chat_template=template)
    return folder


class Script:
    """Once it is given a text, each new reply would rather be that than anything else.

    A reply that a mask has led astray finds its place again at a control token.
    """

    def __init__(self, monkeypatch, folder):
        self._core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._ids = []
        controls = self._core.get_added_tokens_decoder()
        scores, count = Sampler._scores, Sampler.count

        def wanted(sampler):
            return vars(sampler).setdefault("wanted", list(self._ids))

        def biased(sampler, logits, *rest):
            logits = logits + 0
            logits[wanted(sampler)[:1]] += 1000
            return scores(sampler, logits, *rest)

        def counted(sampler, token):
            left = wanted(sampler)
            if token in left[:1] or (token in controls and token in left):
                del left[: left.index(token) + 1]
            count(sampler, token)

        monkeypatch.setattr(Sampler, "_scores", biased)
        monkeypatch.setattr(Sampler, "count", counted)

    def say(self, text):
        self._ids = self._core.encode(text).ids
