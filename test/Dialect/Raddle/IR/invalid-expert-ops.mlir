// RUN: raddle-opt %s -split-input-file -verify-diagnostics

func.func @f(%logits: tensor<?x?xf16>) {
  // expected-error @below {{'raddle.moe_route' op (C1) logits must have two axes}}
  %r:2 = raddle.moe_route %logits
      : tensor<?x?xf16> -> tensor<?x2xf32>, tensor<?x2xi32>
  return
}

// -----
func.func @f(%logits: tensor<?x65537xf16>) {
  // expected-error @below {{'raddle.moe_route' op (C1) logits has 65537 experts}}
  %r:2 = raddle.moe_route %logits
      : tensor<?x65537xf16> -> tensor<?x2xf32>, tensor<?x2xi32>
  return
}

// -----
func.func @f(%logits: tensor<?x8xf16>) {
  // expected-error @below {{'raddle.moe_route' op (C2) top_k must be static}}
  %r:2 = raddle.moe_route %logits
      : tensor<?x8xf16> -> tensor<?x9xf32>, tensor<?x9xi32>
  return
}

// -----
func.func @f(%logits: tensor<?x8xf16>) {
  // expected-error @below {{'raddle.moe_route' op (C2) result 1 must be}}
  %r:2 = raddle.moe_route %logits
      : tensor<?x8xf16> -> tensor<?x2xf32>, tensor<?x2xi64>
  return
}

// -----
func.func @f(%logits: tensor<?x8xf16>, %b: tensor<7xf32>) {
  // expected-error @below {{'raddle.moe_route' op (C3) choice_bias must hold}}
  %r:2 = raddle.moe_route %logits bias(%b : tensor<7xf32>)
      : tensor<?x8xf16> -> tensor<?x2xf32>, tensor<?x2xi32>
  return
}

// -----
func.func @f(%logits: tensor<?x8xf16>) {
  // expected-error @below {{'raddle.moe_route' op (C4) the number of groups}}
  %r:2 = raddle.moe_route %logits groups(3, 1)
      : tensor<?x8xf16> -> tensor<?x2xf32>, tensor<?x2xi32>
  return
}

// -----
func.func @f(%logits: tensor<?x8xf16>) {
  // expected-error @below {{'raddle.moe_route' op (C4) cannot choose 2 experts from 1 of 8}}
  %r:2 = raddle.moe_route %logits groups(8, 1)
      : tensor<?x8xf16> -> tensor<?x2xf32>, tensor<?x2xi32>
  return
}

// -----
func.func @f(%ids: tensor<?x257xi32>) {
  // expected-error @below {{'raddle.moe_sort' op (C1) ids must have}}
  %r:4 = raddle.moe_sort %ids
      : tensor<?x257xi32> -> tensor<9xi32>, tensor<?xi32>, tensor<?xi32>, tensor<2x?xi32>
  return
}

// -----
func.func @f(%ids: tensor<?x2xi32>) {
  // expected-error @below {{'raddle.moe_sort' op (C2) offsets must hold}}
  %r:4 = raddle.moe_sort %ids
      : tensor<?x2xi32> -> tensor<?xi32>, tensor<?xi32>, tensor<?xi32>, tensor<2x?xi32>
  return
}

// -----
func.func @f(%ids: tensor<3x2xi32>) {
  // expected-error @below {{'raddle.moe_sort' op (C2) result 1 must be}}
  %r:4 = raddle.moe_sort %ids
      : tensor<3x2xi32> -> tensor<9xi32>, tensor<5xi32>, tensor<6xi32>, tensor<2x3xi32>
  return
}

