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
