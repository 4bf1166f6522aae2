// Gives CUDA tensors their values. Every CUDA operator is wrapped: its real host code runs first, and if
// that launched a kernel, the CPU kernel or a reference then computes the operator on the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <set>

#include "driver/driver.h"

namespace standin {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Stack = std::vector<IValue>;

// Their host code reads a kernel's result to size the output, so it cannot run here.
const std::set<std::string> SIZED_BY_VALUES = {"aten::nonzero", "aten::_unique", "aten::_unique2",
                                               "aten::unique_dim", "aten::unique_consecutive"};
// These launch nothing and are called all the time.
const std::set<std::string> UNWRAPPED = {"aten::empty",         "aten::empty_strided", "aten::resize_",
                                         "aten::set_",          "aten::as_strided",    "aten::view",
                                         "aten::_reshape_alias"};

std::vector<Tensor> tensors_in(c10::ArrayRef<IValue> values) {
    std::vector<Tensor> tensors;
    for (const IValue& value : values) {
        if (value.isTensor()) tensors.push_back(value.toTensor());
        if (!value.isList()) continue;
        for (const IValue& item : value.toListRef())
            if (item.isTensor()) tensors.push_back(item.toTensor());
    }
    return tensors;
}

bool over_limit(const Tensor& tensor) {
    if (!tensor.defined()) return false;
    Contents contents = Contents::other;  // bytes count as other, since they may hold weights
    if (tensor.scalar_type() == at::kBFloat16) contents = Contents::bfloat16;
    else if (!tensor.is_floating_point() && tensor.scalar_type() != at::kByte) contents = Contents::integers;
    return exceeds_value_limit(contents, tensor.numel() * tensor.itemsize());
}

bool any_over_limit(c10::ArrayRef<IValue> values) {
    return has_value_limit() && std::ranges::any_of(tensors_in(values), over_limit);
}

// Keeps the computation away from autograd, autocast, dispatch modes and the profiler.
struct PlainKernels {
    c10::impl::ExcludeDispatchKeyGuard keys{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks};
    at::DisableRecordFunctionGuard profiler;
};

// Turns an operator's arguments into CPU ones. Like a kernel's, they hold addresses and own no device memory.
struct HostView {
    bool capturing;
    std::vector<const void*> addresses;

    Tensor of(const Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        if (!tensor.is_cuda()) {
            // A graph keeps the value that a CPU scalar had at capture.
            bool frozen =
                capturing && tensor.dim() == 0 && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
            return frozen ? tensor.clone() : tensor;
        }
        auto options = at::TensorOptions(tensor.dtype());
        if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
        size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                      tensor.storage_offset());
        TORCH_CHECK(end <= tensor.storage().nbytes(), "a kernel uses a tensor whose storage was released");
        addresses.push_back(tensor.const_data_ptr());
        return at::from_blob(const_cast<void*>(addresses.back()), tensor.sizes(), tensor.strides(), options);
    }

    IValue of(const IValue& value) {
        if (value.isTensor()) return of(value.toTensor());
        if (value.isDevice()) return at::Device(at::kCPU);
        if (!value.isList()) return value;
        c10::impl::GenericList list(value.toList().elementType());
        for (const IValue& item : value.toListRef()) list.push_back(of(item));
        return list;
    }

    Stack of(const Stack& values) {
        Stack result;
        for (const IValue& value : values) result.push_back(of(value));
        return result;
    }
};

// Random numbers follow the CUDA generator's seed and position, and leave the CPU's generator alone.
at::Generator host_generator(const IValue& argument, bool capturing) {
    static std::atomic<uint64_t> captured = 0;
    if (capturing) return at::detail::createCPUGenerator(++captured);  // the position cannot be read now
    at::Generator generator =
        argument.isNone() ? at::globalContext().defaultGenerator(at::Device(at::kCUDA, current_device()))
                          : argument.toGenerator();
    return at::detail::createCPUGenerator(
        c10::hash_combine(generator.current_seed() * 2654435761, generator.get_offset()));
}

class Wrapper : public c10::OperatorKernel {
  public:
    explicit Wrapper(const c10::OperatorHandle& op)
        : cuda_kernel(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
          sized_by_values(SIZED_BY_VALUES.count(op.schema().name())) {
        const auto& schema = op.schema();
        std::string name = "standin_reference" + schema.name().substr(schema.name().find("::"));
        reference = c10::Dispatcher::singleton().findSchema({name, schema.overload_name()});
        for (size_t i = 0; i < schema.arguments().size(); i++)
            if (schema.arguments()[i].name() == "generator") generator_index = i;
        returns_arguments = !schema.returns().empty() && schema.returns()[0].alias_info();
    }

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        if (sized_by_values) return run_on_host(op, stack);
        // Once an operator has launched, it will be computed whole, so its inner calls need no values.
        bool covered = current_operation && current_operation->launched;
        if (covered || !values_enabled) return cuda_kernel.callBoxed(op, keys, stack);

        Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
        Operation operation = {.over_limit = any_over_limit(arguments)};
        {
            auto restore = c10::make_scope_exit([outer = current_operation] { current_operation = outer; });
            current_operation = &operation;
            cuda_kernel.callBoxed(op, keys, stack);
        }
        if (!operation.launched) return;
        Stack results(stack->end() - op.schema().returns().size(), stack->end());
        bool answers_host = results.size() == 1 && results[0].isBool();  // as `equal` does, after a wait
        if (answers_host) stack->back() = operation.over_limit || answer(op, arguments);
        else compute(op, operation, arguments, results);
    }

