// RUN: raddle-opt %s -split-input-file -verify-diagnostics

func.func @f(%c: i1, %n: i64) {
  // expected-error @below {{'rtile.require' op (C1) message has 2 holes for 1 values}}
  rtile.require %c, "{} is not {}"(%n)
  return
}

// -----
func.func @f(%n: i32) {
  // expected-error @below {{'rtile.scratch' op (C1) needs 2 sizes, got 1}}
  %v = rtile.scratch(%n) : !rtile.view<?x?xf16>
  return
}

// -----
func.func @f() {
  // expected-error @below {{'rtile.data' op (C1) needs a static type without strides, and all of its bytes}}
  %v = rtile.data dense<0> : tensor<6xi8> -> !rtile.view<4xf16>
  return
}

// -----
func.func @f(%n: i64) {
  // expected-error @below {{'rtile.launch' op (C1) @f is not an rtile.kernel}}
  rtile.launch @f() items %n
  return
}

// -----
rtile.kernel @k(%x: f32) {
  rtile.for_work %item {}
}
func.func @f(%n: i64) {
  // expected-error @below {{'rtile.launch' op (C2) arguments must have the types of @k}}
  rtile.launch @k(%n) items %n : i64
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32) {
  // expected-error @below {{'rtile.stride' op (C1)}}
  %n = rtile.stride %v, -1 : !rtile.view<?x?xf16>
  return
}

// -----
!view = !rtile.view<?xf32>
rtile.kernel @copy(%from: !view, %to: !view) {
  rtile.for_work %i {
    %t = rtile.load %from[%i] : !view -> !rtile.tile<1x8xf32>
    rtile.store %t, %to[%i] : !rtile.tile<1x8xf32> -> !view
  }
}
func.func @swapped(%n: i64, %x: !view, %y: !view {rtile.out = [[1, 0]]}) {
  rtile.launch @copy(%x, %y) items %n : !view, !view
  // expected-error @below {{'rtile.launch' op (C3) the kernel stores to its argument 1, which is an input}}
  rtile.launch @copy(%y, %x) items %n : !view, !view
  return
}

// -----
!view = !rtile.view<8xf32>
rtile.kernel @fill(%other: !view, %to: !view, %x: f32) {
  rtile.for_work %i {
    %t = rtile.splat %x : !rtile.tile<1x8xf32>
    rtile.store %t, %to[%i] : !rtile.tile<1x8xf32> -> !view
  }
}
func.func @twice(%n: i64, %x: f32, %y: !view {rtile.out = []}) {
  // expected-error @below {{(C3) the kernel stores to its argument 1, which is passed twice}}
  rtile.launch @fill(%y, %y, %x) items %n : !view, !view, f32
  return
}

// -----
func.func @f(%v: !rtile.view<?x?x8xf16>, %i: i32) {
  // expected-error @below {{'rtile.permute' op (C1) must name each axis once}}
  %p = rtile.permute %v [0, 2, 2] : !rtile.view<?x?x8xf16> -> !rtile.view<?x8x?xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?x8xf16>, %i: i32) {
  // expected-error @below {{'rtile.permute' op (C2) cannot turn}}
  %p = rtile.permute %v [1, 0, 2, -1] : !rtile.view<?x?x8xf16> -> !rtile.view<?x?x8xf16>
  return
}

// -----
func.func @f() {
  // expected-error @below {{'rtile.scratch' op (C2) chooses its own strides}}
  %v = rtile.scratch() : !rtile.view<4x4xf16, strides = [8]>
  return
}

// -----
func.func @f(%v: !rtile.view<8xf16>) {
  // expected-error @below {{'rtile.free' op (C1) needs a scratch array}}
  rtile.free %v : !rtile.view<8xf16>
  return
}

// -----
func.func @f() {
  %v = rtile.scratch() : !rtile.view<8xf16>
  %p = rtile.permute %v [-1, 0] : !rtile.view<8xf16> -> !rtile.view<1x8xf16>
  // expected-error @below {{'rtile.free' op (C2) frees an array that is used later}}
  rtile.free %v : !rtile.view<8xf16>
  %a = rtile.address %p : !rtile.view<1x8xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<3x8xf16>) {
  // expected-error @below {{'rtile.reshape' op (C1) cannot turn}}
  %r = rtile.reshape %v, 1 () : !rtile.view<3x8xf16> -> !rtile.view<4x2x4xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<3x8xf16>) {
  // expected-error @below {{'rtile.reshape' op (C2) needs a size for each dynamic axis}}
  %r = rtile.reshape %v, 1 () : !rtile.view<3x8xf16> -> !rtile.view<3x?x4xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<3x8xf16>) {
  // expected-error @below {{'rtile.reshape' op (C3) cannot give the strides}}
  %r = rtile.reshape %v, 1 () : !rtile.view<3x8xf16> -> !rtile.view<3x2x4xf16, strides = [8, 4]>
  return
}
