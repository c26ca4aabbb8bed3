// A token is written to a cache of codes, attends to it, and meets weights of four bits.
!codes = !raddle.cache<?x1x?x64xf8E4M3FN, bnsh>
!scales = !raddle.cache<?x1x?x1xf32, bnsh>
!cache = !raddle.cache<?x1x?x64xf16, bnsh>
!token = tensor<?x1x1x64xf16>
!nibbles = tensor<1x64x64xui8>
!groups = tensor<1x64x4xui8>
!rows = tensor<8x128xf16>

func.func @attend(%x: !token, %codes: !codes, %scales: !scales, %start: i64) -> !token {
  %cache = raddle.quantized e4m3 %codes scales(%scales : !scales) block([1, 1, 1, 64])
      scaling absmax : !codes -> !cache
  raddle.append_kv %cache, %x starts(%start : i64) : !cache, !token
  %out = raddle.attention %x, %cache, %cache route("tiled") : !token, !cache, !cache -> !token
  return %out : !token
}

func.func @project(%x: tensor<8x64xf16>, %w: !nibbles, %groups: !groups, %factor: f32)
    -> tensor<8x64xf16> {
  %codes, %scales = raddle.quantize int8 %x block([1, 32]) scaling pow2
      : tensor<8x64xf16> -> tensor<8x64xi8>, tensor<8x2xf32>
  %rounded = raddle.quantized int8 %codes scales(%scales : tensor<8x2xf32>) block([1, 32])
      : tensor<8x64xi8> -> tensor<8x64xf16>
  %joined = raddle.concat %x, %rounded axis(1) : tensor<8x64xf16>, tensor<8x64xf16> -> !rows
  %rows = raddle.dequantize %joined : !rows -> !rows
  %weights = raddle.quantized uint4 %w scales(%factor : f32) zeros(%groups : !groups)
      block([1, 1, 32]) packed(2) : !nibbles -> tensor<1x64x128xf16>
  %out = raddle.grouped_matmul %rows, %weights transposed
      : !rows, tensor<1x64x128xf16> -> tensor<8x64xf16>
  return %out : tensor<8x64xf16>
}