  private:
    c10::SafeKernelFunction cuda_kernel;
    std::optional<c10::OperatorHandle> reference;
    std::optional<size_t> generator_index;
    bool sized_by_values, returns_arguments;

    void compute(const c10::OperatorHandle& op, const Operation& operation, const Stack& arguments,
                 const Stack& results) const {
        PlainKernels plain;
        HostView view = {is_capturing(operation.stream)};
        Stack inputs = view.of(arguments);
        std::vector<Tensor> outputs = tensors_in(view.of(results));
        if (generator_index)
            inputs[*generator_index] = host_generator(arguments[*generator_index], view.capturing);
        bool skipped =
            operation.over_limit || any_over_limit(results) || (has_value_limit() && operation.used_cublas);
        if (returns_arguments) outputs.clear();  // the CPU kernel writes them itself
        C10_CUDA_CHECK(submit(operation.stream, view.addresses, [=, kernel = reference.value_or(op)] {
            if (!values_enabled) return cudaSuccess;
            PlainKernels plain;
            if (skipped) zero_small(outputs);
            else call(kernel, inputs, outputs);
            return cudaSuccess;
        }));
    }

    static bool answer(const c10::OperatorHandle& op, const Stack& arguments) {
        PlainKernels plain;
        Stack stack = HostView{}.of(arguments);
        op.callBoxed(&stack);
        return stack[0].toBool();
    }

    static void zero_small(const std::vector<Tensor>& outputs) {
        for (const Tensor& output : outputs)
            if (output.defined() && !over_limit(output)) output.zero_();
    }

    static void call(const c10::OperatorHandle& kernel, Stack stack, const std::vector<Tensor>& outputs) {
        kernel.callBoxed(&stack);
        std::vector<Tensor> values = tensors_in(stack);
        // A reference may leave out the last results, and some results are scratch space on one device only.
        for (size_t i = 0; i < std::min(outputs.size(), values.size()); i++)
            if (outputs[i].defined() && outputs[i].numel() && values[i].defined())
                outputs[i].copy_(values[i].reshape(outputs[i].sizes()));
    }

    // As on a GPU, this costs one wait, which a capture refuses.
    void run_on_host(const c10::OperatorHandle& op, Stack* stack) const {
        PlainKernels plain;
        Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
        stack->resize(stack->size() - arguments.size());
        at::Device device = arguments[0].toTensor().device();
        for (const Tensor& tensor : tensors_in(arguments))
            TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device");
        count_kernel(op.schema().name().c_str());
        c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
        HostView view = {};
        Stack host = view.of(arguments);
        if (returns_arguments) host.back() = at::empty({0}, at::kLong);  // nonzero's `out`, which it resizes
        op.callBoxed(&host);
        for (const Tensor& value : tensors_in(host)) {
            Tensor output = returns_arguments ? arguments.back().toTensor().resize_(value.sizes())
                                              : at::empty(value.sizes(), value.options().device(device));
            view.of(output).copy_(value);
            stack->push_back(output);
        }
    }
};

void watch_allocator(const c10::CachingDeviceAllocator::TraceEntry& entry) {
    constexpr size_t POISONED_BYTES = 4 << 20;  // the rest of a large block stays untouched, to save RAM
    auto* address = reinterpret_cast<void*>(entry.addr_);
    // With all bits set, a float is NaN and an index is -1.
    if (entry.action_ == entry.ALLOC && values_enabled && !has_value_limit())
        memset(address, 0xff, std::min(entry.size_, POISONED_BYTES));
    // A graph's pool keeps its freed blocks for the replays.
    if (entry.action_ == entry.FREE_REQUESTED && entry.mempool_ == c10::MempoolId_t{0, 0})
        note_freed(address, entry.size_);
}

bool needs_wrapper(const c10::OperatorHandle& op) {
    const std::string& name = op.schema().name();
    if (name == "aten::copy_") return true;  // one kernel serves all devices
    bool known = name.starts_with("aten::") || name.starts_with("standin::");
    return known && op.hasKernelForDispatchKey(DispatchKey::CUDA) && !UNWRAPPED.count(name);
}

struct IgnoreWarnings : c10::WarningHandler {
    void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void standin_wrap_operators() {
    IgnoreWarnings ignore;  // torch warns when a kernel is overridden
    c10::WarningUtils::WarningHandlerGuard guard(&ignore);
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const auto& name : dispatcher.getAllOpNames()) {
        auto op = dispatcher.findSchema(name);
        if (!op || !needs_wrapper(*op)) continue;
        auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op));
        immortal<std::vector<c10::RegistrationHandleRAII>>().push_back(
            dispatcher.registerImpl(name, DispatchKey::CUDA, kernel, std::nullopt, nullptr, "stand-in"));
    }
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(watch_allocator);
}

}  // namespace standin
