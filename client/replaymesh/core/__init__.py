"""Private. All that needs no socket, file or clock, so that a seeded test can run all of it."""
