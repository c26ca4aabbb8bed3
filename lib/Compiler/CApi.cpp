// The C API, and the JIT behind it.
#include "Compiler/Codegen.h"
#include "Compiler/DiskCache.h"
#include "Compiler/ExternalTools.h"
#include "raddle-c/compiler.h"
#include "raddle/Compiler/Files.h"
#include "raddle/Compiler/Program.h"
#include "llvm/ExecutionEngine/Orc/LLJIT.h"
#include "llvm/Support/FormatVariadic.h"

#include <atomic>
#include <cstring>

using namespace llvm;
using namespace raddle;

namespace {

std::atomic<int64_t> compiles = 0, cacheHits = 0;
thread_local std::string lastRemarks;

RaddleStatus report(Error error) {
  return raddle_fail(RADDLE_COMPILE_ERROR, toString(std::move(error)).c_str());
}

RaddleStatus hand(json::Array list, char **text) {
  *text = strdup(formatv("{0}", json::Value(std::move(list))).str().c_str());
  return *text ? RADDLE_OK : raddle_fail(RADDLE_OUT_OF_MEMORY, "out of memory");
}

Expected<CompileOptions> optionsFor(const char *target, const char *planFor,
                                    int64_t multiprocessors) {
  return CompileOptions::forTarget(
      target, planFor, multiprocessors == 0 ? std::nullopt : std::optional(multiprocessors));
}

Expected<std::string> objectFor(RaddleSource source, const char *target, const char *planFor,
                                int64_t multiprocessors) {
  StringRef text(source.text, source.size);
  lastRemarks.clear();
  Expected<CompileOptions> options = optionsFor(target, planFor, multiprocessors);
  if (!options)
    return options.takeError();
  Expected<CacheEntry> entry = CacheEntry::find(text, *options);
  if (!entry)
    return entry.takeError();
  if (std::optional<std::string> cached = entry->read()) {
    ++cacheHits;
    auto [remarks, object] = StringRef(*cached).split('\0');
    lastRemarks = remarks;
    return object.str();
  }
  Expected<std::unique_ptr<Program>> program = Program::parse(text, source.name);
  if (!program)
    return program.takeError();
  Expected<std::string> object = (*program)->emitObject(*options);
  if (object) {
    ++compiles;
    lastRemarks = (*program)->remarks();
    entry->write(lastRemarks.substr(0, lastRemarks.find('\0')) + '\0' + *object);
  }
  return object;
}

RaddleStatus link(StringRef object, RaddleModule **module) {
  initializeBackEnds();
  Expected<std::unique_ptr<orc::LLJIT>> jit =
      orc::LLJITBuilder().setPlatformSetUp(orc::setUpInactivePlatform).create();
  if (!jit)
    return report(jit.takeError());
  if (Error error = (*jit)->addObjectFile(MemoryBuffer::getMemBufferCopy(object)))
    return report(std::move(error));
  Expected<orc::ExecutorAddr> table = (*jit)->lookup(RADDLE_MODULE_SYMBOL);
  if (!table)
    return report(table.takeError());
  return raddle_module_adopt(
      table->toPtr<const RaddleModuleTable *>(),
      [](void *owner) { delete static_cast<orc::LLJIT *>(owner); }, jit->release(), module);
}

} // namespace

RaddleStatus raddle_compile(RaddleSource source, const char *target, const char *plan_for,
                            RaddleModule **module) {
  return raddle_compile_with_multiprocessors(source, target, plan_for, 0, module);
}

RaddleStatus raddle_compile_with_multiprocessors(RaddleSource source, const char *target,
                                                 const char *plan_for, int64_t multiprocessors,
                                                 RaddleModule **module) {
  if (!module || (!source.text && source.size != 0))
    return raddle_fail(RADDLE_INVALID_ARGUMENT, module ? "the text is null" : "module is null");
  Expected<std::string> object = objectFor(source, target, plan_for, multiprocessors);
  return object ? link(*object, module) : report(object.takeError());
}

RaddleStatus raddle_compile_to_file(RaddleSource source, const char *target, const char *plan_for,
                                    int64_t multiprocessors, const char *path) {
  if (!path || (!source.text && source.size != 0))
    return raddle_fail(RADDLE_INVALID_ARGUMENT, path ? "the text is null" : "path is null");
  Expected<std::string> object = objectFor(source, target, plan_for, multiprocessors);
  Expected<std::string> file = object ? linkSharedObject(*object) : std::move(object);
  Error error = file ? writeFile(StringRef(path) == "-" ? "./-" : path, *file) : file.takeError();
  return error ? report(std::move(error)) : RADDLE_OK;
}

const char *raddle_last_remarks() { return lastRemarks.c_str(); }

void raddle_prefer_ptxas(const char *path) { preferPtxas(path); }

int raddle_has_ptxas() { return findPtxas() ? 1 : 0; }

RaddleStatus raddle_plan(RaddleSource source, const char *target, const char *plan_for,
                         char **json) {
  return raddle_plan_with_multiprocessors(source, target, plan_for, 0, json);
}

RaddleStatus raddle_plan_with_multiprocessors(RaddleSource source, const char *target,
                                              const char *plan_for, int64_t multiprocessors,
                                              char **json) {
  if (!json || (!source.text && source.size != 0))
    return raddle_fail(RADDLE_INVALID_ARGUMENT, json ? "the text is null" : "json is null");
  Expected<CompileOptions> options = optionsFor(target, plan_for, multiprocessors);
  if (!options)
    return report(options.takeError());
  Expected<std::unique_ptr<Program>> program =
      Program::parse({source.text, source.size}, source.name);
  if (!program)
    return report(program.takeError());
  Expected<json::Array> plans = (*program)->plans(*options);
  if (!plans)
    return report(plans.takeError());
  return hand(std::move(*plans), json);
}

RaddleStatus raddle_find_attention(RaddleSource source, int as_written, char **json) {
  if (!json || (!source.text && source.size != 0))
    return raddle_fail(RADDLE_INVALID_ARGUMENT, json ? "the text is null" : "json is null");
  Expected<std::unique_ptr<Program>> program =
      Program::parse({source.text, source.size}, source.name);
  if (!program)
    return report(program.takeError());
  if (Error error = as_written ? Error::success() : (*program)->normalize())
    return report(std::move(error));
  return hand((*program)->findAttention(), json);
}

int64_t raddle_compile_count() { return compiles; }

int64_t raddle_cache_hit_count() { return cacheHits; }
