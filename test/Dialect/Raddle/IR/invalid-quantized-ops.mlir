// RUN: raddle-opt %s -split-input-file -verify-diagnostics

func.func @f(%codes: tensor<4x64xf8E5M2>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C1) codes must have 1 to 5 axes of ui8, or of the type of e4m3}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<4x64xf8E5M2> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x32xi8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C1) codes must have 1 to 5 axes of ui8, or of the type of e2m1}}
  %view = raddle.quantized e2m1 %codes scales(%s : f32) : tensor<4x32xi8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<ui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C1) codes must have 1 to 5 axes}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<ui8> -> tensor<f16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C2) only codes of four bits are packed}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) packed(1) : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x?xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C2) only codes of four bits are packed, along a static axis}}
  %view = raddle.quantized e2m1 %codes scales(%s : f32) : tensor<4x?xui8> -> tensor<4x?xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C2) only codes of four bits are packed, along a static axis}}
  %view = raddle.quantized e2m1 %codes scales(%s : f32) packed(2) : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C3) the result must be [8, 64]}}
  %view = raddle.quantized e2m1 %codes scales(%s : f32) packed(0) : tensor<4x64xui8> -> tensor<4x128xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C3) the result must be [4, 64] of f16, bf16, f32 or f64}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<4x64xui8> -> tensor<4x64xf8E4M3FN>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x64xui8, bnsh>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C3) the result is a cache exactly if the codes are}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32)
      : !raddle.cache<2x2x?x64xui8, bnsh> -> tensor<2x2x?x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x?x64xui8>, %s: !raddle.cache<2x2x?x1xf32, bnsh>) {
  // expected-error @below {{'raddle.quantized' op (C3) the result is a cache exactly if the codes are}}
  %view = raddle.quantized e4m3 %codes scales(%s : !raddle.cache<2x2x?x1xf32, bnsh>)
      : tensor<2x2x?x64xui8> -> tensor<2x2x?x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C4) block must have an extent from 1 to 2^29 for each of the 2 axes}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) block([32]) : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C4) block must have an extent from 1}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) block([1, 0]) : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: tensor<4x1xf64>) {
  // expected-error @below {{'raddle.quantized' op (C5) scales must hold f32, f16, bf16}}
  %view = raddle.quantized e4m3 %codes scales(%s : tensor<4x1xf64>) : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: tensor<4x2xf32>) {
  // expected-error @below {{'raddle.quantized' op (C5) scales must broadcast to the blocks, [4, 3]}}
  %view = raddle.quantized e4m3 %codes scales(%s : tensor<4x2xf32>) block([1, 24])
      : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: tensor<64xf32>) {
  // expected-error @below {{'raddle.quantized' op (C5) scales must broadcast to the blocks, [4, 64]}}
  %view = raddle.quantized e4m3 %codes scales(%s : tensor<64xf32>) : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x32xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C6) uint4 needs zeros}}
  %view = raddle.quantized uint4 %codes scales(%s : f32) : tensor<4x32xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32, %z: f32) {
  // expected-error @below {{'raddle.quantized' op (C6) uint4 needs zeros, and no other format takes them}}
  %view = raddle.quantized int8 %codes scales(%s : f32) zeros(%z : f32) : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x32xui8>, %s: f32, %z: tensor<4x1xf16>) {
  // expected-error @below {{'raddle.quantized' op (C6) zeros must hold ui8}}
  %view = raddle.quantized uint4 %codes scales(%s : f32) zeros(%z : tensor<4x1xf16>)
      : tensor<4x32xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x32xui8>, %s: f32, %z: tensor<4x64xui8>) {
  // expected-error @below {{'raddle.quantized' op (C6) zeros must hold ui8, and broadcast to the blocks, [4, 2]}}
  %view = raddle.quantized uint4 %codes scales(%s : f32) zeros(%z : tensor<4x64xui8>) block([1, 32])
      : tensor<4x32xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32, %g: tensor<4x1xf16>) {
  // expected-error @below {{'raddle.quantized' op (C7) factor must hold f32}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) factor(%g : tensor<4x1xf16>)
      : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32, %g: tensor<4x2xf32>) {
  // expected-error @below {{'raddle.quantized' op (C7) factor must hold f32, and broadcast to [4, 64]}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) factor(%g : tensor<4x2xf32>) block([1, 32])
      : tensor<4x64xui8> -> tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<4x64xui8>, %s: f32) {
  // expected-error @below {{'raddle.quantized' op (C8) is a view, which 'arith.addf' cannot take there}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<4x64xui8> -> tensor<4x64xf16>
  %r = arith.addf %view, %view : tensor<4x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<1x64xui8>, %s: f32, %x: tensor<?x8xf16>, %w: tensor<1x8x64xf16>) {
  // expected-error @below {{'raddle.quantized' op (C8) is a view, which 'raddle.grouped_matmul' cannot take there}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<1x64xui8> -> tensor<1x64xf16>
  %r = raddle.grouped_matmul %x, %w bias(%view : tensor<1x64xf16>)
      : tensor<?x8xf16>, tensor<1x8x64xf16> -> tensor<?x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x32xui8>, %s: f32, %q: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.quantized' op (C8) has codes of four bits}}
  %view = raddle.quantized e2m1 %codes scales(%s : f32) : tensor<2x2x9x32xui8> -> tensor<2x2x9x64xf16>
  %r = raddle.attention %q, %view, %view
      : tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x32xui8>, %s: f32, %q: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.quantized' op (C8) has codes of four bits}}
  %view = raddle.quantized e2m1 %codes scales(%s : f32) : tensor<2x2x9x32xui8> -> tensor<2x2x9x64xf16>
  %k = raddle.concat %view : tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  %r = raddle.attention %q, %k, %k
      : tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x64xui8, bnsh>, %s: f32, %k: tensor<2x2x3x64xf16>, %n: i64) {
  // expected-error @below {{'raddle.quantized' op (C9) is written, so it cannot have a factor}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) factor(%s : f32)
      : !raddle.cache<2x2x?x64xui8, bnsh> -> !raddle.cache<2x2x?x64xf16, bnsh>
  raddle.append_kv %view, %k starts(%n : i64) : !raddle.cache<2x2x?x64xf16, bnsh>, tensor<2x2x3x64xf16>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x64xui8, bnsh>, %s: f32, %k: tensor<2x2x3x64xf16>, %n: i64) {
  // expected-error @below {{'raddle.quantized' op (C9) is written, so it cannot have a factor}}
  %view = raddle.quantized e4m3 %codes scales(%s : f32) factor(%s : f32)
      : !raddle.cache<2x2x?x64xui8, bnsh> -> !raddle.cache<2x2x?x64xf16, bnsh>
  %whole = raddle.concat %view : !raddle.cache<2x2x?x64xf16, bnsh> -> !raddle.cache<2x2x?x64xf16, bnsh>
  raddle.append_kv %whole, %k starts(%n : i64) : !raddle.cache<2x2x?x64xf16, bnsh>, tensor<2x2x3x64xf16>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x64xui8, bnsh>, %s: tensor<2x2x?x1xf32>, %k: tensor<2x2x3x64xf16>, %n: i64) {
  // expected-error @below {{'raddle.quantized' op (C9) a write chooses its scales, so they must be a cache of f32}}
  %view = raddle.quantized e4m3 %codes scales(%s : tensor<2x2x?x1xf32>) scaling absmax
      : !raddle.cache<2x2x?x64xui8, bnsh> -> !raddle.cache<2x2x?x64xf16, bnsh>
  raddle.append_kv %view, %k starts(%n : i64) : !raddle.cache<2x2x?x64xf16, bnsh>, tensor<2x2x3x64xf16>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x64xui8, bnsh>, %s: !raddle.cache<2x2x?x1xui8, bnsh>, %k: tensor<2x2x3x64xf16>, %n: i64) {
  // expected-error @below {{'raddle.quantized' op (C9) a write chooses its scales, so they must be a cache of f32, or of E8M0 for pow2}}
  %view = raddle.quantized e4m3 %codes scales(%s : !raddle.cache<2x2x?x1xui8, bnsh>) scaling absmax
      : !raddle.cache<2x2x?x64xui8, bnsh> -> !raddle.cache<2x2x?x64xf16, bnsh>
  raddle.append_kv %view, %k starts(%n : i64) : !raddle.cache<2x2x?x64xf16, bnsh>, tensor<2x2x3x64xf16>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x64xui8, bnsh>, %s: !raddle.cache<2x1x?x1xf32, bnsh>, %k: tensor<2x2x3x64xf16>, %n: i64) {
  // expected-error @below {{'raddle.quantized' op (C9) a write chooses its scales, so each slot and head needs its own}}
  %view = raddle.quantized e4m3 %codes scales(%s : !raddle.cache<2x1x?x1xf32, bnsh>) scaling pow2
      : !raddle.cache<2x2x?x64xui8, bnsh> -> !raddle.cache<2x2x?x64xf16, bnsh>
  raddle.append_kv %view, %k starts(%n : i64) : !raddle.cache<2x2x?x64xf16, bnsh>, tensor<2x2x3x64xf16>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x64xui8, bnsh>, %s: !raddle.cache<2x2x?x1xf32, bnsh>, %k: tensor<2x2x3x64xf16>, %n: i64) {
  // expected-error @below {{'raddle.quantized' op (C9) a write chooses its scales, so each slot and head needs its own}}
  %view = raddle.quantized e4m3 %codes scales(%s : !raddle.cache<2x2x?x1xf32, bnsh>) block([1, 1, 2, 64]) scaling pow2
      : !raddle.cache<2x2x?x64xui8, bnsh> -> !raddle.cache<2x2x?x64xf16, bnsh>
  raddle.append_kv %view, %k starts(%n : i64) : !raddle.cache<2x2x?x64xf16, bnsh>, tensor<2x2x3x64xf16>
  return
}

