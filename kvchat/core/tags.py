"""The tags with which models mark parts of a reply. They are text, even where a tokenizer calls them special."""

REASONING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
TOOL_CALL_TAGS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>")
REPLY_TAGS = frozenset((*REASONING_TAGS, *REASONING_TAGS.values(), *TOOL_CALL_TAGS))
