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
