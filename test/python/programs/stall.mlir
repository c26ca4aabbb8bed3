// Scheduled by hand, and wrongly: the consumer waits for a tile that is never pushed.
rtile.kernel @kernel() {
  %ring = rtile.ring : !rtile.ring<1 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %item {}
  }
  rtile.consumers 1 {
    rtile.for_work %item {
      %stage = rtile.acquire %ring : !rtile.ring<1 of <64x64xf16>>
      rtile.release %stage : !rtile.stage<64x64xf16>
    }
  }
}

func.func @stall() {
  %one = arith.constant 1 : i64
  rtile.launch @kernel() items %one
  return
}
