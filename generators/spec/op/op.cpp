// Gives an op file its signatures, and keeps the known ops.
#include "generators/spec/op.h"

#include <deque>
#include <map>
#include <memory>

#include "generators/spec/json_file.h"
#include "generators/spec/op/backward.h"

namespace normkiln::compiler {
namespace {

// FNV-1a, between the norms and NORMKILN_OP_MAX_ENUM.
normkiln_op id_of_op_name(const std::string &name) {
  uint32_t hash = 2166136261;
  for (const unsigned char letter : name) hash = (hash ^ letter) * 16777619;
  return static_cast<normkiln_op>(kNorms.size() + (hash % (NORMKILN_OP_MAX_ENUM - kNorms.size())));
}

std::string label_of(const std::string &name, bool is_wide) { return is_wide ? name + "+f32" : name; }

Operand operand_of(const Declaration &declared, Role role) {
  Operand operand{.name = declared.name.c_str(), .offset = 0, .kind = declared.kind, .role = role};
  if (declared.kind == Kind::kColumn) operand.dtype = DtypeRule::kEither;
  if (declared.kind == Kind::kRow || declared.kind == Kind::kGroup) operand.dtype = DtypeRule::kArithmetic;
  if (declared.dtype) {
    operand.dtype = DtypeRule::kFixed;
    operand.fixed_dtype = *declared.dtype;
  }
  return operand;
}

Operand input_operand(const Declaration &input) {
  Operand operand = operand_of(input, Role::kRead);
  operand.optional = input.if_absent.has_value();
  operand.if_absent = input.if_absent.value_or(0);
  operand.broadcasts = input.kind == Kind::kColumn || input.kind == Kind::kRow;
  return operand;
}

// The operands of one pass, and the struct in which a caller gives them.
class PassOperands {
 public:
  // In the order of the struct. A signature has its tensors by rising `rank`.
  void add(Operand operand, int rank) {
    operand.offset = size_;
    size_ += operand.kind == Kind::kScalar ? sizeof(double) : sizeof(normkiln_input);
    fields_.push_back({operand.name, nullptr});
    if (operand.kind == Kind::kScalar) return scalars_.push_back(operand);
    tensors_.insert(tensors_.begin() + std::ranges::count_if(ranks_, [=](int r) { return r <= rank; }), operand);
    ranks_.push_back(rank);
  }

  void add_accumulate() {
    fields_.push_back({"accumulate", nullptr});
    accumulate_ = size_;
    size_ += alignof(normkiln_input);
  }

  void finish(const Op &op, const Signature *forward) {
    if (tensors_.back().kind != Kind::kElement) {
      tensors_.push_back({.name = "_", .offset = 0, .kind = Kind::kElement, .role = Role::kWritten, .optional = true});
    }
    for (Field &field : fields_) {
      for (const std::vector<Operand> *list : {&tensors_, &scalars_}) {
        if (const auto found = std::ranges::find(*list, field.name, &Operand::name); found != list->end())
          field.operand = &*found;
      }
    }
    const StructLayout layout{size_, sizeof(size_t), accumulate_};
    signature_ =
        std::make_unique<Signature>(op.name().c_str(), op.id(), forward != nullptr ? Pass::kBackward : Pass::kForward,
                                    layout, tensors_, scalars_, forward, op.contents().neighbours);
  }

  const std::vector<Field> &fields() const { return fields_; }
  const Signature &signature() const { return *signature_; }

 private:
  uint16_t size_ = 2 * sizeof(size_t);  // struct_size, normalized_rank and padding
  uint16_t accumulate_ = 0;
  std::vector<Operand> tensors_, scalars_;
  std::vector<int> ranks_;
  std::vector<Field> fields_;
  std::unique_ptr<Signature> signature_;
};

class OpFromFile final : public Op {
 public:
  OpFromFile(OpFile contents, std::string path, const Op *wide)
      : contents_(std::move(contents)),
        path_(std::move(path)),
        label_(label_of(contents_.name, contents_.is_wide)),
        lacks_backward_(why_no_backward(contents_)),
        wide_(wide) {
    list_forward_operands();
    if (!lacks_backward_.empty()) return;
    for (const normkiln_dtype dtype : kDtypes) derived_[dtype] = derive_backward(contents_, dtype);
    list_backward_operands();
  }

