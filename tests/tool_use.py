"""Tools, and small templates that ask for each form of call."""

from tests.support import TEMPLATE


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


WEATHER = tool("weather", city={"type": "string", "maxLength": 8})
CLOCK = tool("clock", hour={"type": "integer", "minimum": 0, "maximum": 23})
TOOLS = [WEATHER, CLOCK]

HINTS = {
    "hermes": "<tool_call>",
    "llama": '{"name": name, "parameters": values}',
    "mistral list": "[TOOL_CALLS]",
    "mistral named": "[TOOL_CALLS]name[ARGS]",
    "granite": "<|tool_call|>",
    "phi": "<|tool_call|>[...]<|/tool_call|>",
    "qwen": "<tool_call><function=name>",
    "lfm": "<|tool_call_start|>",
}


def template_for(form, more=""):
    return f"{{% if tools %}}{{{{ tools | tojson }}}}{HINTS[form]}{{% endif %}}{TEMPLATE}{more}"


# Templates that are as picky as those of these families, in the tiny tokenizer's tokens.

_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}MORE<|im_end|>\n"
_OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def picky(head="", check="", more=""):
    """`check` comes before each message `m`, and `more` after its content."""
    return f"{head}{{% for m in messages %}}{check}{_TURN.replace('MORE', more)}{{% endfor %}}{_OPENING}"


def rejecting(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('not so') }}}}{{% endif %}}"


def _showing_tools(form):
    return f"{{% if tools %}}{{{{ tools | tojson }}}}{HINTS[form]}{{% endif %}}"


LIKE_GEMMA = picky(check=rejecting("m.role != loop.cycle('user', 'assistant')"))
LIKE_GRANITE_3 = picky(_showing_tools("granite"))
LIKE_PHI = picky(more="{% if m.role == 'system' and 'tools' in m %}<|tool|>{{ '' + m['tools'] }}<|/tool|>{% endif %}")
LIKE_LLAMA = picky(
    _showing_tools("llama"),
    rejecting("m.tool_calls and m.tool_calls | length != 1"),
    "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}",
)
LIKE_GPT_OSS = picky(more="{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}")
LIKE_R1 = picky(more="{% if m.content is none %}{{ m.tool_calls | tojson }}{% endif %}")
LIKE_NEMO = picky(
    _showing_tools("mistral list"),
    rejecting("m.role == 'tool' and m.tool_call_id | length != 9")
    + rejecting("m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'"),
    "{% for call in m.tool_calls %}"
    + rejecting("not call.id or call.id | length != 9")
    + "{{ call.function.name }}(call {{ call.id }}){% endfor %}"
    "{% if m.role == 'tool' %}(result {{ m.tool_call_id }}){% endif %}",
)
