#include "Execution.h"
#include "Npy.h"
#include "RandomInputs.h"
#include "Tools.h"
#include "raddle-c/compiler.h"
#include "raddle/Compiler/Files.h"
#include "raddle/Compiler/Program.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"

#include <chrono>

using namespace llvm;
using namespace raddle;

namespace {

struct Flags {
  cl::OptionCategory category{"Options"};
  cl::opt<std::string> path{cl::Positional, cl::Required, cl::desc("<file.mlir or file.so>"),
                            cl::cat(category)};
  cl::opt<std::string> functionName{
      "function", cl::desc("The function to run, if there are several"), cl::cat(category)};
  cl::opt<std::string> target{"target",
                              cl::desc("cpu, sm_90a or sm_80; by default the GPU if there is one"),
                              cl::cat(category)};
  cl::opt<std::string> planFor{"plan-for", cl::desc("Run this target's plans on the CPU"),
                               cl::cat(category)};
  cl::opt<int64_t> multiprocessors{
      "multiprocessors", cl::desc("Those that a GPU's plans should fill; by default the GPU's"),
      cl::value_desc("count"), cl::cat(category)};
  cl::list<std::string> inputFlags{
      "input", cl::desc("The next input: a .npy file, or a number for a scalar"),
      cl::cat(category)};
  cl::list<std::string> outputFlags{
      "output",
      cl::desc("The .npy file for the next output, or after those the next written cache"),
      cl::cat(category)};
  cl::opt<bool> randomInputs{"random", cl::desc("Make up the inputs that --input does not give"),
                             cl::cat(category)};
  cl::list<std::string> shapeFlags{
      "shape", cl::desc("The shape of the next random array, as 2x8x100x64"), cl::cat(category)};
  cl::opt<bool> checkResults{"check", cl::desc("Compare with the reference interpreter"),
                             cl::cat(category)};
  cl::opt<bool> benchmark{"benchmark", cl::desc("Time the function"), cl::cat(category)};
};
ManagedStatic<Flags> flags;

const ExitOnError check("raddle-run: ");

[[noreturn]] void fail(const Twine &message) {
  check(createStringError(message));
  llvm_unreachable("the check exits");
}

std::string chooseTarget() {
  if (!flags->target.empty())
    return flags->target;
  if (std::string chosen = sys::Process::GetEnv("RADDLE_TARGET").value_or(""); !chosen.empty())
    return chosen;
  int device = -1;
  const char *chosen = "cpu";
  if (flags->planFor.empty() && (raddle_gpu_in_use(&device) != RADDLE_OK ||
                                 (device >= 0 && raddle_gpu_target(device, &chosen) != RADDLE_OK)))
    errs() << "raddle-run: warning: running on the CPU, because " << raddle_last_error() << "\n";
  return chosen;
}

std::optional<int64_t> chooseMultiprocessors(const CompileOptions &options) {
  if (flags->multiprocessors.getNumOccurrences() != 0)
    return flags->multiprocessors.getValue();
  if (!infoOf(options.planFor).isGpu)
    return std::nullopt;
  int64_t count = 0;
  if (std::string chosen = sys::Process::GetEnv("RADDLE_MULTIPROCESSORS").value_or("");
      !chosen.empty()) {
    if (!to_integer(chosen, count, 10) || count < 1 || count > kMostMultiprocessors)
      fail(formatv("RADDLE_MULTIPROCESSORS is '{0}', expected a count from 1 to {1}", chosen,
                   kMostMultiprocessors));
    return count;
  }
  // If the GPU is missing, the call says so.
  if (infoOf(options.target).isGpu && raddle_gpu_multiprocessors(0, &count) == RADDLE_OK)
    return count;
  return std::nullopt;
}

bool isCompiled(StringRef contents) { return contents.starts_with("\177ELF"); }

RaddleModule *openModule(StringRef contents) {
  RaddleModule *module = nullptr;
  if (!isCompiled(contents)) {
    std::string where = chooseTarget(), plans = flags->planFor;
    if (plans.empty() && where == "cpu")
      plans = sys::Process::GetEnv("RADDLE_PLAN_FOR").value_or("");
    CompileOptions options = check(CompileOptions::forTarget(where, plans));
    options.multiprocessors = chooseMultiprocessors(options);
    // The C API would take 0 for the default.
    check(options.planned().takeError());
    check(toError(raddle_compile_with_multiprocessors(
        {contents.data(), contents.size(), flags->path.c_str()}, where.c_str(), plans.c_str(),
        options.multiprocessors.value_or(0), &module)));
    errs() << raddle_last_remarks();
    return module;
  }
  if (flags->checkResults || !flags->planFor.empty())
    fail("--check and --plan-for need a .mlir file, but " + flags->path + " is compiled");
  if (flags->multiprocessors.getNumOccurrences() != 0)
    fail("--multiprocessors needs a .mlir file, but " + flags->path + " is compiled");
  check(toError(raddle_module_load(flags->path.c_str(), &module)));
  if (!flags->target.empty() && flags->target != raddle_module_target(module))
    fail(flags->path + " was compiled for " + raddle_module_target(module) + ", not " +
         flags->target);
  return module;
}

const RaddleFunction *chooseFunction(const RaddleModule *module) {
  size_t count = raddle_module_function_count(module);
  if (flags->functionName.empty() && count != 1)
    fail(flags->path + " has " + Twine(count) + " functions; choose one with --function");
  const RaddleFunction *function = raddle_module_function(module, 0);
  if (!flags->functionName.empty())
    check(toError(raddle_module_find(module, flags->functionName.c_str(), &function)));
  return function;
}

HostArray readInput(StringRef flag, const RaddleParameter &parameter) {
  int64_t integer = 0;
  double real = 0;
  if (parameter.rank == 0 && !flag.ends_with(".npy")) {
    HostArray scalar = check(HostArray::create({typeOf(parameter).code, 64, 1}, {}));
    if (scalar.holdsIntegers() ? !to_integer(flag, integer, 10) : !to_float(flag, real))
      fail(Twine(parameter.name) + " needs " +
           (scalar.holdsIntegers() ? "an integer" : "a number") + ", got '" + flag + "'");
    scalar.holdsIntegers() ? scalar.setInteger(0, integer) : scalar.setReal(0, real);
    return scalar;
  }
  Expected<HostArray> array = parseNpy(check(readFile(flag)));
  if (!array)
    fail("cannot read " + flag + ": " + toString(array.takeError()));
  // A file does not say which kind of FP8 its opaque bytes are.
  if (elementTypeOf(array->type) == ElementType::E4M3 &&
      parameter.type_code >= RADDLE_FLOAT8_E4M3FN)
    array->type = typeOf(parameter);
  return std::move(*array);
}

std::vector<int64_t> parseShape(StringRef flag) {
  std::vector<int64_t> shape;
  if (flag.empty())
    return shape;
  for (StringRef size : split(flag, 'x'))
    if (!to_integer(size, shape.emplace_back(), 10) || shape.back() < 0)
      fail("--shape needs sizes such as 2x8x100x64, got '" + flag + "'");
  return shape;
}

std::vector<HostArray> gatherInputs(const RaddleFunction *function, mlir::func::FuncOp graph) {
  size_t count = raddle_function_input_count(function);
  if (flags->inputFlags.size() > count ||
      (flags->inputFlags.size() < count && !flags->randomInputs))
    fail(formatv("{0} takes {1} inputs, got {2}; give each with --input, or use --random",
                 raddle_function_name(function), count, flags->inputFlags.size()));
  std::vector<HostArray> inputs;
  for (auto [index, flag] : enumerate(flags->inputFlags))
    inputs.push_back(readInput(flag, *raddle_function_parameter(function, index)));
  check(addRandomInputs(function, findRoles(function, graph),
                        map_to_vector(flags->shapeFlags, parseShape), inputs));
  return inputs;
}

/// Whether two outputs, which need not exist yet, are one file. A device takes any number.
bool collide(StringRef a, StringRef b) {
  if (a == "-" || b == "-" || sys::fs::exists(a))
    return a != "-" && overwrites(b, a);
  auto folder = [](StringRef file) {
    return sys::path::has_parent_path(file) ? sys::path::parent_path(file) : ".";
  };
  return sys::path::filename(a) == sys::path::filename(b) &&
         sys::fs::equivalent(folder(a), folder(b));
}

void checkOutputs(const RaddleFunction *function) {
  std::vector<size_t> written = writtenParameters(function);
  if (flags->outputFlags.size() > written.size())
    fail(formatv("{0} has {1} outputs, but --output names {2}", raddle_function_name(function),
                 written.size(), flags->outputFlags.size()));
  for (auto [index, output] : enumerate(flags->outputFlags)) {
    if (overwrites(output, flags->path))
      fail("--output names the program, " + flags->path);
    // A cache may go back to the file that it came from, as the call writes it in place.
    bool updates = written[index] < flags->inputFlags.size() &&
                   overwrites(output, flags->inputFlags[written[index]]);
    for (const std::string &input : flags->inputFlags)
      if (!updates && overwrites(output, input))
        fail("--output names an input, " + input);
    for (size_t earlier = 0; earlier < index; ++earlier)
      if (collide(flags->outputFlags[earlier], output))
        fail("--output names " + output + " twice");
  }
}

/// Where the tool's own words go: not into an array on standard output.
raw_ostream &report() { return is_contained(flags->outputFlags, "-") ? errs() : outs(); }

const char *writtenName(const RaddleFunction *function, size_t index) {
  return raddle_function_parameter(function, writtenParameters(function)[index])->name;
}

/// The norm of the difference over the norm of `expected`. Equal infinities and NaNs agree.
double relativeError(ArrayRef<double> actual, ArrayRef<double> expected) {
  double difference = 0, size = 0;
  for (auto [x, y] : zip_equal(actual, expected)) {
    difference += x == y || (std::isnan(x) && std::isnan(y)) ? 0 : (x - y) * (x - y);
    size += std::isfinite(y) ? y * y : 0;
  }
  return difference == 0 ? 0 : std::sqrt(difference / size);
}

bool matchesReference(mlir::func::FuncOp graph, const RaddleFunction *function,
                      ArrayRef<HostArray> inputs, ArrayRef<HostArray> outputs) {
  std::vector<reference::Array> expected =
      check(reference::evaluate(graph, map_to_vector(inputs, std::mem_fn(&HostArray::widen))));
  if (expected.size() != outputs.size())
    fail("--check needs a graph of raddle ops");
  // A result is as exact as the coarsest type that went into it.
  double limit = 2e-5;
  for (const HostArray &input : inputs) {
    std::optional<ElementType> type = elementTypeOf(input.type);
    limit = std::max(limit, type == ElementType::BF16 ? 6e-3 : type == ElementType::F16 ? 1e-3 : 0);
  }
  bool allPass = true;
  for (auto [index, output] : enumerate(outputs)) {
    reference::Array actual = output.widen();
    double error = actual.integers != expected[index].integers
                       ? 1
                       : relativeError(actual.reals, expected[index].reals);
    report() << formatv("check {0}: relative error {1:e1} against f64, limit {2:e0}: {3}\n",
                        writtenName(function, index), error, limit,
                        error < limit ? "passed" : "FAILED");
    allPass &= error < limit;
  }
  return allPass;
}

/// The median time of a call, over batches long enough to hide the wait for a GPU.
void printTime(Execution &execution) {
  auto seconds = [&](int64_t calls) {
    auto start = std::chrono::steady_clock::now();
    check(execution.run(calls));
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
           static_cast<double>(calls);
  };
  auto calls = static_cast<int64_t>(std::clamp(0.02 / seconds(1), 1.0, 1000.0));
  std::array<double, 9> times = {};
  std::ranges::generate(times, [&] { return seconds(calls); });
  sort(times);
  report() << formatv("time: {0:f1} us a call, the median of {1} batches of {2}\n",
                      times[times.size() / 2] * 1e6, times.size(), calls);
}

} // namespace

