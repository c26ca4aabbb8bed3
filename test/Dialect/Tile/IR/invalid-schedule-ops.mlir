// RUN: raddle-opt %s -split-input-file -verify-diagnostics

func.func @f(%v: !rtile.view<?x?xf16>, %i: i32, %r: !rtile.ring<2 of <64x64xf16>>) {
  // expected-error @below {{'rtile.push' op (C1) needs 2 indices}}
  rtile.push %v[%i] to %r : !rtile.view<?x?xf16> -> !rtile.ring<2 of <64x64xf16>>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf32>, %i: i32, %r: !rtile.ring<2 of <64x64xf16>>) {
  // expected-error @below {{'rtile.push' op (C2) the tile holds}}
  rtile.push %v[%i, %i] to %r : !rtile.view<?x?xf32> -> !rtile.ring<2 of <64x64xf16>>
  return
}

// -----
func.func @f(%v: !rtile.view<?xf16>, %i: i32, %r: !rtile.ring<2 of <64x64xf16>>) {
  // expected-error @below {{'rtile.push' op (C3) cannot place}}
  rtile.push %v[%i] to %r : !rtile.view<?xf16> -> !rtile.ring<2 of <64x64xf16>>
  return
}

// -----
func.func @f(%a: !rtile.tile<64x64xf32>, %s: !rtile.stage<64x64xf16>) {
  // expected-error @below {{'rtile.start_dot' op (C1) needs operands}}
  %p = rtile.start_dot %a, %s : !rtile.tile<64x64xf32>, !rtile.stage<64x64xf16>
      -> !rtile.pending<64x64xf32>
  return
}

// -----
func.func @f(%s: !rtile.stage<64x64xf16>) {
  // expected-error @below {{'rtile.start_dot' op (C2) cannot multiply}}
  %p = rtile.start_dot %s, %s : !rtile.stage<64x64xf16>, !rtile.stage<64x64xf16>
      -> !rtile.pending<64x8xf32>
  return
}

// -----
func.func @f(%s: !rtile.stage<64x64xf16>, %a: !rtile.tile<64x64xf16>) {
  // expected-error @below {{'rtile.start_dot' op (C3) init must be}}
  %r = "rtile.start_dot"(%s, %s, %a) 
      : (!rtile.stage<64x64xf16>, !rtile.stage<64x64xf16>, !rtile.tile<64x64xf16>) -> !rtile.pending<64x64xf32>
  return
}

// -----
func.func @f(%s: !rtile.stage<64x64xf16>) {
  // expected-error @below {{'rtile.start_dot' op (C4) must be waited for once}}
  %p = rtile.start_dot %s, %s : !rtile.stage<64x64xf16>, !rtile.stage<64x64xf16>
      -> !rtile.pending<64x64xf32>
  return
}

// -----
rtile.kernel @k() {
  rtile.producer { rtile.for_work %item {} }
  // expected-error @below {{'rtile.consumers' op (C1) count must be from 1 to 3, got 4}}
  rtile.consumers 4 { rtile.for_work %item {} }
}

// -----
func.func @f(%v: !rtile.view<?x8xf16>, %i: i32, %r: !rtile.ring<2 of <64x64xf16>>) {
  %s = rtile.slice %v, 1 from %i to %i step %i : !rtile.view<?x8xf16> -> !rtile.view<?x?xf16>
  // expected-error @below {{'rtile.push' op (C4) cannot push from a slice}}
  rtile.push %s[%i, %i] to %r : !rtile.view<?x?xf16> -> !rtile.ring<2 of <64x64xf16>>
  return
}

// -----
func.func @f(%i: i32) {
  // expected-error @below {{'rtile.send' op (C1) needs one send in the producer}}
  rtile.send %i : i32
  return
}

// -----
func.func @f() {
  // expected-error @below {{'rtile.receive' op (C1) needs one send in the producer}}
  %i = rtile.receive : i32
  return
}

// -----
func.func @f(%from: !rtile.ring<2 of <64x64xi8>>, %to: !rtile.ring<2 of <64x64xf32>>) {
  // expected-error @below {{'rtile.relay' op (C1) cannot relay}}
  rtile.relay %from to %to as e4m3 : !rtile.ring<2 of <64x64xi8>> -> !rtile.ring<2 of <64x64xf32>>
  return
}

// -----
func.func @f(%from: !rtile.ring<2 of <64x64xi8>>, %to: !rtile.ring<2 of <64x64xf16>>) {
  // expected-error @below {{'rtile.relay' op (C1) cannot relay}}
  rtile.relay %from to %to as e2m1 : !rtile.ring<2 of <64x64xi8>> -> !rtile.ring<2 of <64x64xf16>>
  return
}

// -----
func.func @f(%from: !rtile.ring<2 of <64x64xi8>>, %to: !rtile.ring<2 of <64x32xf16>>) {
  // expected-error @below {{'rtile.relay' op (C1) cannot relay}}
  rtile.relay %from to %to as int8 : !rtile.ring<2 of <64x64xi8>> -> !rtile.ring<2 of <64x32xf16>>
  return
}

// -----
func.func @f(%from: !rtile.ring<2 of <128x64xf16>>, %to: !rtile.ring<2 of <128x64xf16>>) {
  // expected-error @below {{'rtile.relay' op (C1) cannot relay}}
  rtile.relay %from to %to : !rtile.ring<2 of <128x64xf16>> -> !rtile.ring<2 of <128x64xf16>>
  return
}

// -----
func.func @f(%from: !rtile.ring<2 of <64x64xi8>>, %to: !rtile.ring<2 of <64x64xi8>>) {
  // expected-error @below {{'rtile.relay' op (C1) cannot relay}}
  rtile.relay %from to %to : !rtile.ring<2 of <64x64xi8>> -> !rtile.ring<2 of <64x64xi8>>
  return
}

// -----
func.func @f(%from: !rtile.ring<2 of <128x64xi8>>) {
  // expected-error @below {{'rtile.relay' op (C1) cannot relay}}
  rtile.relay %from to %from : !rtile.ring<2 of <128x64xi8>> -> !rtile.ring<2 of <128x64xi8>>
  return
}
