// The compiled half of the stand-in accelerator; `__init__.py` says what it is for.
//
// Its memory is the CPU's. So a kernel takes CPU aliases of its arguments, runs the CPU's kernel on them, and
// labels the results as the device's. Everything else here is what torch asks of a back end.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using c10::Storage;
using c10::Stream;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr auto kKey = c10::DispatchKey::PrivateUse1;
constexpr double kWrongFactor = 1.01;

DeviceIndex device_count = 0;
thread_local DeviceIndex current_index = 0;
std::atomic<int64_t> waits = 0;
std::atomic<bool> has_asserted = false;
std::set<std::pair<std::string, int64_t>> wrong_kernels;  // each with its device's number
std::set<std::string> missing_kernels;
std::set<c10::ScalarType> missing_dtypes;

// The host would stand still here until the device has finished, and only then hear of a kernel's error.
void wait_for_device() {
  ++waits;
  TORCH_CHECK(!has_asserted, "standin error: device-side assert triggered");
}

void check_dtype(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(!missing_dtypes.count(dtype), "standin cannot hold a tensor of ", dtype);
}

// ---- Memory

// The memory of `owner` under the label of another device. It keeps `owner` alive.
c10::DataPtr borrowed(const Storage& owner, Device device) {
  auto release = [](void* held) { delete static_cast<Storage*>(held); };
  return {owner.mutable_data(), new Storage(owner), release, device};
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto memory = c10::GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(Device(kType, current_index));
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

Storage relabelled(const Storage& storage, Device device) {
  c10::Allocator* grows_by = device.is_cpu() ? c10::GetCPUAllocator() : &allocator;
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage, device), grows_by, true);
}

// A tensor like `model`, in `storage` and on its device.
Tensor like(const Tensor& model, Storage storage) {
  c10::InferenceMode mode(model.is_inference());
  c10::DispatchKeySet keys(storage.device().is_cpu() ? c10::DispatchKey::CPU : kKey);
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

Tensor cpu_alias(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : like(tensor, relabelled(tensor.storage(), c10::kCPU));
}

// ---- Random numbers

// Its state is a seed and an offset, as that of a Philox generator, because DTensor moves the offset.
struct Generator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state;

  explicit Generator(DeviceIndex index) : GeneratorImpl(Device(kType, index), c10::DispatchKeySet(kKey)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }
  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof(state), "not the state of a standin generator");
    std::memcpy(&state, bytes.data(), sizeof(state));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(state)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof(state));
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto twin = new Generator(device().index());
    twin->state = state;
    return twin;
  }
};

std::vector<at::Generator> default_generators;

// While it lives, the CPU's kernels draw what `generator` has next. The CPU's own stream is left as it was.
class Drawing {
 public:
  explicit Drawing(at::Generator generator) {
    uint64_t offset = generator.get_offset();
    uint64_t mixed = (generator.current_seed() * 0x9E3779B97F4A7C15 + offset + 1) * 0xBF58476D1CE4E5B9;
    cpu_.set_current_seed(mixed >> 32);  // the CPU's generator takes only 32 bits
    generator.set_offset(offset + 4);
  }
  ~Drawing() { cpu_.set_state(before_); }

 private:
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
  Tensor before_ = cpu_.get_state();
};

// ---- Kernels

// `value` with `change` applied to each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

// One call's way to the CPU and back. Arguments that share a storage do so on the CPU too.
class Crossing {
 public:
  explicit Crossing(std::string op) : op_(std::move(op)) {}

  Device device() const { return device_.value_or(Device(kType, current_index)); }

  void use(Device device) {
    device_ = device_.value_or(device);
    TORCH_CHECK(device == *device_, "Expected all tensors to be on the same device, but found at least two devices, ",
                *device_, " and ", device, "! (", op_, ")");
  }

  Storage to_cpu(const Storage& storage) {
    use(storage.device());
    for (auto& [own, alias] : storages_)
      if (own.is_alias_of(storage)) return alias;
    return storages_.emplace_back(storage, relabelled(storage, c10::kCPU)).second;
  }

  Tensor to_cpu(const Tensor& tensor) {
    for (auto& [own, alias] : tensors_)
      if (own.is_same(tensor)) return alias;
    return tensors_.emplace_back(tensor, like(tensor, to_cpu(tensor.storage()))).second;
  }

  Tensor to_device(const Tensor& result) {
    for (auto& [own, alias] : tensors_)
      if (alias.is_same(result)) return own;
    TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == c10::kStrided, "standin has only strided tensors");
    check_dtype(result.scalar_type());
    Tensor dense = result._is_zerotensor() ? result.clone() : result;  // such a one has no memory
    return like(dense, to_device(dense.storage()));
  }

  // A kernel may have resized an argument, or given it another storage.
  void update_arguments() {
    for (auto& [own, alias] : storages_) {
      if (own.data() == alias.data()) continue;
      own.set_data_ptr_noswap(borrowed(alias, own.device()));
      own.set_nbytes(alias.nbytes());
    }
    for (auto& [own, alias] : tensors_) {
      auto* impl = own.unsafeGetTensorImpl();
      if (Storage storage = to_device(alias.storage()); !storage.is_alias_of(own.storage()))
        impl->set_storage_keep_dtype(storage);
      if (own.sizes() != alias.sizes() || own.strides() != alias.strides() ||
          own.storage_offset() != alias.storage_offset())
        impl->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
  }

 private:
  Storage to_device(const Storage& storage) {
    for (auto& [own, alias] : storages_)
      if (alias.is_alias_of(storage)) return own;
    return storages_.emplace_back(relabelled(storage, device()), storage).first;
  }

  std::string op_;
  std::optional<Device> device_;
  std::vector<std::pair<Storage, Storage>> storages_;  // the device's, and its alias
  std::vector<std::pair<Tensor, Tensor>> tensors_;
};

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// Whether the host needs elements in order to go on, as for `item` or for the size of `nonzero`.
bool needs_elements(const c10::OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  for (const IValue& index : arguments[1].toListRef())
    if (index.isTensor() && index.toTensor().defined() && index.toTensor().scalar_type() == c10::kBool) return true;
  return false;
}

