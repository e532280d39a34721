"""Programs that cancel a thread, exit from a signal handler or unload a library at a bad moment."""

import pytest

from harness.c_programs import SHARED, build
from harness.programs import compile_c


def runtime(sim, major, source):
    return compile_c(sim.write(f"{major}.c", source), sim.folder / f"libcudart.so.{major}", *SHARED)


@pytest.mark.parametrize("settings", [{}, {"fault": "kernel:1:700"}], ids=["healthy", "fault"])
def test_a_cancelled_thread_runs_on_to_its_own_cancellation_point(sim, settings):
    source = """
        static int steps;
        static void *work(void *kernel) {
            void *context;
            pthread_cancel(pthread_self());
            cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
            for (; steps < 3; steps++)
                cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
            cuCtxSynchronize(), steps++;
            return pthread_testcancel(), NULL;
        }
        int main(void) {
            pthread_t thread;
            void *result;
            pthread_create(&thread, NULL, work, start_cuda()), pthread_join(thread, &result);
            printf("%d %d\\n", steps, result == PTHREAD_CANCELED);
        }
    """

    # The simulator's own account is a file, and so a cancellation point.
    result = sim.preloaded(build(sim, "p", source), env={"SIMGPU_TRUTH": None}, **settings)

    assert (result.status, result.stdout) == (0, "4 1\n"), result.stderr
    assert result.verdict["diagnosis"] == ("illegal-address" if settings else "none")


@pytest.mark.parametrize(
    "name", ["cuCtxSynchronize", "cuLaunchKernel", "cudaLaunchKernel", "cudaGetLastError"]
)
def test_a_thread_may_be_cancelled_inside_a_hooked_call(sim, name):
    waits = f"int pause(), calls; int {name}() {{ return ++calls < 5 ? 0 : pause(); }}"
    source = f"""
        int {name}();
        static void *work(void *unused) {{
            cuLaunchKernel(start_cuda(), 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
            pthread_cancel(pthread_self());
            while ({name}(0L, 1L, 1L, 1L, 1L, 0L, 0L, 0L, 0L, 0L, 0L) == 0) continue;
            return NULL;
        }}
        int main(void) {{
            pthread_t thread;
            void *result;
            alarm(20);
            pthread_create(&thread, NULL, work, NULL), pthread_join(thread, &result);
            printf("%d\\n", result == PTHREAD_CANCELED);
        }}
    """

    result = sim.preloaded(build(sim, "p", source, runtime(sim, 13, waits)))

    assert (result.status, result.stdout) == (0, "1\n"), result.stderr


def test_a_signal_handler_may_exit_wherever_it_interrupts_the_library(sim):
    """Each child gets its signal at a later allocation, some of which are made under a lock."""
    source = """
        #include <signal.h>
        void *__libc_malloc(size_t);
        static int countdown;
        void *malloc(size_t bytes) {
            Dl_info caller;
            int is_librarys = countdown && dladdr(__builtin_return_address(0), &caller) &&
                              strstr(caller.dli_fname, "libcublame");
            if (is_librarys && --countdown == 0) raise(SIGINT);
            return __libc_malloc(bytes);
        }
        static void leave(int signal) { exit(7); }
        static void clean_up(void) { cuCtxSynchronize(); }
        int main(void) {
            for (int allocation = 1, status = 7; status == 7; allocation++) {
                if (fork() == 0) {
                    alarm(20), signal(SIGINT, leave), atexit(clean_up);
                    countdown = allocation;
                    cuLaunchKernel(start_cuda(), 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL);
                    _exit(0);
                }
                wait(&status);
                if (system("rm -rf \\"$CUBLAME_DIR\\"")) abort();
                status = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
                printf("%d\\n", status), fflush(stdout);
            }
        }
    """

    *interrupted, last = sim.preloaded(build(sim, "p", source, "-rdynamic")).stdout.split()

    assert (set(interrupted), last) == ({"7"}, "0")


def test_a_library_at_an_unloaded_ones_address_reaches_its_own_runtime(sim):
    """A program that has a back end for each CUDA tries them in turn."""
    plugin = sim.write(
        "plugin.c", "int cudaGetLastError(); int ask() { return -cudaGetLastError(); }"
    )
    files = []
    for major in (12, 13):
        own = runtime(sim, major, f"int cudaGetLastError() {{ return {major}; }}")
        files += [own, compile_c(plugin, sim.folder / f"plugin{major}.so", *SHARED, own)]
    source = """
        int main(int count, char **files) {
            int (*ask)(void), (*before)(void) = NULL;
            dlopen(files[1], RTLD_NOW), dlopen(files[3], RTLD_NOW);
            cuInit(0);
            for (int round = 0; round < 6; round++, before = ask) {
                void *plugin = dlopen(files[2 + round % 2 * 2], RTLD_NOW);
                ask = dlsym(plugin, "ask");
                printf("%d %d\\n", -ask(), ask == before);
                dlclose(plugin);
            }
        }
    """

    lines = sim.preloaded(build(sim, "p", source), *files).stdout.splitlines()

    answers, same_address = zip(*map(str.split, lines))
    assert answers == ("12", "13") * 3
    assert "1" in same_address
