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

!codes = !raddle.cache<?x2x?x64xf8E4M3FN, bsnh>
!scales = !raddle.cache<?x2x?x2xf8E8M0FNU, bsnh>
!cache = !raddle.cache<?x2x?x64xf16, bsnh>

// CHECK-LABEL: @views
// CHECK: raddle.quantized e4m3 %arg0 scales(%arg1 : !raddle.cache<?x2x?x2xf8E8M0FNU, {{.*}}>)
// CHECK-SAME: block([1, 1, 1, 32]) scaling pow2 : !raddle.cache<?x2x?x64xf8E4M3FN,
// CHECK: %[[W:.*]] = raddle.quantized uint4 %arg2 scales(%arg4 : f32) zeros(%arg3 : tensor<1x8xui8>)
// CHECK-SAME: factor(%arg4 : f32) packed(0) : tensor<4x8xui8> -> tensor<8x8xbf16>
// CHECK: %[[TALL:.*]] = raddle.concat %[[W]], %[[W]] axis(0) : {{.*}} -> tensor<16x8xbf16>
// CHECK: %[[X:.*]] = raddle.dequantize %[[TALL]] : tensor<16x8xbf16> -> tensor<16x8xf32>
// CHECK: raddle.quantize int8 %[[X]] scales(%arg4 : f32) : tensor<16x8xf32> -> tensor<16x8xi8>
// CHECK: raddle.quantize e5m2 %[[X]] block([5, 4]) scaling absmax
// CHECK-SAME: -> tensor<16x8xf8E5M2>, tensor<4x2xf32>
func.func @views(%codes: !codes, %scales: !scales, %nibbles: tensor<4x8xui8>,
                 %zeros: tensor<1x8xui8>, %s: f32) {
  %k = raddle.quantized e4m3 %codes scales(%scales : !scales) block([1, 1, 1, 32]) scaling pow2
      : !codes -> !cache
  %w = raddle.quantized uint4 %nibbles scales(%s : f32) zeros(%zeros : tensor<1x8xui8>)
      factor(%s : f32) packed(0) : tensor<4x8xui8> -> tensor<8x8xbf16>
  %tall = raddle.concat %w, %w axis(0) : tensor<8x8xbf16>, tensor<8x8xbf16> -> tensor<16x8xbf16>
  %x = raddle.dequantize %tall : tensor<16x8xbf16> -> tensor<16x8xf32>
  %fixed = raddle.quantize int8 %x scales(%s : f32) : tensor<16x8xf32> -> tensor<16x8xi8>
  %chosen:2 = raddle.quantize e5m2 %x block([5, 4]) scaling absmax
      : tensor<16x8xf32> -> tensor<16x8xf8E5M2>, tensor<4x2xf32>
  return
}

// CHECK-LABEL: @training
// CHECK: raddle.attention {{.*}} dropout(%arg1, %arg2 : f32, tensor<1xi64>)
// CHECK: raddle.attention_grad {{.*}} wrt(["v", "q"]) dropout(%arg1, %arg2 : f32, tensor<1xi64>) unordered
func.func @training(%x: !t, %p: f32, %seed: tensor<1xi64>) -> (!t, !t) {
  %out, %lse = raddle.attention %x, %x, %x dropout(%p, %seed : f32, tensor<1xi64>)
      : !t, !t, !t -> !t, tensor<?x2x?xf32>
  %dv, %dq = raddle.attention_grad %x, %x, %x, %out, %lse, %x unordered wrt(["v", "q"])
      dropout(%p, %seed : f32, tensor<1xi64>) : !t, !t, !t, !t, tensor<?x2x?xf32>, !t -> !t, !t
  return %dv, %dq : !t, !t
}

// A stored generic form counts only the groups of operands that the op had then.
// CHECK-LABEL: @fewer_groups
// CHECK: raddle.attention %arg0, %arg0, %arg0 scale(%arg1) :
func.func @fewer_groups(%x: !t, %scale: f32) -> !t {
  %out = "raddle.attention"(%x, %x, %x, %scale)
      <{operandSegmentSizes = array<i32: 1, 1, 1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0>}>
      : (!t, !t, !t, f32) -> !t
  return %out : !t
}
