#include "Mark.h"

#include "Cuda.h"
#include "Driver.h"

using namespace raddle::runtime;

// The values of cuda.h's enumerators.
constexpr int kErrorNotReady = 600, kEventWithoutTiming = 2;

std::unique_ptr<RaddleGpuMark> RaddleGpuMark::record(int device, void *stream) {
  Gpu gpu(device);
  if (gpu.isCapturing(stream))
    return nullptr;
  auto mark = std::make_unique<RaddleGpuMark>(device);
  check(driver().recordEvent(mark->event, stream), "record an event");
  return mark;
}

RaddleGpuMark::RaddleGpuMark(int device) : device(device) {
  check(driver().createEvent(&event, kEventWithoutTiming), "make an event");
}

RaddleGpuMark::~RaddleGpuMark() { driver().destroyEvent(event); }

bool RaddleGpuMark::hasPassed() const {
  Gpu gpu(device);
  BesideCaptures beside;
  int result = driver().queryEvent(event);
  if (result == kErrorNotReady)
    return false;
  check(result, "finish its work");
  return true;
}

void RaddleGpuMark::holdBack(void *stream) const {
  Gpu gpu(device);
  if (!gpu.isCapturing(stream))
    return check(driver().waitForEvent(stream, event, 0), "make a stream wait");
  // A graph cannot depend on work outside it. If the host waits now, every replay comes later.
  BesideCaptures beside;
  check(driver().synchronizeEvent(event), "finish its work");
}
