// Never edit this file, which is what --emit=schedule --target=sm_90a made of format-1.mlir. It
// stands for what users have stored.
module {
  rtile.kernel @attention_kernel(%q: !rtile.view<?x8x?x64xf16>, %k: !rtile.view<?x2x?x64xf16>, %v: !rtile.view<?x2x?x64xf16>, %out: !rtile.view<?x8x?x64xf16>, %lse: !rtile.view<?x8x?x1xf32>, %prescale: f32, %rate: f32, %exact_rate: f32, %q_start: i64, %capacity: i32, %blocks: i32, %group: i32) schedule <stages = 3, prefetch = true, overlap = true, hold = true, turns = true, claim = true> {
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
        %34 = arith.cmpi sgt, %steps, %c0_i32 : i32
        rtile.send %row, %head, %batch, %begin, %steps, %34 : i32, i32, i32, i32, i32, i1
        scf.if %34 {
          rtile.push %k[%batch, %kv_head, %begin, %c0_i32] to %keys_ring : !rtile.view<?x2x?x64xf16> -> !rtile.ring<3 of <32x64xf16>>
          %35 = arith.subi %steps, %c1_i32 : i32
          rtile.stream %step to %35 {
            %37 = arith.addi %step, %c1_i32 : i32
            %38 = arith.muli %37, %c32_i32 : i32
            %key_5 = arith.addi %begin, %38 : i32
            rtile.push %k[%batch, %kv_head, %key_5, %c0_i32] to %keys_ring : !rtile.view<?x2x?x64xf16> -> !rtile.ring<3 of <32x64xf16>>
            %39 = arith.muli %step, %c32_i32 : i32
            %key_6 = arith.addi %begin, %39 : i32
            rtile.push %v[%batch, %kv_head, %key_6, %c0_i32] to %values_ring : !rtile.view<?x2x?x64xf16> -> !rtile.ring<3 of <32x64xf16>>
          }
          %36 = arith.muli %35, %c32_i32 : i32
          %key = arith.addi %begin, %36 : i32
          rtile.push %v[%batch, %kv_head, %key, %c0_i32] to %values_ring : !rtile.view<?x2x?x64xf16> -> !rtile.ring<3 of <32x64xf16>>
        }
      }
    }
    rtile.consumers 1 {
      rtile.for_work %item {
        %0:6 = rtile.receive : i32, i32, i32, i32, i32, i1
        %lq = rtile.dim %q, 2 : !rtile.view<?x8x?x64xf16>
        %queries = rtile.acquire %queries_ring : !rtile.ring<2 of <64x64xf16>>
        %1 = arith.subi %c0_i32, %lq : i32
        %2 = arith.extsi %1 : i32 to i64
        %3 = arith.extsi %capacity : i32 to i64
        %4 = arith.maxsi %q_start, %2 : i64
        %5 = arith.minsi %4, %3 : i64
        %upper = arith.trunci %5 : i64 to i32
        %6 = arith.maxsi %q_start, %c-9223372036854775789_i64 : i64
        %7 = arith.addi %6, %c-19_i64 : i64
        %8 = arith.maxsi %7, %2 : i64
        %9 = arith.minsi %8, %3 : i64
        %lower = arith.trunci %9 : i64 to i32
        %10 = rtile.splat %cst : !rtile.tile<64x64xf32>
        %11 = rtile.splat %cst_0 : !rtile.tile<64x1xf32>
        %12 = rtile.splat %cst : !rtile.tile<64x8xf32>
        %final:3 = scf.if %0#5 -> (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>, !rtile.tile<64x8xf32>) {
          %keys = rtile.acquire %keys_ring : !rtile.ring<3 of <32x64xf16>>
          rtile.take_turn
          %scores = rtile.start_dot %queries, %keys transposed : !rtile<stage <64x64xf16>>, !rtile<stage <32x64xf16>> -> !rtile<pending <64x32xf32>>
          rtile.pass_turn
          %scores_5 = rtile.wait %scores : !rtile<pending <64x32xf32>>
          rtile.release %keys : !rtile<stage <32x64xf16>>
          %14 = arith.addi %0#3, %c31_i32 : i32
          %15 = arith.addi %0#0, %upper : i32
          %16 = arith.subi %capacity, %c1_i32 : i32
          %17 = arith.minsi %15, %16 : i32
          %18 = arith.cmpi sgt, %14, %17 : i32
          %19 = arith.cmpf une, %prescale, %cst_1 : f32
          %20 = arith.ori %18, %19 : i1
          %21 = arith.addi %0#0, %c63_i32 : i32
          %22 = arith.addi %21, %lower : i32
          %23 = arith.maxsi %22, %c0_i32 : i32
          %24 = arith.cmpi slt, %0#3, %23 : i32
          %edge = arith.ori %20, %24 : i1
          %masked = scf.if %edge -> (!rtile.tile<64x32xf32>) {
            %i = rtile.iota %0#0 : !rtile.tile<64x1xi32>
            %j = rtile.iota %0#3 : !rtile.tile<1x32xi32>
            %26 = rtile.map (%x = %scores_5, %y = %i, %z = %j) : (!rtile.tile<64x32xf32>, !rtile.tile<64x1xi32>, !rtile.tile<1x32xi32>) -> !rtile.tile<64x32xf32> {
              %27 = arith.addi %y, %upper : i32
              %28 = arith.minsi %27, %16 : i32
              %29 = arith.cmpi sle, %z, %28 : i32
              %30 = arith.addi %y, %lower : i32
              %31 = arith.maxsi %30, %c0_i32 : i32
              %32 = arith.cmpi sle, %31, %z : i32
              %33 = arith.andi %29, %32 : i1
              %34 = arith.mulf %x, %prescale : f32
              %35 = arith.select %33, %34, %cst_2 : f32
              rtile.yield %35 : f32
            }
            scf.yield %26 : !rtile.tile<64x32xf32>
          } else {
            scf.yield %scores_5 : !rtile.tile<64x32xf32>
          }
          %top = rtile.reduce max %masked : !rtile.tile<64x32xf32> -> !rtile.tile<64x1xf32>
          %new_shift = rtile.map (%x = %11, %y = %top) : (!rtile.tile<64x1xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
            %26 = arith.mulf %y, %rate : f32
            %27 = math.absf %26 : f32
            %28 = arith.cmpf olt, %27, %cst_3 : f32
            %29 = arith.select %28, %rate, %exact_rate : f32
            %30 = arith.mulf %y, %29 : f32
            %31 = arith.maxnumf %x, %30 : f32
            rtile.yield %31 : f32
          }
          %weights = rtile.map (%x = %masked, %y = %new_shift) : (!rtile.tile<64x32xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x32xf32> {
            %26 = math.absf %y : f32
            %27 = arith.cmpf olt, %26, %cst_3 : f32
            %28 = arith.select %27, %rate, %exact_rate : f32
            %29 = arith.negf %y : f32
            %30 = math.fma %x, %28, %29 : f32
            %31 = math.exp2 %30 : f32
            rtile.yield %31 : f32
          }
          %decay = rtile.map (%x = %11, %y = %new_shift) : (!rtile.tile<64x1xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
            %26 = arith.subf %x, %y : f32
            %27 = math.exp2 %26 : f32
            rtile.yield %27 : f32
          }
          %decayed_total = rtile.map (%x = %12, %y = %decay) : (!rtile.tile<64x8xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x8xf32> {
            %26 = arith.mulf %x, %y : f32
            rtile.yield %26 : f32
          }
          %new_total = rtile.reduce sum %weights into %decayed_total : !rtile.tile<64x32xf32> -> !rtile.tile<64x8xf32>
          %decayed_acc = rtile.map (%x = %10, %y = %decay) : (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x64xf32> {
            %26 = arith.mulf %x, %y : f32
            rtile.yield %26 : f32
          }
          %rounded = rtile.convert %weights loose : !rtile.tile<64x32xf32> -> !rtile.tile<64x32xf16>
          %25 = arith.subi %0#4, %c1_i32 : i32
          %final_6:4 = rtile.stream %step to %25 carry (%decayed_acc_8 = %decayed_acc, %new_shift_9 = %new_shift, %new_total_10 = %new_total, %rounded_11 = %rounded) -> (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>, !rtile.tile<64x8xf32>, !rtile.tile<64x32xf16>) {
            %26 = arith.addi %step, %c1_i32 : i32
            %27 = arith.muli %26, %c32_i32 : i32
            %key = arith.addi %0#3, %27 : i32
            %keys_12 = rtile.acquire %keys_ring : !rtile.ring<3 of <32x64xf16>>
            rtile.take_turn
            %scores_13 = rtile.start_dot %queries, %keys_12 transposed : !rtile<stage <64x64xf16>>, !rtile<stage <32x64xf16>> -> !rtile<pending <64x32xf32>>
            %values_14 = rtile.acquire %values_ring : !rtile.ring<3 of <32x64xf16>>
            %new_acc_15 = rtile.start_dot %rounded_11, %values_14 into %decayed_acc_8 : !rtile.tile<64x32xf16>, !rtile<stage <32x64xf16>> -> !rtile<pending <64x64xf32>>
            rtile.pass_turn
            %scores_16 = rtile.wait %scores_13 : !rtile<pending <64x32xf32>>
            rtile.release %keys_12 : !rtile<stage <32x64xf16>>
            %28 = arith.addi %key, %c31_i32 : i32
            %29 = arith.cmpi sgt, %28, %17 : i32
            %30 = arith.ori %29, %19 : i1
            %31 = arith.cmpi slt, %key, %23 : i32
            %edge_17 = arith.ori %30, %31 : i1
            %masked_18 = scf.if %edge_17 -> (!rtile.tile<64x32xf32>) {
              %i = rtile.iota %0#0 : !rtile.tile<64x1xi32>
              %j = rtile.iota %key : !rtile.tile<1x32xi32>
              %32 = rtile.map (%x = %scores_16, %y = %i, %z = %j) : (!rtile.tile<64x32xf32>, !rtile.tile<64x1xi32>, !rtile.tile<1x32xi32>) -> !rtile.tile<64x32xf32> {
                %33 = arith.addi %y, %upper : i32
                %34 = arith.minsi %33, %16 : i32
                %35 = arith.cmpi sle, %z, %34 : i32
                %36 = arith.addi %y, %lower : i32
                %37 = arith.maxsi %36, %c0_i32 : i32
                %38 = arith.cmpi sle, %37, %z : i32
                %39 = arith.andi %35, %38 : i1
                %40 = arith.mulf %x, %prescale : f32
                %41 = arith.select %39, %40, %cst_2 : f32
                rtile.yield %41 : f32
              }
              scf.yield %32 : !rtile.tile<64x32xf32>
            } else {
              scf.yield %scores_16 : !rtile.tile<64x32xf32>
            }
            %top_19 = rtile.reduce max %masked_18 : !rtile.tile<64x32xf32> -> !rtile.tile<64x1xf32>
            %new_shift_20 = rtile.map (%x = %new_shift_9, %y = %top_19) : (!rtile.tile<64x1xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
              %32 = arith.mulf %y, %rate : f32
              %33 = math.absf %32 : f32
              %34 = arith.cmpf olt, %33, %cst_3 : f32
              %35 = arith.select %34, %rate, %exact_rate : f32
              %36 = arith.mulf %y, %35 : f32
              %37 = arith.maxnumf %x, %36 : f32
              rtile.yield %37 : f32
            }
            %weights_21 = rtile.map (%x = %masked_18, %y = %new_shift_20) : (!rtile.tile<64x32xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x32xf32> {
              %32 = math.absf %y : f32
              %33 = arith.cmpf olt, %32, %cst_3 : f32
              %34 = arith.select %33, %rate, %exact_rate : f32
              %35 = arith.negf %y : f32
              %36 = math.fma %x, %34, %35 : f32
              %37 = math.exp2 %36 : f32
              rtile.yield %37 : f32
            }
            %decay_22 = rtile.map (%x = %new_shift_9, %y = %new_shift_20) : (!rtile.tile<64x1xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
              %32 = arith.subf %x, %y : f32
              %33 = math.exp2 %32 : f32
              rtile.yield %33 : f32
            }
            %decayed_total_23 = rtile.map (%x = %new_total_10, %y = %decay_22) : (!rtile.tile<64x8xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x8xf32> {
              %32 = arith.mulf %x, %y : f32
              rtile.yield %32 : f32
            }
            %new_total_24 = rtile.reduce sum %weights_21 into %decayed_total_23 : !rtile.tile<64x32xf32> -> !rtile.tile<64x8xf32>
            %new_acc_25 = rtile.wait %new_acc_15 after(%new_total_24 : !rtile.tile<64x8xf32>) : !rtile<pending <64x64xf32>>
            rtile.release %values_14 : !rtile<stage <32x64xf16>>
            %decayed_acc_26 = rtile.map (%x = %new_acc_25, %y = %decay_22) : (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x64xf32> {
              %32 = arith.mulf %x, %y : f32
              rtile.yield %32 : f32
            }
            %rounded_27 = rtile.convert %weights_21 loose : !rtile.tile<64x32xf32> -> !rtile.tile<64x32xf16>
            rtile.yield %decayed_acc_26, %new_shift_20, %new_total_24, %rounded_27 : !rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>, !rtile.tile<64x8xf32>, !rtile.tile<64x32xf16>
          }
          rtile.release %queries : !rtile<stage <64x64xf16>>
          %values = rtile.acquire %values_ring : !rtile.ring<3 of <32x64xf16>>
          rtile.take_turn
          %new_acc = rtile.start_dot %final_6#3, %values into %final_6#0 : !rtile.tile<64x32xf16>, !rtile<stage <32x64xf16>> -> !rtile<pending <64x64xf32>>
          rtile.pass_turn
          %new_acc_7 = rtile.wait %new_acc : !rtile<pending <64x64xf32>>
          rtile.release %values : !rtile<stage <32x64xf16>>
          scf.yield %new_acc_7, %final_6#1, %final_6#2 : !rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>, !rtile.tile<64x8xf32>
        } else {
          rtile.release %queries : !rtile<stage <64x64xf16>>
          scf.yield %10, %11, %12 : !rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>, !rtile.tile<64x8xf32>
        }
        %sum = rtile.reduce sum %final#2 : !rtile.tile<64x8xf32> -> !rtile.tile<64x1xf32>
        %inverse = rtile.map (%x = %sum) : (!rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
          %14 = arith.cmpf oeq, %x, %cst : f32
          %15 = arith.divf %cst_1, %x : f32
          %16 = arith.select %14, %cst, %15 : f32
          rtile.yield %16 : f32
        }
        %mean = rtile.map (%x = %final#0, %y = %inverse) : (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x64xf32> {
          %14 = arith.mulf %x, %y : f32
          rtile.yield %14 : f32
        }
        %log_sum = rtile.map (%x = %final#1, %y = %sum) : (!rtile.tile<64x1xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x1xf32> {
          %14 = math.absf %x : f32
          %15 = arith.cmpf olt, %14, %cst_3 : f32
          %16 = arith.select %15, %rate, %exact_rate : f32
          %17 = arith.divf %rate, %16 : f32
          %18 = arith.mulf %x, %17 : f32
          %19 = math.log2 %y : f32
          %20 = arith.addf %18, %19 : f32
          %21 = arith.mulf %20, %cst_4 : f32
          rtile.yield %21 : f32
        }
        %13 = rtile.convert %mean : !rtile.tile<64x64xf32> -> !rtile.tile<64x64xf16>
        rtile.store %13, %out[%0#2, %0#1, %0#0, %c0_i32] : !rtile.tile<64x64xf16> -> !rtile.view<?x8x?x64xf16>
        rtile.store %log_sum, %lse[%0#2, %0#1, %0#0, %c0_i32] : !rtile.tile<64x1xf32> -> !rtile.view<?x8x?x1xf32>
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
