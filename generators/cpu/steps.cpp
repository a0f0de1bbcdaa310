#include "generators/cpu/steps.h"

#include <set>

namespace normkiln::compiler {

using namespace Halide;
using namespace Halide::Internal;

namespace {

Expr number_named(const std::string &name) { return Variable::make(Int(32), name); }

bool is_over_steps(const For *loop) { return loop->name == std::string(kOutputBuffer) + ".s0." + kStep; }

Stmt with_body(const For *loop, const Expr &extent, const Stmt &body) {
  return For::make(loop->name, loop->min, extent, loop->for_type, loop->partition_policy, loop->device_api, body);
}

Stmt on_stack(const std::string &name, Type type, int count, const Stmt &body) {
  return Allocate::make(name, type, MemoryType::Stack, {count}, const_true(), body);
}

Expr lanes_from(const Expr &first, int lanes) { return lanes == 1 ? first : Ramp::make(first, 1, lanes); }

Expr load_where(const std::string &buffer, Type type, const Expr &index, const Expr &mask = {}) {
  return Load::make(type, buffer, index, {}, {}, mask.defined() ? mask : const_true(type.lanes()), {});
}

Stmt store_from_start(const std::string &buffer, const Expr &value) {
  const int lanes = value.type().lanes();
  return Store::make(buffer, value, lanes_from(0, lanes), {}, const_true(lanes), {});
}

class RaggedStep : public IRMutator {
 public:
  RaggedStep(int step, const std::vector<Tensor> &tensors) : step_(step) {
    for (const Tensor &tensor : tensors) {
      if (tensor.kind == Kind::kRow) of_rows_.insert(tensor.buffer);
    }
  }

 private:
  using IRMutator::visit;

  static std::string copy_of(const std::string &buffer) { return "step_of_" + buffer; }
  static Expr is_in_call(const Expr &rows) { return cast(Int(32, rows.type().lanes()), rows) < number_named("rows"); }

  Stmt visit(const Allocate *op) override {
    if (op->name.find(kFolded) != std::string::npos)
      folded_[op->name] = op->type.with_lanes(op->constant_allocation_size());
    return IRMutator::visit(op);
  }

  Stmt visit(const ProducerConsumer *op) override {
    if (!op->is_producer) return IRMutator::visit(op);
    Stmt body = mutate(op->body);
    for (const auto &[buffer, all] : folded_) {
      if (buffer == op->name || buffer.starts_with(op->name + "."))
        body = Block::make(IfThenElse::make(rows_here_ < step_, store_from_start(buffer, make_zero(all))), body);
    }
    return ProducerConsumer::make_produce(op->name, body);
  }

  Stmt visit(const For *op) override {
    if (op->name.find(std::string(".") + kInStep) != std::string::npos)
      return with_body(op, rows_here_ / simplify(step_ / op->extent), mutate(op->body));
    if (!is_over_steps(op)) return IRMutator::visit(op);
    first_row_ = number_named(op->name) * step_;
    rows_here_ = min(number_named("rows") - first_row_, step_);
    Stmt body = mutate(op->body);
    const Expr rows = lanes_from(first_row_, step_);
    for (const auto &[buffer, type] : read_) {
      const Stmt copy = IfThenElse::make(
          rows_here_ == step_, store_from_start(copy_of(buffer), load_where(buffer, type, rows)),
          store_from_start(copy_of(buffer), select(is_in_call(rows), load_where(buffer, type, rows, is_in_call(rows)),
                                                   make_zero(type))));
      body = Block::make(ProducerConsumer::make_produce(copy_of(buffer), copy), body);
    }
    body = with_body(op, op->extent, body);
    for (const auto &[buffer, type] : read_) body = on_stack(copy_of(buffer), type.element_of(), step_, body);
    return body;
  }

  // A mask is slow on some CPUs, and others have none, so only a ragged step uses one.
  Expr visit(const Load *op) override {
    if (!of_rows_.contains(op->name)) return IRMutator::visit(op);
    read_[op->name] = op->type.with_lanes(step_);
    const auto *ramp = op->index.as<Ramp>();
    const Expr first = cast<int32_t>(ramp != nullptr ? ramp->base : op->index);
    if (first.type().is_vector()) throw std::logic_error("the values of rows are not read side by side");
    return load_where(copy_of(op->name), op->type, lanes_from(first & (step_ - 1), op->type.lanes()));
  }

