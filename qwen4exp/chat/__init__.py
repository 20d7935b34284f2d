"""From messages to a prompt, and from a reply's tokens to its parts. Nothing here knows HTTP."""
