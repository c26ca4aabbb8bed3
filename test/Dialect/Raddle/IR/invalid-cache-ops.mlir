// RUN: raddle-opt %s -split-input-file -verify-diagnostics

func.func @f(%x: tensor<3x8xf16>, %cos: tensor<9x4xf32>, %sin: tensor<9x4xf32>, %p: tensor<3xi32>) {
  // expected-error @below {{'raddle.rope' op (C1) x must have 3 or 4 axes}}
  %y = raddle.rope %x, %cos, %sin, %p : tensor<3x8xf16>, tensor<9x4xf32>, tensor<9x4xf32>, tensor<3xi32> -> tensor<3x8xf16>
  return
}

// -----
func.func @f(%x: tensor<2x2x3x8xf16>, %cos: tensor<9x4xbf16>, %sin: tensor<9x4xf32>, %p: tensor<3xi32>) {
  // expected-error @below {{'raddle.rope' op (C2) cos must be [positions, pairs]}}
  %y = raddle.rope %x, %cos, %sin, %p : tensor<2x2x3x8xf16>, tensor<9x4xbf16>, tensor<9x4xf32>, tensor<3xi32> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%x: tensor<2x2x3x8xf16>, %cos: tensor<9x4xf32>, %sin: tensor<8x4xf32>, %p: tensor<3xi32>) {
  // expected-error @below {{'raddle.rope' op (C2) sin is}}
  %y = raddle.rope %x, %cos, %sin, %p : tensor<2x2x3x8xf16>, tensor<9x4xf32>, tensor<8x4xf32>, tensor<3xi32> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%x: tensor<2x2x3x8xf16>, %cos: tensor<9x5xf32>, %sin: tensor<9x5xf32>, %p: tensor<3xi32>) {
  // expected-error @below {{'raddle.rope' op (C3) cos must have a static number of pairs, at most 4}}
  %y = raddle.rope %x, %cos, %sin, %p : tensor<2x2x3x8xf16>, tensor<9x5xf32>, tensor<9x5xf32>, tensor<3xi32> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%x: tensor<2x2x3x8xf16>, %cos: tensor<9x4xf32>, %sin: tensor<9x4xf32>, %p: tensor<3x3xi32>) {
  // expected-error @below {{'raddle.rope' op (C4) positions must hold}}
  %y = raddle.rope %x, %cos, %sin, %p : tensor<2x2x3x8xf16>, tensor<9x4xf32>, tensor<9x4xf32>, tensor<3x3xi32> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%x: tensor<3x2x8xf16>, %cos: tensor<9x4xf32>, %sin: tensor<9x4xf32>, %p: tensor<1x3xi32>) {
  // expected-error @below {{'raddle.rope' op (C4) positions must hold}}
  %y = raddle.rope %x, %cos, %sin, %p : tensor<3x2x8xf16>, tensor<9x4xf32>, tensor<9x4xf32>, tensor<1x3xi32> -> tensor<3x2x8xf16>
  return
}

