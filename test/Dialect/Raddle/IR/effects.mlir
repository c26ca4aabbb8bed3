// RUN: raddle-opt %s -cse -canonicalize | FileCheck %s

!x = tensor<?x2x?x64xf16>
!cache = !raddle.cache<?x2x?x64xf16, bsnh>

// The two reads stay on their sides of the write, though nothing uses a result of it.
// CHECK-LABEL: func.func @attend_append_attend(
// CHECK-NEXT: %[[BEFORE:.*]] = raddle.attention
// CHECK-NEXT: raddle.append_kv
// CHECK-NEXT: %[[AFTER:.*]] = raddle.attention
// CHECK-NEXT: return %[[BEFORE]], %[[AFTER]]
func.func @attend_append_attend(%x: !x, %cache: !cache, %start: i64) -> (!x, !x) {
  %before = raddle.attention %x, %cache, %cache : !x, !cache, !cache -> !x
  raddle.append_kv %cache, %x starts(%start : i64) : !cache, !x
  %after = raddle.attention %x, %cache, %cache : !x, !cache, !cache -> !x
  return %before, %after : !x, !x
}

// Any two caches may be the same memory.
// CHECK-LABEL: func.func @another_cache(
// CHECK-NEXT: raddle.attention
// CHECK-NEXT: raddle.append_kv
// CHECK-NEXT: raddle.attention
func.func @another_cache(%x: !x, %cache: !cache, %other: !cache, %start: i64) -> (!x, !x) {
  %before = raddle.attention %x, %cache, %cache : !x, !cache, !cache -> !x
  raddle.append_kv %other, %x starts(%start : i64) : !cache, !x
  %after = raddle.attention %x, %cache, %cache : !x, !cache, !cache -> !x
  return %before, %after : !x, !x
}

// With no write between them, they are one.
// CHECK-LABEL: func.func @no_write(
// CHECK-NEXT: %[[ONLY:.*]] = raddle.attention
// CHECK-NEXT: return %[[ONLY]], %[[ONLY]]
func.func @no_write(%x: !x, %cache: !cache) -> (!x, !x) {
  %before = raddle.attention %x, %cache, %cache : !x, !cache, !cache -> !x
  %after = raddle.attention %x, %cache, %cache : !x, !cache, !cache -> !x
  return %before, %after : !x, !x
}

!codes = !raddle.cache<?x2x?x64xui8, bsnh>

// A view of a cache is read when it is used, and not when it is made.
// CHECK-LABEL: func.func @through_a_view(
// CHECK-NEXT: %[[VIEW:.*]] = raddle.quantized
// CHECK-NEXT: %[[BEFORE:.*]] = raddle.dequantize %[[VIEW]]
// CHECK-NEXT: raddle.append_kv %[[VIEW]]
// CHECK-NEXT: %[[AFTER:.*]] = raddle.dequantize %[[VIEW]]
// CHECK-NEXT: return %[[BEFORE]], %[[AFTER]]
func.func @through_a_view(%x: !x, %codes: !codes, %scale: f32, %start: i64) -> (!x, !x) {
  %view = raddle.quantized int8 %codes scales(%scale : f32) : !codes -> !cache
  %before = raddle.dequantize %view : !cache -> !x
  raddle.append_kv %view, %x starts(%start : i64) : !cache, !x
  %same = raddle.quantized int8 %codes scales(%scale : f32) : !codes -> !cache
  %after = raddle.dequantize %same : !cache -> !x
  return %before, %after : !x, !x
}
