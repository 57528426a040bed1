"""The one pipeline between array bytes and a store, for every entrance and exit."""
