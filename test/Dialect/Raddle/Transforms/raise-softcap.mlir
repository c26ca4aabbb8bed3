// RUN: raddle-opt %s -raddle-raise-softcap -cse | FileCheck %s

!x = tensor<?x2x?x64xf16>

// CHECK-LABEL: @whole
// CHECK-NEXT: %[[CAP:.*]] = arith.constant 5.000000e+01 : f32
// CHECK-NEXT: raddle.attention {{.*}} softcap(%[[CAP]]) :
func.func @whole(%x: !x) -> !x {
  %score = raddle.score {
  ^bb0(%s: f32, %b: i64, %h: i64, %p: i64, %j: i64):
    %cap = arith.constant 50.0 : f32
    %small = arith.divf %s, %cap : f32
    %bent = math.tanh %small : f32
    %capped = arith.mulf %cap, %bent : f32
    raddle.yield %capped : f32
  }
  %out = raddle.attention %x, %x, %x score(%score) : !x, !x, !x -> !x
  return %out : !x
}

// CHECK-LABEL: @by_a_reciprocal_and_with_more
// CHECK-NOT: tanh
// CHECK: ^bb0(%[[S:[^:]*]]: f32
// CHECK-NOT: tanh
// CHECK: arith.negf %[[S]]
// CHECK: raddle.attention {{.*}} softcap({{.*}}) score(
func.func @by_a_reciprocal_and_with_more(%x: !x) -> !x {
  %score = raddle.score {
  ^bb0(%s: f32, %b: i64, %h: i64, %p: i64, %j: i64):
    %cap = arith.constant 50.0 : f32
    %inverse = arith.constant 0.02 : f32
    %small = arith.mulf %inverse, %s : f32
    %bent = math.tanh %small : f32
    %capped = arith.mulf %cap, %bent : f32
    %more = arith.negf %capped : f32
    raddle.yield %more : f32
  }
  %out = raddle.attention %x, %x, %x score(%score) : !x, !x, !x -> !x
  return %out : !x
}

// CHECK-LABEL: @two_different_numbers
// CHECK-NOT: softcap
func.func @two_different_numbers(%x: !x) -> !x {
  %score = raddle.score {
  ^bb0(%s: f32, %b: i64, %h: i64, %p: i64, %j: i64):
    %cap = arith.constant 50.0 : f32
    %other = arith.constant 49.0 : f32
    %small = arith.divf %s, %other : f32
    %bent = math.tanh %small : f32
    %capped = arith.mulf %cap, %bent : f32
    raddle.yield %capped : f32
  }
  %out = raddle.attention %x, %x, %x score(%score) : !x, !x, !x -> !x
  return %out : !x
}

// CHECK-LABEL: @the_score_is_used_again
// CHECK-NOT: softcap
func.func @the_score_is_used_again(%x: !x) -> !x {
  %score = raddle.score {
  ^bb0(%s: f32, %b: i64, %h: i64, %p: i64, %j: i64):
    %cap = arith.constant 50.0 : f32
    %small = arith.divf %s, %cap : f32
    %bent = math.tanh %small : f32
    %capped = arith.mulf %cap, %bent : f32
    %sum = arith.addf %capped, %s : f32
    raddle.yield %sum : f32
  }
  %out = raddle.attention %x, %x, %x score(%score) : !x, !x, !x -> !x
  return %out : !x
}
