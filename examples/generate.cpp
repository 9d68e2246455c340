// Decodes greedily, in place, with no Python. It takes a float32 export of optimum's or torch's.
//
//   generate MODEL.onnx libkvfuse_cpu.so NEW_TOKENS PROMPT_TOKEN...
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

using Integers = std::vector<int64_t>;

void generate(const char* model, const char* library, int64_t new_tokens, Integers ids) {
  Ort::Env env;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(library);
  Ort::Session session(env, model, options);
  Ort::AllocatorWithDefaultOptions allocator;
  Ort::IoBinding binding(session);
  binding.BindOutput("logits", allocator.GetInfo());

  // One buffer is both a past and its present. The mask's width says how much of it is in use.
  const std::string past = "past_key_values";
  const auto names = session.GetInputNames();
  for (size_t index = 0; index < names.size(); ++index) {
    if (names[index].rfind(past, 0) != 0) continue;
    auto shape = session.GetInputTypeInfo(index).GetTensorTypeAndShapeInfo().GetShape();
    shape.at(0) = 1;
    shape.at(2) = ids.size() + new_tokens;
    const auto buffer = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
    binding.BindInput(names[index].c_str(), buffer);
    binding.BindOutput(("present" + names[index].substr(past.size())).c_str(), buffer);
  }

  const auto bind = [&](const char* name, Integers& row) {
    if (!std::count(names.begin(), names.end(), name)) return;
    const int64_t shape[] = {1, int64_t(row.size())};
    binding.BindInput(
        name, Ort::Value::CreateTensor(allocator.GetInfo(), row.data(), row.size(), shape, 2));
  };
  for (Integers mask; new_tokens-- > 0;) {
    Integers positions(ids.size());
    std::iota(positions.begin(), positions.end(), mask.size());
    mask.resize(mask.size() + ids.size(), 1);
    bind("input_ids", ids);
    bind("attention_mask", mask);
    bind("position_ids", positions);
    binding.BindOutput("logits", allocator.GetInfo());  // again, as its shape changes
    session.Run(Ort::RunOptions(), binding);

    const auto outputs = binding.GetOutputValues();
    const int64_t vocabulary = outputs[0].GetTensorTypeAndShapeInfo().GetShape().back();
    const float* last = outputs[0].GetTensorData<float>() + (ids.size() - 1) * vocabulary;
    ids = {std::max_element(last, last + vocabulary) - last};
    std::cout << ids[0] << std::endl;
  }
}

int main(int count, char** arguments) try {
  if (count < 5) throw std::invalid_argument("give MODEL.onnx LIBRARY NEW_TOKENS PROMPT_TOKEN...");
  Integers prompt;
  for (int index = 4; index < count; ++index) prompt.push_back(std::stoll(arguments[index]));
  generate(arguments[1], arguments[2], std::stoll(arguments[3]), prompt);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
