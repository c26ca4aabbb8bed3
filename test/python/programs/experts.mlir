// A layer of 700 tokens that returns every step, so that none can be fused.
!x = tensor<700x72xbf16>
!weights = tensor<700x2xf32>
!ids = tensor<700x2xi32>
!offsets = tensor<6xi32>
!index = tensor<1400xi32>
!places = tensor<2x700xi32>
!rows = tensor<1400x72xbf16>
!w = tensor<5x72x144xbf16>
!product = tensor<1400x144xbf16>

func.func @steps(%x: !x, %weights: !weights, %ids: !ids, %w: !w)
    -> (!offsets, !index, !index, !places, !rows, !product, !rows, !rows, !x) {
  %offsets, %tokens, %choices, %places = raddle.moe_sort %ids
      : !ids -> !offsets, !index, !index, !places
  %rows = raddle.moe_dispatch %x, %tokens weigh(%weights, %choices : !weights, !index)
      : !x, !index -> !rows
  %product = raddle.grouped_matmul %rows, %w, %offsets : !rows, !w, !offsets -> !product
  %f = raddle.activation {
  ^bb0(%gate: f32, %up: f32):
    %bent = math.tanh %gate : f32
    %y = arith.addf %bent, %up : f32
    raddle.yield %y : f32
  }
  %halves = raddle.moe_activate %product, %f gate second : !product -> !rows
  %pairs = raddle.moe_activate %product, %f gate interleaved : !product -> !rows
  %out = raddle.moe_combine %halves, %places : !rows, !places -> !x
  return %offsets, %tokens, %choices, %places, %rows, %product, %halves, %pairs, %out
      : !offsets, !index, !index, !places, !rows, !product, !rows, !rows, !x
}
