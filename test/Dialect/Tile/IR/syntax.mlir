// RUN: raddle-opt %s | raddle-opt | FileCheck %s
// RUN: raddle-opt %s -mlir-print-op-generic | raddle-opt | FileCheck %s

!bytes = !rtile.tile<128x64xi8>
!numbers = !rtile.tile<128x8xf16>
!codes = !rtile.ring<2 of <128x64xi8>>
!values = !rtile.ring<1 of <128x64xf16>>

// CHECK-LABEL: @codes
// CHECK: %[[WIDE:.*]] = rtile.unpack e5m2 %arg0 : !rtile.tile<128x64xi8> -> !rtile.tile<128x64xf32>
// CHECK: rtile.pack int8 %[[WIDE]] : !rtile.tile<128x64xf32> -> !rtile.tile<128x64xi8>
// CHECK: rtile.unpack uint4 %arg0 zeros(%arg1 : !rtile.tile<128x8xf16>) run 16 :
// CHECK: rtile.unpack e2m1 %arg0 scales(%arg1 : !rtile.tile<128x8xf16>) run 32 :
// CHECK: %[[BYTE:.*]] = rtile.read %arg2[%arg3] : !rtile.view<?xi8>
// CHECK: rtile.write %[[BYTE]], %arg2[%[[BYTE]]] : !rtile.view<?xi8>
func.func @codes(%codes: !bytes, %numbers: !numbers, %view: !rtile.view<?xi8>, %i: i32) {
  %wide = rtile.unpack e5m2 %codes : !bytes -> !rtile.tile<128x64xf32>
  %packed = rtile.pack int8 %wide : !rtile.tile<128x64xf32> -> !bytes
  %a = rtile.unpack uint4 %codes zeros(%numbers : !numbers) run 16 : !bytes -> !rtile.tile<128x128xf16>
  %b = rtile.unpack e2m1 %codes scales(%numbers : !numbers) run 32 : !bytes -> !rtile.tile<128x128xf16>
  %byte = rtile.read %view[%i] : !rtile.view<?xi8>
  rtile.write %byte, %view[%byte] : !rtile.view<?xi8>
  return
}

// CHECK-LABEL: @rings
// CHECK: rtile.relay %arg0 to %arg1 : !rtile.ring<2 of <128x64xi8>> -> !rtile.ring<2 of <128x64xi8>>
// CHECK: rtile.relay %arg0 to %arg2 as e4m3 : {{.*}} -> !rtile.ring<1 of <128x64xf16>>
// CHECK: rtile.stash %arg3 to %arg2 : !rtile.ring<1 of <128x64xf16>>
func.func @rings(%codes: !codes, %turned: !codes, %values: !values, %tile: !rtile.tile<128x64xf16>) {
  rtile.relay %codes to %turned : !codes -> !codes
  rtile.relay %codes to %values as e4m3 : !codes -> !values
  rtile.stash %tile to %values : !values
  return
}
