"""Prints a graph of layers that each build their mask: layers.py KINDS [returned].

Each letter of KINDS is a layer, `s` for a sliding one and `g` for a global one.
"""

import sys

kinds, returned = sys.argv[1], len(sys.argv) > 2
results = {f"%x{len(kinds)}": "!x"}
if returned:
    results |= {f"%m{kinds.index(kind)}": "!m" for kind in "sg"}
types = ", ".join(results.values())

print("!x = tensor<?x4x?x128xbf16>")
print("!m = tensor<?x?xbf16>")
print(f"func.func @model(%x0: !x, %k: !x, %lq: i64, %lk: i64) -> ({types}) {{")
for i, kind in enumerate(kinds):
    print(f"  %p{i} = raddle.mask.{'window 1024' if kind == 's' else 'causal'}")
    print(f"  %m{i} = raddle.build_mask %p{i}, %lq, %lk : !m")
    print(f"  %x{i + 1} = raddle.attention %x{i}, %k, %k bias(%m{i} : !m) : !x, !x, !x -> !x")
print(f"  return {', '.join(results)} : {types}")
print("}")
