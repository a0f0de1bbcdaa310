#include "generators/cpu/markers.h"

#include "generators/algorithm/conversions.h"
#include "generators/cpu/shuffles.h"
#include "generators/cpu/staging.h"

namespace normkiln::compiler {

using namespace Halide;
using namespace Halide::Internal;

namespace {

constexpr std::string_view kPrefix = "normkiln:";

Expr marker(Type type, const std::string &kind, const Values &args, const std::string &buffer = "") {
  return Call::make(type, std::string(kPrefix) + kind + ":" + buffer, args, Call::PureExtern);
}

Expr store_marker(const std::string &kind, const std::string &buffer, Values args, const Expr &written) {
  if (written.defined()) args.push_back(written);
  return marker(Int(32), kind, args, buffer);
}

Values followed_by(Values first, const Values &rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

Expr first_lane(const Expr &e) { return simplify(extract_lane(e, 0)); }

Expr consecutive(const Expr &index, int lanes) {
  return lanes == 1 ? index : Ramp::make(index, make_one(index.type()), lanes);
}

Expr load(const std::string &buffer, Type type, const Expr &index) {
  return Load::make(type, buffer, consecutive(index, type.lanes()), {}, {}, const_true(type.lanes()), {});
}

class LowerMarkers : public IRMutator {
 public:
  LowerMarkers(const std::vector<Repeat> &repeats, int streamed_bytes, int vector_bytes, Staging &staging)
      : repeats_(repeats), streamed_bytes_(streamed_bytes), vector_bytes_(vector_bytes), staging_(staging) {}

 private:
  using IRMutator::visit;

  const std::vector<Repeat> &repeats_;
  int streamed_bytes_, vector_bytes_;
  Staging &staging_;
  Bindings bindings_;          // of the statement being rewritten
  std::vector<Stmt> effects_;  // likewise

  // Puts the pending values first, then their effects, then the statement that `rest` makes.
  template <typename Rest>
  Stmt flush(Rest rest) {
    const Bindings bindings = std::exchange(bindings_, {});
    std::vector<Stmt> block = std::exchange(effects_, {});
    block.push_back(rest());
    return bindings.around(Block::make(block));
  }

  Stmt visit(const Store *op) override {
    const Expr value = bindings_.bind(mutate(op->value));
    if (is_streamed(op->name)) return flush([&] { return store_blocks(op->name, first_lane(op->index), value, {}); });
    return flush([&] { return Store::make(op->name, value, op->index, op->param, op->predicate, op->alignment); });
  }

  Stmt visit(const Evaluate *op) override {
    const Expr value = mutate(op->value);
    return flush([&] { return Evaluate::make(value); });
  }

  Stmt visit(const LetStmt *op) override {
    bindings_.bind(op->name, mutate(op->value));
    // Halide lifts the common parts of one definition into a chain of lets. Its stores wait for the end of the chain.
    if (op->body.as<LetStmt>() || op->body.as<Store>()) return mutate(op->body);
    return flush([&] { return mutate(op->body); });
  }

  Expr visit(const Let *op) override {
    bindings_.bind(op->name, mutate(op->value));
    return mutate(op->body);
  }

  Stmt visit(const For *op) override {
    return For::make(op->name, op->min, op->extent, op->for_type, op->partition_policy, op->device_api,
                     mutate(op->body));
  }

  Stmt visit(const IfThenElse *op) override {
    return IfThenElse::make(op->condition, mutate(op->then_case), mutate(op->else_case));
  }

  // Halide gives a freed stack slot to the next Func. Markers use buffers after Halide last sees them, and a running
  // sum that shares its slot with an array cannot live in registers, so nothing is freed early.
  Stmt visit(const Free * /*op*/) override { return Evaluate::make(0); }

  Stmt visit(const Block *op) override {
    const auto *first = op->first.as<ProducerConsumer>();
    if (first == nullptr || !first->is_producer || !first->name.starts_with(kRunsLast)) return IRMutator::visit(op);
    const Stmt last = mutate(first->body);
    return Block::make(mutate(op->rest), last);
  }

  Stmt visit(const ProducerConsumer *op) override {
    if (op->is_producer && op->name.starts_with(kRunsLast))
      throw std::logic_error("a stage cannot be moved behind its use");
    Stmt s = IRMutator::visit(op);
    for (const Repeat &repeat : repeats_) {
      if (!op->is_producer || op->name != repeat.func) continue;
      const Expr flags = load(repeat.flags, repeat.flag_type.with_lanes(repeat.count), 0);
      const Expr bits = Reinterpret::make(UInt(repeat.count), flags < make_zero(flags.type()));
      const Expr any = bits != make_zero(bits.type());
      s = For::make(unique_name("repeat"), 0, repeat.limit, ForType::Serial, Partition::Never, DeviceAPI::None,
                    IfThenElse::make(any, s));
      s = IfThenElse::make(any, s);
    }
    return s;
  }

  Expr visit(const Call *op) override {
    if (!op->name.starts_with(kPrefix) || op->name == kFusedCall) return IRMutator::visit(op);
    const std::vector<std::string> parts = split_string(op->name, ":");
    const std::string &kind = parts[1], &buffer = parts[2];
    Values args;
    for (const Expr &arg : op->args) args.push_back(mutate(arg));

    if (kind == "after") return args[0];
    if (kind == "widen_paired") return widen_words(args[0], bindings_);
    if (kind == "narrow_paired") return narrow_to_words(args[0], bindings_);
    if (kind == "round_paired") return round_to_high_halves(args[0], bindings_);
    if (kind == "pair") return evens_then_odds(args[0], bindings_);
    if (kind == "unpair") return interleave_halves(args[0], bindings_);
    if (kind == "rotate_lanes") return rotate_each_pair(args[0], is_const_one(args[1]), bindings_);
    if (kind == "store_kept") return lower_store_kept(bindings_.bind(args[0]), std::span(args).subspan(1));
    if (kind == "load_kept") return lower_load_kept(op->type, std::span(args).subspan(2));
    if (kind == "kept_sum") return lower_kept_sum(op->type, args);

    const Expr index = first_lane(args[0]);
    if (kind == "load_stored") return load(buffer, op->type, index);
    if (kind == "lane_sum") return lower_lane_sum(buffer, op->type, index, args);
    if (kind == "make_room") {  // before the stores, in whichever order Halide has left the effects
      const auto columns = static_cast<int>(as_const_int(first_lane(args[2])).value_or(0));
      effects_.insert(effects_.begin(), staging_.make_room(buffer, args[1].type().element_of(), index, columns));
      return make_zero(op->type);
    }
    effects_.push_back(kind == "prefetch" ? lower_prefetch(buffer, args[1].type(), index)
                                          : lower_store(buffer, index, args, kind == "store_unless_null"));
    return make_zero(op->type);
  }

  static Stmt lower_prefetch(const std::string &buffer, Type element, const Expr &index) {
    return Evaluate::make(Call::make(element.element_of(), Call::prefetch,
                                     {Variable::make(Handle(), buffer), index, 1, 1}, Call::Intrinsic));
  }

  bool is_streamed(const std::string &buffer) const {
    return streamed_bytes_ != 0 && buffer.starts_with(kOutputBuffer);
  }

  // LLVM would split a streamed vector by itself, but out of order. A cache line that is left and entered again goes to
  // memory in parts, at half the speed.
  Stmt store_blocks(const std::string &buffer, const Expr &index, const Expr &value, const Expr &written) const {
    if (is_streamed(buffer) && streamed_bytes_ == kStaged) return Staging::store(buffer, index, value);
    const int all = value.type().lanes();
    const int lanes = is_streamed(buffer) ? std::min(streamed_bytes_ / value.type().bytes(), all) : all;
    std::vector<Stmt> blocks;
    for (int lane = 0; lane < all; lane += lanes) {
      const Expr part = lanes == all ? value : Shuffle::make_slice(value, lane, 1, lanes);
      const Stmt store = Store::make(buffer, part, consecutive(index + lane, lanes), {}, const_true(lanes), {});
      blocks.push_back(written.defined() ? IfThenElse::make(written < lane + lanes, store) : store);
    }
    return Block::make(blocks);
  }

  Stmt lower_store(const std::string &buffer, const Expr &index, const Values &args, bool unless_null) {
    Stmt s = store_blocks(buffer, index, bindings_.bind(args[1]), args.size() > 2 ? first_lane(args[2]) : Expr());
    if (!unless_null) return s;
    return IfThenElse::make(Reinterpret::make(UInt(64), Variable::make(Handle(), buffer)) != make_zero(UInt(64)), s);
  }

  Expr lower_store_kept(const Expr &value, std::span<const Expr> places) {
    const int lanes = value.type().lanes() / static_cast<int>(places.size());
    for (int i = 0; i < std::ssize(places); i++) {
      const Expr part = places.size() == 1 ? value : Shuffle::make_slice(value, i * lanes, 1, lanes);
      effects_.push_back(store_blocks(kScratchBuffer, first_lane(places[i]), part, {}));
    }
    return make_zero(Int(32, value.type().lanes()));
  }

  static Expr lower_load_kept(Type type, std::span<const Expr> places) {
    Values parts;
    for (const Expr &place : places)
      parts.push_back(
          load(kScratchBuffer, type.with_lanes(type.lanes() / static_cast<int>(places.size())), first_lane(place)));
    return parts.size() == 1 ? parts[0] : Shuffle::make_concat(parts);
  }

  Expr lower_kept_sum(Type type, const Values &args) {
    const Term term = {{}, {}, is_const_one(args[2])};
    const std::span places = std::span(args).subspan(4);
    const int count = static_cast<int>(as_const_int(args[1]).value_or(0) / std::ssize(places));
    const int lanes = std::min(count, vector_bytes_ / type.bytes());
    Values vectors;
    for (int first = 0; first < count; first += lanes) {
      for (const Expr &place : places) {
        const Expr vector = load(kScratchBuffer, type.with_lanes(lanes), place + first);
        vectors.push_back(is_const_one(args[3]) ? magnitude(vector) : vector);
      }
    }
    for (size_t half = vectors.size() / 2; half >= places.size(); half /= 2) {
      for (size_t i = 0; i < half; i++) vectors[i] = term.joined(vectors[i], vectors[i + half]);
    }
    // The order does not matter to a largest value.
    if (places.size() == 2 && term.takes_largest) vectors = {term.joined(vectors[0], vectors[1])};
    vectors.resize(std::min(vectors.size(), places.size()));
    const Expr sums = bindings_.bind(sum_lanes(vectors, term, bindings_));
    return vectors.size() == 1
               ? sums
               : term.joined(Shuffle::make_extract_element(sums, 0), Shuffle::make_extract_element(sums, 1));
  }

  Expr lower_lane_sum(const std::string &buffer, Type type, const Expr &index, const Values &args) {
    const int lanes = static_cast<int>(as_const_int(first_lane(args[1])).value_or(0));
    const int halves = is_const_one(args[2]) ? 2 : 1, width = lanes / halves, rows = type.lanes();
    Values vectors;
    for (int half = 0; half < halves; half++) {
      for (int row = 0; row < rows; row++) {
        vectors.push_back(load(buffer, type.with_lanes(width), simplify(index + (row * lanes) + (half * width))));
      }
    }
    const Term term = {{}, {}, is_const_one(args[3])};
    const Expr sums = bindings_.bind(sum_lanes(vectors, term, bindings_));
    return halves == 1 ? sums
                       : term.joined(Shuffle::make_slice(sums, 0, 1, rows), Shuffle::make_slice(sums, rows, 1, rows));
  }
};

}  // namespace

Expr after(const Expr &value, const Values &effects) {
  return effects.empty() ? value : marker(value.type(), "after", followed_by({value}, effects));
}

Expr store_at(const std::string &buffer, const Expr &index, const Expr &value, const Expr &written) {
  return store_marker("store", buffer, {index, value}, written);
}

Expr store_unless_null(const std::string &buffer, const Expr &index, const Expr &value, const Expr &written) {
  return store_marker("store_unless_null", buffer, {index, value}, written);
}

Expr prefetch(const std::string &buffer, Type element, const Expr &index) {
  return marker(Int(32), "prefetch", {index, make_zero(element)}, buffer);
}

Expr make_room(const std::string &buffer, Type element, const Expr &index, int columns) {
  return marker(Int(32), "make_room", {index, make_zero(element), columns}, buffer);
}

Expr lane_sum(const std::string &buffer, const Expr &any_element, const Expr &index, int lanes, bool paired,
              bool takes_largest) {
  return marker(any_element.type(), "lane_sum", {index, lanes, paired ? 1 : 0, takes_largest ? 1 : 0, any_element},
                buffer);
}

Expr store_kept(const Values &places, const Expr &value) {
  return marker(Int(32), "store_kept", followed_by({value}, places));
}

Expr load_kept(Type type, const Values &places, const Expr &lanes, const Expr &stage) {
  return marker(type, "load_kept", followed_by({lanes, stage}, places));
}

Expr load_stored(const std::string &buffer, Type type, const Expr &index, const Expr &stage) {
  return marker(type, "load_stored", {index, stage}, buffer);
}

Expr kept_sum(Type type, const Values &places, int count, const Term &term, bool of_magnitudes, const Expr &stage) {
  return marker(type, "kept_sum",
                followed_by({stage, count, term.takes_largest ? 1 : 0, of_magnitudes ? 1 : 0}, places));
}

Expr rotate_lanes(const Expr &value, bool paired) {
  return marker(value.type(), "rotate_lanes", {value, paired ? 1 : 0});
}

Expr widen_paired(const Expr &bits) { return marker(Float(32), "widen_paired", {bits}); }
Expr narrow_paired(const Expr &value) { return marker(UInt(16), "narrow_paired", {value}); }
Expr round_paired(const Expr &value) { return marker(Float(32), "round_paired", {value}); }
Expr pair(const Expr &value) { return marker(value.type(), "pair", {value}); }
Expr unpair(const Expr &value) { return marker(value.type(), "unpair", {value}); }

Stmt lower_markers(const Stmt &body, const std::vector<Repeat> &repeats, int streams, int vector_bytes) {
  Staging staging(vector_bytes);
  return staging.around(LowerMarkers(repeats, streams, vector_bytes, staging).mutate(body));
}

}  // namespace normkiln::compiler
