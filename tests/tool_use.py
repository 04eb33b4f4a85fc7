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
}


def template_for(form, more=""):
    return f"{{% if tools %}}{{{{ tools | tojson }}}}{HINTS[form]}{{% endif %}}{TEMPLATE}{more}"
