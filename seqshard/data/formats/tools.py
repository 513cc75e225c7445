"""Read tool calls, and the schemas of the tools, into the form that chat templates take."""

from typing import Any

from seqshard.data.files.json_files import decoded, decoded_items, parse_json
from seqshard.data.formats.synonyms import present_fields
from seqshard.errors import SampleError

_CALL_KEYS = frozenset(["id", "type", "function", "name", "arguments"])


def read_calls(calls: Any, number: int, tools: list[Any] | None) -> list[dict[str, Any]]:
    """OpenAI's format holds the arguments as JSON text, which most templates would encode a second time."""
    complaint = f'message {number} needs "tool_calls" that are objects, with a "name" and JSON "arguments"'
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise SampleError(complaint)
    calls = [present_fields(call, _CALL_KEYS) for call in calls]
    for call in calls:
        function = call
        if isinstance(call.get("function"), dict):
            function = call["function"] = present_fields(call["function"], _CALL_KEYS)
        if not isinstance(function.get("name"), str):
            raise SampleError(complaint)
        if isinstance(arguments := function.get("arguments"), str):
            function["arguments"] = parse_json(arguments or "{}", complaint)
        elif isinstance(arguments, dict) and None in arguments.values():
            # An export fills in the arguments of all other tools. A null that this tool takes may be meant.
            declared = _parameters(tools, function["name"])
            function["arguments"] = {
                key: value
                for key, value in arguments.items()
                if value is not None or declared is None or key in declared
            }
    return calls


def _parameters(tools: list[Any] | None, name: str) -> Any:
    for tool in tools or ():
        if isinstance(function := tool.get("function", tool), dict) and function.get("name") == name:
            schema = function.get("parameters", {})
            names = schema.get("properties", {}) if isinstance(schema, dict) else None
            return names if isinstance(names, dict) else None
    return None


def read_tools(sample: dict[str, Any]) -> list[Any] | None:
    """Some templates write their instructions for tools even for an empty list."""
    key = "functions" if "functions" in sample and "tools" not in sample else "tools"
    if not (tools := decoded_items(sample.get(key), key)):
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise SampleError(f'"{key}" is not a list of objects')
    tools = _without_nulls(list(map(_tool, tools)))
    if key == "functions" or "conversations" in sample:
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def _tool(given: dict[str, Any]) -> dict[str, Any]:
    """Anthropic's and the Responses API's are not nested. axolotl has the parameters as JSON text."""
    tool = {key: value for key, value in given.items() if value is not None}
    if "name" in tool and ("input_schema" in tool or tool.get("type") == "function") and "function" not in tool:
        names = {key: "parameters" if key == "input_schema" else key for key in tool}
        function = {names[key]: value for key, value in tool.items() if key not in ("type", "cache_control")}
        tool = {"type": "function", "function": function}
    if isinstance(inner := tool.get("function"), dict) and isinstance(text := inner.get("parameters"), str):
        tool["function"] = inner | {"parameters": decoded(text, "parameters") if text.startswith("{") else text}
    return tool


def _without_nulls(schema: Any) -> Any:
    """Tool schemas, less the nulls that exports put in for absent keys."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if isinstance(schema, dict):
        return {k: _without_nulls(v) for k, v in schema.items() if v is not None or k in ("const", "default")}
    return schema