// -----
func.func @f(%a: tensor<4x8xf16>, %b: tensor<4x8xbf16>) {
  // expected-error @below {{'raddle.concat' op (C1) needs 1 to 4 parts that hold the result's floats}}
  %whole = raddle.concat %a, %b : tensor<4x8xf16>, tensor<4x8xbf16> -> tensor<4x16xf16>
  return
}

// -----
func.func @f(%a: tensor<4x8xui8>, %b: tensor<4x8xui8>) {
  // expected-error @below {{'raddle.concat' op (C1) needs 1 to 4 parts that hold the result's floats}}
  %whole = raddle.concat %a, %b : tensor<4x8xui8>, tensor<4x8xui8> -> tensor<4x16xui8>
  return
}

// -----
func.func @f(%a: tensor<4x8xf16>) {
  // expected-error @below {{'raddle.concat' op (C1) needs 1 to 4 parts}}
  %whole = raddle.concat %a, %a, %a, %a, %a
      : tensor<4x8xf16>, tensor<4x8xf16>, tensor<4x8xf16>, tensor<4x8xf16>, tensor<4x8xf16> -> tensor<4x40xf16>
  return
}

// -----
func.func @f(%a: tensor<4x8xf16>) {
  %inner = raddle.concat %a : tensor<4x8xf16> -> tensor<4x8xf16>
  // expected-error @below {{'raddle.concat' op (C1) needs 1 to 4 parts that hold the result's floats, and are no concats}}
  %whole = raddle.concat %inner : tensor<4x8xf16> -> tensor<4x8xf16>
  return
}

