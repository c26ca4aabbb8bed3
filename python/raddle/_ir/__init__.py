"""The programs that calls become: their types, their text, and the graph that collects them."""
