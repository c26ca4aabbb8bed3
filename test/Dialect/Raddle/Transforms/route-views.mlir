// RUN: raddle-opt %s -raddle-route=target=sm_90a | raddle-opt | FileCheck %s --check-prefixes=CHECK,SM90
// RUN: raddle-opt %s -raddle-route=target=sm_80 \
// RUN:   | FileCheck %s --check-prefixes=CHECK,SM80 --implicit-check-not=fp8
// RUN: raddle-opt %s -raddle-route | not grep fp8

!codes = tensor<?x2x?x128xui8>
!t = tensor<?x2x?x128xbf16>

// CHECK-LABEL: func.func @attention(
// SM80-COUNT-7: plan(#raddle.plan<rows = 64, keys = 64, depth = 128, width = 128>)
func.func @attention(%x: !t, %codes: !codes, %scale: f32, %tokens: tensor<?x2x?x1xf32>,
                     %blocks: tensor<?x2x?x4xf32>, %half: tensor<?x2x?x64xbf16>) {
  %e4m3 = raddle.quantized e4m3 %codes scales(%scale : f32) : !codes -> !t
  %int8 = raddle.quantized int8 %codes scales(%scale : f32) : !codes -> !t
  %by_token = raddle.quantized e4m3 %codes scales(%tokens : tensor<?x2x?x1xf32>) : !codes -> !t
  %by_block = raddle.quantized e4m3 %codes scales(%blocks : tensor<?x2x?x4xf32>)
      block([1, 1, 1, 32]) : !codes -> !t
  %joined = raddle.concat %half, %half : tensor<?x2x?x64xbf16>, tensor<?x2x?x64xbf16> -> !t

  // The dots take codes only if all three are E4M3.
  // SM90: plan(#raddle.plan<{{[^>]*}}keys = 128, {{[^>]*}}fp8 = true>) split({{.*}}fp8 = true>
  %a = raddle.attention %e4m3, %by_token, %e4m3 : !t, !t, !t -> !t
  // Else the codes of k and v come through rings of their own.
  // SM90-NEXT: plan(#raddle.plan<rows = 128, keys = 128, {{[^>]*}}ahead = {{[1-8]}}, guess = true>)
  %b = raddle.attention %x, %e4m3, %int8 : !t, !t, !t -> !t
  // A scale for each key takes registers.
  // SM90-NEXT: plan(#raddle.plan<rows = 128, keys = 64, {{[^>]*}}ahead = {{[1-8]}}>)
  %c = raddle.attention %x, %e4m3, %by_token : !t, !t, !t -> !t

  // What the consumers work out themselves has square tiles.
  // SM90-COUNT-4: plan(#raddle.plan<rows = 64, keys = 64, depth = 128, width = 128>)
  %d = raddle.attention %e4m3, %int8, %e4m3 : !t, !t, !t -> !t
  %e = raddle.attention %e4m3, %by_block, %e4m3 : !t, !t, !t -> !t
  %f = raddle.attention %x, %x, %by_block : !t, !t, !t -> !t
  %g = raddle.attention %x, %joined, %x : !t, !t, !t -> !t
  return
}

!x = tensor<4096x256xbf16>
!w = tensor<2x256x256xbf16>
!bytes = tensor<2x256x256xui8>
!i = tensor<3xi32>

// CHECK-LABEL: func.func @matmuls(
// SM80-COUNT-4: plan(#raddle.blocks<rows = 64, columns = 64, depth = 64, {{[^>]*}}swapped = true>)
func.func @matmuls(%x: !x, %rows: tensor<4096x256xui8>, %bytes: !bytes, %scale: f32,
                   %coarse: tensor<2x256x2xf32>, %fine: tensor<2x256x8xf32>,
                   %tiny: tensor<2x256x64xf32>, %nibbles: tensor<2x256x128xui8>,
                   %few: tensor<2x256xbf16>, %i: !i) {
  %x8 = raddle.quantized e4m3 %rows scales(%scale : f32) : tensor<4096x256xui8> -> !x
  %by_128 = raddle.quantized e4m3 %bytes scales(%coarse : tensor<2x256x2xf32>) block([1, 1, 128])
      : !bytes -> !w
  %by_32 = raddle.quantized e4m3 %bytes scales(%fine : tensor<2x256x8xf32>) block([1, 1, 32])
      : !bytes -> !w
  %by_4 = raddle.quantized e4m3 %bytes scales(%tiny : tensor<2x256x64xf32>) block([1, 1, 4])
      : !bytes -> !w
  %fp4 = raddle.quantized e2m1 %nibbles scales(%scale : f32) : tensor<2x256x128xui8> -> !w

  // SM90: plan(#raddle.blocks<{{[^>]*}}depth = 128, stages = {{.}}, fp8 = true>)
  %a = raddle.grouped_matmul %x8, %by_128, %i transposed : !x, !w, !i -> !x
  // Codes that are widened are the first operand, however many rows there are.
  // SM90-COUNT-2: plan(#raddle.blocks<{{[^>]*}}depth = 128, {{[^>]*}}swapped = true, slice = 64>)
  %b = raddle.grouped_matmul %x, %by_128, %i transposed : !x, !w, !i -> !x
  %c = raddle.grouped_matmul %x8, %by_32, %i transposed : !x, !w, !i -> !x
  // A run of 4 is too short for an unpack.
  // SM90-NEXT: plan(#raddle.blocks<rows = 64, columns = 64, depth = 64, {{[^>]*}}swapped = true>)
  %d = raddle.grouped_matmul %x, %by_4, %i transposed : !x, !w, !i -> !x
  // With few rows, a step takes 256 terms.
  // SM90-NEXT: plan(#raddle.blocks<rows = 8, {{[^>]*}}depth = 256, {{[^>]*}}resident = 2
  %e = raddle.grouped_matmul %few, %by_32, %i transposed
      : tensor<2x256xbf16>, !w, !i -> tensor<2x256xbf16>
  // SM90-NEXT: plan(#raddle.blocks<rows = 8, {{[^>]*}}depth = 256,
  %f = raddle.grouped_matmul %few, %fp4, %i transposed
      : tensor<2x256xbf16>, !w, !i -> tensor<2x256xbf16>
  return
}
