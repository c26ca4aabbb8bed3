// Causal attention with 8 query heads for 2 KV heads, as a front end would spell it in upstream
// ops. It is raised to one raddle.attention, which reads k and v in place and stores no scores.
!q = tensor<1x8x?x64xf32>
!kv = tensor<1x2x?x64xf32>
!repeated = tensor<1x2x4x?x64xf32>
!flat = tensor<8x?x64xf32>
!turned = tensor<8x64x?xf32>
!scores = tensor<8x?x?xf32>
#each = affine_map<(h, i, j) -> (h, i, j)>

func.func @attend(%q: !q, %k: !kv, %v: !kv) -> !q {
  %two = arith.constant 2 : index
  %zero = arith.constant 0.0 : f32
  %scale = arith.constant 0.125 : f32
  %hidden = arith.constant 0xFF800000 : f32
  %lq = tensor.dim %q, %two : !q
  %lk = tensor.dim %k, %two : !kv

  %room = tensor.empty(%lk) : !repeated
  %all_k = linalg.broadcast ins(%k : !kv) outs(%room : !repeated) dimensions = [2]
  %all_v = linalg.broadcast ins(%v : !kv) outs(%room : !repeated) dimensions = [2]
  %flat_q = tensor.collapse_shape %q [[0, 1], [2], [3]] : !q into !flat
  %flat_k = tensor.collapse_shape %all_k [[0, 1, 2], [3], [4]] : !repeated into !flat
  %flat_v = tensor.collapse_shape %all_v [[0, 1, 2], [3], [4]] : !repeated into !flat
  %e_turned = tensor.empty(%lk) : !turned
  %turned = linalg.transpose ins(%flat_k : !flat) outs(%e_turned : !turned) permutation = [0, 2, 1]

  %e_scores = tensor.empty(%lq, %lk) : !scores
  %z_scores = linalg.fill ins(%zero : f32) outs(%e_scores : !scores) -> !scores
  %products = linalg.batch_matmul ins(%flat_q, %turned : !flat, !turned) outs(%z_scores : !scores) -> !scores
  %scores = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%products : !scores) outs(%e_scores : !scores) {
  ^bb0(%product: f32, %unused: f32):
    %i = linalg.index 1 : index
    %j = linalg.index 2 : index
    %seen = arith.cmpi sle, %j, %i : index
    %scaled = arith.mulf %product, %scale : f32
    %score = arith.select %seen, %scaled, %hidden : f32
    linalg.yield %score : f32
  } -> !scores
  %weights = linalg.softmax dimension(2) ins(%scores : !scores) outs(%e_scores : !scores) -> !scores

  %e_out = tensor.empty(%lq) : !flat
  %z_out = linalg.fill ins(%zero : f32) outs(%e_out : !flat) -> !flat
  %mean = linalg.batch_matmul ins(%weights, %flat_v : !scores, !flat) outs(%z_out : !flat) -> !flat
  %out = tensor.expand_shape %mean [[0, 1], [2], [3]] output_shape [1, 8, %lq, 64] : !flat into !q
  return %out : !q
}
