// A whole decoder layer on ragged tokens and a paged cache: two norms, the projections, rope,
// append, attention, a mixture of 8 experts and both residuals. decoder.c runs it.
!x = tensor<?x256xbf16>
!wide = tensor<?x256xf32>
!sums = tensor<?xf32>
!gain = tensor<256xbf16>
!square = tensor<256x256xbf16>
!narrow = tensor<256x128xbf16>
!kv = tensor<?x128xbf16>
!queries = tensor<?x4x64xbf16>
!new = tensor<?x2x64xbf16>
!pool = !raddle.cache<?x2x16x64xbf16, nhd>
!angles = tensor<?x32xf32>
!indices = tensor<?xi32>
!table = tensor<?x?xi32>
!router = tensor<256x8xbf16>
!logits = tensor<?x8xf32>
!w_in = tensor<8x256x384xbf16>
!w_out = tensor<8x192x256xbf16>
!weights = tensor<?x2xf32>
!ids = tensor<?x2xi32>
!groups = tensor<9xi32>
!places = tensor<2x?xi32>

#each = affine_map<(t, c) -> (t, c)>
#token = affine_map<(t, c) -> (t)>
#channel = affine_map<(t, c) -> (c)>
#scale = {indexing_maps = [#each, #token, #channel, #each], iterator_types = ["parallel", "parallel"]}

