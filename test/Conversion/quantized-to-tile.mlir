// RUN: raddle-opt %s -raddle-route -raddle-specialize-layouts -convert-raddle-to-tile \
// RUN:   -split-input-file -verify-diagnostics | FileCheck %s

// Kernels see plain bytes, and a view has neither memory nor a kernel.
// CHECK: rtile.kernel
// CHECK-NOT: rtile.kernel
// CHECK: func.func @f(
// CHECK-SAME: !rtile.view<?x64xi8> {rtile.holds = f8E4M3FN},
// CHECK-SAME: !rtile.view<?x2xi8> {rtile.holds = ui8},
// CHECK-SAME: !rtile.view<?x64xi8>,
// CHECK-NOT: rtile.scratch
// CHECK: rtile.launch
func.func @f(%a: tensor<?x64xf8E4M3FN>, %scales: tensor<?x2xui8>, %b: tensor<?x64xi8>, %scale: f32)
    -> tensor<?x128xf32> {
  %left = raddle.quantized e4m3 %a scales(%scales : tensor<?x2xui8>) block([1, 32])
      : tensor<?x64xf8E4M3FN> -> tensor<?x64xf16>
  %right = raddle.quantized int8 %b scales(%scale : f32) : tensor<?x64xi8> -> tensor<?x64xf16>
  %both = raddle.concat %left, %right : tensor<?x64xf16>, tensor<?x64xf16> -> tensor<?x128xf16>
  %out = raddle.dequantize %both : tensor<?x128xf16> -> tensor<?x128xf32>
  return %out : tensor<?x128xf32>
}

// -----
!codes = !raddle.cache<?x2x?x64xui8, bnsh>
!scales = !raddle.cache<?x2x?x1xf32, bnsh>
!cache = !raddle.cache<?x2x?x64xf16, bnsh>

// A write changes the scales only if it chooses them.
// CHECK: func.func @written(
// CHECK-SAME: %k_codes: {{[^%]*}}rtile.written
// CHECK-SAME: %chosen: {{[^%]*}}rtile.written
// CHECK-SAME: %v_codes: {{[^%]*}}rtile.written
// CHECK-SAME: %fixed:
// CHECK-NOT: rtile.written
// CHECK: rtile.launch
func.func @written(%k_codes: !codes {raddle.name = "k_codes"}, %chosen: !scales {raddle.name = "chosen"},
                   %v_codes: !codes {raddle.name = "v_codes"}, %fixed: !scales {raddle.name = "fixed"},
                   %x: tensor<?x2x?x64xf16>, %start: i64) {
  %k = raddle.quantized e4m3 %k_codes scales(%chosen : !scales) scaling absmax : !codes -> !cache
  %v = raddle.quantized e4m3 %v_codes scales(%fixed : !scales) : !codes -> !cache
  raddle.append_kv %k, %x values(%v, %x : !cache, tensor<?x2x?x64xf16>) starts(%start : i64)
      : !cache, tensor<?x2x?x64xf16>
  return
}

// -----
func.func @f(%x: tensor<4xf8E4M3FN>) -> tensor<4xf32> {
  %empty = tensor.empty() : tensor<4xf32>
  // expected-error @below {{'linalg.copy' op cannot work on an array of bytes}}
  %y = linalg.copy ins(%x : tensor<4xf8E4M3FN>) outs(%empty : tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----
func.func @f(%x: tensor<4xf32>) -> tensor<4xi8> {
  // expected-error @below {{'arith.fptosi' op cannot work on an array of bytes; codes must be in a raddle.quantized}}
  %y = arith.fptosi %x : tensor<4xf32> to tensor<4xi8>
  return %y : tensor<4xi8>
}

// -----
!t = tensor<?x2x?x64xf8E4M3FN>
func.func @f(%x: !t) -> !t {
  // expected-error @below {{'raddle.attention' op (C2) q must hold f16, bf16, f32 or f64}}
  %y = raddle.attention %x, %x, %x : !t, !t, !t -> !t
  return %y : !t
}
