// Carries a call's error past the container of runners, which then hands the runner on as after any other call.
#include <exception>
#include <utility>

namespace detops_runners {

static thread_local std::exception_ptr* slot = nullptr;

template <typename Call>
void run(const Call& call) {
  std::exception_ptr error;
  struct Restore {
    std::exception_ptr* before;
    ~Restore() { slot = before; }
  } restore{std::exchange(slot, &error)};
  call();
  if (error) std::rethrow_exception(error);
}

// Called in a handler. Outside `run`, the exception goes on its way.
static void keep_error() {
  if (!slot) throw;
  *slot = std::current_exception();
}

}  // namespace detops_runners
