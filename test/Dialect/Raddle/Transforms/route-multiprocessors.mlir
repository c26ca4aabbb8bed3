// RUN: raddle-opt %s -raddle-route='target=sm_90a multiprocessors=80' | FileCheck %s
// RUN: raddle-opt %s -raddle-route='target=sm_80 multiprocessors=80' | FileCheck %s --check-prefix=SM80
// RUN: raddle-opt %s -raddle-route=target=sm_90a | FileCheck %s --check-prefix=DEFAULT --implicit-check-not=multiprocessors

// The plans carry the count, so the lowering needs no option.
// RUN: raddle-opt %s -raddle-route='target=sm_80 multiprocessors=80' | raddle-opt -raddle-to-tile=target=sm_80 -o %t.planned
// RUN: raddle-opt %s -raddle-to-tile='target=sm_80 multiprocessors=80' -o %t.direct
// RUN: diff %t.planned %t.direct
// RUN: FileCheck %s --check-prefix=MERGE < %t.direct
// RUN: raddle-opt %s -raddle-to-tile=target=sm_80 | FileCheck %s --check-prefix=MERGE132

// RUN: not raddle-opt %s -raddle-route='target=sm_80 multiprocessors=-1' 2>&1 | FileCheck %s --check-prefix=BAD
// RUN: not raddle-opt %s -raddle-to-tile='target=sm_80 multiprocessors=0' 2>&1 | FileCheck %s --check-prefix=BAD
// RUN: not raddle-opt %s -raddle-route=multiprocessors=80 2>&1 | FileCheck %s --check-prefix=CPU
// BAD: multiprocessors must be from 1 to 1024, got
// CPU: multiprocessors needs a GPU's plans, but these are for cpu

!t = tensor<?x6x?x128xbf16>

// CHECK: fill = 80, {{.*}}, multiprocessors = 80>
// SM80: fill = 160, {{.*}}, multiprocessors = 80>
// DEFAULT: fill = 132
// Six KV heads fill 80 multiprocessors with fewer than 16 partitions each, but not 132.
// MERGE: %means = rtile.load {{.*}}tile<64x16xf32>
// MERGE132: %means = rtile.load {{.*}}tile<64x32xf32>
func.func @attention(%x: !t) -> !t {
  %a = raddle.attention %x, %x, %x : !t, !t, !t -> !t
  return %a : !t
}

// One wave of 32 rows by 64 columns ends at count / 16 blocks of rows.
// CHECK: #raddle.blocks<rows = 32, {{[^>]*}}, up_to = 160>
// DEFAULT: #raddle.blocks<rows = 32, {{[^>]*}}, up_to = 256>
func.func @matmul(%x: tensor<?x64xbf16>, %w: tensor<1x64x1024xbf16>, %offsets: tensor<2xi32>)
    -> tensor<?x1024xbf16> {
  %y = raddle.grouped_matmul %x, %w, %offsets
      : tensor<?x64xbf16>, tensor<1x64x1024xbf16>, tensor<2xi32> -> tensor<?x1024xbf16>
  return %y : tensor<?x1024xbf16>
}
