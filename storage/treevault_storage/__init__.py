"""The repository: blobs, manifests and the catalog. It knows bytes, not arrays."""
