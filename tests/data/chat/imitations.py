"""Small templates with the habits of models that TRL's package lacks: each with its EOS and its other stop tokens."""

_CALLS = "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_OPEN = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


def _loop(assistant, other="<|start|>{{ m.role }}\n{{ m.content }}<|end|>"):
    branches = "{% if m.role == 'assistant' %}" + assistant + "{% else %}" + other + "{% endif %}"
    return "{% for m in messages %}" + branches + "{% endfor %}"


IMITATED = {
    # Results stand within the turn, and thinking needs a switch and has no key.
    "apertus": (
        "<|developer_start|>Deliberation: {{ 'on' if enable_thinking else 'off' }}" + _TOOLS + "<|developer_end|>"
        "{% set ns = namespace(open=false) %}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% if not ns.open %}<|assistant_start|>{% endif %}{% set ns.open = true %}"
        "{% if m.content is mapping %}<|inner_prefix|>{{ m.content.thoughts }}<|inner_suffix|>"
        "{% else %}{{ m.content or '' }}{% endif %}"
        "{% if m.tool_calls %}<|tools_prefix|>" + _CALLS + "<|tools_suffix|>{% endif %}"
        "{% elif m.role == 'tool' %}[{{ m.content }}]{% else %}{% if ns.open %}<|assistant_end|>{% endif %}"
        "{% set ns.open = false %}<|user_start|>{{ m.content }}<|user_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt and not ns.open %}<|assistant_start|>{% endif %}",
        "<|assistant_end|>",
        ["<|tools_suffix|>"],
    ),
    # The next turn is always opened, and the prompt opens a block in tags of the model's own.
    "command_a_reasoning": (
        _TOOLS
        + _loop(
            "<|start|>assistant\n{% if m.thinking and loop.last %}<|START_THINKING|>{{ m.thinking }}<|END_THINKING|>"
            "{% endif %}{% if m.content %}<|START_RESPONSE|>{{ m.content }}<|END_RESPONSE|>{% endif %}"
            "{% if m.tool_calls %}<|START_ACTION|>" + _CALLS + "<|END_ACTION|>{% endif %}<|end|>"
        )
        + "<|start|>assistant\n{% if add_generation_prompt %}<|START_THINKING|>{% endif %}",
        "<|end|>",
        [],
    ),
    # Only the last turn keeps its thinking, which is off by default.
    "exaone_4": (
        _TOOLS
        + _loop(
            "[|assistant|]\n<think>\n{{ m.reasoning_content if loop.last and enable_thinking }}\n</think>\n\n"
            "{{ (m.content or '').split('</think>')[-1].strip() }}" + _CALLS + "[|endofturn|]\n",
            "[|{{ m.role }}|]\n{{ m.content }}[|endofturn|]\n",
        )
        + "{% if add_generation_prompt %}[|assistant|]\n<think>\n"
        "{{ '\n</think>\n\n' if not enable_thinking }}{% endif %}",
        "[|endofturn|]",
        [],
    ),
    # Thinking is cut from every turn, at a tag of the model's own.
    "exaone_deep": (
        _loop("<|start|>assistant\n{{ m.content.split('</thought>')[-1].lstrip('\n') }}<|end|>")
        + "{% if add_generation_prompt %}<|start|>assistant\n<thought>\n{% endif %}",
        "<|end|>",
        [],
    ),
    # The switch changes only the system prompt.
    "granite": (
        "{% if thinking %}<|start|>system\nThink between <think> and </think>.<|end|>{% endif %}"
        + _TOOLS
        + _loop("<|start|>assistant\n{{ m.content }}<|end|>")
        + _OPEN,
        "<|end|>",
        [],
    ),
    # Only a tool list chooses the template that writes calls. That takes arguments as text, and has a stop of its own.
    "hermes": (
        {
            "default": _loop("<|start|>assistant\n{{ m.content }}<|end|>") + _OPEN,
            "tool_use": "{% for tool in tools %}{{ tool.function.name + tool.function.description }}{% endfor %}"
            + _loop(
                "<|start|>assistant\n{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
                "{{ c.function.name + c.function.arguments }}{% endfor %}"
                "{{ '<|wait|>' if m.tool_calls else '<|end|>' }}"
            )
            + _OPEN,
        },
        "<|end|>",
        ["<|wait|>"],
    ),
    # Each role has a token, and thinking is kept only after the last answer without calls.
    "kimi_k2_thinking": (
        _TOOLS + "{% set ns = namespace(last=-1) %}{% for m in messages %}"
        "{% if m.role == 'assistant' and not m.tool_calls and not loop.last %}{% set ns.last = loop.index0 %}"
        "{% endif %}{% endfor %}"
        + _loop(
            "<|im_assistant|>assistant<|im_middle|><think>{{ m.reasoning_content if loop.index0 > ns.last }}</think>"
            "{{ m.content or '' }}{% if m.tool_calls %}<|calls_begin|>" + _CALLS + "<|calls_end|>{% endif %}<|im_end|>",
            "<|im_user|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>",
        )
        + "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}",
        "<|im_end|>",
        [],
    ),
    # The system prompt is within the first question, and there is no generation prompt.
    "llama_2": (
        "{% set has = messages[0].role == 'system' %}{% for m in messages[1 if has else 0 :] %}"
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "{% if m.role == 'user' %}<s>[INST] {{ messages[0].content + '\n\n' if has and loop.first }}"
        "{{ m.content }} [/INST]{% else %} {{ m.content.strip() }} </s>{% endif %}{% endfor %}",
        "</s>",
        [],
    ),
    # Thinking has no key, and a turn has either text or calls.
    "magistral": (
        "[SYSTEM_PROMPT]Draft in [THINK] and [/THINK].[/SYSTEM_PROMPT]"
        + _TOOLS
        + _loop(
            "{% if m.tool_calls %}[TOOL_CALLS]" + _CALLS + "{% else %}{{ m.content }}{% endif %}</s>",
            "[INST]{{ m.content }}[/INST]",
        ),
        "</s>",
        [],
    ),
    # The turn tokens do not look like tags.
    "minimax_m2": (
        _TOOLS
        + _loop(
            "]~b]ai\n{% if m.reasoning_content and 'user' not in messages[loop.index :] | map(attribute='role') %}"
            "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content or '' }}" + _CALLS + "[e~[\n",
            "]~b]{{ m.role }}\n{{ m.content }}[e~[\n",
        )
        + "{% if add_generation_prompt %}]~b]ai\n<think>\n{% endif %}",
        "[e~[",
        [],
    ),
    "seed_oss": (
        _TOOLS
        + _loop(
            "<seed:bos>assistant\n{% if m.reasoning_content %}<seed:think>{{ m.reasoning_content }}</seed:think>\n"
            "{% endif %}{{ (m.content or '').split('</seed:think>')[-1] }}" + _CALLS + "<seed:eos>",
            "<seed:bos>{{ m.role }}\n{{ m.content }}<seed:eos>",
        )
        + "{% if add_generation_prompt %}<seed:bos>assistant\n{% endif %}",
        "<seed:eos>",
        [],
    ),
}
