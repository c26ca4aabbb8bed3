// RUN: raddle-opt %examples/decoder.mlir -raddle-raise-matmuls | FileCheck %s --check-prefix=MATMULS --implicit-check-not=linalg.matmul
// RUN: raddle-opt %examples/decoder.mlir -raddle-raise-matmuls -raddle-fuse-elementwise | FileCheck %s --check-prefix=FUSED
// RUN: raddle-opt %examples/decoder.mlir -raddle-to-tile | FileCheck %s --check-prefix=TILE

// MATMULS-COUNT-3: raddle.grouped_matmul %{{[a-z0-9_]*}}, %{{[a-z0-9_]*}} : tensor<?x256xbf16>, tensor<1x256x
// A product that does not start from 0 is added to its start.
// MATMULS: %[[PRODUCT:.*]] = raddle.grouped_matmul
// MATMULS-NEXT: arith.addf %arg0, %[[PRODUCT]]
// MATMULS: raddle.grouped_matmul {{.*}} -> tensor<?x8xf32>

// The cast and the square join the sum.
// FUSED-NOT: tensor<?x256xf32>
// FUSED: linalg.generic {{.*}} ["parallel", "reduction"]} ins(%arg0 : tensor<?x256xbf16>)
// FUSED-NEXT: ^bb0
// FUSED-NEXT: arith.extf
// FUSED: arith.mulf
// FUSED-NEXT: arith.addf
// FUSED-NOT: tensor<?x256xf32>

// The sums of squares are freed once the norm has read them.
// TILE-LABEL: func.func @layer
// TILE: %[[SUMS:.*]] = rtile.scratch({{.*}} : !rtile.view<?xf32>
// TILE: rtile.launch @reduction_kernel
// TILE: rtile.launch @elementwise_kernel
// TILE-NEXT: rtile.free %[[SUMS]]
