"""Traces a Python function of scalars into the region of a mask, a score or an activation.

The function runs on stand-ins (`stand_ins`), each of which wraps a lazy array (`arrays`) whose
elements are expressions (`nodes`). What an operator or a library's function means is in `rules`,
and `pytorch` reduces PyTorch's other functions to those.
"""

from raddle._tracing.nodes import BOOL, INT, REAL
from raddle._tracing.regions import Derived, Region, current_table
from raddle._tracing.stand_ins import Scalar, Table, Traced, apply, table
from raddle._tracing.tracer import trace

__all__ = [
    "BOOL",
    "INT",
    "REAL",
    "Derived",
    "Region",
    "Scalar",
    "Table",
    "Traced",
    "apply",
    "current_table",
    "table",
    "trace",
]
