"""From a conversation to its tokens, by one rule for all chat templates.

An assistant turn is learned after the prompt that generation would give it, as the text that generation must produce,
through its stop token. `script` has that rule, and `tokens` holds what the turns have in common once.
"""
