"""Work for child processes. A spawned one imports this module, so it stays light."""

import multiprocessing

import replaymesh as rm


def in_process(method, function, *arguments):
    """Start `function` in a child, and return something to call for its result."""
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(sender, function, arguments), daemon=True)
    child.start()
    sender.close()

    def result():
        assert receiver.poll(60)
        value = receiver.recv()
        child.join(30)
        assert child.exitcode == 0
        return value

    return result


def _report(sender, function, arguments):
    try:
        sender.send(function(*arguments))
    except rm.Error as error:
        sender.send(error)


def append(buffer, first):
    with buffer.writer() as writer:
        for x in range(first, first + 200):
            writer.add({"x": x})
