// RUN: raddle-opt %s -split-input-file -verify-diagnostics

// expected-error @below {{an array must have 1 to 5 axes, got 6}}
func.func private @f(!rtile.view<1x1x1x1x1x1xf32>)

// -----
// expected-error @below {{an axis may have at most 536870912 elements}}
func.func private @f(!rtile.view<536870913xf32>)

// -----
// expected-error @below {{an array must hold f16, bf16, f32, f64, i32, i64, bytes or booleans}}
func.func private @f(!rtile.view<4xi16>)

// -----
// expected-error @below {{a tile must have two extents}}
func.func private @f(!rtile.tile<12x8xf32>)

// -----
// expected-error @below {{a tile must have two extents}}
func.func private @f(!rtile.tile<8x1032xf32>)

// -----
// expected-error @below {{a tile must have two extents}}
func.func private @f(!rtile.tile<?x8xf32>)

// -----
// expected-error @below {{a tile must hold f16, bf16, f32, f64, i32, i8 or i1}}
func.func private @f(!rtile.tile<8x8xi64>)

// -----
// What a byte means is for the op that reads it to say.
// expected-error @below {{a tile must hold f16, bf16, f32, f64, i32, i8 or i1}}
func.func private @f(!rtile.tile<8x8xf8E4M3FN>)

// -----
// expected-error @below {{a ring must have 1 to 8 stages, got 0}}
func.func private @f(!rtile.ring<0 of <8x8xf16>>)

// -----
// expected-error @below {{a ring must have 1 to 8 stages, got 9}}
func.func private @f() attributes {s = #rtile.schedule<stages = 9>}

// -----
func.func private @legal(!rtile.view<1x1x1x0x536870912xi64>, !rtile.tile<1x1024xi32>)

// -----
// expected-error @below {{an array needs a stride from 0 to 2^48, or ?, for each axis, or each but the last}}
func.func private @f(!rtile.view<4x4xf32, strides = [4, 1, 1]>)

// -----
// expected-error @below {{a multiprocessor takes 1 to 4 resident blocks, got 5}}
func.func private @f() attributes {s = #rtile.schedule<resident = 5>}

// -----
// expected-error @below {{a ring must have 1 to 8 stages, got 9}}
func.func private @f() attributes {s = #rtile.schedule<ahead = 9>}
