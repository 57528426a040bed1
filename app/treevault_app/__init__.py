"""The edges: HTTP routes, web pages and the command line."""
