"""Write down what was compiled and recorded, for `graphsplit view`. See docs/dump-format.md.

`files` has the format, and `journal` the lines that both modes share. `compiled` and `breakable`
add each mode's own. Nothing here changes what a call does, and no failure here reaches the caller.
"""
