// RUN: raddle-opt %s -raddle-simplify-sizes | FileCheck %s

// CHECK-LABEL: @heads
// CHECK: tensor.expand_shape %arg0 {{\[}}[0], [1, 2]]
// CHECK-NOT: tensor.reshape
func.func @heads(%x: tensor<?x64xf32>) -> tensor<?x4x16xf32> {
  %0 = arith.constant 0 : index
  %4 = arith.constant 4 : index
  %16 = arith.constant 16 : index
  %n = tensor.dim %x, %0 : tensor<?x64xf32>
  %shape = tensor.from_elements %n, %4, %16 : tensor<3xindex>
  %r = tensor.reshape %x(%shape) : (tensor<?x64xf32>, tensor<3xindex>) -> tensor<?x4x16xf32>
  return %r : tensor<?x4x16xf32>
}

// CHECK-LABEL: @checks
// CHECK-NOT: "never negative"
// CHECK: cf.assert {{.*}} must have one size"
// CHECK-NOT: "never negative"
// CHECK: cf.assert {{.*}} "short"
func.func @checks(%a: tensor<?xf32>, %b: tensor<?xf32>) {
  %0 = arith.constant 0 : index
  %100 = arith.constant 100 : index
  %m = tensor.dim %a, %0 : tensor<?xf32>
  %n = tensor.dim %b, %0 : tensor<?xf32>
  %always = arith.cmpi sge, %m, %0 : index
  cf.assert %always, "never negative"
  %same = arith.cmpi eq, %m, %n : index
  cf.assert %same, "alike"
  %short = arith.cmpi slt, %n, %100 : index
  cf.assert %short, "short"
  return
}
