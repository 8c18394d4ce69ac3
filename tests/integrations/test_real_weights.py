"""A language model's weights, from a trainer into four readers' own copies of it."""

import copy
import multiprocessing
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import replaymesh as rm
from tests.failures.support import MIB, memory_bytes

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read(address, original, results):
    model = copy.deepcopy(original)
    for tensor in model.state_dict().values():
        tensor.zero_()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = memory_bytes(os.getpid(), "VmRSS")
    with rm.connect(address) as buffer:
        buffer.fetch("policy", into=model.state_dict(), timeout=200)
    extra = memory_bytes(os.getpid(), "VmHWM") - before
    pairs = zip(model.state_dict().values(), original.state_dict().values(), strict=True)
    results.put((all(a.view(torch.int16).equal(b.view(torch.int16)) for a, b in pairs), extra))


def test_four_readers_get_a_bfloat16_model_bit_for_bit_with_little_memory():
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.bfloat16}
    assert sum(tensor.nbytes for tensor in model.state_dict().values()) > 250 * MIB
    # Forked, since four more imports of the libraries would take most of the test's time.
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with rm.serve([rm.Table(capacity=10)], shards=2) as server:
        arguments = (server.address, model, results)
        readers = [context.Process(target=read, args=arguments, daemon=True) for _ in range(4)]
        for reader in readers:
            reader.start()
        with server.connect() as buffer:
            buffer.publish("policy", model.state_dict())
        are_equal, extras = zip(*(results.get(timeout=200) for _ in readers), strict=True)
        for reader in readers:
            reader.join()
    print(f"each reader took {[extra // MIB for extra in extras]} MiB beside its model")
    assert all(are_equal) and max(extras) < 64 * MIB