  const OpFile &contents() const override { return contents_; }
  const std::string &name() const override { return contents_.name; }
  const std::string &about() const override { return contents_.about; }
  const std::string &file() const override { return path_; }
  normkiln_op id() const override { return id_of_op_name(label_); }
  const std::string &lacks_backward() const override { return lacks_backward_; }
  const std::vector<Field> &fields(Pass pass) const override { return operands(pass).fields(); }
  const Signature &signature(Pass pass) const override { return operands(pass).signature(); }
  const std::string &gradient_of(const std::string &output) const override {
    return std::ranges::find(contents_.outputs, output, &Declaration::name)->gradient_name;
  }
  const Formula &formula(Pass pass, normkiln_dtype dtype) const override {
    require(pass);
    return pass == Pass::kForward ? contents_.formula : derived_.at(dtype).formula;
  }
  std::string description() const override { return describe_op_file(contents_); }
  bool is_private() const override { return contents_.is_private; }
  const Op *wide() const override { return wide_; }
  bool is_wide() const override { return contents_.is_wide; }
  const std::string &label() const override { return label_; }

 private:
  // The order of a signature's tensors.
  enum Rank {
    kInputs,
    kRowOutputs,
    kElementOutputs,
    kOutputGradients,
    kRowGradients,
    kColumnGradients,
    kElementGradients,
    kMainGradient
  };

  static Rank rank_of_output(const Declaration &output) {
    return output.kind == Kind::kElement ? kElementOutputs : kRowOutputs;
  }

  void require(Pass pass) const {
    if (pass == Pass::kForward || lacks_backward_.empty()) return;
    throw std::runtime_error(name() + " has no backward: " + lacks_backward_);
  }

  const PassOperands &operands(Pass pass) const {
    require(pass);
    return pass == Pass::kForward ? forward_ : backward_;
  }

  void list_forward_operands() {
    for (const Declaration &input : contents_.inputs) {
      Operand operand = input_operand(input);
      operand.overwritable = input.kind == Kind::kElement;
      forward_.add(operand, kInputs);
    }
    std::vector<bool> is_nan;  // each node, in a row of no columns
    for (const Node &node : contents_.formula.nodes) {
      const bool from_nan = std::ranges::any_of(node.args, [&](int argument) { return is_nan[argument]; });
      const bool passes_nan =
          is_choice(node.fn) ? is_nan[node.args[2]] && is_nan[node.args[3]] : from_nan && node.fn != Fn::kRowSum;
      is_nan.push_back(node.fn == Fn::kRowMean || node.fn == Fn::kRowMax || passes_nan);
    }
    for (const Declaration &output : contents_.outputs) {
      Operand operand = operand_of(output, Role::kWritten);
      const int node = std::ranges::find(contents_.formula.results, output.name, &Result::name)->node;
      operand.needs_columns = output.kind == Kind::kRow && !is_nan[node];
      operand.optional = is_private() && &output != &contents_.outputs.back();
      forward_.add(operand, rank_of_output(output));
    }
    forward_.finish(*this, nullptr);
  }

  Operand as_saved(Operand operand) const {
    if (operand.kind == Kind::kScalar) return operand;
    operand.used_in = 0;
    for (const auto &[dtype, backward] : derived_) {
      if (std::ranges::count(backward.formula.nodes, operand.name, &Node::name) == 0) continue;
      operand.used_in |= bit_of(dtype);
      if (!backward.read_for_elements.contains(operand.name)) operand.spared_in |= bit_of(dtype);
    }
    return operand;
  }

  Operand gradient_operand(const Declaration &declared, Role role) const {
    Operand operand = operand_of(declared, role);
    operand.name = declared.gradient_name.c_str();
    operand.optional = true;
    operand.overwritable = role == Role::kRead && declared.kind == Kind::kElement;
    if (role != Role::kRead && (declared.kind == Kind::kColumn || declared.kind == Kind::kRow)) {
      operand.broadcasts = true;
      operand.shape_like =
          static_cast<int8_t>(forward_.signature().index_of(declared.name));  // both start with the inputs
    }
    return operand;
  }

