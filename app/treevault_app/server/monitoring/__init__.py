"""What an operator sees of a server: health checks, logs and Prometheus metrics.

Each has a file of its own.
"""
