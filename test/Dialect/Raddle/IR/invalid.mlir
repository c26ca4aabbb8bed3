// RUN: raddle-opt %s -split-input-file -verify-diagnostics

// expected-error @below {{'raddle.mask.window' op (C1) size must be at least 1, got 0}}
%empty = raddle.mask.window 0
%diagonal = raddle.mask.window 1

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C1) v must have 4 axes}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xi32>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C2) q must hold f16, bf16, f32 or f64}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xi32>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>
     -> tensor<2x4x8x64xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xbf16>) {
  // expected-error @below {{'raddle.attention' op (C3) v holds 'bf16', but q holds 'f16'}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xbf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x?x9x64xf16>, %v: tensor<2x?x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C4) k must have a static head count}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x?x9x64xf16>, tensor<2x?x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x?xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C4) q must have a static head count and head dim}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x?xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>
     -> tensor<2x4x8x?xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x0xf16>) {
  // expected-error @below {{'raddle.attention' op (C5) v must have a head dim of at least 1}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x0xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<?x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<3x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C6) q, k and v must have one batch size}}
  %out = raddle.attention %q, %k, %v
      : tensor<?x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<3x2x9x64xf16>
     -> tensor<?x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x4x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C7) v has 4 heads, but k has 2}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x4x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x3x9x64xf16>, %v: tensor<2x3x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C8) q has 4 heads, which is no multiple of k's 3}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x3x9x64xf16>, tensor<2x3x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x0x9x64xf16>, %v: tensor<2x0x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C8) q has 4 heads, which is no multiple of k's 0}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x0x9x64xf16>, tensor<2x0x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x10x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C9) v has length 10, but k has 9}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x10x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x65xf16>, %v: tensor<2x2x9x65xf16>) {
  // expected-error @below {{'raddle.attention' op (C10) k has head dim 65, but q has 64}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x2x9x65xf16>, tensor<2x2x9x65xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C11) out must be 'tensor<2x4x8x64xf16>'}}
  %out = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>
     -> tensor<2x4x9x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C12) lse must be 'tensor<2x4x8xf32>'}}
  %out, %lse = raddle.attention %q, %k, %v
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>
     -> tensor<2x4x8x64xf16>, tensor<2x4x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>, %s: i32) {
  // expected-error @below {{'raddle.attention' op (C13) q_start must be an i64}}
  %out = raddle.attention %q, %k, %v q_start(%s : i32)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>, %s: tensor<3xi32>) {
  // expected-error @below {{'raddle.attention' op (C13) q_start must be an i64}}
  %out = raddle.attention %q, %k, %v q_start(%s : tensor<3xi32>)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C14) a plan needs}}
  %out = raddle.attention %q, %k, %v plan(#raddle.plan<rows = 64, keys = 272>)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C14) a plan needs}}
  %out = raddle.attention %q, %k, %v plan(#raddle.plan<rows = 64, keys = 64, stages = 9>)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>
     -> tensor<2x4x8x64xf16>
  return
}

// -----
// The legal side of each boundary.
func.func @f(%q: tensor<?x4x0x1xf16>, %k: tensor<2x1x?x1xf16>, %v: tensor<?x1x9x1xf16>) {
  %out, %lse = raddle.attention %q, %k, %v plan(#raddle.plan<rows = 16, keys = 256, stages = 8>)
      : tensor<?x4x0x1xf16>, tensor<2x1x?x1xf16>, tensor<?x1x9x1xf16>
     -> tensor<?x4x0x1xf16>, tensor<?x4x0xf32>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<7x2x9x64xf16>, %v: tensor<8x2x9x64xf16>,
             %l: tensor<2xi32>, %t: tensor<2x5xi64>) {
  // expected-error @below {{'raddle.attention' op (C6) v has 8 pages, but k has 7}}
  %out = raddle.attention %q, %k, %v kv_lengths(%l : tensor<2xi32>) page_table(%t : tensor<2x5xi64>)
      : tensor<2x4x8x64xf16>, tensor<7x2x9x64xf16>, tensor<8x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C14) a split needs queries and fill}}
  %out = raddle.attention %q, %k, %v split(#raddle.split<plan = <rows = 64, keys = 64>, queries = 1, fill = 0>)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C14) a split needs multiprocessors from 1 to 1024, got 0}}
  %out = raddle.attention %q, %k, %v split(#raddle.split<plan = <rows = 64, keys = 64>, queries = 1, fill = 1, multiprocessors = 0>)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>, %s: tensor<3xi32>) {
  // expected-error @below {{'raddle.attention' op (C15) kv_starts must hold an i32 or i64 for each sequence}}
  %out = raddle.attention %q, %k, %v kv_starts(%s : tensor<3xi32>)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>,
             %l: tensor<2xi32>, %t: tensor<2x5xi64>) {
  // expected-error @below {{'raddle.attention' op (C16) page_table needs kv_lengths}}
  %out = raddle.attention %q, %k, %v page_table(%t : tensor<2x5xi64>)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>,
             %l: tensor<2xi32>, %t: tensor<2x5xi64>) {
  // expected-error @below {{'raddle.attention' op (C16) page_table must hold a row}}
  %out = raddle.attention %q, %k, %v kv_lengths(%l : tensor<2xi32>) page_table(%l : tensor<2xi32>)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<7x2x?x64xf16>, %v: tensor<7x2x?x64xf16>,
             %l: tensor<2xi32>, %t: tensor<2x5xi64>) {
  // expected-error @below {{'raddle.attention' op (C17) the page size must be static}}
  %out = raddle.attention %q, %k, %v kv_lengths(%l : tensor<2xi32>) page_table(%t : tensor<2x5xi64>)
      : tensor<2x4x8x64xf16>, tensor<7x2x?x64xf16>, tensor<7x2x?x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C18) route must be 'tiled', 'split' or 'composed', got 'fast'}}
  %out = raddle.attention %q, %k, %v route("fast")
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C18) partitions must be from 1 to 1024, got 1025}}
  %out = raddle.attention %q, %k, %v partitions(1025)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x8x64xf16>, %k: tensor<2x2x9x64xf16>, %v: tensor<2x2x9x64xf16>) {
  // expected-error @below {{'raddle.attention' op (C18) the tiled route has one partition}}
  %out = raddle.attention %q, %k, %v route("tiled") partitions(2)
      : tensor<2x4x8x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x4x8x64xf16>
  return
}