int raddle::runMain(int argc, char **argv) {
  cl::HideUnrelatedOptions(flags->category);
  cl::SetVersionPrinter([](raw_ostream &out) { out << "raddle-run " RADDLE_VERSION "\n"; });
  cl::ParseCommandLineOptions(argc, argv, "Runs one function of a Raddle program.\n");
  std::string contents = check(readFile(flags->path));
  std::unique_ptr<RaddleModule, void (*)(RaddleModule *)> module(openModule(contents),
                                                                 raddle_module_free);
  const RaddleFunction *function = chooseFunction(module.get());
  checkOutputs(function);
  std::unique_ptr<Program> program;
  mlir::func::FuncOp graph;
  if (!isCompiled(contents)) {
    program = check(Program::parse(contents, flags->path));
    check(program->normalize());
    graph = program->module().lookupSymbol<mlir::func::FuncOp>(raddle_function_name(function));
  }
  std::vector<HostArray> inputs = gatherInputs(function, graph);

  StringRef where = raddle_module_target(module.get());
  Execution execution(function, where != "cpu");
  check(execution.prepare(inputs));
  check(execution.run());
  std::vector<HostArray> outputs = check(execution.results());
  for (auto [index, output] : enumerate(outputs))
    report() << raddle_function_name(function) << " on " << where << ": "
             << writtenName(function, index) << " is " << typeText(output) << "\n";
  if (flags->checkResults && !matchesReference(graph, function, inputs, outputs))
    return 1;
  if (flags->benchmark)
    printTime(execution);
  // A run that fails leaves every file as it was.
  std::vector<std::pair<std::string, std::string>> files;
  for (auto [path, output] : zip(flags->outputFlags, outputs))
    files.emplace_back(path, formatNpy(output));
  check(writeFiles(to_vector_of<std::pair<StringRef, StringRef>>(files)));
  return 0;
}
