// RUN: raddle-opt %s -rtile-build-rings -rtile-pipeline-dots -rtile-place-releases -rtile-split-roles \
// RUN:   -rtile-step-schedule="items=3 arguments=64,128,64,128" | FileCheck %s

!in = !rtile.view<?x?xf16>
!out = !rtile.view<?x?xf32>
!wide = !rtile.tile<64x128xf16>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

// The producer knows nothing of the half, and the stage is held until its columns have been read.
// CHECK: rtile.producer
// CHECK-NOT: arith.muli
// CHECK: rtile.push
// CHECK-NOT: arith.muli
// CHECK: rtile.consumers 2
// CHECK: %[[STAGE:.*]] = rtile.acquire
// CHECK: rtile.lead
// CHECK-NEXT: rtile.start_dot %[[STAGE]], %[[STAGE]] transposed
// CHECK-NOT: rtile.release
// CHECK: %[[OWN:.*]] = rtile.columns %[[STAGE]] from 0 halved : {{.*}}stage{{.*}} -> {{.*}}stage
// CHECK-NEXT: rtile.start_dot %{{.*}}, %[[OWN]]
// CHECK-NEXT: rtile.wait
// CHECK-NEXT: rtile.release %[[STAGE]]
rtile.kernel @k(%in: !in, %out: !out) {
  %width = arith.constant 64 : i32
  rtile.for_work %i {
    %which = rtile.half
    %first = arith.muli %which, %width : i32
    %keys = rtile.load %in[%i, %i] : !in -> !wide
    %weights = rtile.lead -> (!half) {
      %scores = rtile.dot %keys, %keys transposed : !wide, !wide -> !sums
      %rounded = rtile.convert %scores : !sums -> !half
      rtile.yield %rounded : !half
    }
    %values = rtile.columns %keys from 0 halved : !wide -> !half
    %sums = rtile.dot %weights, %values : !half, !half -> !sums
    rtile.store %sums, %out[%i, %first] : !sums -> !out
  }
}
