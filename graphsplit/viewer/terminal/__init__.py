"""A dump as tables and listings in the terminal."""