// -----
func.func @f(%a: tensor<4x8xf16>, %b: tensor<4x?xf16>) {
  // expected-error @below {{'raddle.concat' op (C2) the parts must be static along axis 1}}
  %whole = raddle.concat %a, %b : tensor<4x8xf16>, tensor<4x?xf16> -> tensor<4x?xf16>
  return
}

// -----
func.func @f(%a: tensor<4x8xf16>, %b: tensor<5x8xf16>) {
  // expected-error @below {{'raddle.concat' op (C2) the parts must be static along axis 1, and agree on the others}}
  %whole = raddle.concat %a, %b : tensor<4x8xf16>, tensor<5x8xf16> -> tensor<4x16xf16>
  return
}

// -----
func.func @f(%a: tensor<4x8xf16>, %b: tensor<4x8xf16>) {
  // expected-error @below {{'raddle.concat' op (C2) the parts must be static along axis -1}}
  %whole = raddle.concat %a, %b axis(-1) : tensor<4x8xf16>, tensor<4x8xf16> -> tensor<4x16xf16>
  return
}

// -----
func.func @f(%a: tensor<4x8xf16>, %b: tensor<4x8xf16>) {
  // expected-error @below {{'raddle.concat' op (C3) the result must be [8, 8]}}
  %whole = raddle.concat %a, %b axis(0) : tensor<4x8xf16>, tensor<4x8xf16> -> tensor<4x16xf16>
  return
}

