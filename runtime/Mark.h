#pragma once

#include <memory>

/// A CUDA event: the point that a stream's queue had reached when the mark was made.
struct RaddleGpuMark {
  /// Null while `stream` is being captured.
  static std::unique_ptr<RaddleGpuMark> record(int device, void *stream);

  explicit RaddleGpuMark(int device);
  RaddleGpuMark(const RaddleGpuMark &) = delete;
  RaddleGpuMark &operator=(const RaddleGpuMark &) = delete;
  ~RaddleGpuMark();

  bool hasPassed() const;
  void holdBack(void *stream) const;

  int device;
  void *event = nullptr;
};
