// RUN: raddle-opt %examples/linalg.mlir -raddle-raise-attention | FileCheck %s --implicit-check-not=linalg
// RUN: sed 's/dimension(2)/dimension(1)/' %examples/linalg.mlir | raddle-opt -raddle-raise-attention 2>&1 | FileCheck %s --check-prefix=MISS

// CHECK: %[[MASK:.*]] = raddle.mask.band right(0)
// CHECK: raddle.attention %arg0, %arg1, %arg2 mask(%[[MASK]])
// CHECK-NEXT: tensor.collapse_shape

// MISS: remark: {{.*}}softmax
// MISS: func.func
// MISS-NOT: raddle.
// MISS: linalg.softmax
// MISS-NOT: raddle.
