"""What charts and tables show, worked out from values alone. `charts.py` has the geometry."""
