#include "generators/ir/thread_program.h"

namespace normkiln::compiler {

using namespace Halide;
using namespace Halide::Internal;

namespace {

Expr element_of(const std::string &array, Type type, const Expr &index) {
  return Load::make(type, array, index, {}, {}, const_true(), {});
}

Stmt store_to(const Expr &place, const Expr &value) {
  const Load *load = place.as<Load>();
  return Store::make(load->name, value, load->index, {}, const_true(value.type().lanes()), {});
}

}  // namespace

std::string ThreadProgram::fresh(const std::string &name) { return name + "." + std::to_string(uses_[name]++); }

void ThreadProgram::add(const Stmt &statement) {
  steps_.emplace_back([=](const Stmt &rest) { return rest.defined() ? Block::make(statement, rest) : statement; });
}

Stmt ThreadProgram::nested(const std::function<void()> &body) {
  std::vector<Step> outer = std::exchange(steps_, {});
  body();
  Stmt statement;
  for (; !steps_.empty(); steps_.pop_back()) statement = steps_.back()(statement);
  steps_ = std::move(outer);
  return statement.defined() ? statement : Evaluate::make(0);
}

Expr ThreadProgram::let(const std::string &name, const Expr &value) {
  if (is_const(value)) return value;
  Expr variable = Variable::make(value.type(), fresh(name));
  let_again(variable, value);
  return variable;
}

void ThreadProgram::let_again(const Expr &variable, const Expr &value) {
  steps_.emplace_back([=](const Stmt &rest) {
    return LetStmt::make(variable.as<Variable>()->name, value, rest.defined() ? rest : Evaluate::make(0));
  });
}

Values ThreadProgram::let(const std::string &name, const Values &values) {
  Values named;
  for (const Expr &value : values) named.push_back(let(name, value));
  return named;
}

Expr ThreadProgram::variable(const std::string &name, const Expr &initial) {
  const std::string id = fresh(name);
  Expr place = element_of(id, initial.type(), 0);
  declarations_.emplace_back([=](const Stmt &rest) {
    return Allocate::make(id, initial.type(), MemoryType::Register, {1}, const_true(),
                          Block::make(store_to(place, initial), rest));
  });
  return place;
}

ThreadProgram::Array ThreadProgram::local(const std::string &name, Type type, int count) {
  return array(fresh(name), type, MemoryType::Stack, count);
}

ThreadProgram::Array ThreadProgram::shared(const std::string &name, Type type, int count) {
  return array(name, type, MemoryType::GPUShared, count);
}

ThreadProgram::Array ThreadProgram::array(const std::string &name, Type type, MemoryType memory, int count) {
  declarations_.emplace_back(
      [=](const Stmt &rest) { return Allocate::make(name, type, memory, {count}, const_true(), rest); });
  return [=](const Expr &index) { return element_of(name, type, index); };
}

void ThreadProgram::set(const Expr &place, const Expr &value) { add(store_to(place, value)); }
void ThreadProgram::run(const Expr &instruction) { add(Evaluate::make(instruction)); }

void ThreadProgram::when(const Expr &condition, const std::function<void()> &body,
                         const std::function<void()> &otherwise) {
  const Expr known = simplify(condition);
  if (is_const(known)) return add(nested(is_const_one(known) ? body : otherwise ? otherwise : [] {}));
  const Stmt then_case = nested(body);
  add(IfThenElse::make(condition, then_case, otherwise ? nested(otherwise) : Stmt()));
}

void ThreadProgram::loop(const std::string &name, const Expr &count, const std::function<void(const Expr &)> &body) {
  const std::string id = fresh(name);
  const Stmt turn = nested([&] { body(cast<uint32_t>(Variable::make(Int(32), id))); });
  add(For::make(id, 0, cast<int32_t>(count), ForType::Serial, Partition::Never, DeviceAPI::None, turn));
}

Stmt ThreadProgram::finish() {
  return nested([&, body = steps_] {
    steps_ = declarations_;
    steps_.insert(steps_.end(), body.begin(), body.end());
  });
}

}  // namespace normkiln::compiler