// -----
!t = tensor<2x4x8x64xf16>
func.func @f(%x: !t) {
  // expected-error @below {{'raddle.attention' op (C18) has a plan for a route that it rules out}}
  %out = raddle.attention %x, %x, %x partitions(2) plan(#raddle.plan<rows = 64, keys = 64>)
      : !t, !t, !t -> !t
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %k: tensor<2x2x3x8xf16>, %o0: tensor<3xi32>) {
  // expected-error @below {{'raddle.attention' op (C1) q has offsets, so it must have 3 axes}}
  %o = raddle.attention %q, %k, %k q_offsets(%o0 : tensor<3xi32>) : tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %k: tensor<3x2x8xf16>, %n: tensor<2xi32>) {
  // expected-error @below {{'raddle.attention' op (C19) kv_offsets must hold}}
  %o = raddle.attention %q, %k, %k kv_offsets(%n : tensor<2xi32>) : tensor<2x2x3x8xf16>, tensor<3x2x8xf16>, tensor<3x2x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %k: tensor<3x2x8xf16>, %n: tensor<?xi32>) {
  // expected-error @below {{'raddle.attention' op (C19) kv_offsets excludes}}
  %o = raddle.attention %q, %k, %k kv_offsets(%n : tensor<?xi32>) kv_lengths(%n : tensor<?xi32>) : tensor<2x2x3x8xf16>, tensor<3x2x8xf16>, tensor<3x2x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %k: tensor<2x2x3x8xf16>) {
  // expected-error @below {{'raddle.attention' op (C20) invariant fixes the partitions}}
  %o = raddle.attention %q, %k, %k invariant partitions(2) : tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %k: tensor<2x2x3x8xf16>) {
  // expected-error @below {{'raddle.attention' op (C20) invariant fixes the partitions}}
  %o = raddle.attention %q, %k, %k invariant route("tiled") : tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %k: tensor<2x2x3x8xf16>) {
  // expected-error @below {{'raddle.attention' op (C20) invariant fixes the partitions}}
  %o = raddle.attention %q, %k, %k invariant plan(#raddle.plan<rows = 64, keys = 64>) : tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %k: tensor<2x2x3x8xf16>) {
  // expected-error @below {{'raddle.attention' op (C20) invariant needs a split}}
  %o = raddle.attention %q, %k, %k invariant split(#raddle.split<plan = <rows = 64, keys = 96>, queries = 16, fill = 8>) : tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%a: tensor<3x2x8xf16>, %b: tensor<3x2x8xf16>, %l: tensor<3x2xf32>, %m: tensor<3x2xf32>) {
  // expected-error @below {{'raddle.merge' op (C1) needs 1 to 256 outs}}
  %o, %s = raddle.merge %a, %b lses(%l : tensor<3x2xf32>) : tensor<3x2x8xf16>, tensor<3x2x8xf16> -> tensor<3x2x8xf16>, tensor<3x2xf32>
  return
}

// -----
func.func @f(%a: tensor<3x2x8xf16>, %b: tensor<2x2x3x8xf16>, %l: tensor<3x2xf32>, %m: tensor<3x2xf32>) {
  // expected-error @below {{'raddle.merge' op (C2) outs[1] must be}}
  %o, %s = raddle.merge %a, %b lses(%l, %m : tensor<3x2xf32>, tensor<3x2xf32>) : tensor<3x2x8xf16>, tensor<2x2x3x8xf16> -> tensor<3x2x8xf16>, tensor<3x2xf32>
  return
}

// -----
func.func @f(%a: tensor<3x2xf32>, %b: tensor<3x2x8xf16>, %l: tensor<3x2xf32>, %m: tensor<3x2xf32>) {
  // expected-error @below {{'raddle.merge' op (C2) outs must have 3 or 4 axes}}
  %o, %s = raddle.merge %a, %b lses(%l, %m : tensor<3x2xf32>, tensor<3x2xf32>) : tensor<3x2xf32>, tensor<3x2x8xf16> -> tensor<3x2xf32>, tensor<3x2xf32>
  return
}

// -----
func.func @f(%a: tensor<3x2x8xf16>, %b: tensor<3x2x8xf16>, %l: tensor<3x2xf32>, %m: tensor<3x2xf16>) {
  // expected-error @below {{'raddle.merge' op (C3) lses and lse must be}}
  %o, %s = raddle.merge %a, %b lses(%l, %m : tensor<3x2xf32>, tensor<3x2xf16>) : tensor<3x2x8xf16>, tensor<3x2x8xf16> -> tensor<3x2x8xf16>, tensor<3x2xf32>
  return
}

// -----
!t = tensor<1x1x8x8xf64>
func.func @f(%x: !t) {
  %narrow = raddle.score {
  ^bb0(%s: f32, %b: i64, %h: i64, %p: i64, %j: i64):
    raddle.yield %s : f32
  }
  // expected-error @below {{'raddle.attention' op (C23) the score function must compute in 'f64'}}
  %out = raddle.attention %x, %x, %x score(%narrow) : !t, !t, !t -> !t
  return
}

// -----
!t = tensor<1x1x8x8xf32>
func.func @f(%x: !t) {
  // expected-error @below {{'raddle.attention' op (C24) max_scratch_bytes must be at least 1, got 0}}
  %out = raddle.attention %x, %x, %x max_scratch_bytes(0) : !t, !t, !t -> !t
  return
}

// -----
!t = tensor<1x1x8x8xf32>
func.func @f(%x: !t) {
  // expected-error @below {{'raddle.attention' op (C25) short needs a plan beside it}}
  %out = raddle.attention %x, %x, %x
      short(#raddle.short<plan = <rows = 64, keys = 64>, keys = 256, items = 1>) : !t, !t, !t -> !t
  return
}

// -----
!t = tensor<1x1x8x8xf32>
func.func @f(%x: !t) {
  // expected-error @below {{1 to 4 resident blocks}}
  %out = raddle.attention %x, %x, %x plan(#raddle.plan<rows = 64, keys = 64, resident = 5>)
      : !t, !t, !t -> !t
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: f32, %q: tensor<2x2x9x64xf16>) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xf16>
  // expected-error @below {{'raddle.attention' op (C28) paired needs a plain q of bf16}}
  %out = raddle.attention %q, %x, %x plan(#raddle.plan<rows = 64, keys = 128, paired = true>)
      : tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x80xui8>, %s: f32, %q: tensor<2x2x9x80xbf16>) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x80xui8> -> tensor<2x2x9x80xbf16>
  // expected-error @below {{'raddle.attention' op (C28) paired needs a plain q of bf16}}
  %out = raddle.attention %q, %x, %x plan(#raddle.plan<rows = 64, keys = 128, paired = true>)
      : tensor<2x2x9x80xbf16>, tensor<2x2x9x80xbf16>, tensor<2x2x9x80xbf16> -> tensor<2x2x9x80xbf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x288xui8>, %s: f32, %q: tensor<2x2x9x288xbf16>) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x288xui8> -> tensor<2x2x9x288xbf16>
  // expected-error @below {{'raddle.attention' op (C28) paired needs a plain q of bf16}}
  %out = raddle.attention %q, %x, %x plan(#raddle.plan<rows = 64, keys = 128, paired = true>)
      : tensor<2x2x9x288xbf16>, tensor<2x2x9x288xbf16>, tensor<2x2x9x288xbf16> -> tensor<2x2x9x288xbf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: f32, %q: tensor<2x2x9x64xbf16>) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xbf16>
  // expected-error @below {{'raddle.attention' op (C28) paired excludes}}
  %out = raddle.attention %q, %x, %x plan(#raddle.plan<rows = 64, keys = 128, depth = 32, paired = true>)
      : tensor<2x2x9x64xbf16>, tensor<2x2x9x64xbf16>, tensor<2x2x9x64xbf16> -> tensor<2x2x9x64xbf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: f32, %q: tensor<2x2x9x64xbf16>) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xbf16>
  // expected-error @below {{'raddle.attention' op (C28) paired excludes}}
  %out = raddle.attention %q, %x, %x plan(#raddle.plan<rows = 64, keys = 128, fp8 = true, paired = true>)
      : tensor<2x2x9x64xbf16>, tensor<2x2x9x64xbf16>, tensor<2x2x9x64xbf16> -> tensor<2x2x9x64xbf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: f32, %q: tensor<2x2x9x64xf16>) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xf16>
  // expected-error @below {{'raddle.attention' op (C14) fp8 needs q, k and v of E4M3}}
  %out = raddle.attention %q, %x, %x plan(#raddle.plan<rows = 64, keys = 128, fp8 = true>)
      : tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: f32) {
  %x = raddle.quantized e5m2 %codes scales(%s : f32) : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xf16>
  // expected-error @below {{'raddle.attention' op (C14) fp8 needs q, k and v of E4M3}}
  %out = raddle.attention %x, %x, %x plan(#raddle.plan<rows = 64, keys = 128, fp8 = true>)
      : tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: tensor<1x1x1x64xf32>) {
  %x = raddle.quantized e4m3 %codes scales(%s : tensor<1x1x1x64xf32>)
      : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xf16>
  // expected-error @below {{'raddle.attention' op (C14) fp8 needs q, k and v of E4M3}}
  %out = raddle.attention %x, %x, %x plan(#raddle.plan<rows = 64, keys = 128, fp8 = true>)
      : tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: f32) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xf16>
  // expected-error @below {{'raddle.attention' op (C14) fp8 needs q, k and v of E4M3}}
  %out = raddle.attention %x, %x, %x plan(#raddle.plan<rows = 64, keys = 128, depth = 32, fp8 = true>)
      : tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: f32) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xf16>
  // expected-error @below {{'raddle.attention' op (C14) fp8 needs q, k and v of E4M3}}
  %out = raddle.attention %x, %x, %x split(#raddle.split<plan = <rows = 64, keys = 64, fp8 = true>, queries = 1, fill = 1>)
      : tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16>, tensor<2x2x9x64xf16> -> tensor<2x2x9x64xf16>
  return
}

// -----
!t = tensor<2x2x9x64xf16>
func.func @f(%x: !t, %lists: tensor<?x4xi32>, %listed: i64) {
  // expected-error @below {{'raddle.attention' op (C29) work must be an argument of type tensor<?x8xi32>}}
  %out = raddle.attention %x, %x, %x work(%lists, %listed : tensor<?x4xi32>, i64) : !t, !t, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
func.func @f(%x: !t, %lists: tensor<?x8xi32>, %listed: i64) {
  // expected-error @below {{'raddle.attention' op (C29) work excludes invariant}}
  %out = raddle.attention %x, %x, %x invariant work(%lists, %listed : tensor<?x8xi32>, i64) : !t, !t, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
func.func @f(%x: !t) {
  // expected-error @below {{'raddle.attention' op (C20) invariant(all) needs plans with the same keys}}
  %out = raddle.attention %x, %x, %x invariant(all) plan(#raddle.plan<rows = 64, keys = 96>) : !t, !t, !t -> !t
  return
}

// -----
func.func @f(%codes: tensor<2x2x9x64xui8>, %s: f32) {
  %x = raddle.quantized e4m3 %codes scales(%s : f32) : tensor<2x2x9x64xui8> -> tensor<2x2x9x64xbf16>
  // expected-error @below {{'raddle.attention' op (C31) lazy excludes fp8}}
  %out = raddle.attention %x, %x, %x plan(#raddle.plan<rows = 64, keys = 128, fp8 = true, lazy = true>)
      : tensor<2x2x9x64xbf16>, tensor<2x2x9x64xbf16>, tensor<2x2x9x64xbf16> -> tensor<2x2x9x64xbf16>
  return
}

// -----
!t = tensor<1x1x8x8xf32>
func.func @f(%x: !t) {
  // expected-error @below {{'raddle.attention' op (C31) guess excludes fp8 and invariant}}
  %out = raddle.attention %x, %x, %x invariant plan(#raddle.plan<rows = 64, keys = 64, guess = true>)
      : !t, !t, !t -> !t
  return
}

// -----
!t = tensor<1x1x8x8xf32>
func.func @f(%x: !t) {
  // expected-error @below {{'raddle.attention' op (C32) tall needs a plan beside it with the same claim}}
  %out = raddle.attention %x, %x, %x plan(#raddle.plan<rows = 64, keys = 64, claim = true>)
      tall(#raddle.tall<plan = <rows = 192, keys = 64>, cost = 95, fill = 132>) : !t, !t, !t -> !t
  return
}

// -----
!t = tensor<1x1x8x8xf32>
func.func @f(%x: !t) {
  // expected-error @below {{'raddle.attention' op (C32) tall needs a cost from 1 to 1000, and a fill}}
  %out = raddle.attention %x, %x, %x plan(#raddle.plan<rows = 64, keys = 64>)
      tall(#raddle.tall<plan = <rows = 192, keys = 64>, cost = 95, fill = 0>) : !t, !t, !t -> !t
  return
}
