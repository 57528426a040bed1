"""What an operator sees of a server: the health check, the log and Prometheus metrics.

`routes/operations.py` serves them, and `deploy/alerts.yaml` has alerts on the metrics.
"""
