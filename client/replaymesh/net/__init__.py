"""Private. ZeroMQ sockets and name resolution: how the core's messages reach other processes."""
