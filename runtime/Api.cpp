// The C API: null checks, and exceptions turned into statuses.
#include "Call.h"
#include "Failure.h"
#include "Mark.h"

#include <algorithm>
#include <cstring>

using namespace raddle::runtime;

namespace {

thread_local std::string lastError, lastCode;

template <typename Body> RaddleStatus guarded(Body body) {
  try {
    body();
    return RADDLE_OK;
  } catch (const Failure &failure) {
    raddle_fail(failure.status, failure.what());
    lastCode = failure.code.data();
    return failure.status;
  } catch (const std::bad_alloc &) {
    return raddle_fail(RADDLE_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception &other) {
    return raddle_fail(RADDLE_DEVICE_ERROR, other.what());
  }
}

template <typename Pointee> Pointee &given(Pointee *pointer, const char *name) {
  if (!pointer)
    refuse(name, " is null");
  return *pointer;
}

std::span<const DLTensor> listOf(const DLTensor *tensors, size_t count, const char *name) {
  return {count == 0 ? nullptr : &given(tensors, name), count};
}

} // namespace

const char *raddle_last_error() { return lastError.c_str(); }

const char *raddle_last_code() { return lastCode.c_str(); }

RaddleStatus raddle_fail(RaddleStatus status, const char *message) {
  lastError = message;
  lastCode.clear();
  return status;
}

RaddleStatus raddle_module_load(const char *path, RaddleModule **module) {
  return guarded([&] {
    RaddleModule *&result = given(module, "module");
    result = RaddleModule::load(&given(path, "path")).release();
  });
}

RaddleStatus raddle_module_adopt(const RaddleModuleTable *table, void (*release)(void *),
                                 void *owner, RaddleModule **module) {
  return guarded([&] {
    std::shared_ptr<void> kept = release ? std::shared_ptr<void>(owner, release) : nullptr;
    RaddleModule *&result = given(module, "module");
    result = new RaddleModule(given(table, "table"), kept);
  });
}

void raddle_module_free(RaddleModule *module) { delete module; }

const char *raddle_module_target(const RaddleModule *module) { return module->table.target; }

size_t raddle_module_function_count(const RaddleModule *module) { return module->functions.size(); }

const RaddleFunction *raddle_module_function(const RaddleModule *module, size_t index) {
  return index < module->functions.size() ? &module->functions[index] : nullptr;
}

RaddleStatus raddle_module_find(const RaddleModule *module, const char *name,
                                const RaddleFunction **function) {
  return guarded([&] {
    std::string others;
    for (const RaddleFunction &candidate : given(module, "module").functions) {
      if (std::strcmp(candidate.entry->name, &given(name, "name")) == 0) {
        given(function, "function") = &candidate;
        return;
      }
      others.append(others.empty() ? "" : ", ").append(candidate.entry->name);
    }
    refuse("the module has no function '", &given(name, "name"), "'; it has ",
           others.empty() ? "none" : others);
  });
}

const char *raddle_function_name(const RaddleFunction *function) { return function->entry->name; }

size_t raddle_function_input_count(const RaddleFunction *function) {
  return function->entry->input_count;
}

size_t raddle_function_output_count(const RaddleFunction *function) {
  return function->entry->output_count;
}

const RaddleParameter *raddle_function_parameter(const RaddleFunction *function, size_t index) {
  size_t count = function->entry->input_count + function->entry->output_count;
  return index < count ? &function->entry->parameters[index] : nullptr;
}

const RaddleUse *raddle_function_use(const RaddleFunction *function, size_t index) {
  return index < function->uses.size() ? &function->uses[index] : nullptr;
}

RaddleStatus raddle_output_shape(const RaddleFunction *function, const DLTensor *inputs,
                                 size_t input_count, size_t output, int64_t *shape) {
  return guarded([&] {
    Call call(given(function, "function"), listOf(inputs, input_count, "inputs"));
    if (output >= raddle_function_output_count(function))
      refuse(function->entry->name, " has no output ", output);
    call.prepare();
    std::ranges::copy(call.arguments().shape(input_count + output), &given(shape, "shape"));
  });
}

RaddleStatus raddle_workspace_bytes(const RaddleFunction *function, const DLTensor *inputs,
                                    size_t input_count, size_t *bytes) {
  return guarded([&] {
    given(bytes, "bytes") =
        Call(given(function, "function"), listOf(inputs, input_count, "inputs")).prepare();
  });
}

RaddleStatus raddle_call(const RaddleFunction *function, const DLTensor *inputs, size_t input_count,
                         const DLTensor *outputs, size_t output_count, void *workspace,
                         size_t workspace_bytes, void *stream) {
  return raddle_call_with_status(function, inputs, input_count, outputs, output_count, workspace,
                                 workspace_bytes, stream, nullptr);
}

RaddleStatus raddle_call_with_status(const RaddleFunction *function, const DLTensor *inputs,
                                     size_t input_count, const DLTensor *outputs,
                                     size_t output_count, void *workspace, size_t workspace_bytes,
                                     void *stream, uint32_t *status) {
  return guarded([&] {
    Call(given(function, "function"), listOf(inputs, input_count, "inputs"))
        .run(listOf(outputs, output_count, "outputs"), workspace, workspace_bytes, stream, status);
  });
}

RaddleStatus raddle_gpu_new_status(int device, uint32_t **status) {
  return guarded([&] {
    uint32_t *&word = given(status, "status");
    word = Gpu(device).newStatus();
  });
}

RaddleStatus raddle_gpu_check(int device, uint32_t *status) {
  return guarded([&] {
    Gpu gpu(device);
    gpu.synchronizeAll();
    raiseFault(gpu.takeStatus(&given(status, "status"), nullptr));
  });
}

RaddleStatus raddle_gpu_check_stream(int device, uint32_t *status, void *stream) {
  return guarded([&] {
    Gpu gpu(device);
    if (!gpu.isCapturing(stream))
      raiseFault(gpu.takeStatus(&given(status, "status"), stream));
  });
}

int64_t raddle_launch_count() { return Call::launchCount(); }

RaddleStatus raddle_gpu_in_use(int *device) {
  return guarded([&] { given(device, "device") = gpuInUse().value_or(-1); });
}

RaddleStatus raddle_gpu_target(int device, const char **target) {
  return guarded([&] { given(target, "target") = targetOf(device); });
}

RaddleStatus raddle_gpu_multiprocessors(int device, int64_t *count) {
  return guarded([&] { given(count, "count") = multiprocessorsOf(device); });
}

RaddleStatus raddle_gpu_info(int device, RaddleGpuInfo *info) {
  return guarded([&] { given(info, "info") = infoOfGpu(device); });
}

RaddleStatus raddle_gpu_allocate(int device, size_t bytes, void *stream, void **address) {
  return guarded([&] {
    void *&result = given(address, "address");
    result = Gpu(device).allocate(bytes, stream);
  });
}

RaddleStatus raddle_gpu_free(int device, void *address, void *stream) {
  return guarded([&] { Gpu(device).free(address, stream); });
}

RaddleStatus raddle_gpu_copy(int device, void *to, const void *from, size_t bytes, void *stream) {
  return guarded([&] { Gpu(device).copy(to, from, bytes, stream); });
}

RaddleStatus raddle_gpu_synchronize(int device, void *stream) {
  return guarded([&] { Gpu(device).synchronize(stream); });
}

RaddleStatus raddle_gpu_mark(int device, void *stream, RaddleGpuMark **mark) {
  return guarded([&] {
    RaddleGpuMark *&result = given(mark, "mark");
    result = RaddleGpuMark::record(device, stream).release();
  });
}

RaddleStatus raddle_gpu_has_passed(const RaddleGpuMark *mark, int *passed) {
  return guarded([&] { given(passed, "passed") = given(mark, "mark").hasPassed() ? 1 : 0; });
}

RaddleStatus raddle_gpu_wait(const RaddleGpuMark *mark, void *stream) {
  return guarded([&] { given(mark, "mark").holdBack(stream); });
}

void raddle_gpu_mark_free(RaddleGpuMark *mark) { delete mark; }
