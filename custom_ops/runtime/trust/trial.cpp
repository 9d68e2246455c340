#include "runtime/trust/trial.h"

#include <random>

#include "runtime/trust/elements.h"

namespace kvfuse::gpu {
namespace {

// Few columns, as each of a projection's takes a row of weights from the device.
constexpr int64_t kSampledElements = 128, kSampledColumns = 16, kMostUnwritten = 64;

// The first and the last, some others, and those that were never written.
std::vector<int64_t> sample_of(const Tensor& result) {
  const int64_t count = result.shape.elements(), size = size_of(result.type);
  if (!count) return {};
  std::vector<int64_t> sample;
  const char* const data = result.as<char>();
  const char* const end = data + result.bytes();
  for (const char* at = data; sample.size() < kMostUnwritten; at += size) {
    at = static_cast<const char*>(std::memchr(at, kPoison, end - at));
    if (!at) break;
    at -= (at - data) % size;
    if (std::count(at, at + size, char(kPoison)) == size) sample.push_back((at - data) / size);
  }
  const int64_t width = result.shape.rank() > 1 ? result.shape.last() : count;
  std::minstd_rand random;
  std::vector<int64_t> columns{0, width - 1};
  while (columns.size() < (width == count ? 4 : 1) * size_t{kSampledColumns})
    columns.push_back(random() % width);
  for (int64_t drawn = 0; drawn < kSampledElements; ++drawn) {
    const int64_t row = drawn < 2 ? drawn * (count / width - 1) : random() % (count / width);
    sample.push_back(row * width + columns[drawn % columns.size()]);
  }
  std::sort(sample.begin(), sample.end());
  sample.erase(std::unique(sample.begin(), sample.end()), sample.end());
  return sample;
}

// A result that only its own kernel reads has no memory.
bool is_stored(const Operand& output) { return output.is_addressed || output.slot >= 0; }

}  // namespace

Trial::Trial(Device& device, Builder& plan, Launcher& launcher, Question& question,
             std::vector<size_t> stages)
    : device_(device),
      plan_(plan),
      launcher_(launcher),
      question_(question),
      stages_(std::move(stages)) {
  for (const auto& [id, input] : question.inputs()) {
    Operand& operand = plan.operands[id];
    operand.shape = input.shape;
    if (operand.needs_host_value && input.bytes)
      operand.host_value = int64_t(decode(operand.type, input.bytes().data(), 0));
  }
  try {
    for (const size_t stage : stages_) plan.stages[stage]->infer();
  } catch (const Error& error) {
    throw Unfit(error.what());
  }
  for (const auto& [id, answer] : question.answers()) {
    const Operand& output = plan.operands[id];
    if (is_stored(output) && output.shape.elements() != answer.shape.elements())
      throw Unfit(text(output.name, " has shape ", output.shape, ", not ", answer.shape));
  }
  bytes_ = place(nullptr);
}

// Another stage may prefetch them.
Trial::~Trial() {
  for (const auto& [id, input] : question_.inputs()) plan_.operands[id].data = nullptr;
  for (const auto& [id, answer] : question_.answers()) plan_.operands[id].data = nullptr;
}

// Returns the bytes that it takes. Without memory, addresses only tell buffers apart.
int64_t Trial::place(char* memory) {
  int64_t used = 0;
  const auto take = [&](int64_t bytes) {
    used += aligned(bytes + 1);
    return reinterpret_cast<char*>(reinterpret_cast<intptr_t>(memory) + used - aligned(bytes + 1));
  };
  const auto put = [&](Operand& operand, void* data) {
    operand.data = data, operand.written_spans = nullptr;
    if (operand.slot >= 0) launcher_.slots().set(operand.slot, Step::slot_of(operand));
  };
  scratches_.clear();
  for (const size_t stage : stages_)
    scratches_.push_back(take(plan_.stages[stage]->scratch_bytes()));
  for (const auto& [id, input] : question_.inputs())
    put(plan_.operands[id], take(input.bytes ? plan_.operands[id].bytes() : 0));
  for (const auto& [id, answer] : question_.answers()) {
    Operand& output = plan_.operands[id];
    if (answer.buffer) {
      put(output, plan_.operands[answer.buffer].data);
    } else if (is_stored(output)) {
      put(output, take(std::max(output.bytes(), output.least_bytes)));
    }
  }
  return used;
}

void Trial::allocate() {
  memory_ = device_.allocate(bytes_);
  place(static_cast<char*>(memory_.get()));
}

void Trial::launch_first(size_t count, Step step) const {
  step.is_alone = true;
  if (count > 1) step.handed = &plan_.operands[plan_.result_of(stages_[0])];
  for (size_t index = 0; index < count; ++index) {
    step.scratch = scratches_[index];
    plan_.stages[stages_[index]]->launch(step);
  }
}

// It is not judged here: the first stage has a trial of its own.
void Trial::fetch_handed() {
  const Stream stream = device_.stream();
  const Operand& handed = plan_.operands[question_.handed];
  refresh();
  launch_first(1, launcher_.step_on(stream, stream));
  launcher_.wait(stream);
  question_.handed_bytes.resize(handed.bytes());
  device_.download(question_.handed_bytes.data(), handed.data, handed.bytes());
}

std::vector<Recorded> Trial::record() {
  std::vector<Recorded> launches;
  Step step = launcher_.step_into(launches);
  step.blas = [this]() -> Blas* { return wants_blas_ = true, nullptr; };
  launch_first(stages_.size(), step);
  return launches;
}

void Trial::launch(const Stream& target, const std::function<void(KernelUse)>& notice) {
  Step step = launcher_.step_on(device_.stream(), target);
  step.notice = notice;
  step.blas = [&notice, open = step.blas] {
    Blas* const blas = open();
    if (blas && notice) notice({nullptr});
    return blas;
  };
  launch_first(stages_.size(), step);
}

// Work that overtakes the uploads finds zeros: wrong numbers, but safe indices.
void Trial::refresh() {
  const Stream stream = device_.stream();
  stream.clear(memory_.get(), bytes_, kPoison);
  for (const auto& [id, input] : question_.inputs()) {
    if (input.bytes) stream.clear(plan_.operands[id].data, input.bytes().size());
  }
  launcher_.slots().upload(stream);
  for (const auto& [id, input] : question_.inputs()) {
    if (input.bytes)
      stream.upload(plan_.operands[id].data, input.bytes().data(), input.bytes().size());
  }
}

std::string Trial::mistake_of(const Work& work) {
  const Stream stream = device_.stream();
  if (hands_over() && question_.handed_bytes.empty()) fetch_handed();
  refresh();
  work(stream);
  stream.synchronise();
  const FaultKind fault = launcher_.verdict().fault->kind;
  try {
    launcher_.wait(stream);
  } catch (const Error& error) {
    // No made-up input causes these two.
    if (fault == FaultKind::kStalled || fault == FaultKind::kExpertOutside) return error.what();
    throw Unfit(error.what());
  }
  // What one stage hands to another in a trial has a form of their own.
  const ValueId handed_on = stages_.size() > 1 ? plan_.result_of(stages_[0]) : kOmitted;
  for (const auto& [id, answer] : question_.answers()) {
    if (!is_stored(plan_.operands[id]) || id == handed_on) continue;
    if (std::string mistake = mistake_in(id, answer); !mistake.empty()) return mistake;
  }
  return "";
}

std::string Trial::mistake_in(ValueId id, const Question::Answer& answer) {
  const Operand& output = plan_.operands[id];
  std::vector<char> bytes(output.bytes());
  device_.download(bytes.data(), output.data, bytes.size());
  for (const int64_t at : sample_of({output.type, output.shape, bytes.data()})) {
    const double result = decode(output.type, bytes.data(), at);
    if (const Approximate right = answer.elements(at); !right.admits(result))
      return text("element ", at, " of ", output.name, output.shape, " is ", result, ", not ",
                  right.value);
  }
  return "";
}

}  // namespace kvfuse::gpu
