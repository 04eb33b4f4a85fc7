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
    "gemma": "<|tool_call>call:name{}<tool_call|>",
    "harmony": "<|channel|>commentary to=functions.name<|message|>",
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

_QWEN_CALLS = (
    "{% for call in m.tool_calls %}{{ '' if loop.first else '\\n' }}<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value if value is string or PRINTS else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}"
)


def like_qwen(head="", prints="false", keeps_reasoning="loop.last or preserve_thinking is not false"):
    """It opens the reasoning, and finds earlier reasoning only in its field. A value that it `prints` is no JSON."""
    return (
        f"{head}{_showing_tools('qwen')}{{% for m in messages %}}"
        + rejecting("m.role == 'system' and not loop.first")
        + f"<|im_start|>{{{{ m.role }}}}\n{{% if m.role == 'assistant' and ({keeps_reasoning}) %}}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        + _QWEN_CALLS.replace("PRINTS", prints)
        + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
        "{{ '\\n</think>\\n\\n' if enable_thinking is false else '' }}{% endif %}"
    )


LIKE_QWEN_3_5 = like_qwen(prints="value is not iterable")
LIKE_QWEN_3_8 = like_qwen(
    "{% if enable_thinking is not false %}"
    + rejecting("reasoning_effort | default('xhigh') not in ('xhigh', 'medium', 'low')")
    + "Effort: {{ reasoning_effort | default('xhigh') }}.{% endif %}"
)
_LFM_TOOLS = "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}"
LIKE_LFM_2 = picky(_LFM_TOOLS)
LIKE_LFM_2_5 = picky(
    _LFM_TOOLS,
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}",
    "{% if m.tool_calls %}<|tool_call_start|>[{% for call in m.tool_calls %}{{ call.function.name }}("
    "{% for key, value in call.function.arguments.items() %}{{ key }}="
    """{{ "'" + value + "'" if value is string else value | tojson if value is mapping else value }}"""
    "{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]<|tool_call_end|>"
    "{% endif %}",
)

# Templates with channels, in tokens of their own.

LIKE_GEMMA_4 = (
    "{% macro spelt(it) %}{% if it is string %}<|\"|>{{ it }}<|\"|>{% elif it is mapping %}{{ '{' }}"
    "{% for key, each in it | dictsort %}{{ key }}:{{ spelt(each) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif it is sequence %}[{% for each in it %}{{ spelt(each) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ it | lower if it is boolean else it }}{% endif %}{% endmacro %}"
    "{{ bos_token }}{% if tools or enable_thinking %}<|turn>system\n{{ '<|think|>' if enable_thinking else '' }}"
    "{% for tool in tools or [] %}{{ spelt(tool.function.name) }}{% endfor %}<turn|>\n{% endif %}"
    "{% for m in messages if m.role != 'tool' %}{% set later = messages[messages.index(m) + 1 :] %}"
    "{% if m.role != 'assistant' or loop.previtem.role != 'assistant' %}"
    "<|turn>{{ m.role | replace('assistant', 'model') }}\n{% endif %}"
    "{% if m.reasoning_content and m.tool_calls and 'user' not in later | map(attribute='role') %}"
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for call in m.tool_calls %}"
    "<|tool_call>call:{{ call.function.name }}{{ spelt(call.function.arguments) }}<tool_call|>{% endfor %}"
    "{% for result in later[: m.tool_calls | length] %}<|tool_response>response:"
    "{{ (m.tool_calls | selectattr('id', 'eq', result.tool_call_id) | list)[-1].function.name }}"
    "{{ spelt({'value': result.content}) }}<tool_response|>{% endfor %}"
    "{% if m.content or not m.tool_calls %}"
    "{{ m.content.split('<channel|>')[-1].split('<|channel>')[0] }}<turn|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n{% endif %}"
)
LIKE_HARMONY = (
    "<|start|>system<|message|>{{ strftime_now('%Y') }} Reasoning: {{ reasoning_effort | default('medium') }}"
    "{% for tool in tools or [] %} {{ tool.function.name + ':' + tool.function.description }}{% endfor %}<|end|>"
    "{% set last = namespace(name='') %}{% for m in messages %}"
    + rejecting("m.role == 'assistant' and '<|channel|>' in m.content or m.tool_calls and m.content and m.thinking")
    + "{% if m.tool_calls %}{% set thought = m.content or m.thinking %}"
    "{% if thought and 'assistant' not in messages[loop.index :] | rejectattr('tool_calls') | map(attribute='role') %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ thought }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json"
    "<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% set last.name = m.tool_calls[0].function.name %}"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }} to=assistant"
    "<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' else '' }}"
    "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
