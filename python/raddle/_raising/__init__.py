"""Finds attention in another library's graph, through the compiler's one matcher.

A front end writes what it understands of its graph as linalg (`sketch`). The matcher says how to
compute each attention from that graph's own values (`found`), and the front end puts that in.
"""
