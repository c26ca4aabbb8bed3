// RUN: raddle-opt %s -split-input-file -verify-diagnostics

func.func @f(%l: tensor<2x?x3x4xi32>) {
  // expected-error @below {{'raddle.mask.select' op (C1) indices must be}}
  %m = raddle.mask.select %l : tensor<2x?x3x4xi32>
  return
}

// -----
func.func @f(%l: tensor<2x1x3x4xi32>) {
  // expected-error @below {{'raddle.mask.select' op (C2) block must be at least 1, and n * block}}
  %m = raddle.mask.select %l block(262145) : tensor<2x1x3x4xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %l: tensor<2x1x2x4xi32>) {
  %m = raddle.mask.select %l : tensor<2x1x2x4xi32>
  // expected-error @below {{'raddle.attention' op (C26) select needs a list for each row of q}}
  %o = raddle.attention %q, %k, %k mask(%m)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x1x5x8xf16> -> tensor<2x4x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %l: tensor<2x2x3x4xi32>) {
  %m = raddle.mask.select %l : tensor<2x2x3x4xi32>
  // expected-error @below {{'raddle.attention' op (C26) select has lists for 2 heads}}
  %o = raddle.attention %q, %k, %k mask(%m)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x1x5x8xf16> -> tensor<2x4x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %l: tensor<2x1x3x4xi32>) {
  %m = raddle.mask.select %l : tensor<2x1x3x4xi32>
  // expected-error @below {{'raddle.attention' op (C26) the composed route cannot}}
  %o = raddle.attention %q, %k, %k mask(%m) route("composed")
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x1x5x8xf16> -> tensor<2x4x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %v: tensor<2x1x5x8xf16>) {
  // expected-error @below {{'raddle.attention' op (C27) shared needs an item with all of v}}
  %o = raddle.attention %q, %k, %v plan(#raddle.plan<rows = 64, keys = 64, shared = true>)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x1x5x8xf16> -> tensor<2x4x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %h: tensor<2x1x5x4xf16>) {
  %two = raddle.concat %h, %h : tensor<2x1x5x4xf16>, tensor<2x1x5x4xf16> -> tensor<2x1x5x8xf16>
  // expected-error @below {{'raddle.attention' op (C27) parts needs parts that start at multiples of 64}}
  %o = raddle.attention %q, %two, %k plan(#raddle.plan<rows = 64, keys = 64, parts = true>)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x1x5x8xf16> -> tensor<2x4x3x8xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>) {
  // expected-error @below {{'raddle.attention' op (C27) halves excludes a width}}
  %o = raddle.attention %q, %k, %k plan(#raddle.plan<rows = 64, keys = 64, turns = true, halves = true>)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x1x5x8xf16> -> tensor<2x4x3x8xf16>
  return
}

// -----
func.func @f(%h: tensor<2x1x5x4xf16>) {
  // expected-error @below {{'raddle.channels' op (C1) cannot take}}
  %v = raddle.channels %h : tensor<2x1x5x4xf16> -> tensor<2x1x5x8xf16>
  return
}

// -----
func.func @f(%k: tensor<2x1x5x8xf16>) {
  // expected-error @below {{'raddle.channels' op (C2) can only be the v of}}
  %v = raddle.channels %k : tensor<2x1x5x8xf16> -> tensor<2x1x5x4xf16>
  %x = raddle.dequantize %v : tensor<2x1x5x4xf16> -> tensor<2x1x5x4xf16>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x2x5x8xf16>, %w: tensor<2x4x3xf32>) {
  // expected-error @below {{'raddle.top_keys' op (C1) k must have one head}}
  %l = raddle.top_keys %q, %k, %w
      : tensor<2x4x3x8xf16>, tensor<2x2x5x8xf16>, tensor<2x4x3xf32> -> tensor<2x1x3x4xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %w: tensor<2x4x3xbf16>) {
  // expected-error @below {{'raddle.top_keys' op (C2) weights must hold}}
  %l = raddle.top_keys %q, %k, %w
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x4x3xbf16> -> tensor<2x1x3x4xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %w: tensor<2x4x3xf32>) {
  // expected-error @below {{'raddle.top_keys' op (C3) n must be static}}
  %l = raddle.top_keys %q, %k, %w
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x4x3xf32> -> tensor<2x1x3x?xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %w: tensor<2x4x3xf32>) {
  // expected-error @below {{'raddle.top_keys' op (C3) the result must be}}
  %l = raddle.top_keys %q, %k, %w
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x4x3xf32> -> tensor<2x4x3x4xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %w: tensor<2x4x3xf32>, %l0: tensor<2x4x3x4xi32>) {
  %m = raddle.mask.select %l0 : tensor<2x4x3x4xi32>
  // expected-error @below {{'raddle.top_keys' op (C4) all heads share a list}}
  %l = raddle.top_keys %q, %k, %w mask(%m)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x4x3xf32> -> tensor<2x1x3x4xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %w: tensor<2x4x3xf32>, %n: tensor<3xi32>) {
  // expected-error @below {{'raddle.top_keys' op (C5) kv_lengths must hold}}
  %l = raddle.top_keys %q, %k, %w kv_lengths(%n : tensor<3xi32>)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x4x3xf32> -> tensor<2x1x3x4xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %w: tensor<2x4x3xf32>) {
  // expected-error @below {{'raddle.top_keys' op (C6) max_scratch_bytes must be at least 1}}
  %l = raddle.top_keys %q, %k, %w max_scratch_bytes(0)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x4x3xf32> -> tensor<2x1x3x4xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %w: tensor<2x4x3xf32>) {
  // expected-error @below {{'raddle.top_keys' op (C7) a plan needs}}
  %l = raddle.top_keys %q, %k, %w plan(#raddle.ranking<keys = 64, heads = 8, depth = 8, fill = 1, fp8 = true>)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x4x3xf32> -> tensor<2x1x3x4xi32>
  return
}

// -----
func.func @f(%q: tensor<2x4x3x8xf16>, %k: tensor<2x1x5x8xf16>, %w: tensor<2x4x3xf32>) {
  // expected-error @below {{'raddle.top_keys' op (C7) a plan needs}}
  %l = raddle.top_keys %q, %k, %w plan(#raddle.ranking<keys = 64, heads = 8, depth = 8, fill = 1, resident = 5>)
      : tensor<2x4x3x8xf16>, tensor<2x1x5x8xf16>, tensor<2x4x3xf32> -> tensor<2x1x3x4xi32>
  return
}
