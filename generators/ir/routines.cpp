// The part of Translator that turns routines into functions.
#include <llvm/Analysis/VectorUtils.h>

#include "generators/ir/translator.h"

namespace normkiln::compiler {
namespace {

// LLVM's time for a function grows faster than its length.
constexpr int kStepsInPart = 128;
constexpr int kMostScratchBytes = 32 << 10;

// Where the values wait that one part of a routine leaves to a later one. Part -1 takes the sources, and the one after
// the last gives the results.
struct Slots {
  explicit Slots(const Routine &routine) {
    const int sources = static_cast<int>(routine.sources.size()),
              values = sources + static_cast<int>(routine.steps.size());
    const auto part_of = [&](int value) { return value < sources ? -1 : (value - sources) / kStepsInPart; };
    std::vector<int> last_part(values, -1);
    for (int value = sources; value < values; value++) {
      for (const int arg : routine.steps[value - sources].args) last_part[arg] = part_of(value);
    }
    for (const int result : routine.results) last_part[result] = INT32_MAX;
    std::multimap<int, int> by_last_part;
    for (int value = 0; value < values; value++) {
      const bool is_number = value >= sources && routine.steps[value - sources].fn == Fn::kNumber;
      if (is_number || last_part[value] <= part_of(value)) continue;
      const auto oldest = by_last_part.begin();
      const bool is_free = oldest != by_last_part.end() && oldest->first < part_of(value);
      of_value[value] = is_free ? by_last_part.extract(oldest).mapped() : count++;
      by_last_part.emplace(last_part[value], of_value[value]);
    }
  }