// -----
func.func @f(%x: tensor<?x8xi32>, %tokens: tensor<?xi32>) {
  // expected-error @below {{'raddle.moe_dispatch' op (C1) x must have}}
  %r = raddle.moe_dispatch %x, %tokens
      : tensor<?x8xi32>, tensor<?xi32> -> tensor<?x8xi32>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %tokens: tensor<?xi64>) {
  // expected-error @below {{'raddle.moe_dispatch' op (C2) the rows need}}
  %r = raddle.moe_dispatch %x, %tokens
      : tensor<?x8xf16>, tensor<?xi64> -> tensor<?x8xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %tokens: tensor<?xi32>) {
  // expected-error @below {{'raddle.moe_dispatch' op (C3) weigh must be}}
  %r = raddle.moe_dispatch %x, %tokens weigh(%x : tensor<?x8xf16>)
      : tensor<?x8xf16>, tensor<?xi32> -> tensor<?x8xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %tokens: tensor<?xi32>) {
  // expected-error @below {{'raddle.moe_dispatch' op (C4) result 0 must be}}
  %r = raddle.moe_dispatch %x, %tokens
      : tensor<?x8xf16>, tensor<?xi32> -> tensor<4x8xf16>
  return
}

// -----
func.func @f() {
  // expected-error @below {{'raddle.activation' op (C1) its region must take one or two floats}}
  %f = raddle.activation {
  ^bb0(%a0: f32, %a1: f64):
    raddle.yield %a0 : f32
  }
  return
}

// -----
func.func @f() {
  // expected-error @below {{'raddle.activation' op (C2) its region cannot hold this 'arith.constant'}}
  %f = raddle.activation {
  ^bb0(%a0: f64):
    %one = arith.constant 1.0 : f32
    raddle.yield %a0 : f64
  }
  return
}

// -----
func.func @f(%x: tensor<8xf16>) {
  %f = raddle.activation {
  ^bb0(%a0: f32):
    raddle.yield %a0 : f32
  }
  // expected-error @below {{'raddle.moe_activate' op (C1) x must have}}
  %r = raddle.moe_activate %x, %f
      : tensor<8xf16> -> tensor<8xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>) {
  %f = raddle.activation {
  ^bb0(%a0: f32):
    raddle.yield %a0 : f32
  }
  // expected-error @below {{'raddle.moe_activate' op (C2) needs a raddle.activation of two f32}}
  %r = raddle.moe_activate %x, %f gate first
      : tensor<?x8xf16> -> tensor<?x4xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf64>) {
  %f = raddle.activation {
  ^bb0(%a0: f32):
    raddle.yield %a0 : f32
  }
  // expected-error @below {{'raddle.moe_activate' op (C2) needs a raddle.activation of one f64}}
  %r = raddle.moe_activate %x, %f
      : tensor<?x8xf64> -> tensor<?x8xf64>
  return
}

// -----
func.func @f(%x: tensor<?x7xf16>) {
  %f = raddle.activation {
  ^bb0(%a0: f32, %a1: f32):
    raddle.yield %a0 : f32
  }
  // expected-error @below {{'raddle.moe_activate' op (C3) a gate needs an even}}
  %r = raddle.moe_activate %x, %f gate first
      : tensor<?x7xf16> -> tensor<?x3xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>) {
  %f = raddle.activation {
  ^bb0(%a0: f32):
    raddle.yield %a0 : f32
  }
  // expected-error @below {{'raddle.moe_activate' op (C3) result 0 must be}}
  %r = raddle.moe_activate %x, %f
      : tensor<?x8xf16> -> tensor<?x4xf16>
  return
}