func.func @layer(
    %x: !x {raddle.name = "x"}, %gain1: !gain {raddle.name = "gain1"},
    %wq: !square {raddle.name = "wq"}, %wk: !narrow {raddle.name = "wk"},
    %wv: !narrow {raddle.name = "wv"}, %wo: !square {raddle.name = "wo"},
    %gain2: !gain {raddle.name = "gain2"}, %router: !router {raddle.name = "router"},
    %w_in: !w_in {raddle.name = "w_in"}, %w_out: !w_out {raddle.name = "w_out"},
    %k_cache: !pool {raddle.name = "k_cache"}, %v_cache: !pool {raddle.name = "v_cache"},
    %cos: !angles {raddle.name = "cos"}, %sin: !angles {raddle.name = "sin"},
    %positions: !indices {raddle.name = "positions"}, %slots: !indices {raddle.name = "slots"},
    %offsets: !indices {raddle.name = "q_offsets"}, %lengths: !indices {raddle.name = "kv_lengths"},
    %table: !table {raddle.name = "page_table"})
    -> (!x {raddle.name = "out"}) {
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %none = arith.constant 0.0 : bf16
  %one = arith.constant 1.0 : f32
  %width = arith.constant 256.0 : f32
  %epsilon = arith.constant 1.0e-6 : f32
  %n = tensor.dim %x, %first : !x
  %e_x = tensor.empty(%n) : !x
  %e_kv = tensor.empty(%n) : !kv
  %e_sums = tensor.empty(%n) : !sums
  %e_logits = tensor.empty(%n) : !logits
  %z_x = linalg.fill ins(%none : bf16) outs(%e_x : !x) -> !x
  %z_kv = linalg.fill ins(%none : bf16) outs(%e_kv : !kv) -> !kv
  %z_sums = linalg.fill ins(%zero : f32) outs(%e_sums : !sums) -> !sums
  %z_logits = linalg.fill ins(%zero : f32) outs(%e_logits : !logits) -> !logits

  // The first norm. Its casts and squares join the ops that use them.
  %x32 = arith.extf %x : !x to !wide
  %xx = arith.mulf %x32, %x32 : !wide
  %sum1 = linalg.reduce { arith.addf } ins(%xx : !wide) outs(%z_sums : !sums) dimensions = [1]
  %a = linalg.generic #scale ins(%x, %sum1, %gain1 : !x, !sums, !gain) outs(%e_x : !x) {
  ^bb0(%value: bf16, %sum: f32, %gain: bf16, %unused: bf16):
    %mean = arith.divf %sum, %width : f32
    %padded = arith.addf %mean, %epsilon : f32
    %inverse = math.rsqrt %padded : f32
    %value32 = arith.extf %value : bf16 to f32
    %unit32 = arith.mulf %value32, %inverse : f32
    %unit = arith.truncf %unit32 : f32 to bf16
    %scaled = arith.mulf %unit, %gain : bf16
    linalg.yield %scaled : bf16
  } -> !x

  %flat_q = linalg.matmul ins(%a, %wq : !x, !square) outs(%z_x : !x) -> !x
  %flat_k = linalg.matmul ins(%a, %wk : !x, !narrow) outs(%z_kv : !kv) -> !kv
  %flat_v = linalg.matmul ins(%a, %wv : !x, !narrow) outs(%z_kv : !kv) -> !kv
  %q = tensor.expand_shape %flat_q [[0], [1, 2]] output_shape [%n, 4, 64] : !x into !queries
  %k = tensor.expand_shape %flat_k [[0], [1, 2]] output_shape [%n, 2, 64] : !kv into !new
  %v = tensor.expand_shape %flat_v [[0], [1, 2]] output_shape [%n, 2, 64] : !kv into !new
  %rq = raddle.rope %q, %cos, %sin, %positions : !queries, !angles, !angles, !indices -> !queries
  %rk = raddle.rope %k, %cos, %sin, %positions : !new, !angles, !angles, !indices -> !new
  raddle.append_kv %k_cache, %rk values(%v_cache, %v : !pool, !new) slots(%slots : !indices)
      : !pool, !new
  %causal = raddle.mask.causal
  %heads = raddle.attention %rq, %k_cache, %v_cache mask(%causal) q_offsets(%offsets : !indices)
      kv_lengths(%lengths : !indices) page_table(%table : !table) : !queries, !pool, !pool -> !queries
  %joined = tensor.collapse_shape %heads [[0], [1, 2]] : !queries into !x
  %h = linalg.matmul ins(%joined, %wo : !x, !square) outs(%x : !x) -> !x

  // The second norm.
  %h32 = arith.extf %h : !x to !wide
  %hh = arith.mulf %h32, %h32 : !wide
  %sum2 = linalg.reduce { arith.addf } ins(%hh : !wide) outs(%z_sums : !sums) dimensions = [1]
  %m = linalg.generic #scale ins(%h, %sum2, %gain2 : !x, !sums, !gain) outs(%e_x : !x) {
  ^bb0(%value: bf16, %sum: f32, %gain: bf16, %unused: bf16):
    %mean = arith.divf %sum, %width : f32
    %padded = arith.addf %mean, %epsilon : f32
    %inverse = math.rsqrt %padded : f32
    %value32 = arith.extf %value : bf16 to f32
    %unit32 = arith.mulf %value32, %inverse : f32
    %unit = arith.truncf %unit32 : f32 to bf16
    %scaled = arith.mulf %unit, %gain : bf16
    linalg.yield %scaled : bf16
  } -> !x

  %logits = linalg.matmul ins(%m, %router : !x, !router) outs(%z_logits : !logits) -> !logits
  %weights, %ids = raddle.moe_route %logits normalize : !logits -> !weights, !ids
  %groups, %tokens, %choices, %places = raddle.moe_sort %ids
      : !ids -> !groups, !indices, !indices, !places
  %rows = raddle.moe_dispatch %m, %tokens : !x, !indices -> !x
  %both = raddle.grouped_matmul %rows, %w_in, %groups : !x, !w_in, !groups -> tensor<?x384xbf16>
  %swiglu = raddle.activation {
  ^bb0(%gate: f32, %up: f32):
    %negated = arith.negf %gate : f32
    %power = math.exp %negated : f32
    %divisor = arith.addf %power, %one : f32
    %open = arith.divf %gate, %divisor : f32
    %y = arith.mulf %open, %up : f32
    raddle.yield %y : f32
  }
  %hidden = raddle.moe_activate %both, %swiglu gate first : tensor<?x384xbf16> -> tensor<?x192xbf16>
  %each = raddle.grouped_matmul %hidden, %w_out, %groups : tensor<?x192xbf16>, !w_out, !groups -> !x
  %mixed = raddle.moe_combine %each, %places weights(%weights : !weights) : !x, !places -> !x
  %out = arith.addf %h, %mixed : !x
  return %out : !x
}
