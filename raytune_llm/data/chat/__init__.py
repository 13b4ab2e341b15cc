"""From a conversation to token ids, through a chat template."""
