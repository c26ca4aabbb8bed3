// A mixture-of-experts layer, from the router's logits to its output: 8 experts, 2 for each token.
!x = tensor<?x256xbf16>
!logits = tensor<?x8xf32>
!w_in = tensor<8x256x384xbf16>
!w_out = tensor<8x192x256xbf16>
!weights = tensor<?x2xf32>
!ids = tensor<?x2xi32>
!offsets = tensor<9xi32>
!index = tensor<?xi32>
!places = tensor<2x?xi32>

func.func @layer(%x: !x {raddle.name = "x"}, %logits: !logits {raddle.name = "logits"},
                 %w_in: !w_in {raddle.name = "w_in"}, %w_out: !w_out {raddle.name = "w_out"})
    -> (!x {raddle.name = "out"}) {
  %weights, %ids = raddle.moe_route %logits normalize : !logits -> !weights, !ids
  %offsets, %tokens, %choices, %places = raddle.moe_sort %ids
      : !ids -> !offsets, !index, !index, !places

  // These three become one launch, which stores only %hidden.
  %rows = raddle.moe_dispatch %x, %tokens : !x, !index -> !x
  %both = raddle.grouped_matmul %rows, %w_in, %offsets : !x, !w_in, !offsets -> tensor<?x384xbf16>
  %reglu = raddle.activation {
  ^bb0(%gate: f32, %up: f32):
    %zero = arith.constant 0.0 : f32
    %open = arith.maxnumf %gate, %zero : f32
    %y = arith.mulf %open, %up : f32
    raddle.yield %y : f32
  }
  %hidden = raddle.moe_activate %both, %reglu gate first : tensor<?x384xbf16> -> tensor<?x192xbf16>

  %each = raddle.grouped_matmul %hidden, %w_out, %offsets : tensor<?x192xbf16>, !w_out, !offsets -> !x
  %out = raddle.moe_combine %each, %places weights(%weights : !weights) : !x, !places -> !x
  return %out : !x
}
