#include "RandomInputs.h"

#include "Execution.h"
#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/StringExtras.h"

#include <numeric>
#include <random>

using namespace llvm;

namespace raddle {
namespace {

using enum Count;
using Shape = std::vector<int64_t>;

/// The size of each kind of axis.
class Sizes {
public:
  explicit Sizes(std::map<Count, int64_t> fixed) : known(std::move(fixed)) {}

  /// The latest array counts, so that v follows k even where nothing tells k from q.
  void learn(const Role &role, const Shape &shape) {
    for (auto [count, size] : zip(role.axes, shape))
      if (!role.broadcasts)
        known[count] = std::min(size, RADDLE_MAX_AXIS);
  }

  int64_t operator[](Count count) const {
    if (auto found = known.find(count); found != known.end())
      return found->second;
    switch (count) {
    case Sequences:
      return known.contains(Bounds) ? std::max<int64_t>(known.at(Bounds) - 1, 0) : 2;
    case Bounds:
      return (*this)[Sequences] + 1;
    case SequencePages:
      return divideCeilSigned((*this)[Keys], std::max<int64_t>((*this)[PageSlots], 1));
    case Pages:
      return (*this)[Sequences] * (*this)[SequencePages];
    default:
      return 200;
    }
  }

  /// The slots of one sequence, and of the whole cache.
  int64_t capacity() const {
    return paged() ? (*this)[SequencePages] * (*this)[PageSlots] : (*this)[Keys];
  }
  int64_t slots() const {
    return paged() ? (*this)[Pages] * (*this)[PageSlots] : (*this)[Sequences] * (*this)[Keys];
  }

private:
  bool paged() const { return known.contains(PageSlots); }

  std::map<Count, int64_t> known;
};

void fillScales(HostArray &array, double scale, std::mt19937 &generator) {
  std::uniform_real_distribution<double> near(scale / 2, scale * 2);
  bool e4m3 = array.type.code == RADDLE_FLOAT8_E4M3FN;
  const fltSemantics &bytes = e4m3 ? APFloat::Float8E4M3FN() : APFloat::Float8E8M0FNU();
  for (int64_t i = 0; i < array.size(); ++i) {
    APFloat value(near(generator));
    if (!array.holdsIntegers()) {
      array.setReal(i, value.convertToDouble());
      continue;
    }
    bool inexact = false;
    value.convert(bytes, APFloat::rmNearestTiesToEven, &inexact);
    array.setInteger(i, value.bitcastToAPInt().getSExtValue());
  }
}

void fill(HostArray &array, const Role &role, const Sizes &sizes, std::mt19937 &generator) {
  Contents contents = role.contents;
  if (contents == Contents::Scales) {
    fillScales(array, role.scale, generator);
    return;
  }
  if (!array.holdsIntegers()) {
    std::normal_distribution<double> normal(0, contents == Contents::Weights ? kWeightSize : 1);
    for (int64_t i = 0; i < array.size(); ++i)
      array.setReal(i, normal(generator));
    return;
  }
  auto below = [&](int64_t end) {
    return static_cast<int64_t>(generator() % std::max<int64_t>(end, 1));
  };
  // Each page or slot once, in a random order.
  std::vector<int64_t> order;
  if (contents == Contents::Pages || contents == Contents::Slots) {
    order.resize(
        std::min(contents == Contents::Pages ? sizes[Pages] : sizes.slots(), RADDLE_MAX_AXIS));
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator);
  }
  auto element = [&](int64_t i) -> int64_t {
    switch (contents) {
    case Contents::Lengths:
      return sizes.capacity() - below(sizes.capacity() / 2);
    case Contents::Starts:
      return below(sizes.capacity() - sizes[Queries] + 1);
    case Contents::Pages:
      return order.empty() ? 0 : order[i % order.size()];
    case Contents::Slots:
      // Tokens for which there is no room are not written.
      return i < std::ssize(order) ? order[i] : -1;
    case Contents::Positions:
      return below(sizes[Positions]);
    case Contents::QueryOffsets:
    case Contents::KeyOffsets:
      return sizes[contents == Contents::KeyOffsets ? Keys : Queries] * i /
             std::max<int64_t>(array.size() - 1, 1);
    case Contents::IntegerCodes:
      return below(256);
    case Contents::Fp8Codes:
      // Without the exponent's top bit, a code of either format is finite and under 2.
      return below(256) & 0xBF;
    case Contents::Any:
    case Contents::Scales:
    case Contents::Weights:
      break;
    }
    return below(8);
  };
  for (int64_t i = 0; i < array.size(); ++i)
    array.setInteger(i, array.type.code == RADDLE_BOOL ? below(2) : element(i));
}

} // namespace

Error addRandomInputs(const RaddleFunction *function, const Roles &roles, ArrayRef<Shape> shapes,
                      std::vector<HostArray> &inputs) {
  Sizes sizes(roles.fixed);
  size_t given = inputs.size();
  for (auto [role, input] : zip(roles.inputs, inputs))
    sizes.learn(role, input.shape);
  for (size_t i = given; i < roles.inputs.size(); ++i) {
    const RaddleParameter &parameter = *raddle_function_parameter(function, i);
    Shape shape;
    for (auto [count, axis] : zip(roles.inputs[i].axes, ArrayRef(parameter.axes, parameter.rank)))
      shape.push_back(axis.size == RADDLE_DYNAMIC ? sizes[count] : axis.size);
    if (parameter.rank != 0 && !shapes.empty())
      if (const Shape &chosen = shapes.consume_front(); !chosen.empty())
        shape = chosen;
    sizes.learn(roles.inputs[i], shape);
    if (Error error = HostArray::create(typeOf(parameter), shape).moveInto(inputs.emplace_back()))
      return error;
  }
  if (!shapes.empty())
    return createStringError("--shape " + join(map_range(shapes.front(), itostr), "x") +
                             " has no random array left to describe");
  std::mt19937 generator(std::mt19937::default_seed);
  for (size_t i = given; i < inputs.size(); ++i)
    fill(inputs[i], roles.inputs[i], sizes, generator);
  return Error::success();
}

} // namespace raddle