// -----
func.func @f(%x: tensor<?x?xf16>, %w: tensor<2x8x6xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C1) x must have}}
  %r = raddle.grouped_matmul %x, %w, %offsets
      : tensor<?x?xf16>, tensor<2x8x6xf16>, tensor<3xi32> -> tensor<?x6xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %w: tensor<2x8x6xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C2) w must be a static [E,N,K] with the K and the type of x, 'tensor<?x8xf16>', got 'tensor<2x8x6xf16>'}}
  %r = raddle.grouped_matmul %x, %w, %offsets transposed
      : tensor<?x8xf16>, tensor<2x8x6xf16>, tensor<3xi32> -> tensor<?x6xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %w: tensor<65537x8x6xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C2) w has 65537 experts}}
  %r = raddle.grouped_matmul %x, %w, %offsets
      : tensor<?x8xf16>, tensor<65537x8x6xf16>, tensor<3xi32> -> tensor<?x6xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %w: tensor<2x8x6xf16>, %offsets: tensor<2xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C3) offsets must hold}}
  %r = raddle.grouped_matmul %x, %w, %offsets
      : tensor<?x8xf16>, tensor<2x8x6xf16>, tensor<2xi32> -> tensor<?x6xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %w: tensor<2x8x6xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C4) bias must be}}
  %r = raddle.grouped_matmul %x, %w, %offsets bias(%x : tensor<?x8xf16>)
      : tensor<?x8xf16>, tensor<2x8x6xf16>, tensor<3xi32> -> tensor<?x6xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %w: tensor<2x8x6xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C5) the rows need}}
  %r = raddle.grouped_matmul %x, %w, %offsets weigh(%x, %offsets : tensor<?x8xf16>, tensor<3xi32>)
      : tensor<?x8xf16>, tensor<2x8x6xf16>, tensor<3xi32> -> tensor<?x6xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %w: tensor<2x8x6xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C6) needs a raddle.activation}}
  %r = raddle.grouped_matmul %x, %w, %offsets gate first
      : tensor<?x8xf16>, tensor<2x8x6xf16>, tensor<3xi32> -> tensor<?x6xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %w: tensor<2x8x6xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C7) result 0 must be}}
  %r = raddle.grouped_matmul %x, %w, %offsets
      : tensor<?x8xf16>, tensor<2x8x6xf16>, tensor<3xi32> -> tensor<?x8xf16>
  return
}