  std::map<int, int> of_value;
  int count = 0;
};

}  // namespace

llvm::Function *Translator::define(llvm::FunctionType *type, llvm::function_ref<void(llvm::Function &)> body) {
  auto *function = llvm::Function::Create(type, llvm::GlobalValue::PrivateLinkage, "routine", function_.getParent());
  function->addFnAttr(vector_bytes_ != 0 ? llvm::Attribute::NoInline : llvm::Attribute::AlwaysInline);
  function->addFnAttr(llvm::Attribute::WillReturn);
  function->setDoesNotThrow();
  const llvm::IRBuilderBase::InsertPointGuard guard(builder_);
  builder_.SetInsertPoint(llvm::BasicBlock::Create(function->getContext(), "", function));
  body(*function);
  return function;
}

llvm::Value *Translator::step(const Routine::Step &step, const Arguments &arguments) {
  const auto inlined = [&](const auto &argument_at) {
    for (size_t i = 0; i < arguments.size(); i++) names_[step_argument(i)] = argument_at(i);
    return value(step.value);
  };
  if (row_of(step.fn).instructions < kOfAPolynomial || vector_bytes_ == 0)
    return inlined([&](size_t i) { return arguments[i]; });
  llvm::Function *&shared = exponentials_[{step.fn, lanes_}];
  if (shared == nullptr) {
    llvm::Type *type = arguments[0]->getType();
    shared = define(llvm::FunctionType::get(type, {type}, false), [&](llvm::Function &function) {
      builder_.CreateRet(inlined([&](size_t) { return function.getArg(0); }));
    });
  }
  return builder_.CreateCall(shared, arguments);
}

// It gives an array of the results. On a CPU, each part is a function of its own, and the vectors are as wide as the
// stack allows.
llvm::Function *Translator::function_of(const Routine &routine, llvm::Type *scalar) {
  llvm::Function *&whole = defined_[&routine];
  if (whole != nullptr) return whole;
  const bool has_parts = vector_bytes_ != 0;
  const Slots slots(routine);
  const unsigned bytes = std::min(vector_bytes_, kMostScratchBytes / std::max(slots.count, 1));
  lanes_ = static_cast<int>(std::bit_floor(std::max(bytes / (scalar->getScalarSizeInBits() / 8), 1U)));
  llvm::Type *type = lanes_ == 1 ? scalar : llvm::FixedVectorType::get(scalar, lanes_);
  llvm::Type *results = llvm::ArrayType::get(type, routine.results.size());
  const int sources = static_cast<int>(routine.sources.size()), end = sources + static_cast<int>(routine.steps.size());

  std::map<int, llvm::Value *> at_hand;
  llvm::Value *scratch = nullptr;
  const auto place = [&](int index) { return builder_.CreateConstGEP1_32(type, scratch, slots.of_value.at(index)); };
  const auto get = [&](int index) {
    if (at_hand.contains(index)) return at_hand[index];
    return slots.of_value.contains(index) ? builder_.CreateLoad(type, place(index))
                                          : value(routine.steps[index - sources].value);  // a number
  };
  const auto set = [&](int index, llvm::Value *to) {
    at_hand[index] = to;
    if (has_parts && slots.of_value.contains(index)) builder_.CreateStore(to, place(index));
  };
  const auto run_steps = [&](int first, int last) {
    for (int index = first; index < last; index++) {
      Arguments arguments;
      for (const int arg : routine.steps[index - sources].args) arguments.push_back(get(arg));
      set(index, step(routine.steps[index - sources], arguments));
    }
  };
  whole = define(llvm::FunctionType::get(results, std::vector(sources, type), false), [&](llvm::Function &function) {
    llvm::Value *array = scratch = has_parts ? builder_.CreateAlloca(llvm::ArrayType::get(type, slots.count)) : nullptr;
    for (int i = 0; i < sources; i++) set(i, function.getArg(i));
    if (!has_parts) run_steps(sources, end);
    for (int first = sources; first < end && has_parts; first += kStepsInPart) {
      at_hand.clear();
      const auto fill = [&](llvm::Function &part) {
        scratch = part.getArg(0);
        run_steps(first, std::min(first + kStepsInPart, end));
        builder_.CreateRetVoid();
      };
      builder_.CreateCall(define(llvm::FunctionType::get(builder_.getVoidTy(), {array->getType()}, false), fill),
                          {array});
      at_hand.clear();
      scratch = array;
    }
    llvm::Value *all = llvm::PoisonValue::get(results);
    for (unsigned i = 0; i < routine.results.size(); i++)
      all = builder_.CreateInsertValue(all, get(routine.results[i]), i);
    builder_.CreateRet(all);
  });
  whole->setDoesNotAccessMemory();  // so that the calls for several results become one
  lanes_ = 1;
  return whole;
}

// The vectors here may be wider or narrower than the routine's.
llvm::Value *Translator::call_routine(const Halide::Internal::Call &op) {
  const std::vector<std::string> words = Halide::Internal::split_string(op.name, ":");
  llvm::Function *function = function_of(routines_[std::stoul(words[1])], type_of(op.type.element_of()));
  const auto *vector = llvm::dyn_cast<llvm::FixedVectorType>(function->getReturnType()->getArrayElementType());
  const int wanted = op.type.lanes(), lanes = vector != nullptr ? static_cast<int>(vector->getNumElements()) : 1;
  const auto slice = [&](llvm::Value *from, int first, int count) {
    if (!from->getType()->isVectorTy()) return count == 1 ? from : builder_.CreateVectorSplat(count, from);
    const int size = static_cast<int>(llvm::cast<llvm::FixedVectorType>(from->getType())->getNumElements());
    std::vector<int> indices(count);
    for (int i = 0; i < count; i++) indices[i] = std::min(first + i, size - 1);
    return count == 1 ? builder_.CreateExtractElement(from, first) : builder_.CreateShuffleVector(from, indices);
  };
  const Arguments sources = values(op.args);
  Arguments parts;
  for (int first = 0; first < wanted; first += lanes) {
    Arguments arguments;
    for (llvm::Value *source : sources) arguments.push_back(slice(source, first, lanes));
    llvm::Value *result = builder_.CreateExtractValue(builder_.CreateCall(function, arguments), std::stoul(words[2]));
    parts.push_back(slice(result, 0, std::min(lanes, wanted - first)));
  }
  return parts.size() == 1 ? parts[0] : lanes == 1 ? vector_of(parts) : llvm::concatenateVectors(builder_, parts);
}

}  // namespace normkiln::compiler
