"""From a record to a sample: a text, a chat, a preference pair or a prompt."""