// -----
func.func @f(%x: tensor<?x8xf16>, %w: tensor<2x8x6xf16>, %offsets: tensor<3xi32>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C8) few needs a plan}}
  %r = raddle.grouped_matmul %x, %w, %offsets few([#raddle.blocks<rows = 8, columns = 16, depth = 8>])
      : tensor<?x8xf16>, tensor<2x8x6xf16>, tensor<3xi32> -> tensor<?x6xf16>
  return
}

// -----
func.func @f(%a: tensor<?x256xui8>, %b: tensor<1x256x16xui8>, %s: f32, %t: tensor<1x2x1xf32>) {
  %x = raddle.quantized e4m3 %a scales(%s : f32) : tensor<?x256xui8> -> tensor<?x256xf16>
  %w = raddle.quantized e4m3 %b scales(%t : tensor<1x2x1xf32>) block([1, 128, 1])
      : tensor<1x256x16xui8> -> tensor<1x256x16xf16>
  // expected-error @below {{'raddle.grouped_matmul' op (C8) fp8 needs a depth of 128, and x and w of E4M3}}
  %r = raddle.grouped_matmul %x, %w plan(#raddle.blocks<rows = 8, columns = 16, depth = 64, fp8 = true>)
      : tensor<?x256xf16>, tensor<1x256x16xf16> -> tensor<?x16xf16>
  return
}

// -----
func.func @f(%a: tensor<?x256xui8>, %b: tensor<1x256x16xui8>, %s: f32, %t: tensor<1x4x1xf32>) {
  %x = raddle.quantized e4m3 %a scales(%s : f32) : tensor<?x256xui8> -> tensor<?x256xf16>
  %w = raddle.quantized e4m3 %b scales(%t : tensor<1x4x1xf32>) block([1, 64, 1])
      : tensor<1x256x16xui8> -> tensor<1x256x16xf16>
  // expected-error @below {{'raddle.grouped_matmul' op (C8) fp8 needs a depth of 128, and x and w of E4M3}}
  %r = raddle.grouped_matmul %x, %w plan(#raddle.blocks<rows = 8, columns = 16, depth = 128, fp8 = true>)
      : tensor<?x256xf16>, tensor<1x256x16xf16> -> tensor<?x16xf16>
  return
}

// -----
func.func @f(%b: tensor<1x256x16xui8>, %t: tensor<1x2x1xf32>, %x: tensor<?x256xf16>) {
  %w = raddle.quantized e4m3 %b scales(%t : tensor<1x2x1xf32>) block([1, 128, 1])
      : tensor<1x256x16xui8> -> tensor<1x256x16xf16>
  // expected-error @below {{'raddle.grouped_matmul' op (C8) fp8 needs a depth of 128, and x and w of E4M3}}
  %r = raddle.grouped_matmul %x, %w plan(#raddle.blocks<rows = 8, columns = 16, depth = 128, fp8 = true>)
      : tensor<?x256xf16>, tensor<1x256x16xf16> -> tensor<?x16xf16>
  return
}

// -----
func.func @f(%rows: tensor<?xf16>, %places: tensor<2x?xi32>) {
  // expected-error @below {{'raddle.moe_combine' op (C1) rows must have}}
  %r = raddle.moe_combine %rows, %places
      : tensor<?xf16>, tensor<2x?xi32> -> tensor<?xf16>
  return
}

// -----
func.func @f(%rows: tensor<?x8xf16>, %places: tensor<?x?xi32>) {
  // expected-error @below {{'raddle.moe_combine' op (C2) places must have}}
  %r = raddle.moe_combine %rows, %places
      : tensor<?x8xf16>, tensor<?x?xi32> -> tensor<?x8xf16>
  return
}

// -----
func.func @f(%rows: tensor<?x8xf16>, %places: tensor<2x?xi32>) {
  // expected-error @below {{'raddle.moe_combine' op (C3) weights must hold}}
  %r = raddle.moe_combine %rows, %places weights(%rows : tensor<?x8xf16>)
      : tensor<?x8xf16>, tensor<2x?xi32> -> tensor<?x8xf16>
  return
}

// -----
func.func @f(%rows: tensor<?x8xf16>, %places: tensor<2x?xi32>) {
  // expected-error @below {{'raddle.moe_combine' op (C4) result 0 must be}}
  %r = raddle.moe_combine %rows, %places
      : tensor<?x8xf16>, tensor<2x?xi32> -> tensor<?x8xf32>
  return
}

// -----
// expected-error @below {{blocks need rows and a depth}}
func.func private @f() attributes {p = #raddle.blocks<rows = 8, columns = 8, depth = 8>}

// -----
// expected-error @below {{blocks need 1 to 8 stages}}
func.func private @f() attributes {p = #raddle.blocks<rows = 8, columns = 16, depth = 8, stages = 9>}

// -----
// expected-error @below {{blocks need a slice that is a multiple of 32 and divides their depth, got 96}}
func.func private @f() attributes {p = #raddle.blocks<rows = 8, columns = 16, depth = 128, slice = 96>}

// -----
// expected-error @below {{dealt blocks need a slice, or else a depth, that is a multiple of 64}}
func.func private @f() attributes {p = #raddle.blocks<rows = 8, columns = 16, depth = 128, slice = 32, dealt = true>}

// -----
func.func @f(%w: tensor<1x256x16xf16>, %x: tensor<?x256xf16>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C8) dealt needs weights of four bits}}
  %r = raddle.grouped_matmul %x, %w plan(#raddle.blocks<rows = 8, columns = 16, depth = 128, dealt = true>)
      : tensor<?x256xf16>, tensor<1x256x16xf16> -> tensor<?x16xf16>
  return
}

// -----
// expected-error @below {{a multiprocessor takes 1 to 4 resident blocks, got 5}}
func.func private @f() attributes {p = #raddle.blocks<rows = 8, columns = 16, depth = 128, resident = 5>}

// -----
func.func @f(%w: tensor<1x256x16xf16>, %x: tensor<?x256xf16>) {
  // expected-error @below {{'raddle.grouped_matmul' op (C8) a slice excludes fp8, and needs quantised weights}}
  %r = raddle.grouped_matmul %x, %w plan(#raddle.blocks<rows = 8, columns = 16, depth = 128, slice = 64>)
      : tensor<?x256xf16>, tensor<1x256x16xf16> -> tensor<?x16xf16>
  return
}

// -----
func.func @f(%x: tensor<3x8xf32>) {
  // expected-error @below {{'raddle.moe_route' op (C4) ranking groups by their best expert needs groups}}
  %w, %i = raddle.moe_route %x by_best : tensor<3x8xf32> -> tensor<3x2xf32>, tensor<3x2xi32>
  return
}
