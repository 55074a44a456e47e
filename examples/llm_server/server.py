"""Serves a language model over HTTP, where a GPU fault fails only the request that caused it.

    python3 examples/llm_server/server.py [MODEL]
    curl localhost:8000/generate -d '{"tokens": [1, 2, 3], "max_new_tokens": 8}'
    curl localhost:8000/generate -d '{"tokens": [1, 999999, 3]}'    # Fails a device-side assert.
    curl localhost:8000/health

MODEL is a folder or a name for transformers. Without one, it serves a Llama of 1.1 billion random
parameters. It needs PyTorch, transformers and aiohttp.
"""

import argparse

import relight


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", metavar="MODEL")
    parser.add_argument("--port", type=int, default=8000, help="on localhost (default: 8000)")
    parser.add_argument(
        "--timeout", type=float, default=1, help="seconds for one step on the GPU (default: 1)"
    )
    options = parser.parse_args()
    if not options.timeout > 0:
        parser.error("give a timeout of more than 0 seconds")
    return options


def main() -> None:
    options = parse_options()
    relight.enable()
    import llm
    import routes

    model = relight.torch.read_only(llm.load(options.model))
    manager = relight.continuous_batching.isolate(llm.manager_of(model), options.timeout)
    routes.serve(manager, options.port, llm.LONGEST)


if __name__ == "__main__":
    main()
