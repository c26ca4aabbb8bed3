// Never edit this file, nor rebuild format-4.so, which is what --emit=shared --cpu-level=3 made of
// it. They stand for what users have stored.
!third = tensor<?x32xf32>
!whole = tensor<?x96xf32>

func.func @recoded(%a: tensor<?x32xf8E4M3FN>, %b: tensor<?x32xi8>, %c: tensor<?x16xui8>,
                   %scales: tensor<?x2xf8E8M0FNU>, %scale: f32) -> (!whole, tensor<?x96xf8E5M2>) {
  %x = raddle.quantized e4m3 %a scales(%scale : f32) : tensor<?x32xf8E4M3FN> -> !third
  %y = raddle.quantized int8 %b scales(%scale : f32) : tensor<?x32xi8> -> !third
  %z = raddle.quantized e2m1 %c scales(%scales : tensor<?x2xf8E8M0FNU>) block([1, 16])
      : tensor<?x16xui8> -> !third
  %joined = raddle.concat %x, %y, %z : !third, !third, !third -> !whole
  %values = raddle.dequantize %joined : !whole -> !whole
  %codes = raddle.quantize e5m2 %values scales(%scale : f32) : !whole -> tensor<?x96xf8E5M2>
  return %values, %codes : !whole, tensor<?x96xf8E5M2>
}
