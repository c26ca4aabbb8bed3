// Each level prints, parses again, and goes on from there, one pass at a time.
// RUN: raddle-opt %examples/attention.mlir -raddle-route=target=sm_90a \
// RUN:   | raddle-opt -convert-raddle-to-tile -canonicalize -cse -o %t.tile
// RUN: raddle-opt %t.tile -rtile-build-rings | raddle-opt -rtile-pipeline-dots \
// RUN:   | raddle-opt -rtile-place-releases | raddle-opt -rtile-split-roles \
// RUN:   | raddle-opt -convert-tile-to-gpu \
// RUN:   | raddle-opt -pass-pipeline='builtin.module(gpu.module(convert-scalars-to-llvm))' \
// RUN:   | raddle-opt -raddle-assemble-kernels=cubin=false \
// RUN:   | raddle-opt -convert-host-to-llvm=target=sm_90a \
// RUN:   | raddle-opt -convert-scalars-to-llvm | FileCheck %s --check-prefixes=CHECK,GPU
// RUN: raddle-opt %t.tile -convert-tile-to-cpu | raddle-opt -convert-host-to-llvm \
// RUN:   | raddle-opt -convert-scalars-to-llvm | FileCheck %s
// RUN: raddle-opt %examples/attention.mlir -raddle-to-llvm='target=cpu plan-for=sm_90a' | FileCheck %s

// CHECK-NOT: {{rtile|arith|scf}}.
// GPU: .target sm_90a
// CHECK: llvm.mlir.global external constant @raddle_module