  Stmt visit(const Store *op) override {
    if (!of_rows_.contains(op->name)) return IRMutator::visit(op);
    const auto store = [&](const Expr &mask) {
      return Store::make(op->name, mutate(op->value), op->index, {}, mask, {});
    };
    return IfThenElse::make(rows_here_ == step_, store(op->predicate), store(is_in_call(op->index)));
  }

  int step_;
  std::set<std::string> of_rows_;
  std::map<std::string, Type> read_, folded_;  // each as one vector
  Expr first_row_, rows_here_;
};

// What a statement does.
struct Doings : IRVisitor {
  explicit Doings(const Stmt &s) { s.accept(this); }
  using IRVisitor::visit;
  void visit(const ProducerConsumer *op) override {
    measures = measures || (op->is_producer && !op->name.starts_with(kTail));
    IRVisitor::visit(op);
  }
  void visit(const Store *op) override {
    stored.insert(op->name);
    IRVisitor::visit(op);
  }
  bool measures = false;
  std::set<std::string> stored;
};

class StepAhead : public IRMutator {
  using IRMutator::visit;

  struct Halves {
    Stmt measure, write;
  };

  static Halves halves_of(const Stmt &s) {
    if (const auto *let = s.as<LetStmt>()) {
      const auto [measure, write] = halves_of(let->body);
      return {LetStmt::make(let->name, let->value, measure), LetStmt::make(let->name, let->value, write)};
    }
    if (const auto *block = s.as<Block>()) {
      const Halves first = halves_of(block->first), rest = halves_of(block->rest);
      return {Block::make(first.measure, rest.measure), Block::make(first.write, rest.write)};
    }
    if (const auto *use = s.as<ProducerConsumer>(); use != nullptr && !use->is_producer) return halves_of(use->body);
    return Doings(s).measures ? Halves{s, Evaluate::make(0)} : Halves{Evaluate::make(0), s};
  }

  static std::string behind(const std::string &buffer) { return "behind_" + buffer; }

  Stmt visit(const Allocate *op) override {
    arrays_[op->name] = op->type.with_lanes(op->constant_allocation_size());
    return IRMutator::visit(op);
  }

  Expr visit(const Load *op) override {
    if (!measured_.contains(op->name) || !arrays_.contains(op->name)) return IRMutator::visit(op);
    passed_on_.insert(op->name);
    return load_where(behind(op->name), op->type, mutate(op->index));
  }

  Stmt visit(const For *op) override {
    if (!is_over_steps(op)) return IRMutator::visit(op);
    const auto [measure, write] = halves_of(op->body);
    measured_ = Doings(measure).stored;
    const Expr turn = number_named("turn");
    Stmt body = Block::make(IfThenElse::make(turn < op->extent, LetStmt::make(op->name, turn, measure)),
                            IfThenElse::make(turn > 0, LetStmt::make(op->name, turn - 1, mutate(write))));
    for (const std::string &array : passed_on_) {
      const Type all = arrays_[array];
      body = Block::make(body, store_from_start(behind(array), load_where(array, all, lanes_from(0, all.lanes()))));
    }
    body = For::make("turn", 0, op->extent + 1, ForType::Serial, Partition::Never, DeviceAPI::None, body);
    for (const std::string &array : passed_on_)
      body = on_stack(behind(array), arrays_[array].element_of(), arrays_[array].lanes(), body);
    return body;
  }

  std::map<std::string, Type> arrays_;  // on the stack, each as one vector
  std::set<std::string> measured_, passed_on_;
};

}  // namespace

Stmt allow_ragged_step(const Stmt &kernel, int step, const std::vector<Tensor> &tensors) {
  return RaggedStep(step, tensors).mutate(kernel);
}

Stmt sum_a_step_ahead(const Stmt &kernel) { return StepAhead().mutate(kernel); }

}  // namespace normkiln::compiler