  void list_backward_operands() {
    for (const Declaration &input : contents_.inputs) backward_.add(as_saved(input_operand(input)), kInputs);
    for (const Declaration &output : contents_.outputs) {
      backward_.add(as_saved(operand_of(output, Role::kRead)), rank_of_output(output));
    }
    for (const Declaration &output : contents_.outputs) {
      if (output.kind != Kind::kRow) backward_.add(gradient_operand(output, Role::kRead), kOutputGradients);
    }
    for (const Declaration &input : contents_.inputs) {
      if (!input.input_has_gradient()) continue;
      const Rank rank = input.kind == Kind::kRow || input.kind == Kind::kGroup ? kRowGradients
                        : input.kind == Kind::kColumn                          ? kColumnGradients
                        : &input == contents_.inputs.data()                    ? kMainGradient
                                                                               : kElementGradients;
      backward_.add(gradient_operand(input, input.kind == Kind::kColumn ? Role::kSummed : Role::kWritten), rank);
    }
    backward_.add_accumulate();
    for (const Declaration &output : contents_.outputs) {
      if (output.kind != Kind::kRow) continue;
      Operand gradient = gradient_operand(output, Role::kRead);
      gradient.needs_columns = std::ranges::count(contents_.inputs, Kind::kRow, &Declaration::kind) > 0;
      backward_.add(gradient, kOutputGradients);
    }
    backward_.finish(*this, &forward_.signature());
  }

  OpFile contents_;
  std::string path_, label_, lacks_backward_;
  const Op *wide_;
  std::map<normkiln_dtype, DerivedBackward> derived_;
  PassOperands forward_, backward_;
};

struct OpRegistry {
  std::deque<OpFromFile> ever_read;
  std::map<normkiln_op, const Op *> known;
};

OpRegistry &op_registry() {
  static auto *const kRegistry = new OpRegistry;  // never destroyed, since other static objects may point into it
  return *kRegistry;
}

const Op &add_to_registry(OpFile contents, const std::string &path, const Op *wide) {
  const std::string label = label_of(contents.name, contents.is_wide);
  if (const Op *other = find_op(id_of_op_name(label)); other != nullptr && other->label() != label) {
    throw std::runtime_error(path + ": name: " + in_quotes(label) + " has the same hash as " +
                             in_quotes(other->label()) + " of " + other->file() + "; rename one of the two");
  }
  const Op &op = op_registry().ever_read.emplace_back(std::move(contents), path, wide);
  op_registry().known[op.id()] = &op;
  return op;
}

// With its other variant, if it has one.
const Op &make_known(OpFile contents, const std::string &path) {
  if (std::ranges::none_of(contents.inputs, &Declaration::is_either)) {
    const std::string stale = label_of(contents.name, /*is_wide=*/true);
    std::erase_if(op_registry().known, [&](const auto &each) { return each.second->label() == stale; });
    return add_to_registry(std::move(contents), path, nullptr);
  }
  const bool is_wide = contents.is_wide;
  OpFile other = parse_op_file(contents.text, path, contents.is_private, !is_wide);
  if (is_wide) std::swap(contents, other);
  const Op &wide = add_to_registry(std::move(other), path, nullptr);
  const Op &plain = add_to_registry(std::move(contents), path, &wide);
  return is_wide ? wide : plain;
}

}  // namespace

bool is_op_file(const nlohmann::json &document) {
  if (document.contains("kernels") || document.contains("target")) return false;
  return document.contains("formula") || document.contains("inputs") || document.contains("outputs") ||
         document.contains("name");
}

const Op &read_op_text(std::string_view text, const std::string &path, bool is_private) {
  return make_known(parse_op_file(text, path, is_private), path);
}

const Op &read_op_file(const std::string &path, bool is_private) {
  return read_op_text(read_json_text(path), path, is_private);
}

const Op &read_op_description(const std::string &description) {
  const std::string path = "the library's op file";
  return make_known(op_file_in(description, path), path);
}

const Op *find_op(normkiln_op id) {
  const auto found = op_registry().known.find(id);
  return found == op_registry().known.end() ? nullptr : found->second;
}

std::vector<normkiln_op> known_ops() {
  std::map<std::string, normkiln_op> by_name;
  for (const auto &[id, op] : op_registry().known) by_name[op->label()] = id;
  std::vector<normkiln_op> ops(kNorms.begin(), kNorms.end());
  for (const auto &each : by_name) ops.push_back(each.second);
  return ops;
}

}  // namespace normkiln::compiler

namespace normkiln::internal {

const Signature &signature_of(normkiln_op op, Pass pass) {
  return is_norm(op) ? norm_signature(op, pass) : compiler::op_registry().known.at(op)->signature(pass);
}

const char *name_of(normkiln_op op) {
  return is_norm(op) ? norm_signature(op, Pass::kForward).name : compiler::op_registry().known.at(op)->label().c_str();
}

bool has_pass(normkiln_op op, Pass pass) {
  return is_norm(op) || pass == Pass::kForward || compiler::op_registry().known.at(op)->lacks_backward().empty();
}

}  // namespace normkiln::internal