// -----
func.func @f(%x: tensor<2x2x3x8xf16>, %cos: tensor<9x4xf32>, %sin: tensor<9x4xf32>, %p: tensor<3xi32>) {
  // expected-error @below {{'raddle.rope' op (C5) out must be}}
  %y = raddle.rope %x, %cos, %sin, %p : tensor<2x2x3x8xf16>, tensor<9x4xf32>, tensor<9x4xf32>, tensor<3xi32> -> tensor<3x2x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x3x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C1) k must have 3 or 4 axes}}
  raddle.append_kv %c, %k starts(%n : i64) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x3x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C2) v must have the heads}}
  raddle.append_kv %c, %k values(%c, %k : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>) starts(%n : i64) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64, %d: !raddle.cache<2x2x?x8xf16, bnsh>, %v: tensor<3x2x8xf16>) {
  // expected-error @below {{'raddle.append_kv' op (C2) v must be like}}
  raddle.append_kv %c, %k values(%d, %v : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<3x2x8xf16>) starts(%n : i64) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, strides = [?, ?, 1, capacity]>, %k: tensor<2x2x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C3) k_cache is written, so its head dim must be contiguous}}
  raddle.append_kv %c, %k starts(%n : i64) : !raddle.cache<2x2x?x8xf16, strides = [?, ?, 1, capacity]>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, strides = [?, head_dim, head_dim, 1]>, %k: tensor<2x2x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C3) k_cache is written, so its strides must not overlap}}
  raddle.append_kv %c, %k starts(%n : i64) : !raddle.cache<2x2x?x8xf16, strides = [?, head_dim, head_dim, 1]>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, strides = [?, ?, 7, 1]>, %k: tensor<2x2x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C3) k_cache is written, so its strides must not overlap}}
  raddle.append_kv %c, %k starts(%n : i64) : !raddle.cache<2x2x?x8xf16, strides = [?, ?, 7, 1]>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C4) needs either starts or slots}}
  raddle.append_kv %c, %k  : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64, %s: tensor<6xi32>) {
  // expected-error @below {{'raddle.append_kv' op (C4) slots name each}}
  raddle.append_kv %c, %k slots(%s : tensor<6xi32>) q_offsets(%s : tensor<6xi32>) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<3x2x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C4) with starts, k must have 3 axes and q_offsets}}
  raddle.append_kv %c, %k starts(%n : i64) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<3x2x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64, %s: tensor<3xi32>) {
  // expected-error @below {{'raddle.append_kv' op (C5) starts must be an i64}}
  raddle.append_kv %c, %k starts(%s : tensor<3xi32>) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<3x2x8xf16>, %n: i64, %s: tensor<0xi32>) {
  // expected-error @below {{'raddle.append_kv' op (C5) q_offsets must hold}}
  raddle.append_kv %c, %k starts(%n : i64) q_offsets(%s : tensor<0xi32>) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<3x2x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64, %s: tensor<2xi32>) {
  // expected-error @below {{'raddle.append_kv' op (C5) page_table must hold}}
  raddle.append_kv %c, %k starts(%n : i64) page_table(%s : tensor<2xi32>) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<1x2x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C5) k_cache has 2 sequences, but k has 1}}
  raddle.append_kv %c, %k starts(%n : i64) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<1x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64, %s: tensor<5xi32>) {
  // expected-error @below {{'raddle.append_kv' op (C6) slots must hold}}
  raddle.append_kv %c, %k slots(%s : tensor<5xi32>) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.append_kv' op (C7) rope must be cos, sin and positions}}
  raddle.append_kv %c, %k starts(%n : i64) interleaved : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64, %t: tensor<9x4xf32>) {
  // expected-error @below {{'raddle.append_kv' op (C8) positions must hold}}
  raddle.append_kv %c, %k starts(%n : i64) rope(%t, %t, %t : tensor<9x4xf32>, tensor<9x4xf32>, tensor<9x4xf32>) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%a: !raddle.cache<2x2x?x8xf16, bnsh>, %b: !raddle.cache<2x2x?x8xbf16, bsnh>, %n: tensor<2xi32>) {
  // expected-error @below {{'raddle.copy_kv' op (C1) present must be another cache}}
  raddle.copy_kv %a, %b, %n : !raddle.cache<2x2x?x8xf16, bnsh>, !raddle.cache<2x2x?x8xbf16, bsnh>, tensor<2xi32>
  return
}

// -----
func.func @f(%a: !raddle.cache<2x2x?x8xf16, bnsh>, %b: !raddle.cache<2x2x?x8xf16, strides = [0, ?, ?, 1]>, %n: tensor<2xi32>) {
  // expected-error @below {{'raddle.copy_kv' op (C2) present is written, so its strides must not overlap}}
  raddle.copy_kv %a, %b, %n : !raddle.cache<2x2x?x8xf16, bnsh>, !raddle.cache<2x2x?x8xf16, strides = [0, ?, ?, 1]>, tensor<2xi32>
  return
}

// -----
func.func @f(%a: !raddle.cache<2x2x?x8xf16, bnsh>, %b: !raddle.cache<2x2x?x8xf16, bnsh>, %n: tensor<3xi32>) {
  // expected-error @below {{'raddle.copy_kv' op (C3) lengths must hold}}
  raddle.copy_kv %a, %b, %n : !raddle.cache<2x2x?x8xf16, bnsh>, !raddle.cache<2x2x?x8xf16, bnsh>, tensor<3xi32>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %n: i64, %t: tensor<2x2x?x8xf16>, %wide: tensor<2x2x3x16xf16>) {
  %whole = raddle.concat %c, %t
      : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x?x8xf16> -> !raddle.cache<2x2x?x16xf16, bnsh>
  // expected-error @below {{'raddle.append_kv' op (C3) k_cache is written, so it must be caches of floats}}
  raddle.append_kv %whole, %wide starts(%n : i64) : !raddle.cache<2x2x?x16xf16, bnsh>, tensor<2x2x3x16xf16>
  return
}

