"""The public calls, each of which adds its ops to a graph."""
