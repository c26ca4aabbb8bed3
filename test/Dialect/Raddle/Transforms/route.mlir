// RUN: raddle-opt %s -raddle-route=target=sm_90a -split-input-file -verify-diagnostics | FileCheck %s
// RUN: raddle-opt %s -raddle-route -split-input-file | FileCheck %s --check-prefix=CPU
// RUN: not raddle-opt %s -raddle-route=target=tpu -split-input-file 2>&1 | FileCheck %s --check-prefix=BAD
// BAD: target 'tpu' is not supported; expected cpu or sm_90a

!t = tensor<?x2x?x128xbf16>

// Only masked work is claimed, and a plan that is there stays.
// CHECK: plan(#raddle.plan<rows = 128, keys = 128, prefetch = true, overlap = true, hold = true>)
// CHECK-SAME: split(#raddle.split<plan = <rows = 64, {{.*}}>, queries = 64, fill = 132>)
// CHECK: plan(#raddle.plan<rows = 128, {{.*}}, claim = true>)
// CHECK: plan(#raddle.plan<rows = 64, keys = 16>)
// CPU-COUNT-2: plan(#raddle.plan<rows = 64, keys = 64, stages = 1>)
// CPU: plan(#raddle.plan<rows = 64, keys = 16>)
func.func @f(%x: !t) -> !t {
  %causal = raddle.mask.causal
  %a = raddle.attention %x, %x, %x : !t, !t, !t -> !t
  %b = raddle.attention %a, %x, %x mask(%causal) : !t, !t, !t -> !t
  %c = raddle.attention %b, %x, %x plan(#raddle.plan<rows = 64, keys = 16>) : !t, !t, !t -> !t
  return %c : !t
}

// -----
!q = tensor<?x8x1x64xf16>
!k = tensor<?x2x?x64xf16>

// A static length, or a forced route, leaves one case.
// CHECK: raddle.attention %{{[a-z0-9]*}}, %{{[a-z0-9]*}}, %{{[a-z0-9]*}} split(
// CHECK: route("tiled") plan(#raddle.plan<{{[^>]*}}>) :
func.func @f(%q: !q, %k: !k) -> !q {
  %a = raddle.attention %q, %k, %k : !q, !k, !k -> !q
  %b = raddle.attention %a, %k, %k route("tiled") : !q, !k, !k -> !q
  return %b : !q
}

// -----
!t = tensor<?x2x?x128xf32>
func.func @f(%x: !t) -> !t {
  // expected-error @below {{q holds f32, but attention on sm_90a takes f16 or bf16}}
  %a = raddle.attention %x, %x, %x : !t, !t, !t -> !t
  return %a : !t
}

// -----
!t = tensor<?x2x?x257xf16>
func.func @f(%x: !t) -> !t {
  // expected-error @below {{q has head dim 257, but attention on sm_90a takes at most 256}}
  %a = raddle.attention %x, %x, %x : !t, !t, !t -> !t
  return %a : !t
}