// -----
func.func @f(%c: !raddle.cache<2x2x?x8xf16, bnsh>, %n: i64, %wide: tensor<2x2x3x16xf16>) {
  %whole = raddle.concat %c, %c
      : !raddle.cache<2x2x?x8xf16, bnsh>, !raddle.cache<2x2x?x8xf16, bnsh> -> !raddle.cache<2x2x?x16xf16, bnsh>
  // expected-error @below {{'raddle.append_kv' op (C3) k_cache is written, so it cannot have one array twice}}
  raddle.append_kv %whole, %wide starts(%n : i64) : !raddle.cache<2x2x?x16xf16, bnsh>, tensor<2x2x3x16xf16>
  return
}

// -----
func.func @f(%s: f32, %k: tensor<2x2x3x8xf16>, %n: i64, %turned: !raddle.cache<2x2x?x8xui8, strides = [?, ?, 1, capacity]>) {
  %c = raddle.quantized e4m3 %turned scales(%s : f32)
      : !raddle.cache<2x2x?x8xui8, strides = [?, ?, 1, capacity]> -> !raddle.cache<2x2x?x8xf16, bnsh>
  // expected-error @below {{'raddle.append_kv' op (C3) k_cache is written, so its head dim must be contiguous}}
  raddle.append_kv %c, %k starts(%n : i64) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
// Both writes would choose the same scales.
func.func @f(%codes: !raddle.cache<2x2x?x8xui8, bnsh>, %other: !raddle.cache<2x2x?x8xui8, bnsh>, %scales: !raddle.cache<2x2x?x1xf32, bnsh>, %k: tensor<2x2x3x8xf16>, %n: i64) {
  %c = raddle.quantized e4m3 %codes scales(%scales : !raddle.cache<2x2x?x1xf32, bnsh>) scaling absmax
      : !raddle.cache<2x2x?x8xui8, bnsh> -> !raddle.cache<2x2x?x8xf16, bnsh>
  %d = raddle.quantized e4m3 %other scales(%scales : !raddle.cache<2x2x?x1xf32, bnsh>) scaling absmax
      : !raddle.cache<2x2x?x8xui8, bnsh> -> !raddle.cache<2x2x?x8xf16, bnsh>
  // expected-error @below {{'raddle.append_kv' op (C2) v must have the heads, head dim and type of v_cache, which is not k_cache}}
  raddle.append_kv %c, %k values(%d, %k : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>) starts(%n : i64)
      : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x8xui8, bnsh>, %s: f32, %lengths: tensor<2xi32>) {
  %c = raddle.quantized e4m3 %codes scales(%s : f32)
      : !raddle.cache<2x2x?x8xui8, bnsh> -> !raddle.cache<2x2x?x8xf16, bnsh>
  %d = raddle.quantized e5m2 %codes scales(%s : f32)
      : !raddle.cache<2x2x?x8xui8, bnsh> -> !raddle.cache<2x2x?x8xf16, bnsh>
  // expected-error @below {{'raddle.copy_kv' op (C1) present must be another cache}}
  raddle.copy_kv %c, %d, %lengths
      : !raddle.cache<2x2x?x8xf16, bnsh>, !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2xi32>
  return
}

// -----
func.func @f(%codes: !raddle.cache<2x2x?x8xui8, bnsh>, %other: !raddle.cache<2x2x?x8xui8, bnsh>, %lengths: tensor<2xi32>) {
  // expected-error @below {{'raddle.copy_kv' op (C2) present is written, so it must be caches of floats}}
  raddle.copy_kv %codes, %other, %lengths
      : !raddle.cache<2x2x?x8xui8, bnsh>, !raddle.cache<2x2x?x8xui8, bnsh>, tensor<2xi32>
  return
}

// -----
func.func @f(%a: !raddle.cache<2x2x?x8xf16, bnsh>, %from: tensor<2xi32>, %to: tensor<3xi32>) {
  // expected-error @below {{'raddle.copy_slots' op (C2) sources and destinations must have one axis of as many}}
  raddle.copy_slots %a from(%from) to(%to) : !raddle.cache<2x2x?x8xf16, bnsh>, tensor<2xi32>, tensor<3xi32>
  return
}

// -----
!c = !raddle.cache<2x2x?x8xf16, bnsh>
func.func @f(%a: !c, %slots: tensor<2xi32>) {
  %c = builtin.unrealized_conversion_cast %a : !c to !c
  // expected-error @below {{'raddle.copy_slots' op (C1) the cache is written, so it must be an argument}}
  raddle.copy_slots %c from(%slots) to(%slots) : !c, tensor<2xi32>, tensor<2xi32>
  return
}
