"""What a checkpoint's generation_config.json asks for beyond sampling. Each setting is honoured or reported."""

import logging
from collections.abc import Mapping
from typing import Any

from kvchat.core.errors import ModelError, UsageError
from kvchat_weights import Checkpoint

from .bans import Bans
from .options import SAMPLING_DEFAULTS, stop_strings

log = logging.getLogger(__name__)

# The settings that kvchat does not apply, with the value at which each changes nothing.
NOT_APPLIED: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "constraints": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "token_healing": False,
    "watermarking_config": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_time": None,
    "max_new_tokens": None,
    "max_length": 20,  # transformers writes this default into many files
}


def report_unapplied(generation: Mapping[str, Any], context: int) -> None:
    unapplied = []
    for name, neutral in NOT_APPLIED.items():
        value = generation.get(name)
        is_never_reached = name in ("max_length", "max_new_tokens") and isinstance(value, int) and value >= context
        if value not in (None, neutral, [], {}) and not is_never_reached and name not in SAMPLING_DEFAULTS:
            unapplied.append(f"{name}={value!r:.40}")
    if unapplied:
        log.warning("The checkpoint asks for %s, which kvchat does not apply.", ", ".join(unapplied))


def published_stops(generation: Mapping[str, Any]) -> tuple[str, ...]:
    try:
        return stop_strings(generation.get("stop_strings"))
    except UsageError as error:
        raise _invalid("stop_strings", "a list of texts") from error


def published_bans(checkpoint: Checkpoint) -> Bans:
    generation = checkpoint.generation
    phrases = generation.get("bad_words_ids") or []
    if not isinstance(phrases, list) or not all(phrase and _are_ids(phrase) for phrase in phrases):
        raise _invalid("bad_words_ids", "a list of lists of token ids")
    # As in transformers, this list cannot forbid a reply to end.
    phrases = [phrase for phrase in phrases if len(phrase) > 1 or phrase[0] not in checkpoint.eos_ids]
    return Bans(
        checkpoint.config.vocab_size,
        always=_ids(generation, "suppress_tokens"),
        at_first=_ids(generation, "begin_suppress_tokens"),
        phrases=phrases,
    )


def _ids(generation: Mapping[str, Any], name: str) -> list[int]:
    ids: list[int] = generation.get(name) or []
    if not _are_ids(ids):
        raise _invalid(name, "a list of token ids")
    return ids


def _are_ids(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) and token >= 0 for token in value)


def _invalid(name: str, expected: str) -> ModelError:
    return ModelError(f"In generation_config.json, {name} must be {expected}. Correct it.")
