#include "Tools.h"
#include "raddle/Compiler/Files.h"
#include "raddle/Compiler/Program.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/Process.h"

using namespace llvm;
using namespace raddle;

namespace {

enum class Emit : uint8_t { Plan, Tile, Schedule, Gpu, Ptx, Object, Shared };

struct Flags {
  cl::OptionCategory category{"Options"};
  cl::opt<std::string> input{cl::Positional, cl::Required, cl::desc("<file.mlir>"),
                             cl::cat(category)};
  cl::opt<std::string> output{"o", cl::desc("Where to write; standard output by default"),
                              cl::value_desc("path"), cl::init("-"), cl::cat(category)};
  cl::opt<std::string> target{"target", cl::desc("cpu (the default), sm_90a or sm_80"),
                              cl::init("cpu"), cl::cat(category)};
  cl::opt<std::string> planFor{"plan-for", cl::desc("Run this target's plans on the CPU"),
                               cl::cat(category)};
  cl::opt<int64_t> multiprocessors{"multiprocessors",
                                   cl::desc("Those that a GPU's plans should fill; 132 by default"),
                                   cl::value_desc("count"), cl::cat(category)};
  cl::opt<unsigned> cpuLevel{"cpu-level",
                             cl::desc("x86-64 level: 3 (AVX2) or 4 (AVX-512); by "
                                      "default this machine's"),
                             cl::cat(category)};
  cl::opt<std::string> symbol{"symbol",
                              cl::desc("The one name that --emit=object exports its module under"),
                              cl::value_desc("name"), cl::cat(category)};
  cl::opt<Emit> emit{
      "emit", cl::desc("What to write"), cl::Required, cl::cat(category),
      cl::values(clEnumValN(Emit::Plan, "plan", "each op's plan, with its reasons"),
                 clEnumValN(Emit::Tile, "tile", "the kernels on tiles"),
                 clEnumValN(Emit::Schedule, "schedule", "the kernels with their roles and rings"),
                 clEnumValN(Emit::Gpu, "gpu", "the kernels in the gpu and nvvm dialects"),
                 clEnumValN(Emit::Ptx, "ptx", "the kernels' PTX"),
                 clEnumValN(Emit::Object, "object", "an object file"),
                 clEnumValN(Emit::Shared, "shared", "a shared object, for the runtime to load"))};
};
ManagedStatic<Flags> flags;

Error checkFlags(const CompileOptions &options) {
  if (options.cpuLevel != 3 && options.cpuLevel != 4)
    return createStringError("--cpu-level must be 3 or 4");
  if (!infoOf(options.target).isGpu &&
      is_contained({Emit::Schedule, Emit::Gpu, Emit::Ptx}, flags->emit))
    return createStringError("this --emit needs a GPU target; add --target=sm_90a");
  if (flags->emit >= Emit::Object && flags->output == "-" && sys::Process::StandardOutIsDisplayed())
    return createStringError("this --emit writes binary data; name a file with -o");
  if (flags->symbol.getNumOccurrences() != 0 &&
      (flags->emit != Emit::Object || flags->symbol.empty()))
    return createStringError("--symbol needs a name, and --emit=object");
  if (overwrites(flags->output, flags->input))
    return createStringError("-o names the input, " + flags->input);
  return Error::success();
}

Expected<std::string> describePlans(Program &program, const CompileOptions &options) {
  Expected<json::Array> plans = program.plans(options);
  if (!plans)
    return plans.takeError();
  std::string text = plans->empty() ? "no op needs a plan\n" : "";
  for (const json::Value &plan : *plans)
    text += plan.getAsObject()->getString("text").value_or("").str() + "\n";
  return text;
}

Expected<std::string> produce(Program &program, const CompileOptions &options) {
  switch (flags->emit) {
  case Emit::Plan:
    return describePlans(program, options);
  case Emit::Tile:
    return program.emitIR(options, Level::Tile);
  case Emit::Schedule:
    return program.emitIR(options, Level::Schedule);
  case Emit::Gpu:
    return program.emitIR(options, Level::Lowered);
  case Emit::Ptx:
    return program.emitPTX(options);
  case Emit::Object:
    return program.emitLinkable(options, flags->symbol);
  case Emit::Shared:
    break;
  }
  Expected<std::string> object = program.emitObject(options);
  return object ? linkSharedObject(*object) : std::move(object);
}

} // namespace

int raddle::compileMain(int argc, char **argv) {
  cl::HideUnrelatedOptions(flags->category);
  cl::SetVersionPrinter([](raw_ostream &out) { out << "raddle-compile " RADDLE_VERSION "\n"; });
  cl::ParseCommandLineOptions(argc, argv, "Compiles a Raddle program. It needs no GPU.\n");
  ExitOnError check("raddle-compile: ");
  std::optional<int64_t> count;
  if (flags->multiprocessors.getNumOccurrences() != 0)
    count = flags->multiprocessors;
  CompileOptions options = check(CompileOptions::forTarget(flags->target, flags->planFor, count));
  if (flags->cpuLevel.getNumOccurrences() != 0)
    options.cpuLevel = flags->cpuLevel;
  check(checkFlags(options));
  std::unique_ptr<Program> program =
      check(Program::parse(check(readFile(flags->input)), flags->input));
  check(writeFile(flags->output, check(produce(*program, options))));
  errs() << program->remarks();
  return 0;
}
