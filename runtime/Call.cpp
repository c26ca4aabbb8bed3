#include "Call.h"

#include "Failure.h"
#include "ThreadPool.h"

#include <atomic>
#include <cstring>

namespace raddle::runtime {

static std::atomic<int64_t> launches = 0;

static const char *describeFault(uint32_t fault) {
  switch (fault) {
  case RADDLE_FAULT_LENGTH:
    return "kv_lengths is negative or past the capacity, for sequence ";
  case RADDLE_FAULT_START:
    return "kv_starts is negative, for sequence ";
  case RADDLE_FAULT_PAGE:
    return "page_table names a page that the cache lacks, for sequence ";
  case RADDLE_FAULT_QUERY_OFFSETS:
    return "q_offsets runs backwards or outside the rows, for sequence ";
  case RADDLE_FAULT_KEY_OFFSETS:
    return "kv_offsets runs backwards or outside the keys, for sequence ";
  case RADDLE_FAULT_SLOT:
    return "starts or slots names a slot past the cache's capacity, for token ";
  case RADDLE_FAULT_POSITION:
    return "positions is negative or past the rows of cos and sin, for token ";
  case RADDLE_FAULT_COPY_LENGTH:
    return "lengths is negative or past a capacity, for sequence ";
  case RADDLE_FAULT_ORIGIN:
    return "q_start is past 2^29 in magnitude, which only a plain band allows, for sequence ";
  case RADDLE_FAULT_EXTENT:
    return "bias or a mask's array does not cover all rows and slots, for sequence ";
  case RADDLE_FAULT_GROUP_OFFSETS:
    return "offsets runs backwards or outside the rows of x, for expert ";
  default:
    return "the status word holds an unknown fault, for sequence ";
  }
}

void raiseFault(uint32_t status) {
  if (status != 0)
    fail(RADDLE_BAD_DATA, describeFault(status % (1U << RADDLE_FAULT_BITS)),
         status >> RADDLE_FAULT_BITS);
}

struct Services {
  /// Runs `service` unless the call has failed, and keeps its exception out of compiled code.
  template <typename Service> static auto serve(RaddleCall *handle, Service service) {
    Call &call = *reinterpret_cast<Call::Handle *>(handle)->call;
    try {
      if (!call.failure)
        return service(call);
    } catch (...) {
      call.failure = std::current_exception();
    }
    return decltype(service(call))();
  }

  static const Gpu &gpuOf(Call &call) {
    if (!call.gpu)
      fail(RADDLE_BAD_MODULE, "a function for the CPU asked for a GPU");
    return *call.gpu;
  }

  static void refuseCall(RaddleCall *handle, const char *message, const int64_t *values) {
    serve(handle, [&](Call &) {
      std::string text = message;
      for (size_t at = text.find("{}"); at != std::string::npos; at = text.find("{}", at))
        text.replace(at, 2, std::to_string(*values++));
      // The message of a numbered constraint starts with its number, as in "(C9) v has ...".
      throw Failure(RADDLE_INVALID_ARGUMENT, text,
                    text.starts_with("(C") ? text.substr(1, text.find(')') - 1) : "");
    });
  }

  static void zero(RaddleCall *handle, void *address, int64_t bytes) {
    serve(handle, [&](Call &call) {
      if (call.gpu)
        call.gpu->zero(address, bytes, call.stream);
      else if (bytes != 0)
        std::memset(address, 0, bytes);
    });
  }

  static void parallel(RaddleCall *handle, RaddleWorkItem work, const int64_t *words, int64_t items,
                       int64_t tileBytes) {
    serve(handle, [&](Call &) {
      if (items == 0)
        return;
      parallelFor(work, words, items, tileBytes);
      ++launches;
    });
  }

  static int64_t multiprocessors(RaddleCall *handle) {
    return serve(handle, [](Call &call) {
      // A call that is prepared has no stream, and its workspace does not depend on the count.
      if (!call.running)
        return gpuOf(call).multiprocessors();
      if (call.multiprocessors == 0)
        call.multiprocessors = gpuOf(call).multiprocessors(call.stream);
      return call.multiprocessors;
    });
  }

  template <bool kPromoted>
  static int64_t tensorMap(RaddleCall *handle, void *map, const int64_t *words, int64_t rank,
                           int64_t boxRows) {
    return serve(handle, [&](Call &call) {
      return gpuOf(call).encodeTensorMap(map, words, rank, boxRows, kPromoted) ? 1 : 0;
    });
  }

  static void launch(RaddleCall *handle, int64_t kernel, int64_t blocks, int64_t threads,
                     int64_t sharedBytes, void **parameters) {
    serve(handle, [&](Call &call) {
      if (blocks == 0)
        return;
      call.function.module->kernels.at(kernel).launch(gpuOf(call), blocks, threads, sharedBytes,
                                                      parameters, call.stream);
      ++launches;
    });
  }

  static uint32_t *status(RaddleCall *handle) {
    return serve(handle, [](Call &call) { return call.status; });
  }

  static const void *data(RaddleCall *handle, const void *bytes, int64_t count) {
    return serve(handle, [&](Call &call) {
      return call.gpu ? call.function.module->data.on(*call.gpu, bytes, count) : bytes;
    });
  }

  static constexpr RaddleServices kTable = {refuseCall,       zero,   parallel, multiprocessors,
                                            tensorMap<false>, launch, status,   data,
                                            tensorMap<true>};
};

/// A missing driver is the more useful thing to hear of than where the arrays are.
static const RaddleFunction &runnable(const RaddleFunction &function) {
  if (function.module->onGpu)
    requireDriver();
  return function;
}

Call::Call(const RaddleFunction &function, std::span<const DLTensor> inputs)
    : function(runnable(function)), given(function, inputs) {}

int64_t Call::launchCount() { return launches; }

RaddleCall *Call::handle() {
  if (function.module->onGpu && !gpu)
    gpu.emplace(given.gpu());
  self = {&Services::kTable, this};
  return reinterpret_cast<RaddleCall *>(&self);
}

int64_t Call::prepare() {
  int64_t bytes = function.entry->prepare(handle(), given.words());
  if (failure)
    std::rethrow_exception(failure);
  return bytes;
}

void Call::run(std::span<const DLTensor> outputs, void *workspace, size_t workspaceBytes,
               void *onStream, uint32_t *gpuStatus) {
  given.setOutputs(outputs);
  int64_t needed = prepare();
  if (needed != 0 && (!workspace || workspaceBytes < static_cast<size_t>(needed)))
    refuse("the workspace has ", workspace ? workspaceBytes : 0, " bytes, but the call needs ",
           needed);
  if (needed != 0 && reinterpret_cast<uintptr_t>(workspace) % RADDLE_WORKSPACE_ALIGNMENT != 0)
    refuse("the workspace must start at a multiple of ", RADDLE_WORKSPACE_ALIGNMENT, " bytes");
  given.checkMemory(workspace, needed);
  uint32_t cpuStatus = 0;
  stream = onStream;
  running = true;
  status = function.module->onGpu ? gpuStatus : &cpuStatus;
  function.entry->run(handle(), given.words(), workspace);
  status = nullptr;
  if (failure)
    std::rethrow_exception(failure);
  raiseFault(cpuStatus);
}

} // namespace raddle::runtime
