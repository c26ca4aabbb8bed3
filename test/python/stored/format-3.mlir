// Never edit this file, nor rebuild format-3.so, which is what --emit=shared --cpu-level=3 made of
// it. They stand for what users have stored.
!t = tensor<?x2x?x8xf64>

func.func @doubled(%x: !t {raddle.strided}, %scale: f64) -> !t {
  %mean = raddle.attention %x, %x, %x scale(%scale) route("composed") max_scratch_bytes(4096)
      : !t, !t, !t -> !t
  %out = arith.addf %mean, %mean : !t
  return %out : !t
}
