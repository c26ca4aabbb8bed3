// The ops of a mixture-of-experts layer.
#include "Reference/Ops.h"

#include <cmath>

using namespace mlir;

namespace raddle::reference {

static Array zeros(int64_t rows, int64_t columns) {
  return {{rows, columns}, std::vector<double>(rows * columns), {}};
}

static MutableArrayRef<double> rowOf(Array &matrix, int64_t row) {
  return MutableArrayRef(matrix.reals).slice(row * matrix.shape[1], matrix.shape[1]);
}

std::vector<int64_t> ranked(ArrayRef<double> values) {
  auto order = llvm::to_vector(llvm::seq(std::ssize(values)));
  auto standing = [&](int64_t i) {
    return std::tuple(std::isnan(values[i]), std::isnan(values[i]) ? 0 : -values[i], i);
  };
  llvm::sort(order, [&](int64_t a, int64_t b) { return standing(a) < standing(b); });
  return {order.begin(), order.end()};
}

static std::vector<double> scoresOf(ArrayRef<double> logits, bool sigmoid) {
  double top = std::numeric_limits<double>::lowest(), total = 0;
  for (double logit : logits)
    top = std::fmax(top, logit);
  for (double logit : logits)
    total += std::exp(logit - top);
  std::vector<double> scores;
  for (double logit : logits)
    scores.push_back(sigmoid      ? 1 / (1 + std::exp(-logit))
                     : total == 0 ? 0
                                  : std::exp(logit - top) / total);
  return scores;
}

/// The experts that may be chosen, best first.
static std::vector<int64_t> candidates(MoeRouteOp op, ArrayRef<double> merits) {
  int64_t groups = op.getGroups().value_or(1), size = std::ssize(merits) / groups;
  std::vector<double> sums(groups);
  for (int64_t g = 0; g < groups; ++g) {
    ArrayRef<double> own = merits.slice(g * size, size);
    std::vector<int64_t> order = ranked(own);
    for (int64_t e : ArrayRef(order).take_front(op.getByBest() ? 1 : 2))
      sums[g] += own[e];
  }
  std::vector<int64_t> kept = ranked(sums), experts = ranked(merits);
  kept.resize(op.getKeep().value_or(1));
  llvm::erase_if(experts, [&](int64_t e) { return !llvm::is_contained(kept, e / size); });
  return experts;
}

void run(MoeRouteOp op, Environment &values) {
  Array &logits = values[op.getLogits()];
  int64_t tokens = logits.shape[0], top = op.getIds().getType().getDimSize(1);
  Array &weights = values[op.getWeights()] = {{tokens, top}, {}, {}};
  Array &ids = values[op.getIds()] = weights;
  double scale = op.getScale() ? values[op.getScale()].reals[0] : 1;
  for (int64_t t = 0; t < tokens; ++t) {
    std::vector<double> scores = scoresOf(rowOf(logits, t), op.getSigmoid());
    std::vector<double> merits = op.getBias() || op.getGroups() ? scores : rowOf(logits, t).vec();
    for (size_t e = 0; op.getBias() && e < merits.size(); ++e)
      merits[e] += values[op.getBias()].reals[e];
    std::vector<int64_t> chosen = candidates(op, merits);
    chosen.resize(top);
    double sum = 0;
    for (int64_t e : chosen)
      sum += scores[e];
    for (int64_t e : chosen) {
      ids.integers.push_back(e);
      weights.reals.push_back(scale * (!op.getNormalize() ? scores[e]
                                       : sum == 0         ? 0
                                                          : scores[e] / sum));
    }
  }
}

void run(MoeSortOp op, Environment &values) {
  const Array &ids = values[op.getIds()];
  int64_t count = ids.shape[0], top = ids.shape[1],
          experts = op.getOffsets().getType().getDimSize(0) - 1;
  Array &offsets = values[op.getOffsets()] = {{experts + 1}, {}, {}};
  Array &tokens = values[op.getTokens()] = {{count * top}, {}, {}};
  Array &choices = values[op.getChoices()] = tokens;
  Array &places = values[op.getPlaces()] = {{top, count}, {}, ids.integers};
  for (int64_t e = 0; e <= experts; ++e) {
    offsets.integers.push_back(std::ssize(tokens.integers));
    for (int64_t i = 0; i < count * top; ++i) {
      int64_t id = ids.integers[i];
      if (e != (id >= 0 && id < experts ? id : experts))
        continue;
      places.integers[i % top * count + i / top] = e < experts ? std::ssize(tokens.integers) : -1;
      tokens.integers.push_back(i / top);
      choices.integers.push_back(i % top);
    }
  }
}

static Array gather(Value source, Value tokens, ValueRange weigh, Environment &values) {
  Array &x = values[source];
  Array rows = zeros(values[tokens].shape[0], x.shape[1]);
  for (int64_t r = 0; r < rows.shape[0]; ++r) {
    int64_t t = values.entry(tokens, r);
    if (t < 0 || t >= x.shape[0])
      continue;
    double weight = 1;
    if (!weigh.empty()) {
      int64_t c = values.entry(weigh[1], r);
      weight = c >= 0 && c < values[weigh[0]].shape[1] ? rowOf(values[weigh[0]], t)[c] : 0;
    }
    llvm::transform(rowOf(x, t), rowOf(rows, r).begin(), [&](double a) { return a * weight; });
  }
  return rows;
}

void run(MoeDispatchOp op, Environment &values) {
  values[op] = gather(op.getX(), op.getTokens(), op.getWeigh(), values);
}

static Array activate(Array x, Value activation, std::optional<Gate> gate, Environment &values) {
  int64_t width = x.shape[1] / (gate ? 2 : 1);
  Array out = zeros(x.shape[0], width);
  for (int64_t r = 0; r < x.shape[0]; ++r) {
    ArrayRef<double> row = rowOf(x, r);
    for (int64_t i = 0; i < width; ++i) {
      SmallVector<double> given = {row[gate == Gate::Interleaved ? 2 * i : i]};
      if (gate)
        given.push_back(row[gate == Gate::Interleaved ? 2 * i + 1 : width + i]);
      if (gate == Gate::Second)
        std::swap(given[0], given[1]);
      rowOf(out, r)[i] = applyActivation(activation, given, values);
    }
  }
  return out;
}

void run(MoeActivateOp op, Environment &values) {
  values[op] = activate(values[op.getX()], op.getActivation(), op.getGate(), values);
}

void run(GroupedMatmulOp op, Environment &values) {
  Array x =
      op.getGather() ? gather(op.getX(), op.getGather(), op.getWeigh(), values) : values[op.getX()];
  int64_t depth = op.getDepth(), columns = op.getColumns();
  const std::vector<double> &w = values[op.getW()].reals;
  Array out = zeros(x.shape[0], columns);
  auto offset = [&](int64_t e) {
    return std::clamp<int64_t>(values.entry(op.getOffsets(), e, e * x.shape[0]), 0, x.shape[0]);
  };
  for (int64_t e = 0; e < op.getExperts(); ++e) {
    for (int64_t r = offset(e); r < offset(e + 1); ++r) {
      for (int64_t n = 0; n < columns; ++n) {
        double sum = op.getBias() ? rowOf(values[op.getBias()], e)[n] : 0;
        for (int64_t k = 0; k < depth; ++k)
          sum += x.reals[r * depth + k] *
                 w[e * depth * columns + (op.getTransposed() ? n * depth + k : k * columns + n)];
        rowOf(out, r)[n] = sum;
      }
    }
  }
  values[op] = op.getActivation() ? activate(out, op.getActivation(), op.getGate(), values) : out;
}

void run(MoeCombineOp op, Environment &values) {
  Array &rows = values[op.getRows()];
  int64_t top = values[op.getPlaces()].shape[0], tokens = values[op.getPlaces()].shape[1];
  Array &out = values[op] = zeros(tokens, rows.shape[1]);
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t c = 0; c < top; ++c) {
      int64_t place = values.entry(op.getPlaces(), c * tokens + t);
      if (place < 0 || place >= rows.shape[0])
        continue;
      double weight = op.getWeights() ? rowOf(values[op.getWeights()], t)[c] : 1;
      for (auto [sum, term] : llvm::zip(rowOf(out, t), rowOf(rows, place)))
        sum += weight * term;
    }
  }
}

} // namespace raddle::reference
