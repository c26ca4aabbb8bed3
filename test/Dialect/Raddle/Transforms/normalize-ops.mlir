// RUN: raddle-opt %s -raddle-normalize-ops | FileCheck %s

#rows = affine_map<(i, j) -> (i, j)>
#row = affine_map<(i, j) -> (i)>

// CHECK-LABEL: @unused_index
// CHECK: linalg.generic {{.*}} outs(%arg1 : tensor<4xf32>)
// CHECK-NOT: arith.select
func.func @unused_index(%x: tensor<4x8xf32>, %low: tensor<4xf32>, %none: tensor<4xi64>) -> tensor<4xf32> {
  %r:2 = linalg.generic {indexing_maps = [#rows, #row, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x8xf32>) outs(%low, %none : tensor<4xf32>, tensor<4xi64>) {
  ^bb0(%own: f32, %best: f32, %where: i64):
    %j = linalg.index 1 : index
    %here = arith.index_cast %j : index to i64
    %most = arith.maximumf %own, %best : f32
    %wins = arith.cmpf ogt, %own, %best : f32
    %place = arith.select %wins, %here, %where : i64
    linalg.yield %most, %place : f32, i64
  } -> (tensor<4xf32>, tensor<4xi64>)
  return %r#0 : tensor<4xf32>
}

// CHECK-LABEL: @cube
// CHECK-NEXT: %[[SQUARE:.*]] = arith.mulf %arg0, %arg0
// CHECK-NEXT: %[[CUBE:.*]] = arith.mulf %[[SQUARE]], %arg0
// CHECK-NEXT: return %[[CUBE]]
func.func @cube(%x: f32) -> f32 {
  %three = arith.constant 3 : i64
  %r = math.fpowi %x, %three : f32, i64
  return %r : f32
}

// CHECK-LABEL: @concat
// CHECK: cf.assert {{.*}} differ in another axis
// CHECK: linalg.generic
// CHECK: arith.select
// CHECK-NOT: tensor.concat
func.func @concat(%a: tensor<?x2xf32>, %b: tensor<?x3xf32>) -> tensor<?x5xf32> {
  %r = tensor.concat dim(1) %a, %b : (tensor<?x2xf32>, tensor<?x3xf32>) -> tensor<?x5xf32>
  return %r : tensor<?x5xf32>
}

// CHECK-LABEL: @weights
// CHECK-NEXT: arith.constant dense<[1.000000e+00, 2.000000e+00]>
func.func @weights() -> tensor<2xf32> {
  %r = arith.constant dense_resource<blob> : tensor<2xf32>
  return %r : tensor<2xf32>
}

{-# dialect_resources: {builtin: {blob: "0x040000000000803F00000040"}} #-}
