// Runs a saved model that takes one float32 tensor of fixed shape and returns one, on the CPU:
//
//     run_model /path/to/model.so NUMBER...
//
// deploy.py builds it, and docs/saved-format.md describes the file.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <fstream>
#include <iostream>
#include <string>

namespace ffi = tvm::ffi;
namespace json = tvm::ffi::json;
using tvm::ffi::Tensor;

struct Footer {
  uint64_t code_size, manifest_size;
  uint32_t checksum, format;
  char magic[8];
};

json::Object ReadManifest(std::ifstream& file) {
  Footer footer;
  file.seekg(-sizeof footer, std::ios::end).read(reinterpret_cast<char*>(&footer), sizeof footer);
  if (std::string(footer.magic, 8) != "TVM-TF\r\n" || footer.format != 1) {
    throw std::runtime_error("not a saved model of format 1");
  }
  std::string text(footer.manifest_size, '\0');
  file.seekg(-(sizeof footer + text.size()), std::ios::end).read(text.data(), text.size());
  return json::Parse(text).cast<json::Object>();
}

// An uninitialised tensor, for an entry of the manifest that has a shape and a dtype.
Tensor Allocate(const json::Object& entry) {
  DLDataType dtype = ffi::StringToDLDataType(entry["dtype"].cast<ffi::String>());
  ffi::Shape shape = entry["shape"].cast<ffi::Array<int64_t>>();
  ffi::Function allocate = ffi::Function::GetGlobalRequired("runtime.TVMTensorAllocWithScope");
  return allocate(shape, dtype, DLDevice{kDLCPU, 0}, nullptr).cast<Tensor>();
}

ffi::Array<Tensor> ReadWeights(std::ifstream& file, const json::Object& manifest) {
  ffi::Array<Tensor> weights;
  for (const json::Object& entry : manifest["weights"].cast<ffi::Array<json::Object>>()) {
    Tensor weight = Allocate(entry);
    file.seekg(entry["offset"].cast<int64_t>());
    file.read(static_cast<char*>(weight.data_ptr()), ffi::GetDataSize(weight));
    weights.push_back(weight);
  }
  return weights;
}

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: run_model /path/to/model.so NUMBER...");
  std::ifstream file;
  file.exceptions(std::ios::failbit);
  file.open(argv[1], std::ios::binary);
  json::Object manifest = ReadManifest(file);

  // The code asks for its large weights through this function. A VM looks it up as it is initialised.
  ffi::Array<Tensor> weights = ReadWeights(file, manifest);
  ffi::Function::SetGlobal("get_params", ffi::Function::FromTyped([weights] { return weights; }), true);

  ffi::Module library = ffi::Module::LoadFromFile(argv[1]);
  ffi::Module vm = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  const int kPooledAllocator = 2;
  vm->GetFunction("vm_initialization").value()(static_cast<int>(kDLCPU), 0, kPooledAllocator);

  json::Object interface = manifest["interface"].cast<json::Object>();
  Tensor input = Allocate(interface["inputs"].cast<ffi::Array<json::Object>>()[0]);
  if (argc - 2 != input.numel()) {
    throw std::runtime_error("the model takes " + std::to_string(input.numel()) + " numbers");
  }
  for (int i = 2; i < argc; ++i) static_cast<float*>(input.data_ptr())[i - 2] = std::stof(argv[i]);

  Tensor output = vm->GetFunction("main").value()(input).cast<Tensor>();
  for (int64_t i = 0; i < output.numel(); ++i) std::cout << static_cast<float*>(output.data_ptr())[i] << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
