"""From a row's JSON text to a conversation."""