// -----
func.func @f(%a: !raddle.cache<2x2x?x8xf16, bnsh>, %b: tensor<2x2x?x8xf16>) {
  // expected-error @below {{'raddle.concat' op (C3) the result must be [2, 2, ?, 16], and a cache exactly if a part is}}
  %whole = raddle.concat %a, %b
      : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x?x8xf16> -> tensor<2x2x?x16xf16>
  return
}

// -----
func.func @f(%a: tensor<4x8xf16>, %b: tensor<4x8xf16>) {
  // expected-error @below {{'raddle.concat' op (C4) is a view, which 'arith.addf' cannot take there}}
  %whole = raddle.concat %a, %b : tensor<4x8xf16>, tensor<4x8xf16> -> tensor<4x16xf16>
  %r = arith.addf %whole, %whole : tensor<4x16xf16>
  return
}

// -----
func.func @f(%a: tensor<2x2x4x8xf16>, %b: tensor<2x2x4x8xf16>, %q: tensor<2x2x1x8xf16>) {
  // expected-error @below {{'raddle.concat' op (C4) joins along axis 2, which 'raddle.attention' cannot take}}
  %whole = raddle.concat %a, %b axis(2) : tensor<2x2x4x8xf16>, tensor<2x2x4x8xf16> -> tensor<2x2x8x8xf16>
  %r = raddle.attention %q, %whole, %whole
      : tensor<2x2x1x8xf16>, tensor<2x2x8x8xf16>, tensor<2x2x8x8xf16> -> tensor<2x2x1x8xf16>
  return
}

// -----
func.func @f(%a: tensor<1x8x8xf16>, %b: tensor<1x8x8xf16>, %x: tensor<4x8xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.concat' op (C4) joins along axis 0, which 'raddle.grouped_matmul' cannot take}}
  %whole = raddle.concat %a, %b axis(0) : tensor<1x8x8xf16>, tensor<1x8x8xf16> -> tensor<2x8x8xf16>
  %r = raddle.grouped_matmul %x, %whole, %offsets
      : tensor<4x8xf16>, tensor<2x8x8xf16>, tensor<3xi32> -> tensor<4x8xf16>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>, %s: f32) {
  // expected-error @below {{'raddle.quantize' op (C1) needs a format of 8 bits}}
  %r = raddle.quantize e2m1 %x scales(%s : f32) : tensor<4x64xf16> -> tensor<4x64xui8>
  return
}

