"""Render messages as a prompt, and parse a reply's tokens. Nothing here knows HTTP."""
