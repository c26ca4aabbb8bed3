// RUN: raddle-opt %s -split-input-file -verify-diagnostics

// expected-error @below {{'rtile.kernel' op (C1) arguments must be views}}
rtile.kernel @k(%x: f16) {
  rtile.for_work %item {}
}

// -----
// expected-error @below {{'rtile.kernel' op (C2) needs one rtile.for_work}}
rtile.kernel @k() {
  rtile.for_work %item {}
  rtile.for_work %item {}
}

// -----
// expected-error @below {{'rtile.kernel' op (C2) needs one rtile.for_work around all its work, but has a misplaced 'rtile.splat'}}
rtile.kernel @k(%x: f32) {
  // expected-note @below {{it is here}}
  %t = rtile.splat %x : !rtile.tile<64x64xf32>
  rtile.for_work %item {}
}

// -----
// expected-error @below {{'rtile.kernel' op (C3) cannot hold 'math.sin'}}
rtile.kernel @k(%x: f32) {
  // expected-note @below {{it is here}}
  %y = math.sin %x : f32
  rtile.for_work %item {}
}

// -----
// expected-error @below {{'rtile.kernel' op (C3) cannot hold 'rtile.multiprocessors'}}
rtile.kernel @k() {
  // expected-note @below {{it is here}}
  %n = rtile.multiprocessors
  rtile.for_work %item {}
}

// -----
// expected-error @below {{'rtile.kernel' op (C4) takes scalars of}}
rtile.kernel @k(%x: f32) {
  // expected-note @below {{it is here}}
  %y = arith.extf %x : f32 to f128
  rtile.for_work %item {}
}

// -----
func.func @f() {
  // expected-error @below {{'rtile.for_work' op (C1) body must take one i32}}
  "rtile.for_work"() ({ ^bb0(%item: i64): }) : () -> ()
  return
}

