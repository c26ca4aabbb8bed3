// RUN: raddle-opt %s -rtile-merge-kernels | FileCheck %s --implicit-check-not=@copy

// CHECK: rtile.kernel @first
// CHECK: rtile.kernel @scheduled
// CHECK: rtile.launch @first
// CHECK-NEXT: rtile.launch @scheduled
rtile.kernel @first(%n: i32) {
  rtile.for_work %item {}
}

rtile.kernel @copy(%m: i32) {
  rtile.for_work %item {}
}

rtile.kernel @scheduled(%n: i32) schedule <stages = 3> {
  rtile.for_work %item {}
}

func.func @f(%n: i32, %items: i64) {
  rtile.launch @copy(%n) items %items : i32
  rtile.launch @scheduled(%n) items %items : i32
  return
}
