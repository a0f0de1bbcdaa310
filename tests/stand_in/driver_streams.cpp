// The driver's functions for streams, events and graphs. Work runs at once, so there is never anything to wait for.
#include <utility>

#include "tests/stand_in/state.h"

namespace stand_in {
namespace {

// Null for the null stream.
Stream *current_stream(CUstream handle) {
  Context &context = current_context();
  auto number = reinterpret_cast<uintptr_t>(handle);
  if (number <= CU_STREAM_LEGACY) return nullptr;
  if (number == CU_STREAM_PER_THREAD) {
    thread_local std::map<Context *, Stream *> own;
    Stream *&stream = own[&context];
    if (!stream) stream = state().streams.add({&context, true, {}});
    return stream;
  }
  Stream &stream = state().streams[handle];
  require_current(stream.context, "stream");
  return &stream;
}

// Fails if any capture is in conflict with the call, and invalidates all that are.
void refuse_captures(CUresult error, const char *why,
                     const std::function<bool(const Stream &, const Capture &)> &conflicts) {
  bool any = false;
  for (auto [handle, stream] : state().streams.live()) {
    std::optional<Capture> &capture = stream->capture;
    if (capture && conflicts(*stream, *capture)) any = capture->invalidated = true;
  }
  if (any) fail(error, why);
}

Event &uncaptured_event(CUevent handle) {
  Event &event = state().events[handle];
  if (event.captured) fail(CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capturing stream");
  return event;
}

uint64_t time_of(CUevent handle) {
  const Event &event = uncaptured_event(handle);
  require_current(event.context, "event");
  if (!event.timed || !event.nanoseconds) fail(CUDA_ERROR_INVALID_HANDLE, "the event has recorded no time");
  return *event.nanoseconds;
}

}  // namespace

Stream *find_stream(CUstream handle) {
  return reinterpret_cast<uintptr_t>(handle) <= CU_STREAM_PER_THREAD ? current_stream(handle)
                                                                     : &state().streams[handle];
}

GreenContext *green_context_of(CUstream handle) {
  return reinterpret_cast<uintptr_t>(handle) <= CU_STREAM_PER_THREAD ? current_green_context()
                                                                     : state().streams[handle].green;
}

void forbid_during_capture() {
  refuse_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the call is not permitted while a stream is capturing",
                  [](const Stream &, const Capture &capture) {
                    return capture.thread == std::this_thread::get_id() ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                                                        : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
                  });
}

void submit(CUstream stream, Work work) {
  Stream *found = current_stream(stream);
  if (!found) {
    refuse_captures(
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the null stream would depend on a capturing blocking stream",
        [](const Stream &other, const Capture &) { return other.blocking && other.context == &current_context(); });
  } else if (std::optional<Capture> &capture = found->capture) {
    if (capture->invalidated) fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
    capture->work.push_back(std::move(work));
    return;
  }
  work(stream);
}

CUresult cuCtxSynchronize() {
  return call(__func__, [] {
    refuse_captures(
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a context cannot be synchronised while it is capturing",
        [&context = current_context()](const Stream &stream, const Capture &) { return stream.context == &context; });
  });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return call(__func__, [&] {
    if (flags > CU_STREAM_NON_BLOCKING) fail(CUDA_ERROR_INVALID_VALUE, "unknown stream flags ", flags);
    required(stream) = state().streams.add({&current_context(), flags == CU_STREAM_DEFAULT, {}});
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  return call(__func__, [&] {
    const Stream *found = find_stream(stream);
    GreenContext *green = green_context_of(stream);
    required(context) = green ? CUcontext{green} : found ? found->context : &current_context();
  });
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *primary, void **green) {
  return call(__func__, [&] {
    const Stream *found = find_stream(stream);
    required(primary) = found ? found->context : &current_context();
    required(green) = green_context_of(stream);
  });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return call(__func__, [&] { state().streams.remove(stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call(__func__, [&] {
    refuse_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream cannot be synchronised while it is capturing",
                    [found = current_stream(stream)](const Stream &other, const Capture &) { return &other == found; });
    submit(stream, [](CUstream) { forbid_during_capture(); });
  });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return call(__func__, [&] {
    if (flags > (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) {
      fail(CUDA_ERROR_INVALID_VALUE, "the stand-in has no event flags ", flags);
    }
    required(event) = state().events.add({&current_context(), (flags & CU_EVENT_DISABLE_TIMING) == 0, false, {}});
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call(__func__, [&] {
    Event &found = state().events[event];
    require_current(found.context, "event");
    const Stream *on = current_stream(stream);
    submit(stream, [&found](CUstream) { found.nanoseconds = found.context->nanoseconds; });
    found.captured = on && on->capture;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(__func__, [&] {
    uncaptured_event(event);
    forbid_during_capture();
  });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  return call(__func__, [&] {
    required(milliseconds) = static_cast<float>(static_cast<int64_t>(time_of(end) - time_of(start))) / 1e6F;
  });
}

CUresult cuEventDestroy_v2(CUevent event) {
  return call(__func__, [&] { state().events.remove(event); });
}

CUresult cuStreamBeginCapture_v2(CUstream stream, int mode) {
  return call(__func__, [&] {
    Stream *found = current_stream(stream);
    if (mode < 0 || mode > CU_STREAM_CAPTURE_MODE_RELAXED)
      fail(CUDA_ERROR_INVALID_VALUE, "unknown capture mode ", mode);
    if (!found) fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the null stream cannot be captured");
    if (found->capture) fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    found->capture = Capture{mode, std::this_thread::get_id(), false, {}};
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  return call(__func__, [&] {
    required(graph) = nullptr;
    Stream *found = current_stream(stream);
    std::optional<Capture> capture = found ? std::exchange(found->capture, std::nullopt) : std::nullopt;
    if (!capture) fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != std::this_thread::get_id()) {
      fail(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    }
    if (capture->invalidated) fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
    *graph = state().graphs.add({&current_context(), std::move(capture->work)});
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  return call(__func__, [&] {
    if (flags != 0) fail(CUDA_ERROR_NOT_SUPPORTED, "the stand-in has no flags for instantiating a graph");
    required(executable) = state().executables.add(state().graphs[graph]);
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return call(__func__, [&] {
    const Graph &graph = state().executables[executable];
    require_current(graph.context, "graph");
    submit(stream, [&graph](CUstream on) {
      for (const Work &work : graph.work) work(on);
    });
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call(__func__, [&] { state().graphs.remove(graph); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call(__func__, [&] { state().executables.remove(executable); });
}

}  // namespace stand_in