// -----
func.func @f(%n: i32, %x: f32) {
  // expected-error @below {{'rtile.stream' op (C1) initial, carried, yielded}}
  %r = rtile.stream %i to %n carry (%c = %x) -> (f32) { rtile.yield %i : i32 }
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32) {
  // expected-error @below {{'rtile.dim' op (C1)}}
  %n = rtile.dim %v, 2 : !rtile.view<?x?xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32) {
  // expected-error @below {{'rtile.read' op (C1) needs 2 indices, got 1}}
  %x = rtile.read %v[%i] : !rtile.view<?x?xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32) {
  // expected-error @below {{'rtile.load' op (C1) needs 2 indices, got 3}}
  %t = rtile.load %v[%i, %i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32) {
  // expected-error @below {{'rtile.load' op (C2) the tile holds}}
  %t = rtile.load %v[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf32>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32) {
  // expected-error @below {{'rtile.load' op (C3) cannot place}}
  %t = rtile.load %v[%i, %i] column : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32, %t: !rtile.tile<64x64xf16>) {
  // expected-error @below {{'rtile.store' op (C1) needs 2 indices, got 1}}
  rtile.store %t, %v[%i] : !rtile.tile<64x64xf16> -> !rtile.view<?x?xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32, %t: !rtile.tile<64x64xf32>) {
  // expected-error @below {{'rtile.store' op (C2) the tile holds}}
  rtile.store %t, %v[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?xf16>, %i: i32, %t: !rtile.tile<64x64xf16>) {
  // expected-error @below {{'rtile.store' op (C3) cannot place}}
  rtile.store %t, %v[%i] : !rtile.tile<64x64xf16> -> !rtile.view<?xf16>
  return
}

// -----
func.func @f(%i: i32) {
  // expected-error @below {{'rtile.iota' op (C1) result must be one row or one column}}
  %t = rtile.iota %i : !rtile.tile<8x8xi32>
  return
}

// -----
func.func @f(%t: !rtile.tile<64x64xf32>) {
  // expected-error @below {{'rtile.map' op (C1) cannot broadcast}}
  %r = rtile.map (%x = %t) : (!rtile.tile<64x64xf32>) -> !rtile.tile<64x1xf32> {
    rtile.yield %x : f32
  }
  return
}

// -----
func.func @f(%t: !rtile.tile<64x64xf32>) {
  // expected-error @below {{'rtile.map' op (C2) body must take}}
  %r = rtile.map (%x = %t) : (!rtile.tile<64x64xf32>) -> !rtile.tile<64x64xf16> {
    rtile.yield %x : f32
  }
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32, %t: !rtile.tile<64x64xf32>) {
  // expected-error @below {{'rtile.map' op (C3) body cannot hold 'rtile.iota'}}
  %r = rtile.map (%x = %t) : (!rtile.tile<64x64xf32>) -> !rtile.tile<64x64xf32> {
    %n = rtile.iota %i : !rtile.tile<1x8xi32>
    rtile.yield %x : f32
  }
  return
}

// -----
func.func @f(%t: !rtile.tile<64x64xf16>) {
  // expected-error @below {{'rtile.convert' op (C1) cannot convert}}
  %r = rtile.convert %t : !rtile.tile<64x64xf16> -> !rtile.tile<64x64xbf16>
  return
}

// -----
func.func @f(%t: !rtile.tile<64x64xf16>) {
  // expected-error @below {{'rtile.reduce' op (C1) needs tiles of f32}}
  %r = rtile.reduce sum %t : !rtile.tile<64x64xf16> -> !rtile.tile<64x1xf32>
  return
}

// -----
func.func @f(%t: !rtile.tile<64x64xf32>) {
  // expected-error @below {{'rtile.reduce' op (C2) cannot reduce 64 columns to 16}}
  %r = rtile.reduce sum %t : !rtile.tile<64x64xf32> -> !rtile.tile<64x16xf32>
  return
}

// -----
func.func @f(%t: !rtile.tile<64x64xf32>) {
  // expected-error @below {{'rtile.reduce' op (C3) init must be}}
  %r = "rtile.reduce"(%t, %t) {combiner = #rtile<combiner sum>}
      : (!rtile.tile<64x64xf32>, !rtile.tile<64x64xf32>) -> !rtile.tile<64x1xf32>
  return
}

// -----
!t = !rtile.tile<64x64xf32>
func.func @f(%t: !t, %m: !rtile.tile<128x8xf32>) {
  // expected-error @below {{'rtile.revise' op (C1) body must yield the results, which have the rows}}
  %r = rtile.revise (%t : !t) if %m : !rtile.tile<128x8xf32> exceeds 1.0 {
    rtile.yield %t : !t
  }
  return
}

// -----
!t = !rtile.tile<64x64xf32>
func.func @f(%t: !t) {
  // expected-error @below {{'rtile.revise' op (C2) body cannot hold 'rtile.dot'}}
  %r = rtile.revise (%t : !t) if %t : !t exceeds 1.0 {
    %d = rtile.dot %t, %t : !t, !t -> !t
    rtile.yield %d : !t
  }
  return
}

// -----
func.func @f(%a: !rtile.tile<64x64xf16>, %b: !rtile.tile<64x64xf32>) {
  // expected-error @below {{'rtile.dot' op (C1) needs operands of one float type}}
  %r = rtile.dot %a, %b : !rtile.tile<64x64xf16>, !rtile.tile<64x64xf32> -> !rtile.tile<64x64xf32>
  return
}

// -----
func.func @f(%a: !rtile.tile<64x64xf16>, %b: !rtile.tile<64x32xf16>) {
  // expected-error @below {{'rtile.dot' op (C2) cannot multiply}}
  %r = rtile.dot %a, %b transposed
      : !rtile.tile<64x64xf16>, !rtile.tile<64x32xf16> -> !rtile.tile<64x32xf32>
  return
}

// -----
func.func @f(%a: !rtile.tile<64x64xf16>) {
  // expected-error @below {{'rtile.dot' op (C3) init must be}}
  %r = "rtile.dot"(%a, %a, %a) 
      : (!rtile.tile<64x64xf16>, !rtile.tile<64x64xf16>, !rtile.tile<64x64xf16>) -> !rtile.tile<64x64xf32>
  return
}

// -----
// expected-error @below {{'rtile.kernel' op (C3) cannot hold 'arith.truncf'}}
rtile.kernel @k(%x: f32) {
  // expected-note @below {{it is here}}
  %y = arith.truncf %x upward : f32 to f16
  rtile.for_work %item {}
}

// -----
func.func @f(%v: !rtile.view<?x?x8xf16>, %i: i32) {
  // expected-error @below {{'rtile.rows' op (C1) cannot choose a matrix}}
  %m = rtile.rows %v[%i, %i] from %i to %i : !rtile.view<?x?x8xf16> -> !rtile.view<?x8xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?x8xf16>, %i: i32) {
  // expected-error @below {{'rtile.rows' op (C2) result must be}}
  %m = rtile.rows %v[%i] from %i to %i : !rtile.view<?x?x8xf16> -> !rtile.view<4x8xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?x8xf16>, %i: i32) {
  // expected-error @below {{'rtile.rows' op (C3) fold must be from 1}}
  %m = rtile.rows %v[%i] from %i to %i fold 0 : !rtile.view<?x?x8xf16> -> !rtile.view<?x8xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?x8xf16>, %i: i32, %t: !rtile.view<?x?xi32>) {
  // expected-error @below {{'rtile.rows' op (C4) pages need a static size}}
  %m = rtile.rows %v[%i] from %i to %i pages(%t : !rtile.view<?x?xi32>)
      : !rtile.view<?x?x8xf16> -> !rtile.view<?x8xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?x8xf16>, %i: i32) {
  // expected-error @below {{'rtile.load' op (C4) cannot transpose}}
  %t = rtile.load %v[%i, %i, %i] transposed : !rtile.view<?x?x8xf16> -> !rtile.tile<8x1xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x8xf16>, %i: i32) {
  // expected-error @below {{'rtile.slice' op (C1)}}
  %s = rtile.slice %v, 2 from %i to %i step %i : !rtile.view<?x8xf16> -> !rtile.view<?x?xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x8xf16>, %i: i32) {
  // expected-error @below {{'rtile.slice' op (C2) result must be}}
  %s = rtile.slice %v, 1 from %i to %i step %i : !rtile.view<?x8xf16> -> !rtile.view<?x8xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<2x?x8xf16>, %i: i32) {
  %r = rtile.rows %v[%i] from %i to %i : !rtile.view<2x?x8xf16> -> !rtile.view<?x8xf16>
  // expected-error @below {{'rtile.slice' op (C3) cannot slice}}
  %s = rtile.slice %r, 1 from %i to %i step %i : !rtile.view<?x8xf16> -> !rtile.view<?x?xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?xi32>, %i: i32) {
  // expected-error @below {{'rtile.write' op (C1) needs 1 indices}}
  rtile.write %i, %v[%i, %i] : !rtile.view<?xi32>
  return
}

// -----
func.func @f(%v: !rtile.view<?x8xf16>) {
  // expected-error @below {{'rtile.for_work' op (C2) a queue must be}}
  rtile.for_work %item queue(%v : !rtile.view<?x8xf16>) {}
  return
}

// -----
func.func @f(%n: i32) {
  // expected-error @below {{'rtile.scan' op (C1) body must take}}
  %r = rtile.scan %i to %n -> (i64) { rtile.yield %i : i32 }
  return
}

// -----
func.func @f(%n: i32) {
  // expected-error @below {{'rtile.scan' op (C2) body cannot hold 'rtile.iota'}}
  rtile.scan %i to %n { %t = rtile.iota %i : !rtile.tile<1x8xi32> }
  return
}

// -----

func.func @f(%t: !rtile.tile<8x1xf32>, %v: !rtile.view<?x?xf32>, %i: i32) {
  // expected-error @below {{'rtile.store' op (C4) cannot transpose}}
  rtile.store %t, %v[%i, %i] transposed : !rtile.tile<8x1xf32> -> !rtile.view<?x?xf32>
  return
}

// -----
func.func @f(%t: !rtile.tile<8x24xf32>) {
  // expected-error @below {{'rtile.unzip' op (C1) cannot unzip}}
  %even, %odd = rtile.unzip %t : !rtile.tile<8x24xf32> -> !rtile.tile<8x8xf32>
  return
}

// -----
func.func @f(%t: !rtile.tile<8x24xf32>) {
  // expected-error @below {{'rtile.stack' op (C1) cannot stack}}
  %both = rtile.stack %t, %t : !rtile.tile<8x24xf32> -> !rtile.tile<24x24xf32>
  return
}

// -----
func.func @f(%t: !rtile.tile<16x24xf16>) {
  // expected-error @below {{'rtile.unstack' op (C1) cannot unstack}}
  %first, %second = rtile.unstack %t : !rtile.tile<16x24xf16> -> !rtile.tile<8x24xf16>
  return
}

// -----
func.func @f(%v: !rtile.view<?x1x8xf32>, %i: i32) {
  // expected-error @below {{'rtile.rows' op (C4) only a table can have gaps}}
  %r = rtile.rows %v[%i] from %i to %i gaps : !rtile.view<?x1x8xf32> -> !rtile.view<?x8xf32>
  return
}

// -----
func.func @f(%t: !rtile.tile<8x8xf64>) {
  // expected-error @below {{'rtile.dot' op (C1) needs operands of one float type}}
  %r = rtile.dot %t, %t : !rtile.tile<8x8xf64>, !rtile.tile<8x8xf64> -> !rtile.tile<8x8xf32>
  return
}

// -----
func.func @f(%v: !rtile.view<?x?xf16>, %i: i32) {
  // expected-error @below {{'rtile.load' op (C5) a tile that comes ahead needs 8 rows and columns}}
  %t = rtile.load %v[%i, %i] ahead : !rtile.view<?x?xf16> -> !rtile.tile<1x8xf16>
  return
}

// -----
func.func @f(%t: !rtile.tile<8x8xi1>, %v: !rtile.view<?x?xi1>, %i: i32) {
  // expected-error @below {{'rtile.store' op (C2) cannot store a tile of i1}}
  rtile.store %t, %v[%i, %i] : !rtile.tile<8x8xi1> -> !rtile.view<?x?xi1>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>) {
  // expected-error @below {{'rtile.unpack' op (C1) cannot unpack}}
  %r = rtile.unpack e2m1 %codes : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi32>) {
  // expected-error @below {{'rtile.unpack' op (C1) cannot unpack}}
  %r = rtile.unpack e4m3 %codes : !rtile.tile<64x64xi32> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>) {
  // expected-error @below {{'rtile.unpack' op (C1) cannot unpack}}
  %r = rtile.unpack int8 %codes : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xi32>
  return
}

// -----
func.func @f(%codes: !rtile.tile<1x64xi8>) {
  // expected-error @below {{'rtile.unpack' op (C1) cannot unpack}}
  %r = rtile.unpack e4m3 %codes : !rtile.tile<1x64xi8> -> !rtile.tile<1x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>, %s: !rtile.tile<64x1xbf16>) {
  // expected-error @below {{'rtile.unpack' op (C2) scales hold f32 or the result's type, and uint4 alone has zeros}}
  %r = rtile.unpack e4m3 %codes scales(%s : !rtile.tile<64x1xbf16>)
      : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x32xi8>) {
  // expected-error @below {{'rtile.unpack' op (C2) scales hold f32 or the result's type, and uint4 alone has zeros}}
  %r = rtile.unpack uint4 %codes : !rtile.tile<64x32xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x32xi8>, %z: !rtile.tile<64x1xf32>) {
  // expected-error @below {{'rtile.unpack' op (C2) scales hold f32 or the result's type, and uint4 alone has zeros}}
  %r = rtile.unpack uint4 %codes zeros(%z : !rtile.tile<64x1xf32>)
      : !rtile.tile<64x32xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>, %z: !rtile.tile<64x1xf16>) {
  // expected-error @below {{'rtile.unpack' op (C2) scales hold f32 or the result's type, and uint4 alone has zeros}}
  %r = rtile.unpack int8 %codes zeros(%z : !rtile.tile<64x1xf16>)
      : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>, %s: !rtile.tile<1x1xf32>) {
  // expected-error @below {{'rtile.unpack' op (C3) '!rtile.tile<1x1xf32>' must have a row for each}}
  %r = rtile.unpack e4m3 %codes scales(%s : !rtile.tile<1x1xf32>)
      : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>, %s: !rtile.tile<64x8xf32>) {
  // expected-error @below {{'rtile.unpack' op (C3) '!rtile.tile<64x8xf32>' must have a row for each}}
  %r = rtile.unpack e4m3 %codes scales(%s : !rtile.tile<64x8xf32>)
      : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>, %s: !rtile.tile<64x8xf32>) {
  // expected-error @below {{'rtile.unpack' op (C3) '!rtile.tile<64x8xf32>' must have a row for each}}
  %r = rtile.unpack e4m3 %codes scales(%s : !rtile.tile<64x8xf32>) run 12
      : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>, %z: !rtile.tile<64x8xf16>) {
  // expected-error @below {{'rtile.unpack' op (C3) '!rtile.tile<64x8xf16>' must have a row for each}}
  %r = rtile.unpack uint4 %codes zeros(%z : !rtile.tile<64x8xf16>) run 8
      : !rtile.tile<64x64xi8> -> !rtile.tile<64x128xf16>
  return
}

// -----
func.func @f(%x: !rtile.tile<8x8xf32>) {
  // expected-error @below {{'rtile.pack' op (C1) cannot pack}}
  %r = rtile.pack e2m1 %x : !rtile.tile<8x8xf32> -> !rtile.tile<8x8xi8>
  return
}

// -----
func.func @f(%x: !rtile.tile<8x8xf16>) {
  // expected-error @below {{'rtile.pack' op (C1) cannot pack}}
  %r = rtile.pack e4m3 %x : !rtile.tile<8x8xf16> -> !rtile.tile<8x8xi8>
  return
}

// -----
func.func @f(%x: !rtile.tile<8x8xf32>) {
  // expected-error @below {{'rtile.pack' op (C1) cannot pack}}
  %r = rtile.pack int8 %x : !rtile.tile<8x8xf32> -> !rtile.tile<8x8xi32>
  return
}

// -----
func.func @f(%x: !rtile.tile<8x8xf32>) {
  // expected-error @below {{'rtile.pack' op (C1) cannot pack}}
  %r = rtile.pack e5m2 %x : !rtile.tile<8x8xf32> -> !rtile.tile<8x16xi8>
  return
}

// -----
func.func @f(%a: !rtile.tile<8x8xi8>, %b: !rtile.tile<8x8xf16>) {
  // expected-error @below {{'rtile.dot' op (C1) needs operands of one float type, or bytes}}
  %r = rtile.dot %a, %b : !rtile.tile<8x8xi8>, !rtile.tile<8x8xf16> -> !rtile.tile<8x8xf32>
  return
}

// -----
func.func @f(%a: !rtile.tile<8x8xi8>) {
  // expected-error @below {{'rtile.dot' op (C1) needs operands of one float type, or bytes, and a result of f32}}
  %r = rtile.dot %a, %a : !rtile.tile<8x8xi8>, !rtile.tile<8x8xi8> -> !rtile.tile<8x8xi32>
  return
}

// -----
!ring = !rtile.ring<2 of <128x64xi8>>
func.func @f(%n: i32, %from: !ring, %to: !ring) {
  // expected-error @below {{'rtile.scan' op (C2) body cannot hold 'rtile.relay'}}
  rtile.scan %i to %n { rtile.relay %from to %to : !ring -> !ring }
  return
}

// -----
!ring = !rtile.ring<2 of <128x64xi8>>
// expected-error @below {{'rtile.kernel' op (C2) needs one rtile.for_work around all its work, but has a misplaced 'rtile.relay'}}
rtile.kernel @k() {
  %from = rtile.ring : !ring
  %to = rtile.ring : !ring
  // expected-note @below {{it is here}}
  rtile.relay %from to %to : !ring -> !ring
  rtile.for_work %item {}
}

// -----
func.func @f(%codes: !rtile.tile<64x128xi8>) {
  // expected-error @below {{'rtile.unpack' op (C1) cannot unpack}}
  %r = rtile.unpack e4m3 %codes from 96 : !rtile.tile<64x128xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x128xi8>) {
  // expected-error @below {{'rtile.unpack' op (C1) cannot unpack}}
  %r = rtile.unpack e4m3 %codes from 16 : !rtile.tile<64x128xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
rtile.kernel @k() {
  rtile.for_work %i {
    // expected-error @below {{'rtile.local' op (C1) must have one static axis}}
    %a = rtile.local : !rtile.view<?xi32>
  }
}

// -----
rtile.kernel @k() {
  rtile.for_work %i {
    // expected-error @below {{'rtile.local' op (C2) cannot be used by 'rtile.write' there}}
    %a = rtile.local : !rtile.view<8xi32>
    rtile.write %i, %a[%i] : !rtile.view<8xi32>
  }
}

// -----
rtile.kernel @k(%a: !rtile.view<8xi32>) {
  rtile.for_work %i {
    // expected-error @below {{'rtile.update' op (C1) needs an rtile.local}}
    rtile.update add %i, %a[%i] : !rtile.view<8xi32>
  }
}

// -----
rtile.kernel @k() {
  rtile.for_work %i {
    // expected-error @below {{'rtile.lead' op (C1) body must yield the results}}
    %t = rtile.lead -> (!rtile.tile<64x1xi32>) {
      %r = rtile.iota %i : !rtile.tile<64x1xi32>
      rtile.yield %r : !rtile.tile<64x1xi32>
    }
  }
}

// -----
rtile.kernel @k(%a: !rtile.view<8xi32>, %x: f32) {
  rtile.for_work %i {
    // expected-error @below {{'rtile.lead' op (C2) body cannot hold 'rtile.write'}}
    %t = rtile.lead -> (!rtile.tile<64x1xf32>) {
      rtile.write %i, %a[%i] : !rtile.view<8xi32>
      %r = rtile.splat %x : !rtile.tile<64x1xf32>
      rtile.yield %r : !rtile.tile<64x1xf32>
    }
  }
}

// -----
rtile.kernel @k() {
  rtile.for_work %i {
    %half = rtile.half
    %x = arith.sitofp %half : i32 to f32
    // expected-error @below {{'rtile.lead' op (C2) body cannot depend on the half}}
    %t = rtile.lead -> (!rtile.tile<64x1xf32>) {
      %r = rtile.splat %x : !rtile.tile<64x1xf32>
      rtile.yield %r : !rtile.tile<64x1xf32>
    }
  }
}

// -----
func.func @f(%t: !rtile.tile<64x128xf16>) {
  // expected-error @below {{'rtile.columns' op (C1) cannot take}}
  %c = rtile.columns %t from 8 halved : !rtile.tile<64x128xf16> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%t: !rtile.tile<64x128xf16>) {
  // expected-error @below {{'rtile.columns' op (C2) can only be a factor of a dot}}
  %c = rtile.columns %t from 0 : !rtile.tile<64x128xf16> -> !rtile.tile<64x64xf16>
  %w = rtile.convert %c : !rtile.tile<64x64xf16> -> !rtile.tile<64x64xf32>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>) {
  // expected-error @below {{'rtile.unpack' op (C4) dealt needs}}
  %r = rtile.unpack e4m3 %codes dealt : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>) {
  // expected-error @below {{'rtile.unpack' op (C4) dealt needs}}
  %r = rtile.unpack e2m1 %codes from 32 dealt : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x16xi8>) {
  // expected-error @below {{'rtile.unpack' op (C4) dealt needs}}
  %r = rtile.unpack e2m1 %codes dealt : !rtile.tile<64x16xi8> -> !rtile.tile<64x32xf16>
  return
}

// -----
func.func @f(%codes: !rtile.tile<64x64xi8>, %s: !rtile.tile<64x8xf32>) {
  // expected-error @below {{'rtile.unpack' op (C4) dealt needs}}
  %r = rtile.unpack e2m1 %codes scales(%s : !rtile.tile<64x8xf32>) run 16 dealt
      : !rtile.tile<64x64xi8> -> !rtile.tile<64x128xf16>
  return
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xi8>) {
  rtile.for_work %i {
    // expected-error @below {{'rtile.prefetch' op (C1) needs 2 indices, got 1}}
    rtile.prefetch %in[%i] rows 8 : !rtile.view<?x?xi8>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xi8>) {
  rtile.for_work %i {
    // expected-error @below {{'rtile.prefetch' op (C2) needs 1 to 1024 rows}}
    rtile.prefetch %in[%i, %i] rows 1025 : !rtile.view<?x?xi8>
  }
}

// -----
rtile.kernel @k(%counts: !rtile.view<?xf32>) {
  rtile.for_work %i {
    // expected-error @below {{'rtile.signal' op (C1) needs an argument with one axis of i32}}
    rtile.signal %i, %counts[%i] : !rtile.view<?xf32>
  }
}

// -----
rtile.kernel @k(%counts: !rtile.view<?x?xi32>) {
  rtile.for_work %i {
    // expected-error @below {{'rtile.await' op (C1) needs an argument with one axis of i32}}
    rtile.await %i, %counts[%i] : !rtile.view<?x?xi32>
  }
}

// -----
func.func @f(%x: !rtile.tile<8x64xf32>) {
  // expected-error @below {{'rtile.row' op (C1) cannot take row 8}}
  %r = rtile.row %x, 8 : !rtile.tile<8x64xf32> -> !rtile.tile<1x64xf32>
  return
}

// -----
rtile.kernel @k(%sums: !rtile.view<?x64xf32>, %x: f32) {
  rtile.for_work %i {
    %t = rtile.splat %x : !rtile.tile<64x64xf32>
    // expected-error @below {{'rtile.accumulate' op (C1) needs a tile of f32}}
    rtile.accumulate %t to %sums[%i] : !rtile.tile<64x64xf32> -> !rtile.view<?x64xf32>
  }
}

// -----
rtile.kernel @k(%sums: !rtile.view<?x4096xf32>, %counts: !rtile.view<?xi32>, %x: f32) {
  rtile.for_work %i {
    %t = rtile.splat %x : !rtile.tile<64x64xf32>
    // expected-error @below {{'rtile.accumulate' op (C2) a turn needs counts}}
    rtile.accumulate %t to %sums[%i] turn %i of %counts : !rtile.view<?xi32>
        : !rtile.tile<64x64xf32> -> !rtile.view<?x4096xf32>
  }
}

// -----
rtile.kernel @k(%sums: !rtile.view<?x4096xf32>) {
  rtile.for_work %i {
    // expected-error @below {{'rtile.collect' op (C1) needs a tile of f32}}
    %t = rtile.collect %sums[%i] : !rtile.view<?x4096xf32> -> !rtile.tile<64x64xf16>
  }
}
