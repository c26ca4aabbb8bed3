// RUN: raddle-opt %s -split-input-file -verify-diagnostics

func.func @f() {
  // expected-error @below {{'raddle.mask.band' op (C1) left and right must be below 2^62}}
  %m = raddle.mask.band left(4611686018427387904)
  return
}

// -----
func.func @f() {
  // expected-error @below {{'raddle.mask.chunked' op (C1) size must be at least 1}}
  %m = raddle.mask.chunked 0
  return
}

// -----
func.func @f(%a: tensor<2xf32>) {
  // expected-error @below {{'raddle.mask.prefix' op (C1)}}
  %m = raddle.mask.prefix %a : tensor<2xf32>
  return
}

// -----
func.func @f(%a: tensor<2xi32>) {
  // expected-error @below {{'raddle.mask.document' op (C1)}}
  %m = raddle.mask.document %a : tensor<2xi32>
  return
}

// -----
func.func @f(%a: tensor<2x2xi1>) {
  // expected-error @below {{'raddle.mask.tree' op (C1)}}
  %m = raddle.mask.tree %a : tensor<2x2xi1>
  return
}

// -----
func.func @f(%a: tensor<2x2xi32>) {
  // expected-error @below {{'raddle.mask.array' op (C1)}}
  %m = raddle.mask.array %a : tensor<2x2xi32>
  return
}

// -----
func.func @f() {
  // expected-error @below {{'raddle.mask.where' op (C1) its region must take}}
  %m = raddle.mask.where { ^bb0(%b: i64, %h: i64, %p: i64, %j: i64): raddle.yield %p : i64 }
  return
}

// -----
func.func @f() {
  // expected-error @below {{'raddle.mask.where' op (C2) its region cannot hold this 'arith.cmpi'}}
  %m = raddle.mask.where { ^bb0(%b: i64, %h: i64, %p: i64, %j: i64): %x = arith.cmpi ult, %p, %j : i64 raddle.yield %x : i1 }
  return
}

// -----
func.func @f(%a: i64) {
  // expected-error @below {{'raddle.mask.where' op (C2) its region may use only tables and constants}}
  %m = raddle.mask.where { ^bb0(%b: i64, %h: i64, %p: i64, %j: i64): %x = arith.cmpi slt, %p, %a : i64 raddle.yield %x : i1 }
  return
}

// -----
func.func @f() {
  // expected-error @below {{'raddle.score' op (C1) its region must take}}
  %m = raddle.score { ^bb0(%b: i64, %h: i64, %p: i64, %j: i64): raddle.yield %p : i64 }
  return
}

// -----
func.func @f() {
  // expected-error @below {{'raddle.score' op (C2) its region cannot hold this 'math.sin'}}
  %m = raddle.score { ^bb0(%s: f32, %b: i64, %h: i64, %p: i64, %j: i64): %x = math.sin %s : f32 raddle.yield %x : f32 }
  return
}

// -----
func.func @f(%a: tensor<2xf32>) {
  %m = raddle.score { ^bb0(%s: f32, %b: i64, %h: i64, %p: i64, %j: i64):
  // expected-error @below {{'raddle.lookup' op (C1) needs an index for each axis}}
  %x = raddle.lookup %a[%b, %h] : tensor<2xf32> -> f32 raddle.yield %s : f32 }
  return
}

// -----
func.func @f(%a: tensor<2xi32>) {
  %m = raddle.score { ^bb0(%s: f32, %b: i64, %h: i64, %p: i64, %j: i64):
  // expected-error @below {{'raddle.lookup' op (C2) a table of}}
  %x = raddle.lookup %a[%b] : tensor<2xi32> -> f32 raddle.yield %s : f32 }
  return
}

// -----
func.func @f(%m: !raddle.mask, %n: i64) {
  // expected-error @below {{'raddle.build_mask' op (C1)}}
  %o = raddle.build_mask %m, %n, %n : tensor<?x?xi32>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %a: tensor<3xi32>) {
  // expected-error @below {{'raddle.attention' op (C21) bias must have one to four axes}}
  %o = raddle.attention %q, %q, %q bias(%a : tensor<3xi32>) : tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %n: i64) {
  // expected-error @below {{'raddle.attention' op (C21) extent must be two sizes}}
  %o = raddle.attention %q, %q, %q extent(%n) : tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x2x3x8xf16>, %a: tensor<3xf32>) {
  // expected-error @below {{'raddle.attention' op (C22) sinks must hold a float for each}}
  %o = raddle.attention %q, %q, %q sinks(%a : tensor<3xf32>) : tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16>, tensor<2x2x3x8xf16> -> tensor<2x2x3x8xf16>
  return
}

// -----
func.func @f(%n: i64, %counts: tensor<1x1x4xi32>, %indices: tensor<1x4x4xi32>) {
  // expected-error @below {{'raddle.block_table' op (C1) needs pairs of counts with three axes}}
  %t = raddle.block_table %n counts(%counts : tensor<1x1x4xi32>) indices(%indices : tensor<1x4x4xi32>)
      : i64 -> tensor<1x1x4x?xi1>
  return
}

// -----
func.func @f(%n: i64, %counts: tensor<1x1x4xi32>, %indices: tensor<1x2x4x4xi32>) {
  // expected-error @below {{'raddle.block_table' op (C2) the first three sizes of 'tensor<1x2x4x4xi32>' differ}}
  %t = raddle.block_table %n counts(%counts : tensor<1x1x4xi32>) indices(%indices : tensor<1x2x4x4xi32>)
      : i64 -> tensor<1x1x4x?xi1>
  return
}

// -----
func.func @f(%a: tensor<2x2x2xi1>, %depths: tensor<2xi32>) {
  // expected-error @below {{'raddle.mask.tree' op (C2) a tree's depths must have two axes}}
  %m = raddle.mask.tree %a depths(%depths : tensor<2xi32>) : tensor<2x2x2xi1>
  return
}

// -----
func.func @f() {
  // expected-error @below {{cannot hold this 'arith.remsi'; divide with arith.floordivsi}}
  %m = raddle.mask.where {
  ^bb0(%b: i64, %h: i64, %p: i64, %j: i64):
    %r = arith.remsi %p, %j : i64
    %c = arith.cmpi eq, %r, %j : i64
    raddle.yield %c : i1
  }
  return
}
