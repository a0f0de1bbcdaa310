// An op file, as docs/ops.md describes it, and the ops that this process knows.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "generators/spec/formula.h"
#include "runtime/abi/kernel.h"

namespace normkiln::compiler {

// A member of a pass's struct in the generated header, after struct_size and normalized_rank.
struct Field {
  std::string name;
  const Operand *operand;  // null for `accumulate`, an int32_t in a backward's
};

struct OpFile;

// It never moves, and lasts as long as the process.
class Op {
 public:
  virtual ~Op() = default;

  virtual const std::string &name() const = 0;
  virtual const std::string &about() const = 0;
  virtual const std::string &file() const = 0;  // as the user named it
  virtual normkiln_op id() const = 0;           // the same for a label in every process

  // Why there is no backward, or "".
  virtual const std::string &lacks_backward() const = 0;

  // A forward has the inputs and then the outputs, in the file's order. A backward has those, then a gradient for each
  // element or group output, one for each floating-point tensor input, `accumulate`, and a gradient for each row
  // output.
  virtual const std::vector<Field> &fields(Pass pass) const = 0;
  virtual const Signature &signature(Pass pass) const = 0;
  virtual const std::string &gradient_of(const std::string &output) const = 0;

  // A backward depends on the dtype, since an output can stand in for its inputs only where storing it rounds nothing.
  virtual const Formula &formula(Pass pass, normkiln_dtype dtype) const = 0;

  // For the table, as JSON: {"file": the op file, "nodes": [[function, arguments...]...], "results": {output: node}}.
  // The nodes are the forward's, such as ["input", "x"], ["number", 1.5], ["add", 0, 1] and ["rms_norm", 2, 3].
  // A `stored` with a dtype of its own ends in that, as in ["stored", 3, "f16"]. It may have "private" and "wide" too.
  virtual std::string description() const = 0;

  // One of ops/private, which serve normkiln.torch. It has a table, but no functions and no declarations. Its forward
  // needs only the last output.
  virtual bool is_private() const = 0;

  // A file with "either" inputs is two ops, which have one name and one struct. In the plain one those inputs have the
  // op's dtype, and in the wide one f32. Only the plain one has functions and declarations, and they serve both.
  virtual const Op *wide() const = 0;  // null unless this is such a plain one
  virtual bool is_wide() const = 0;
  virtual const std::string &label() const = 0;  // for schedules and commands: the name, with "+f32" if it is wide

  virtual const OpFile &contents() const = 0;
};

// Whether a document is an op file, and not a schedule file.
bool is_op_file(const nlohmann::json &document);

// Each makes the op known, in the place of any other of its name, or throws a std::runtime_error that names the place.
// They take text, since a nlohmann::json forgets the order of the inputs and outputs.
const Op &read_op_file(const std::string &path, bool is_private = false);
const Op &read_op_text(std::string_view text, const std::string &path, bool is_private = false);
const Op &read_op_description(const std::string &description);

// Null for the norms, and for what is unknown.
const Op *find_op(normkiln_op id);

inline bool is_long(normkiln_op id) {
  return find_op(id) != nullptr && is_long(find_op(id)->formula(Pass::kForward, NORMKILN_F32));
}

inline bool is_private(normkiln_op id) { return find_op(id) != nullptr && find_op(id)->is_private(); }

inline bool is_wide(normkiln_op id) { return find_op(id) != nullptr && find_op(id)->is_wide(); }

// Private and wide ops have kernels only for f16 and bf16.
inline bool has_dtype(normkiln_op id, normkiln_dtype dtype) {
  return size_of(dtype) == 2 || (!is_private(id) && !is_wide(id));
}

// The norms, and then the op files in the order of their labels, which puts a wide one right behind its plain one.
std::vector<normkiln_op> known_ops();

}  // namespace normkiln::compiler

namespace normkiln::internal {

// Of any known op that has the pass.
const Signature &signature_of(normkiln_op op, Pass pass);
inline const Signature &signature_of(const Conditions &c) { return signature_of(c.form.op, c.pass); }
const char *name_of(normkiln_op op);  // the label of an op file
bool has_pass(normkiln_op op, Pass pass);

}  // namespace normkiln::internal
