// What -rtile-choose-copies and -rtile-allocate write may be changed by hand. The lowering follows
// it, or says why it cannot.
// RUN: raddle-opt %examples/matmul.mlir -raddle-to-schedule=target=sm_90a -o %t
// DEFINE: %{lower} = raddle-opt -convert-tile-to-gpu 2>&1

// RUN: sed 's/registers 40/registers 72/; s/registers 232/registers 216/; s/by tma/by copiers/' %t \
// RUN:   | %{lower} | FileCheck %s --implicit-check-not=cp.async.bulk
// CHECK: nvvm.setmaxregister decrease 72
// CHECK: nvvm.setmaxregister increase 216

// RUN: sed 's/registers 232/registers 240/' %t | not %{lower} | FileCheck %s --check-prefix=GREEDY
// GREEDY: its threads start with 168 registers each

// RUN: sed 's/threads 256/threads 128/' %t | not %{lower} | FileCheck %s --check-prefix=THREADS
// THREADS: its producer needs 128 threads, and its consumers 256

// RUN: sed 's/at 131072/at 130048/' %t | not %{lower} | FileCheck %s --check-prefix=PLACE
// RUN: sed 's/at 131072/at 131088/' %t | not %{lower} | FileCheck %s --check-prefix=PLACE
// PLACE: must start at a multiple of 1,024 bytes, and overlap no other ring

// RUN: sed 's/by tma/by consumers/' %t | not %{lower} | FileCheck %s --check-prefix=COPIER
// COPIER: this tile can only be copied by tma or copiers
