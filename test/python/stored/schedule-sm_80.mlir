// Never edit this file, which is what --emit=schedule --target=sm_80 made of format-1.mlir. It
// stands for what users have stored.
module {
  rtile.kernel @attention_kernel(%q: !rtile.view<?x8x?x64xf16>, %k: !rtile.view<?x2x?x64xf16>, %v: !rtile.view<?x2x?x64xf16>, %out: !rtile.view<?x8x?x64xf16>, %lse: !rtile.view<?x8x?x1xf32>, %prescale: f32, %rate: f32, %exact_rate: f32, %q_start: i64, %capacity: i32, %blocks: i32, %group: i32) schedule <stages = 3, prefetch = true, overlap = true, hold = true, turns = true, claim = true> {
    %c2_i32 = arith.constant 2 : i32
    %c1_i32 = arith.constant 1 : i32
    %c0_i32 = arith.constant 0 : i32
    %c64_i32 = arith.constant 64 : i32
    %c8_i32 = arith.constant 8 : i32
    %c4_i32 = arith.constant 4 : i32
    %c-9223372036854775789_i64 = arith.constant -9223372036854775789 : i64
    %c-19_i64 = arith.constant -19 : i64
    %c32_i32 = arith.constant 32 : i32
    %c31_i32 = arith.constant 31 : i32
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant -3.40282347E+38 : f32
    %cst_1 = arith.constant 1.000000e+00 : f32
    %c63_i32 = arith.constant 63 : i32
    %cst_2 = arith.constant 0xFF800000 : f32
    %cst_3 = arith.constant 0x4B800000 : f32
    %cst_4 = arith.constant 0.693147182 : f32
    %queries_ring = rtile.ring : !rtile.ring<2 of <64x64xf16>>
    %keys_ring = rtile.ring : !rtile.ring<3 of <32x64xf16>>
    %values_ring = rtile.ring : !rtile.ring<3 of <32x64xf16>>
    rtile.producer {
      rtile.for_work %arg12 {
      }
    }
    rtile.consumers 1 {
      rtile.for_work %item {
        %lq = rtile.dim %q, 2 : !rtile.view<?x8x?x64xf16>
        %0 = rtile.dim %q, 0 : !rtile.view<?x8x?x64xf16>
        %1 = arith.muli %0, %c8_i32 : i32
        %2 = arith.muli %1, %blocks : i32
        %3 = arith.subi %2, %c1_i32 : i32
        %4 = arith.subi %3, %item : i32
        %5 = arith.muli %group, %blocks : i32
        %6 = arith.divui %4, %5 : i32
        %7 = arith.muli %6, %group : i32
        %8 = arith.remui %4, %5 : i32
        %9 = arith.subi %1, %7 : i32
        %10 = arith.minsi %group, %9 : i32
        %11 = arith.remui %8, %10 : i32
        %12 = arith.addi %7, %11 : i32
        %13 = arith.divui %8, %10 : i32
        %14 = arith.subi %blocks, %13 : i32
        %15 = arith.muli %14, %c64_i32 : i32
        %row = arith.subi %lq, %15 : i32
        %head = arith.remui %12, %c8_i32 : i32
        %kv_head = arith.divui %head, %c4_i32 : i32
        %batch = arith.divui %12, %c8_i32 : i32
        rtile.push %q[%batch, %head, %row, %c0_i32] to %queries_ring : !rtile.view<?x8x?x64xf16> -> !rtile.ring<2 of <64x64xf16>>
        %16 = arith.subi %c0_i32, %lq : i32
        %17 = arith.extsi %16 : i32 to i64
        %18 = arith.extsi %capacity : i32 to i64
        %19 = arith.maxsi %q_start, %17 : i64
        %20 = arith.minsi %19, %18 : i64
        %upper = arith.trunci %20 : i64 to i32
        %21 = arith.maxsi %q_start, %c-9223372036854775789_i64 : i64
        %22 = arith.addi %21, %c-19_i64 : i64
        %23 = arith.maxsi %22, %17 : i64
        %24 = arith.minsi %23, %18 : i64
        %lower = arith.trunci %24 : i64 to i32
        %25 = arith.maxsi %row, %c0_i32 : i32
        %26 = arith.addi %row, %c64_i32 : i32
        %27 = arith.minsi %26, %lq : i32
        %28 = arith.addi %25, %lower : i32
        %29 = arith.maxsi %28, %c0_i32 : i32
        %begin = arith.minsi %29, %capacity : i32
        %30 = arith.addi %27, %upper : i32
        %31 = arith.maxsi %30, %begin : i32
        %end = arith.minsi %31, %capacity : i32
        %32 = arith.subi %end, %begin : i32
        %33 = arith.addi %32, %c31_i32 : i32
        %steps = arith.divui %33, %c32_i32 : i32
        %34 = rtile.splat %cst : !rtile.tile<64x64xf32>
        %35 = rtile.splat %cst_0 : !rtile.tile<64x1xf32>
        %36 = rtile.splat %cst : !rtile.tile<64x8xf32>
        %final = arith.minsi %steps, %c2_i32 : i32
        rtile.stream %step to %final {
          %38 = arith.muli %step, %c32_i32 : i32
          %key = arith.addi %begin, %38 : i32
          rtile.push %k[%batch, %kv_head, %key, %c0_i32] to %keys_ring : !rtile.view<?x2x?x64xf16> -> !rtile.ring<3 of <32x64xf16>>
          rtile.push %v[%batch, %kv_head, %key, %c0_i32] to %values_ring : !rtile.view<?x2x?x64xf16> -> !rtile.ring<3 of <32x64xf16>>
        }
        %queries = rtile.acquire %queries_ring : !rtile.ring<2 of <64x64xf16>>
        %final_5:3 = rtile.stream %step to %steps carry (%acc = %34, %shift = %35, %total = %36) -> (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>, !rtile.tile<64x8xf32>) {
          %38 = arith.muli %step, %c32_i32 : i32
          %key = arith.addi %begin, %38 : i32
          %final_6 = arith.subi %steps, %step : i32
          %final_7 = arith.cmpi sgt, %final_6, %c2_i32 : i32
          scf.if %final_7 {
            %final_8 = arith.addi %step, %c2_i32 : i32
            %50 = arith.muli %final_8, %c32_i32 : i32
            %key_9 = arith.addi %begin, %50 : i32
            rtile.push %k[%batch, %kv_head, %key_9, %c0_i32] to %keys_ring : !rtile.view<?x2x?x64xf16> -> !rtile.ring<3 of <32x64xf16>>
          }
          %keys = rtile.acquire %keys_ring : !rtile.ring<3 of <32x64xf16>>
          %scores = rtile.dot %queries, %keys transposed : !rtile<stage <64x64xf16>>, !rtile<stage <32x64xf16>> -> !rtile.tile<64x32xf32>
          rtile.release %keys : !rtile<stage <32x64xf16>>
          %39 = arith.addi %key, %c31_i32 : i32
          %40 = arith.addi %row, %upper : i32
          %41 = arith.subi %capacity, %c1_i32 : i32
          %42 = arith.minsi %40, %41 : i32
          %43 = arith.cmpi sgt, %39, %42 : i32
          %44 = arith.cmpf une, %prescale, %cst_1 : f32
          %45 = arith.ori %43, %44 : i1
          %46 = arith.addi %row, %c63_i32 : i32
          %47 = arith.addi %46, %lower : i32
          %48 = arith.maxsi %47, %c0_i32 : i32
          %49 = arith.cmpi slt, %key, %48 : i32
          %edge = arith.ori %45, %49 : i1
          %masked = scf.if %edge -> (!rtile.tile<64x32xf32>) {
            %i = rtile.iota %row : !rtile.tile<64x1xi32>
            %j = rtile.iota %key : !rtile.tile<1x32xi32>
            %50 = rtile.map (%x = %scores, %y = %i, %z = %j) : (!rtile.tile<64x32xf32>, !rtile.tile<64x1xi32>, !rtile.tile<1x32xi32>) -> !rtile.tile<64x32xf32> {
              %51 = arith.addi %y, %upper : i32
              %52 = arith.minsi %51, %41 : i32
              %53 = arith.cmpi sle, %z, %52 : i32
              %54 = arith.addi %y, %lower : i32
              %55 = arith.maxsi %54, %c0_i32 : i32
              %56 = arith.cmpi sle, %55, %z : i32
              %57 = arith.andi %53, %56 : i1
              %58 = arith.mulf %x, %prescale : f32
              %59 = arith.select %57, %58, %cst_2 : f32
              rtile.yield %59 : f32
            }
            scf.yield %50 : !rtile.tile<64x32xf32>
          } else {
            scf.yield %scores : !rtile.tile<64x32xf32>
          }
          %top = rtile.reduce max %masked : !rtile.tile<64x32xf32> -> !rtile.tile<64x1xf32>
          %new_shift = rtile.map (%x = %shift, %y = %top) : (!rtile.tile<64x1xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
            %50 = arith.mulf %y, %rate : f32
            %51 = math.absf %50 : f32
            %52 = arith.cmpf olt, %51, %cst_3 : f32
            %53 = arith.select %52, %rate, %exact_rate : f32
            %54 = arith.mulf %y, %53 : f32
            %55 = arith.maxnumf %x, %54 : f32
            rtile.yield %55 : f32
          }
          %weights = rtile.map (%x = %masked, %y = %new_shift) : (!rtile.tile<64x32xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x32xf32> {
            %50 = math.absf %y : f32
            %51 = arith.cmpf olt, %50, %cst_3 : f32
            %52 = arith.select %51, %rate, %exact_rate : f32
            %53 = arith.negf %y : f32
            %54 = math.fma %x, %52, %53 : f32
            %55 = math.exp2 %54 : f32
            rtile.yield %55 : f32
          }
          %decay = rtile.map (%x = %shift, %y = %new_shift) : (!rtile.tile<64x1xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
            %50 = arith.subf %x, %y : f32
            %51 = math.exp2 %50 : f32
            rtile.yield %51 : f32
          }
          %decayed_total = rtile.map (%x = %total, %y = %decay) : (!rtile.tile<64x8xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x8xf32> {
            %50 = arith.mulf %x, %y : f32
            rtile.yield %50 : f32
          }
          %new_total = rtile.reduce sum %weights into %decayed_total : !rtile.tile<64x32xf32> -> !rtile.tile<64x8xf32>
          %decayed_acc = rtile.map (%x = %acc, %y = %decay) : (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x64xf32> {
            %50 = arith.mulf %x, %y : f32
            rtile.yield %50 : f32
          }
          %rounded = rtile.convert %weights loose : !rtile.tile<64x32xf32> -> !rtile.tile<64x32xf16>
          scf.if %final_7 {
            %final_8 = arith.addi %step, %c2_i32 : i32
            %50 = arith.muli %final_8, %c32_i32 : i32
            %key_9 = arith.addi %begin, %50 : i32
            rtile.push %v[%batch, %kv_head, %key_9, %c0_i32] to %values_ring : !rtile.view<?x2x?x64xf16> -> !rtile.ring<3 of <32x64xf16>>
          }
          %values = rtile.acquire %values_ring : !rtile.ring<3 of <32x64xf16>>
          %new_acc = rtile.dot %rounded, %values into %decayed_acc : !rtile.tile<64x32xf16>, !rtile<stage <32x64xf16>> -> !rtile.tile<64x64xf32>
          rtile.release %values : !rtile<stage <32x64xf16>>
          rtile.yield %new_acc, %new_shift, %new_total : !rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>, !rtile.tile<64x8xf32>
        }
        rtile.release %queries : !rtile<stage <64x64xf16>>
        %sum = rtile.reduce sum %final_5#2 : !rtile.tile<64x8xf32> -> !rtile.tile<64x1xf32>
        %inverse = rtile.map (%x = %sum) : (!rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
          %38 = arith.cmpf oeq, %x, %cst : f32
          %39 = arith.divf %cst_1, %x : f32
          %40 = arith.select %38, %cst, %39 : f32
          rtile.yield %40 : f32
        }
        %mean = rtile.map (%x = %final_5#0, %y = %inverse) : (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x64xf32> {
          %38 = arith.mulf %x, %y : f32
          rtile.yield %38 : f32
        }
        %log_sum = rtile.map (%x = %final_5#1, %y = %sum) : (!rtile.tile<64x1xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
          %38 = math.absf %x : f32
          %39 = arith.cmpf olt, %38, %cst_3 : f32
          %40 = arith.select %39, %rate, %exact_rate : f32
          %41 = arith.divf %rate, %40 : f32
          %42 = arith.mulf %x, %41 : f32
          %43 = math.log2 %y : f32
          %44 = arith.addf %42, %43 : f32
          %45 = arith.mulf %44, %cst_4 : f32
          rtile.yield %45 : f32
        }
        %37 = rtile.convert %mean : !rtile.tile<64x64xf32> -> !rtile.tile<64x64xf16>
        rtile.store %37, %out[%batch, %head, %row, %c0_i32] : !rtile.tile<64x64xf16> -> !rtile.view<?x8x?x64xf16>
        rtile.store %log_sum, %lse[%batch, %head, %row, %c0_i32] : !rtile.tile<64x1xf32> -> !rtile.view<?x8x?x1xf32>
      }
    }
  }
  func.func @windowed(%q: !rtile.view<?x8x?x64xf16> {raddle.name = "q"}, %arg1: !rtile.view<?x2x?x64xf16>, %arg2: !rtile.view<?x2x?x64xf16>, %arg3: f32, %arg4: i64, %out: !rtile.view<?x8x?x64xf16> {raddle.name = "out", rtile.out = [[0, 0], [0, 2]]}, %arg6: !rtile.view<?x8x?xf32> {rtile.out = [[0, 0], [0, 2]]}) {
    %c4_i64 = arith.constant 4 : i64
    %c98304_i32 = arith.constant 98304 : i32
    %c63_i32 = arith.constant 63 : i32
    %c1_i32 = arith.constant 1 : i32
    %c64_i32 = arith.constant 64 : i32
    %c-8388608_i32 = arith.constant -8388608 : i32
    %c8388607_i32 = arith.constant 8388607 : i32
    %cst = arith.constant 1.44269502 : f32
    %cst_0 = arith.constant 1.000000e+00 : f32
    %cst_1 = arith.constant 1.000000e-30 : f32
    %cst_2 = arith.constant 1.000000e+30 : f32
    %c8_i64 = arith.constant 8 : i64
    %0 = rtile.permute %arg6 [0, 1, 2, -1] : !rtile.view<?x8x?xf32> -> !rtile.view<?x8x?x1xf32>
    %1 = rtile.dim %q, 0 : !rtile.view<?x8x?x64xf16>
    %2 = arith.extsi %1 : i32 to i64
    %3 = rtile.dim %arg1, 2 : !rtile.view<?x2x?x64xf16>
    %4 = rtile.dim %arg1, 0 : !rtile.view<?x2x?x64xf16>
    %5 = arith.extsi %4 : i32 to i64
    %6 = arith.cmpi eq, %4, %1 : i32
    rtile.require %6, "(C6) k has batch size {}, but q has {}"(%5, %2)
    %7 = rtile.dim %arg2, 0 : !rtile.view<?x2x?x64xf16>
    %8 = arith.extsi %7 : i32 to i64
    %9 = arith.cmpi eq, %7, %1 : i32
    rtile.require %9, "(C6) v has batch size {}, but q has {}"(%8, %2)
    %10 = arith.extsi %3 : i32 to i64
    %11 = rtile.dim %arg2, 2 : !rtile.view<?x2x?x64xf16>
    %12 = arith.extsi %11 : i32 to i64
    %13 = arith.cmpi eq, %11, %3 : i32
    rtile.require %13, "(C9) v has length {}, but k has {}"(%12, %10)
    %14 = math.absf %arg3 : f32
    %15 = arith.cmpf ole, %14, %cst_2 : f32
    rtile.require %15, "scale must be finite, and at most 1e30 in magnitude"
    %16 = arith.cmpf ogt, %arg3, %cst_1 : f32
    %prescale = arith.select %16, %cst_0, %arg3 : f32
    %17 = arith.select %16, %arg3, %cst_0 : f32
    %rate = arith.mulf %17, %cst : f32
    %18 = arith.bitcast %rate : f32 to i32
    %19 = arith.addi %18, %c8388607_i32 : i32
    %20 = arith.andi %19, %c-8388608_i32 : i32
    %exact_rate = arith.bitcast %20 : i32 to f32
    %21 = arith.muli %2, %c8_i64 : i64
    %22 = rtile.dim %q, 2 : !rtile.view<?x8x?x64xf16>
    %23 = arith.addi %22, %c63_i32 : i32
    %blocks = arith.divui %23, %c64_i32 : i32
    %24 = arith.maxsi %3, %c1_i32 : i32
    %25 = arith.divui %c98304_i32, %24 : i32
    %26 = arith.maxsi %25, %c1_i32 : i32
    %27 = arith.extsi %26 : i32 to i64
    %28 = arith.muli %27, %c4_i64 : i64
    %29 = arith.minsi %28, %21 : i64
    %group = arith.trunci %29 : i64 to i32
    %30 = arith.extsi %blocks : i32 to i64
    %items = arith.muli %21, %30 : i64
    rtile.launch @attention_kernel(%q, %arg1, %arg2, %out, %0, %prescale, %rate, %exact_rate, %arg4, %3, %blocks, %group) items %items : !rtile.view<?x8x?x64xf16>, !rtile.view<?x2x?x64xf16>, !rtile.view<?x2x?x64xf16>, !rtile.view<?x8x?x64xf16>, !rtile.view<?x8x?x1xf32>, f32, f32, f32, i64, i32, i32, i32
    return
  }
}