// The kernel of nearly every op.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  TORCH_CHECK_NOT_IMPLEMENTED(!missing_kernels.count(name) && op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              "Could not run '", name, "' with arguments from the 'standin' backend.");
  size_t count = schema.arguments().size(), first = stack->size() - count;
  if (needs_elements(op, torch::jit::last(*stack, count))) wait_for_device();

  Crossing crossing(name);
  std::optional<at::Generator> generator;
  std::vector<Tensor> outputs;
  for (size_t at = 0; at < count; ++at) {
    IValue& value = (*stack)[first + at];
    bool written = is_written(schema.arguments()[at]), are_indices = value.isOptionalTensorList();
    if (value.isGenerator()) {
      generator = std::exchange(value, IValue()).toGenerator();
      TORCH_CHECK(generator->device().type() == kType, "Expected a 'standin' device type for generator but found '",
                  generator->device(), "'");
    } else if (value.isDevice()) {
      if (value.toDevice().has_index()) crossing.use(value.toDevice());
      value = Device(c10::kCPU);
    } else if (value.isStorage()) {
      value = crossing.to_cpu(value.toStorage());
    } else {
      value = map_tensors(value, [&](const Tensor& tensor) {
        // As on CUDA, only indices and single numbers may come from the CPU.
        if (tensor.is_cpu() && (are_indices || (tensor.dim() == 0 && !written))) return tensor;
        Tensor alias = crossing.to_cpu(tensor);
        if (written) outputs.push_back(alias);
        return alias;
      });
    }
  }

  std::optional<Drawing> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded))
    drawing.emplace(generator.value_or(default_generators.at(crossing.device().index())));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  crossing.update_arguments();

  for (size_t at = 0; at < schema.returns().size(); ++at) {
    (*stack)[first + at] = map_tensors((*stack)[first + at], [&](const Tensor& result) {
      if (!schema.returns()[at].alias_info()) outputs.push_back(result);
      return crossing.to_device(result);
    });
  }
  if (wrong_kernels.count({name, crossing.device().index()}))
    for (const Tensor& output : outputs)
      if (output.is_floating_point()) output.mul_(kWrongFactor);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  check_dtype(c10::dtype_or_default(dtype));
  return at::detail::empty_strided_generic(sizes, strides, &allocator, c10::DispatchKeySet(kKey),
                                           c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  check_dtype(c10::dtype_or_default(dtype));
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(kKey), c10::dtype_or_default(dtype), format);
}

// As on CUDA, a blocking copy between the host and the device waits, in either direction.
Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (from.is_cpu() != to.is_cpu() && !non_blocking) wait_for_device();
  cpu_alias(to).copy_(cpu_alias(from));
  return to;
}

void record_stream(Tensor&, Stream) {}

// ---- What torch asks of a back end besides kernels

// Kernels finish at once, so there is one stream, and each event has happened already.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kType, current_index}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "standin error: invalid device ordinal ", int(device.index()));
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void synchronizeEvent(void*) const override { wait_for_device(); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device(); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators.at(index < 0 ? current_index : index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(index < 0 ? current_index : index);
  }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    auto memory = allocator.allocate(bytes);
    if (storage.data() && bytes) std::memcpy(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

void start(int64_t devices) {
  device_count = devices;
  for (DeviceIndex index = 0; index < devices; ++index)
    default_generators.push_back(at::make_generator<Generator>(index));
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

void clear_faults() {
  wrong_kernels.clear();
  missing_kernels.clear();
  missing_dtypes.clear();
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_stream);
  // For an unknown device, torch's own kernels of these would ask for further ones, or take other formulas.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// These keys would resolve a lazy view by a copy, and so come back here without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

// `torch.ops.stand_in`, for the Python half.
TORCH_LIBRARY(stand_in, library) {
  library.def("start", start);
  library.def("cpu_alias", cpu_alias);
  library.def("default_generator", [](int64_t index) { return default_generators.at(index); });
  library.def("waits", []() -> int64_t { return waits; });
  library.def("trip_assert", [] { has_asserted = true; });
  library.def("make_wrong", [](std::string op, int64_t index) { wrong_kernels.emplace(op, index); });
  library.def("remove_kernel", [](std::string op) { missing_kernels.insert(op); });
  library.def("remove_dtype", [](c10::ScalarType dtype) { missing_dtypes.insert(dtype); });
  library.def("clear_faults", clear_faults);
}
