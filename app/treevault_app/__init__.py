"""The three ways to reach a vault from outside Python: `server/`, `web/` and `cli/`.

Each route, page or command parses its input, makes one library call and renders the result. Start
with `server/app.py` or `cli/commands.py`. `display.py` formats values for commands and pages alike.
"""