// -----
func.func @f(%x: tensor<4x?xf16>, %s: f32) {
  // expected-error @below {{'raddle.quantize' op (C1) needs a format of 8 bits, and 1 to 5 axes of f16, bf16, f32 or f64, the last static}}
  %r = raddle.quantize e4m3 %x scales(%s : f32) : tensor<4x?xf16> -> tensor<4x?xui8>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>, %s: f32) {
  // expected-error @below {{'raddle.quantize' op (C2) codes must be [4, 64] of ui8, or of the type of e4m3}}
  %r = raddle.quantize e4m3 %x scales(%s : f32) : tensor<4x64xf16> -> tensor<4x64xi8>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>, %s: f32) {
  // expected-error @below {{'raddle.quantize' op (C2) codes must be [4, 64]}}
  %r = raddle.quantize e4m3 %x scales(%s : f32) : tensor<4x64xf16> -> tensor<4x32xui8>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>) {
  // expected-error @below {{'raddle.quantize' op (C3) needs scales, or else a scaling and a second result}}
  %r = raddle.quantize e4m3 %x : tensor<4x64xf16> -> tensor<4x64xui8>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>) {
  // expected-error @below {{'raddle.quantize' op (C3) needs scales, or else a scaling and a second result}}
  %r = raddle.quantize e4m3 %x scaling absmax : tensor<4x64xf16> -> tensor<4x64xui8>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>, %s: f32) {
  // expected-error @below {{'raddle.quantize' op (C3) needs scales, or else a scaling and a second result}}
  %r = raddle.quantize e4m3 %x scales(%s : f32) scaling absmax : tensor<4x64xf16> -> tensor<4x64xui8>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>, %s: f32) {
  // expected-error @below {{'raddle.quantize' op (C4) block must have an extent}}
  %r = raddle.quantize e4m3 %x scales(%s : f32) block([1, 536870913]) : tensor<4x64xf16> -> tensor<4x64xui8>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>, %s: tensor<4x2xf32>) {
  // expected-error @below {{'raddle.quantize' op (C5) scales must broadcast to the blocks, [4, 64]}}
  %r = raddle.quantize e4m3 %x scales(%s : tensor<4x2xf32>) : tensor<4x64xf16> -> tensor<4x64xui8>
  return
}

// -----
func.func @f(%x: tensor<4x64xf16>) {
  // expected-error @below {{'raddle.quantize' op (C6) blocks may span only static axes, and the second result must be 'tensor<4x2xf32>'}}
  %r:2 = raddle.quantize e4m3 %x block([1, 32]) scaling absmax
      : tensor<4x64xf16> -> tensor<4x64xui8>, tensor<4x1xf32>
  return
}

// -----
func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @below {{'raddle.quantize' op (C6) blocks may span only static axes}}
  %r:2 = raddle.quantize e4m3 %x block([2, 64]) scaling absmax
      : tensor<?x64xf16> -> tensor<?x64xui8>, tensor<?x1xf32>
  return
}

// -----
func.func @f(%x: tensor<4x8xf16>) {
  // expected-error @below {{'raddle.dequantize' op (C1) needs the result of raddle.quantized or raddle.concat}}
  %r = raddle.dequantize %x : tensor<4x8xf16> -> tensor<4x8xf16>
  return
}

// -----
func.func @f(%x: tensor<4x8xf16>) {
  %view = raddle.concat %x : tensor<4x8xf16> -> tensor<4x8xf16>
  // expected-error @below {{'raddle.dequantize' op (C2) the result must be [4, 8] of f16, bf16, f32 or f64}}
  %r = raddle.dequantize %view : tensor<4x8xf16> -> tensor<8x4xf16>
  return
}

// -----
func.func @f(%x: tensor<4x8xf16>) {
  %view = raddle.concat %x : tensor<4x8xf16> -> tensor<4x8xf16>
  // expected-error @below {{'raddle.dequantize' op (C2) the result must be [4, 8] of f16, bf16, f32 or f64}}
  %r = raddle.dequantize %view : tensor<4x8xf16> -> tensor<4x8xi32>
  return
}
