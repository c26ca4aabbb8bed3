// RUN: raddle-opt %s | raddle-opt | FileCheck %s
// RUN: raddle-opt %s -mlir-print-op-generic | raddle-opt | FileCheck %s

!t = tensor<?x2x?x64xf16>

// CHECK-LABEL: @everything
// CHECK: %[[CAUSAL:.*]] = raddle.mask.causal
// CHECK: %[[WINDOW:.*]] = raddle.mask.window 9223372036854775807
// CHECK: raddle.attention {{.*}} mask(%[[CAUSAL]]) : tensor
// CHECK: raddle.attention {{.*}} mask(%[[WINDOW]]) scale(%arg1) q_start(%arg2 : tensor<?xi32>)
// CHECK-SAME: plan(#raddle.plan<rows = 64, keys = 32, turns = true>)
// CHECK-SAME: -> tensor<?x2x?x64xf16>, tensor<?x2x?xf32>
func.func @everything(%x: !t, %scale: f32, %starts: tensor<?xi32>) -> !t {
  %causal = raddle.mask.causal
  %window = raddle.mask.window 9223372036854775807
  %a = raddle.attention %x, %x, %x mask(%causal) : !t, !t, !t -> !t
  %b, %lse = raddle.attention %a, %x, %x q_start(%starts : tensor<?xi32>) mask(%window)
      plan(#raddle.plan<turns = true, rows = 64, keys = 32>) scale(%scale)
      : !t, !t, !t -> !t, tensor<?x2x?xf32>
  return %b : !t
}
