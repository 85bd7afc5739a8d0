"""What torch prints when its store has ended with rank 0."""


def backtrace(caller):
    return (
        b"[rank1]:[W101 02:34:32.324844243 TCPStore.cpp:106] [c10d] sendBytes failed on SocketImpl(fd=4): Broken pipe\n"
        b"Exception raised from sendBytes at Utils.hpp:761 (most recent call first):\n"
        b"frame #0: c10d::TCPStore::check() + 0x35d (0x7f925cd3a24d in libtorch_cpu.so)\n"
        b"frame #1: %s + 0x43d (0x7f923cfc8e3d in libtorch_cuda.so)\n\n" % caller
    )


POLLED = backtrace(b"c10d::ProcessGroupNCCL::HeartbeatMonitor::runLoop()")
STAMP = b"[rank1]:[W101 02:34:32.328722543 ProcessGroupNCCL.cpp:1893] [PG ID 0 PG GUID 0(default_pg) Rank 1] "
NOISE = POLLED + STAMP + b'TCPStore check for dump key "exception_dump" failed (store unavailable)\n'
