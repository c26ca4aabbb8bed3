// RUN: raddle-opt %s -convert-host-to-llvm -split-input-file -verify-diagnostics | FileCheck %s

// Checks run in `prepare`, and everything with an effect in `run`.
// CHECK: llvm.func internal @raddle.prepare({{.*}}) -> i64
// CHECK: scf.if
// CHECK-NEXT: llvm.mlir.addressof @[[MESSAGE:.*]] :
// CHECK: llvm.call
// CHECK: llvm.mlir.global internal constant @[[MESSAGE]]("got {}\00")
// CHECK: llvm.func internal @raddle.run(
// CHECK-NOT: scf.if
// CHECK: llvm.call
// CHECK: llvm.mlir.global external constant @raddle_module
// CHECK-NOT: func.func
func.func @raddle_module(%n: i64, %m: i32) {
  %positive = arith.cmpi ne, %n, %n : i64
  rtile.require %positive, "got {}"(%n)
  %counters = rtile.scratch(%m) zeroed : !rtile.view<?xi32>
  return
}

// -----
// expected-error @below {{argument 1 is or follows an output}}
func.func @f(%x: !rtile.view<?xf32>, %y: !rtile.view<?xf32> {rtile.out = [[0, 1]]}) {
  return
}

// -----
// expected-error @below {{argument 1 is or follows an output}}
func.func @f(%y: !rtile.view<4xf32> {rtile.out = []}, %x: f32) {
  return
}

// -----
// expected-error @below {{argument 0 must be a view, i32, i64, f32 or f64}}
func.func @f(%x: index) {
  return
}

// -----
func.func @f(%x: !rtile.view<?xf32>, %i: i32) {
  // expected-error @below {{'rtile.read' op cannot be in a host function}}
  %y = rtile.read %x[%i] : !rtile.view<?xf32>
  return
}

// -----
// expected-error @below {{argument 0 has rtile.holds, so both it and that must be bytes}}
func.func @f(%x: !rtile.view<?xf16> {rtile.holds = f8E4M3FN}) {
  return
}

// -----
// expected-error @below {{argument 0 has rtile.holds, so both it and that must be bytes}}
func.func @f(%x: !rtile.view<?xi8> {rtile.holds = f16}) {
  return
}

// -----
// expected-error @below {{argument 0 has rtile.holds, so both it and that must be bytes}}
func.func @f(%x: !rtile.view<?xi8> {rtile.holds = 8}) {
  return
}
