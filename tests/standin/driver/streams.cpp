// Streams, events and graphs. Work runs as soon as it is submitted, unless its stream is capturing.
#include <chrono>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "driver.h"

// How much captured work of each stream is known to come before a point.
using Progress = std::map<cudaStream_t, int>;

struct CUgraph_st {
    unsigned long long id;
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    std::string fault;  // why the capture is invalid
    std::map<cudaStream_t, Progress> streams;
    std::vector<standin::Work> steps;
    std::set<const void*> addresses;
    bool uses_freed_memory = false;
    int references = 1;  // the graph's own handle, and each executable one
};

struct CUstream_st {
    int priority;
};

struct CUevent_st {
    std::chrono::steady_clock::time_point time;
    unsigned long long capture_id = 0;
    Progress progress;
};

namespace standin {
namespace {

struct Graphs {
    std::recursive_mutex mutex;
    std::set<cudaGraph_t> capturing, alive;
};

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local bool copy_has_waited = false;

Graphs& graphs() { return immortal<Graphs>(); }

cudaGraph_t capture_of(cudaStream_t stream) {
    std::lock_guard lock(graphs().mutex);
    for (cudaGraph_t graph : graphs().capturing)
        if (graph->streams.count(stream)) return graph;
    return nullptr;
}

cudaError_t invalidate(cudaGraph_t graph, const char* action) {
    std::string message = std::string("operation not permitted when stream is capturing: ") + action;
    if (graph->fault.empty()) graph->fault = action;
    return fail(cudaErrorStreamCaptureUnsupported, message);
}

cudaError_t earlier_fault(cudaGraph_t graph) {
    return fail(cudaErrorStreamCaptureInvalidated,
                "operation failed due to a previous error during capture: " + graph->fault);
}

cudaError_t wait(const char* action) {
    if (auto error = forbid_during_capture(action)) return error;
    if (!std::exchange(copy_has_waited, false)) counters.waits++;
    return cudaSuccess;
}

}  // namespace

bool is_capturing(cudaStream_t stream) { return capture_of(stream); }

cudaError_t invalidate_capture(cudaStream_t stream, const char* action) {
    return invalidate(capture_of(stream), action);
}

// CUDA's rule for "potentially unsafe" calls; see cudaThreadExchangeStreamCaptureMode in its manual.
cudaError_t forbid_during_capture(const char* action) {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    std::lock_guard lock(graphs().mutex);
    for (cudaGraph_t graph : graphs().capturing) {
        bool own = graph->thread == std::this_thread::get_id() && graph->mode != cudaStreamCaptureModeRelaxed;
        bool global = graph->mode == cudaStreamCaptureModeGlobal && thread_mode == graph->mode;
        if (own || global) return invalidate(graph, action);
    }
    return cudaSuccess;
}

// torch follows a blocking copy with a synchronisation, and the pair is one wait.
void count_blocking_copy() {
    counters.waits++;
    copy_has_waited = true;
}

cudaError_t submit(cudaStream_t stream, const std::vector<const void*>& addresses, Work work) {
    copy_has_waited = false;
    std::unique_lock lock(graphs().mutex);
    if (cudaGraph_t graph = capture_of(stream)) {
        if (!graph->fault.empty()) return earlier_fault(graph);
        graph->streams[stream][stream]++;
        graph->addresses.insert(addresses.begin(), addresses.end());
        if (work) graph->steps.push_back(std::move(work));
        return cudaSuccess;
    }
    // A GPU may run such work once and leave it out of the graph, which is never what was meant.
    for (cudaGraph_t graph : graphs().capturing)
        if (graph->thread == std::this_thread::get_id() && thread_mode != cudaStreamCaptureModeRelaxed)
            return invalidate(graph, "work on a stream outside the capture");
    lock.unlock();
    return work ? work() : cudaSuccess;
}

void note_freed(const void* address, size_t bytes) {
    std::lock_guard lock(graphs().mutex);
    for (cudaGraph_t graph : graphs().alive) {
        auto used = graph->addresses.lower_bound(address);
        if (used != graph->addresses.end() && *used < static_cast<const char*>(address) + bytes)
            graph->uses_freed_memory = true;
    }
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
    *stream = new CUstream_st{priority};
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
    *priority = stream > cudaStreamPerThread ? stream->priority : 0;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return is_capturing(stream) ? invalidate_capture(stream, "a query of the stream") : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return is_capturing(stream) ? invalidate_capture(stream, "a wait for the stream")
                                : wait("a wait for a stream");
}

cudaError_t cudaDeviceSynchronize() {
    std::lock_guard lock(graphs().mutex);
    if (!graphs().capturing.empty()) return invalidate(*graphs().capturing.begin(), "a wait for the device");
    return wait("a wait for the device");
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    std::lock_guard lock(graphs().mutex);
    *event = {std::chrono::steady_clock::now()};
    if (cudaGraph_t graph = capture_of(stream)) {
        event->capture_id = graph->id;
        event->progress = graph->streams[stream];
    }
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaEventQuery(cudaEvent_t) { return forbid_during_capture("a query of an event"); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait("a wait for an event"); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
    return cudaSuccess;
}

// Waiting for a captured event brings a stream into the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    std::lock_guard lock(graphs().mutex);
    for (cudaGraph_t graph : graphs().capturing) {
        if (graph->id != event->capture_id) continue;
        if (stream <= cudaStreamLegacy)
            return invalidate(graph, "the default stream waits for captured work");
        Progress& known = graph->streams[stream];
        for (auto [other, count] : event->progress) known[other] = std::max(known[other], count);
    }
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* result, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t* dependencies) {
    cudaGraph_t graph = capture_of(stream);
    *status = cudaStreamCaptureStatusNone;
    if (graph)
        *status = graph->fault.empty() ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusInvalidated;
    if (id) *id = graph ? graph->id : 0;
    if (result) *result = graph;
    if (dependencies) *dependencies = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    std::lock_guard lock(graphs().mutex);
    if (is_capturing(stream)) return fail(cudaErrorIllegalState, "the stream is already capturing");
    auto* graph = new CUgraph_st{uint64_t(++counters.captures), mode, std::this_thread::get_id()};
    graph->streams[stream] = {};
    graphs().capturing.insert(graph);
    graphs().alive.insert(graph);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
    std::lock_guard lock(graphs().mutex);
    cudaGraph_t graph = capture_of(stream);
    if (!graph) return fail(cudaErrorIllegalState, "the stream is not capturing");
    graphs().capturing.erase(graph);
    cudaError_t error = cudaSuccess;
    for (auto& [other, progress] : graph->streams)
        if (graph->streams[stream][other] < progress[other])
            error = fail(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
    if (!graph->fault.empty()) error = earlier_fault(graph);
    if (error) cudaGraphDestroy(graph);
    *result = error ? nullptr : graph;
    return error;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    *count = 0;
    for (auto& [stream, progress] : graph->streams) *count += progress[stream];
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
    graph->references++;
    *executable = reinterpret_cast<cudaGraphExec_t>(graph);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    std::lock_guard lock(graphs().mutex);
    if (--graph->references == 0) {
        graphs().alive.erase(graph);
        delete graph;
    }
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(executable));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    auto* graph = reinterpret_cast<cudaGraph_t>(executable);
    if (is_capturing(stream)) return invalidate_capture(stream, "a replay");
    if (graph->uses_freed_memory)
        return fail(cudaErrorIllegalAddress, "the graph uses memory that was freed after its capture began");
    counters.replays++;
    for (Work& step : graph->steps)
        if (auto error = step()) return error;
    return cudaSuccess;
}

}  // extern "C"
}  // namespace standin
