// RUN: raddle-opt %s -split-input-file -verify-diagnostics

!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l, %y: tensor<2x2x9x32xf16>) {
  // expected-error @below {{'raddle.attention_grad' op (C1) d_out must be}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %y wrt(["q"])
      : !t, !t, !t, !t, !l, tensor<2x2x9x32xf16> -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l, %y: tensor<2x2x9xf16>) {
  // expected-error @below {{'raddle.attention_grad' op (C2) d_lse must be}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["q"]) d_lse(%y : tensor<2x2x9xf16>)
      : !t, !t, !t, !t, !l, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l) {
  // expected-error @below {{'raddle.attention_grad' op (C3) wrt must name one or more}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x 
      : !t, !t, !t, !t, !l, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l) {
  // expected-error @below {{'raddle.attention_grad' op (C3) wrt can name q, k, v, and a bias or sinks that are given, each once, but has 'bias'}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["bias"])
      : !t, !t, !t, !t, !l, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l) {
  // expected-error @below {{'raddle.attention_grad' op (C3) wrt can name q, k, v, and a bias or sinks that are given, each once, but has 'k'}}
  %d:2 = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["k", "k"])
      : !t, !t, !t, !t, !l, !t -> !t, !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l) {
  // expected-error @below {{'raddle.attention_grad' op (C4) needs a result for each name}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["q", "k"])
      : !t, !t, !t, !t, !l, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l) {
  // expected-error @below {{'raddle.attention_grad' op (C4) the gradient of v must be}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["v"])
      : !t, !t, !t, !t, !l, !t -> !l
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l, %p: f32) {
  // expected-error @below {{'raddle.attention_grad' op (C5) dropout must be}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["q"]) dropout(%p : f32)
      : !t, !t, !t, !t, !l, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l) {
  // expected-error @below {{'raddle.attention_grad' op (C6) max_scratch_bytes must be at least 1}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["q"]) max_scratch_bytes(0)
      : !t, !t, !t, !t, !l, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l) {
  // expected-error @below {{'raddle.attention_grad' op (C7) a sweep has}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["q"]) plan(#raddle.sweeps<
      by_keys = <own = 64, met = 8>, by_queries = <own = 64, met = 64>, by_pairs = <own = 64, met = 64>>)
      : !t, !t, !t, !t, !l, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l) {
  // expected-error @below {{'raddle.attention_grad' op (C7) a sweep has}}
  %d = raddle.attention_grad %x, %x, %x, %x, %lse, %x wrt(["q"]) plan(#raddle.sweeps<
      by_keys = <own = 64, met = 64, apart = true, fused = true>, by_queries = <own = 64, met = 64>,
      by_pairs = <own = 64, met = 64>>)
      : !t, !t, !t, !t, !l, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l, %p: f32, %seed: tensor<1xi32>) {
  // expected-error @below {{'raddle.attention' op (C30) dropout must be}}
  %out = raddle.attention %x, %x, %x dropout(%p, %seed : f32, tensor<1xi32>) : !t, !t, !t -> !t
  return
}

// -----
!t = tensor<2x2x9x64xf16>
!l = tensor<2x2x9xf32>
func.func @f(%x: !t, %lse: !l, %p: f32, %seed: tensor<1xi64>) {
  // expected-error @below {{'raddle.attention' op (C30) dropout depends}}
  %out = raddle.attention %x, %x, %x invariant dropout(%p, %seed : f32, tensor<1xi64>)
      : !t, !t, !t -> !t
  return
}
