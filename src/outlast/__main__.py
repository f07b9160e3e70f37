import sys

if __name__ == "__main__":
    # `python -m` adds the working directory to `sys.path`, where a model may have written a module
    # such as `json.py`.
    if not sys.flags.safe_path:
        del sys.path[0]
    from outlast.cli import main

    main()
